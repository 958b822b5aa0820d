"""Tells a path from a hub id."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from halfbyte.checkpoint.files import Files, Folder
from halfbyte.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".pt", ".pth", ".bin", ".json")


@dataclass(frozen=True)
class Location:
    files: Files
    choice: str | None = None  # one of the files by name, or a GGUF type such as Q4_K_M


def locate(model: str, revision: str | None, notes: list[str]) -> Location:
    """Finds a folder, a file or `owner/repo`. A folder or a repo may end in `:choice`."""
    base, colon, choice = model.rpartition(":")
    if not colon or existing(model):
        base, choice = model, ""
    if path := existing(base):
        if revision:
            notes.append(f"Revision {revision} is ignored, since {base} is a local path.")
        if path.is_dir():
            return Location(Folder(path), choice or None)
        return Location(Folder(path.parent), None if path.suffix == ".json" else path.name)
    if _HUB_ID.fullmatch(base) and not base.endswith(_FILE_SUFFIXES):
        from halfbyte.checkpoint.hub import open_repository  # slow to import

        return Location(open_repository(base, revision or "main", notes), choice or None)
    raise CheckpointError(
        f"{model or 'An empty path'} does not exist. "
        "Give a folder, a weight file, or a hub id such as owner/repo or owner/repo:Q4_K_M."
    )


def existing(name: str | Path) -> Path | None:
    """Returns the path if it exists. It never raises for an unknown user or a forbidden folder."""
    expanded = os.path.expanduser(name)  # noqa: PTH111
    return Path(expanded) if os.path.lexists(expanded) else None
