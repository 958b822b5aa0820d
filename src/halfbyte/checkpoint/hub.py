"""A repository on the Hugging Face Hub, pinned to one commit, or its cached copy."""

import logging
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path
from time import sleep
from typing import Any
from urllib.parse import quote
from uuid import uuid4

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

from halfbyte.checkpoint.containers.source import ByteSource, FileSource
from halfbyte.checkpoint.discovery import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    holds_weights,
    is_complete,
)
from halfbyte.checkpoint.files import Files, Folder
from halfbyte.checkpoint.remote import PASSING_FAILURES, RemoteSource, hub_utils
from halfbyte.errors import CheckpointError

logger = logging.getLogger(__name__)

_WAITS = (1, 2, 4)  # seconds


def open_repository(repo: str, revision: str, choice: str | None, notes: list[str]) -> Files:
    """Asks the hub for the file list, and falls back on the cache if it does not serve the model.

    A failure is retried only if the cache lacks the weights that `choice` selects.
    """
    if revision.startswith("/") or ".." in revision or not revision.isprintable():
        raise CheckpointError(f"{revision!r} is no revision. Give a branch, a tag or a commit.")
    snapshot = _cached_snapshot(repo, revision)
    is_cached = snapshot is not None and is_complete(Folder(snapshot), choice)
    try:
        repository = _list(repo, revision, retry_on=() if is_cached else PASSING_FAILURES)
        if snapshot and is_cached:
            repository.check_access(Folder(snapshot).names)
    except Exception as error:  # the types depend on the version's HTTP client
        if snapshot is None:
            raise _explain(error, repo, revision) from error
        reason = _reason(error)
        if not isinstance(error, OfflineModeIsEnabled):
            notes.append(f"The hub did not serve {repo} ({reason}), so its cached copy is used.")
        return CachedCopy(snapshot, f"The cached copy of {repo} ({reason})", snapshot.name)
    return repository


def _list(repo: str, revision: str, retry_on: tuple[int, ...]) -> "Repository":
    """Makes the request of `HfApi.model_info`, which itself never retries."""
    response = hub_utils.http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}",
        params={"blobs": "true"},
        headers=hub_utils.build_hf_headers(),
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
        retry_on_status_codes=retry_on,
        retry_on_exceptions=(),  # a mistyped path gets its answer at once, with no network too
    )
    hub_utils.hf_raise_for_status(response)
    info = response.json()
    sizes = {file["rfilename"]: file.get("size") for file in info.get("siblings") or ()}
    return Repository(repo, revision, info.get("sha") or revision, sizes)


class CachedCopy(Folder):
    """Those files of a commit that have been downloaded."""

    def may_lack(self, name: str) -> bool:
        return name not in self.names and not _absence_mark(self.path, name).exists()


