"""Reads parts of a hub file by range requests, so that planning downloads no weights.

They go through huggingface_hub's session, so its certificates, proxies, token and retries apply.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

import huggingface_hub.utils
import numpy as np
from huggingface_hub import constants
from numpy.typing import NDArray

from halfbyte.errors import CheckpointError

hub_utils: Any = huggingface_hub.utils  # whose exports differ by version, and are not declared

PASSING_FAILURES = (408, 429, 500, 502, 503, 504)
"""The statuses that are worth a retry. Older versions of huggingface_hub default to fewer."""

_FIRST_BYTES = 1 << 15  # which hold the whole header of most shards
_MOST_SKIPPED = 1 << 26
_DOWNLOAD = "Download it with `hf download` first."


class RemoteSource:
    """A `ByteSource` over HTTP. `explain` words a failed request for the user."""

    is_local = False

    def __init__(
        self, name: str, url: str, size: int | None, explain: Callable[[Exception], CheckpointError]
    ) -> None:
        self.name = name
        self._url = url
        self._explain = explain
        self._first, stated = self._get(0, _FIRST_BYTES)
        if size is None and not stated.isdecimal():  # mirrors leave sizes out of their listings
            raise CheckpointError(f"{constants.ENDPOINT} gives no size for {name}. {_DOWNLOAD}")
        self.size = int(stated) if size is None else size

    def read(self, offset: int, length: int) -> bytes:
        data = self._first[offset : offset + length]
        if len(data) < length:
            data += self._get(offset + len(data), length - len(data))[0]
        if len(data) < length:
            raise CheckpointError(f"The hub sent too little of {self.name}. Try again.")
        return data

    def map(self, offset: int, length: int) -> NDArray[np.uint8]:
        return np.frombuffer(self.read(offset, length), np.uint8)

    def _get(self, offset: int, length: int) -> tuple[bytes, str]:
        """Returns as much of the range as the file has, and the size stated for the whole file."""
        wanted = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        try:
            with _stream(self._url, wanted) as (response, chunks):
                if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return b"", "0"  # an empty file
                hub_utils.hf_raise_for_status(response)
                # A server that ignores ranges sends the file from its start.
                ranged = response.status_code == HTTPStatus.PARTIAL_CONTENT
                skip = 0 if ranged else offset
                if skip > _MOST_SKIPPED:
                    raise CheckpointError(
                        f"{constants.ENDPOINT} does not serve parts of {self.name}. {_DOWNLOAD}"
                    )
                size = response.headers.get("Content-Range" if ranged else "Content-Length", "")
                received = bytearray()
                for chunk in chunks:
                    received += chunk
                    if not ranged and len(received) >= skip + length:
                        break
                return bytes(received[skip : skip + length]), size.rpartition("/")[2]
        except CheckpointError:
            raise
        except Exception as error:  # the types depend on the version's HTTP client
            raise self._explain(error) from error


@contextmanager
def _stream(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Yields the response to a GET, and its body in pieces."""
    options = {
        "headers": hub_utils.build_hf_headers() | headers,
        "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT,
        "retry_on_status_codes": PASSING_FAILURES,
    }
    if hasattr(hub_utils, "http_stream_backoff"):
        with hub_utils.http_stream_backoff("GET", url, **options) as response:
            yield response, response.iter_bytes()
    else:  # before 1.0, as on Inference Endpoints, whose transformers 4 allows no later one
        with hub_utils.http_backoff("GET", url, stream=True, **options) as response:
            yield response, response.iter_content(1 << 16)
