"""A repository on the Hugging Face Hub, pinned to one commit, or its cached copy."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from huggingface_hub import HfApi, constants, hf_hub_download, hf_hub_url
from huggingface_hub.errors import OfflineModeIsEnabled

from halfbyte.checkpoint.containers.source import ByteSource, FileSource
from halfbyte.checkpoint.files import Files, Folder
from halfbyte.errors import CheckpointError

logger = logging.getLogger(__name__)


def open_repository(repo: str, revision: str, notes: list[str]) -> Files:
    """Asks the hub for the file list, and falls back on the cache if it does not answer."""
    if revision.startswith("/") or ".." in revision or not revision.isprintable():
        raise CheckpointError(f"{revision!r} is no revision. Give a branch, a tag or a commit.")
    try:
        info = HfApi().model_info(
            repo, revision=revision, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
    except Exception as error:  # the types depend on the version's HTTP client
        snapshot = _cached_snapshot(repo, revision)
        if snapshot is None:
            raise _explain(error, repo, revision) from error
        if not isinstance(error, OfflineModeIsEnabled):
            notes.append(f"The hub did not serve {repo}, so its cached copy is used.")
        return Folder(snapshot, f"The cached copy of {repo} (the hub is offline)", snapshot.name)
    sizes = {file.rfilename: file.size for file in info.siblings or ()}
    return Repository(repo, revision, info.sha or revision, sizes)


class Repository:
    def __init__(
        self, repo: str, revision: str, commit: str, sizes: Mapping[str, int | None]
    ) -> None:
        self.name = repo
        self.commit = commit
        self.names = frozenset(name for name in sizes if ".." not in name.split("/"))
        self._revision = revision
        self._sizes = sizes
        self._snapshot = _cache(repo) / "snapshots" / commit
        self._remote: dict[str, ByteSource] = {}

    def describe(self, name: str) -> str:
        return f"{self.name}/{name}"

    def open(self, name: str) -> ByteSource:
        if (self._snapshot / name).is_file():
            return self.fetch(name)
        from halfbyte.checkpoint.remote import RemoteSource  # not needed once all is cached

        self._remote[name] = RemoteSource(
            self.describe(name),
            hf_hub_url(self.name, name, revision=self.commit),
            self._sizes[name],
            explain=lambda error: _explain(error, self.name, self._revision),
        )
        return self._remote[name]

    def fetch(self, name: str) -> FileSource:
        try:
            path = hf_hub_download(self.name, name, revision=self.commit)
        except Exception as error:
            raise _explain(error, self.name, self._revision) from error
        return FileSource(Path(path))

    def leave(self, name: str) -> None:
        self._remote.pop(name, None)

    def download(self) -> bool:
        pending, self._remote = self._remote, {}
        for name, source in sorted(pending.items()):
            logger.info("Downloading %s (%.2f GB)", source.name, source.size / 1e9)
            self.fetch(name)
        self._remember_commit()
        return bool(pending)

    def _remember_commit(self) -> None:
        """Points the cache's name for the revision here, only now that the copy is complete."""
        if self._revision == self.commit:
            return
        ref = _cache(self.name) / "refs" / self._revision
        with suppress(OSError):  # a read-only cache still serves
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = ref.with_name(f"{ref.name}.{uuid4().hex}")
            draft.write_text(self.commit, encoding="ascii")
            draft.replace(ref)


def _cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    ref = _cache(repo) / "refs" / revision
    commit = ref.read_text(encoding="ascii").strip() if ref.is_file() else revision
    snapshot = _cache(repo) / "snapshots" / commit
    return snapshot if commit and snapshot.is_dir() else None


def _explain(error: BaseException, repo: str, revision: str) -> CheckpointError:
    cause: BaseException | None = error
    while cause is not None and getattr(cause, "response", None) is None:
        cause = cause.__cause__
    response = getattr(cause, "response", None)
    status = None if response is None else response.status_code
    code = None if response is None else response.headers.get("X-Error-Code")
    if isinstance(error, OfflineModeIsEnabled):
        message = (
            f"{repo} (revision {revision}) is not a local path or in the hub cache, and "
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
            f"{repo} is not a local path, and the hub has no such model that you may read "
            f"(HTTP {status}). Check the name, or set a valid HF_TOKEN if the model is private."
        )
    else:
        reason = f"HTTP {status}" if status else str(error).partition("\n")[0].rstrip(".")
        message = (
            f"{repo} is not a local path and could not be fetched from {constants.ENDPOINT} "
            f"({reason or type(error).__name__}). Check the network and the disk, and try again."
        )
    return CheckpointError(message)