class Repository:
    """The `Files` of one commit, which are fetched into the cache as they are needed."""

    def __init__(
        self, repo: str, revision: str, commit: str, sizes: Mapping[str, int | None]
    ) -> None:
        self.name = repo
        self.commit = commit
        self.names = frozenset(name for name in sizes if ".." not in name.split("/"))
        self._revision = revision
        self._sizes = sizes
        self._snapshot = repository_folder(repo) / "snapshots" / commit
        self._remote: dict[str, ByteSource] = {}

    def describe(self, name: str) -> str:
        return f"{self.name}/{name}"

    def may_lack(self, name: str) -> bool:
        return False

    def open(self, name: str) -> ByteSource:
        if (self._snapshot / name).is_file():
            return self.fetch(name)
        if name not in self._remote:
            self._remote[name] = RemoteSource(
                self.describe(name),
                hf_hub_url(self.name, name, revision=self.commit),
                self._sizes[name],
                explain=lambda error: _explain(error, self.name, self._revision),
            )
        return self._remote[name]

    def fetch(self, name: str) -> FileSource:
        waits = iter(_WAITS)
        while True:
            try:
                return FileSource(Path(hf_hub_download(self.name, name, revision=self.commit)))
            except Exception as error:
                # huggingface_hub retries its other requests, but not a 5xx for the file itself.
                response = error.response if isinstance(error, HfHubHTTPError) else None
                if response is None or response.status_code < 500 or not (wait := next(waits, 0)):
                    raise _explain(error, self.name, self._revision) from error
            sleep(wait)

    def leave(self, name: str) -> None:
        self._remote.pop(name, None)

    def download(self) -> bool:
        pending, self._remote = self._remote, {}
        for name, source in sorted(pending.items()):
            logger.info("Downloading %s (%.2f GB)", source.name, source.size / 1e9)
            self.fetch(name)
        if ADAPTER_CONFIG in self.names and ADAPTER_WEIGHTS not in self.names:
            with suppress(OSError):  # a read-only cache still serves
                mark = _absence_mark(self._snapshot, ADAPTER_WEIGHTS)
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        self._remember_commit()
        return bool(pending)

    def check_access(self, needed: Set[str]) -> None:
        """Raises unless the hub serves the largest of these files. A gated model only lists it."""
        listed = sorted(self.names & needed)
        if name := max(listed, key=lambda name: self._sizes[name] or 0, default=None):
            get_hf_file_metadata(hf_hub_url(self.name, name, revision=self.commit))

    def _remember_commit(self) -> None:
        """Points the cache's name for the revision here, only now that the copy is complete."""
        if self._revision == self.commit:
            return
        ref = repository_folder(self.name) / "refs" / self._revision
        earlier = _cached_snapshot(self.name, self._revision)
        if earlier and _holds_model(earlier) and not _holds_model(self._snapshot):
            return  # only the tokenizer was wanted
        with suppress(OSError):  # a read-only cache still serves
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = ref.with_name(f"{ref.name}.{uuid4().hex}")
            draft.write_text(self.commit, encoding="ascii")
            draft.replace(ref)


def repository_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _absence_mark(snapshot: Path, name: str) -> Path:
    """Returns the file by which huggingface_hub's cache records that a commit has no such file."""
    return snapshot.parent.with_name(".no_exist") / snapshot.name / name


def _holds_model(snapshot: Path) -> bool:
    return snapshot.is_dir() and holds_weights(Folder(snapshot))


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    ref = repository_folder(repo) / "refs" / revision
    commit = ref.read_text(encoding="ascii").strip() if ref.is_file() else revision
    snapshot = repository_folder(repo) / "snapshots" / commit
    return snapshot if commit and snapshot.is_dir() else None


def _response(error: BaseException) -> Any:
    """Returns the HTTP response that led to the error, or None."""
    cause: BaseException | None = error
    while cause is not None and getattr(cause, "response", None) is None:
        cause = cause.__cause__
    return getattr(cause, "response", None)


def _reason(error: BaseException) -> str:
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if (response := _response(error)) is not None:
        return f"HTTP {response.status_code}"
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def _explain(error: BaseException, repo: str, revision: str) -> CheckpointError:
    response = _response(error)
    status = None if response is None else response.status_code
    code = None if response is None else response.headers.get("X-Error-Code")
    if isinstance(error, OfflineModeIsEnabled):
        message = (
            f"{repo} (revision {revision}) does not exist here or in the hub cache, and "
            "HF_HUB_OFFLINE is set. Check the name, or unset it to download the model."
        )
    elif code == "GatedRepo":
        message = (
            f"{repo} is a gated model. Accept its terms at {constants.ENDPOINT}/{repo} "
            "and set HF_TOKEN to a token of that account."
        )
    elif code == "RevisionNotFound":
        message = f"{repo} has no revision {revision}. Give one of its branches, tags or commits."
    elif status in (401, 403, 404):
        message = (
            f"{repo} does not exist here, and the hub has no such model that you may read "
            f"(HTTP {status}). Check the name, or set a valid HF_TOKEN if the model is private."
        )
    else:
        message = (
            f"{repo} does not exist here and could not be fetched from {constants.ENDPOINT} "
            f"({_reason(error)}). Check the network and the disk, and try again."
        )
    return CheckpointError(message)
