"""Reads parts of a hub file by range requests, so that planning downloads no weights."""

from collections.abc import Callable

import numpy as np
import requests
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from numpy.typing import NDArray
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from halfbyte.checkpoint.files import CONNECTIONS
from halfbyte.errors import CheckpointError

_RETRY = Retry(3, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503), raise_on_status=False)
_MOST_SKIPPED = 1 << 26


class RemoteSource:
    """A `ByteSource` over HTTP. `explain` words a failed request for the user."""

    def __init__(
        self, name: str, url: str, size: int | None, explain: Callable[[Exception], CheckpointError]
    ) -> None:
        self.name = name
        self._url = url
        self._explain = explain
        self._session = requests.Session()  # drops the token when redirected to another host
        self._session.headers.update(build_hf_headers() | {"Accept-Encoding": "identity"})
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=CONNECTIONS, max_retries=_RETRY))
        self.size = self._measure() if size is None else size

    def read(self, offset: int, length: int) -> bytes:
        if length == 0:
            return b""
        try:
            with self._get(offset, length) as response:
                # A server that ignores ranges sends the file from its start.
                skip = 0 if response.status_code == requests.codes.partial_content else offset
                if skip > _MOST_SKIPPED:
                    raise CheckpointError(
                        f"{constants.ENDPOINT} does not serve parts of {self.name}. "
                        "Download it with `hf download` first."
                    )
                received = bytearray()
                for chunk in response.iter_content(1 << 16):
                    received += chunk
                    if response.status_code == requests.codes.ok and len(received) >= skip + length:
                        break
        except requests.RequestException as error:
            raise self._explain(error) from error
        if len(received) < skip + length:
            raise CheckpointError(f"The hub sent too little of {self.name}. Try again.")
        return bytes(received[skip : skip + length])

    def map(self, offset: int, length: int) -> NDArray[np.uint8]:
        return np.frombuffer(self.read(offset, length), np.uint8)

    def _measure(self) -> int:
        """Asks for the file's size, which mirrors of the hub leave out of their listings."""
        try:
            with self._get(0, 1) as response:
                whole = response.headers.get("Content-Range", "").rpartition("/")[2]
                return int(whole or response.headers.get("Content-Length", ""))
        except (requests.RequestException, ValueError) as error:
            raise self._explain(error) from error

    def _get(self, offset: int, length: int) -> requests.Response:
        response = self._session.get(
            self._url,
            headers={"Range": f"bytes={offset}-{offset + length - 1}"},
            stream=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        response.raise_for_status()
        return response
