"""The models in huggingface_hub's cache, which other programs share."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from copy import copy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from huggingface_hub import (
    CachedFileInfo,
    CachedRepoInfo,
    CachedRevisionInfo,
    HFCacheInfo,
    constants,
    scan_cache_dir,
)

from halfbyte.checkpoint.containers.gguf_parts import gguf_part_names
from halfbyte.checkpoint.discovery import gguf_models, is_complete
from halfbyte.checkpoint.files import Folder
from halfbyte.checkpoint.hub import repository_folder
from halfbyte.checkpoint.locate import HubName, parse_hub_name
from halfbyte.errors import CheckpointError

_GGUF_TYPE = re.compile(r"(?i)(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|(?:MX|NV)FP4\w*)")


@dataclass(frozen=True)
class CachedModel:
    """One GGUF model of a repository, or all of its other files, in every cached revision.

    Attributes:
        name: What the commands take for it.
        gguf: The path of a GGUF model's first file in the repository.
        is_whole: Whether some revision has all its weights.
    """

    name: str
    repo: str
    gguf: str | None
    files: frozenset[CachedFileInfo]
    is_whole: bool

    @property
    def size(self) -> int:
        return _size(self.files)

    @property
    def modified(self) -> float:
        return max((file.blob_last_modified for file in self.files), default=0.0)


@dataclass(frozen=True)
class Removal:
    """What one name stands for: these files, or with none the whole repository."""

    name: str
    repo: str
    files: frozenset[CachedFileInfo] = frozenset()


def cached_models() -> list[CachedModel]:
    return sorted(
        (model for repo in _repositories().values() for model in _models_in(repo)),
        key=lambda model: model.name.lower(),
    )


def damaged_repositories() -> list[str]:
    """Returns the ids of the cached repositories that huggingface_hub cannot make sense of."""
    folders = (each for each in Path(constants.HF_HUB_CACHE).glob("models--*") if each.is_dir())
    ids = {each.name.removeprefix("models--").replace("--", "/") for each in folders}
    return sorted(ids - _repositories().keys())


def plan_removal(name: str, revision: str | None) -> Removal:
    """Finds what a name stands for, or raises. Nothing is guessed, since files will be deleted."""
    repos, models = _repositories(), cached_models()
    known = {*repos, *damaged_repositories()}
    parsed = parse_hub_name(name) or HubName(name)
    repo, revision = parsed.repo, revision or parsed.revision
    if parsed.choice:
        spelled = f"{repo}:{parsed.choice}".lower()
        found = [
            model.files
            for model in models
            if model.repo == repo and model.gguf
            if spelled in (model.name.lower(), f"{repo}:{model.gguf}".lower())
        ]
    else:
        # Elsewhere a tag like :latest, or a page of the repository, stands for its default model.
        is_bare = name.rstrip("/").removesuffix(f"@{revision}").endswith(repo)
        found = [frozenset()] if repo in known and is_bare else []
    if len(found) != 1:
        names = {*known, *(model.name for model in models)}
        close = sorted(x for x in names if x.partition(":")[0].lower() == repo.lower())
        close = close or get_close_matches(name, names, 1, 0.8)
        raise CheckpointError(
            f"{name} is not in the hub's cache, from which alone models are removed; "
            + (f"did you mean {' or '.join(close)}?" if close else "see `halfbyte list`.")
        )
    if not revision:
        within = [model.name for model in models if model.repo == repo and model.gguf]
        told = f"{name}, with {' and '.join(within)}" if within and not found[0] else name
        return Removal(told, repo, found[0])
    held = repos[repo].revisions if repo in repos else ()
    files = frozenset(
        file
        for each in held
        if revision == each.commit_hash or revision in each.refs
        for file in (each.files & found[0] if found[0] else each.files)
    )
    if not files:
        raise CheckpointError(f"The cache has no revision {revision} of {name}; check its name.")
    return Removal(f"revision {revision} of {name}", repo, files)


def remove(removal: Removal) -> Iterator[tuple[Path, int]]:
    """Deletes, and yields each path that is gone with the size of what went with it."""
    folder, cache = repository_folder(removal.repo), _scan()
    repo = _repositories().get(removal.repo)
    # An empty plan, since the library's own find a commit in any repository, and forks share them.
    plan = cache.delete_revisions()
    held = {file for each in (repo.revisions if repo else ()) for file in each.files}
    kept = held - removal.files
    if removal.files and (kept or any(folder.glob("blobs/*.incomplete"))):
        assert repo is not None
        blobs = {file.blob_path for file in removal.files} - {file.blob_path for file in kept}
        blobs = {blob for blob in blobs if blob.is_relative_to(repo.repo_path.resolve())}
        for file in sorted(removal.files & held, key=lambda file: file.file_path):
            file.file_path.unlink()
            yield file.file_path, file.size_on_disk * (file.blob_path in blobs)
        emptied = [each for each in repo.revisions if each.files and each.files <= removal.files]
        replace(
            plan,
            blobs=frozenset(blob for blob in blobs if blob.exists()),
            snapshots=frozenset(each.snapshot_path for each in emptied),
            refs=frozenset(repo.repo_path / "refs" / ref for each in emptied for ref in each.refs),
        ).execute()
        left = [blob for blob in blobs if blob.exists()]
    elif folder.exists():
        size = sum(blob.stat().st_size for blob in folder.glob("blobs/*") if blob.exists())
        replace(plan, repos=frozenset({folder})).execute()
        if not (left := [folder] * folder.exists()):
            yield folder, max(size, _size(held))
    else:  # an earlier name took it all
        return
    if left:
        raise CheckpointError(f"{left[0]} could not be removed. Check its permissions.")


def _scan() -> HFCacheInfo:
    return scan_cache_dir(constants.HF_HUB_CACHE)


def _repositories() -> dict[str, CachedRepoInfo]:
    repos = _scan().repos if Path(constants.HF_HUB_CACHE).is_dir() else ()
    return {repo.repo_id: repo for repo in repos if repo.repo_type == "model"}


def _models_in(repo: CachedRepoInfo) -> Iterator[CachedModel]:
    folders = {revision: Folder(revision.snapshot_path) for revision in repo.revisions}
    ggufs = {gguf_part_names(name)[0] for each in folders.values() for name in gguf_models(each)}
    types = {name: "".join(_GGUF_TYPE.findall(name)[-1:]) for name in ggufs}
    counts = Counter(map(str.lower, types.values()))
    rest = {file for revision in repo.revisions for file in revision.files}
    for gguf, kind in types.items():
        parts = gguf_part_names(gguf)
        files = frozenset(file for each in repo.revisions for file in _named(each, parts))
        rest -= files
        name = f"{repo.repo_id}:{kind if kind and counts[kind.lower()] == 1 else gguf}"
        is_whole = any(each.names.issuperset(parts) for each in folders.values())
        yield CachedModel(name, repo.repo_id, gguf, files, is_whole)
    is_whole = any(map(_has_other_weights, folders.values()))
    if is_whole or not ggufs:
        yield CachedModel(repo.repo_id, repo.repo_id, None, frozenset(rest), is_whole)


def _has_other_weights(folder: Folder) -> bool:
    others = copy(folder)
    others.names = frozenset(name for name in folder.names if ".gguf" not in name.lower())
    return is_complete(others, None)


def _named(revision: CachedRevisionInfo, names: Collection[str]) -> list[CachedFileInfo]:
    paths = {revision.snapshot_path / name for name in names}
    return [file for file in revision.files if file.file_path in paths]


def _size(files: Collection[CachedFileInfo]) -> int:
    return sum({file.blob_path: file.size_on_disk for file in files}.values())
