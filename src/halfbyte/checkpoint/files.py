"""The files of one checkpoint, in a folder or in a hub repository."""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Protocol

from halfbyte.checkpoint.containers.source import ByteSource, FileSource
from halfbyte.errors import CheckpointError

CONNECTIONS = 16
"""How many reads of remote files may be under way at once."""

_MOST_IN_SUBFOLDER = 2000  # one with more is a data set, and slow to list


class Files(Protocol):
    """A folder or a repository."""

    name: str  # as messages name it
    names: frozenset[str]  # relative paths with forward slashes; nothing else may be opened

    @property
    def commit(self) -> str | None: ...

    def describe(self, name: str) -> str:
        """One file, as messages name it."""

    def may_lack(self, name: str) -> bool:
        """Says whether this is a partial copy, whose original may have that file too."""

    def open(self, name: str) -> ByteSource:
        """Opens the file where it is now, without downloading it."""

    def fetch(self, name: str) -> FileSource:
        """Opens the file on this machine, downloading it if need be."""

    def leave(self, name: str) -> None:
        """A file that was opened turned out to be of no use, and is not to be downloaded."""

    def download(self) -> bool:
        """Fetches every file that has been opened. Returns whether any was not here yet."""


class Folder:
    """A local folder and its direct subfolders. Links are followed, never resolved."""

    def __init__(self, path: Path, name: str | None = None, commit: str | None = None) -> None:
        self.path = path
        self.name = name or str(path)
        self.commit = commit
        try:
            self.names = frozenset(self._list())
        except OSError as error:
            raise CheckpointError(
                f"{path} cannot be listed: {error.strerror}. Check its permissions."
            ) from error

    def describe(self, name: str) -> str:
        return str(self.path / name)

    def may_lack(self, name: str) -> bool:
        return False

    def fetch(self, name: str) -> FileSource:
        return FileSource(self.path / name)

    open = fetch

    def leave(self, name: str) -> None:
        """Does nothing, since a folder downloads no file."""

    def download(self) -> bool:
        return False

    def _list(self) -> Iterable[str]:
        for entry in self.path.iterdir():
            if not os.path.isdir(entry):  # noqa: PTH112  (Path's raises on a forbidden link)
                yield entry.name
            elif not entry.name.startswith("."):
                with suppress(OSError), os.scandir(entry) as inside:  # it may be lost+found
                    names = [inner.name for inner in islice(inside, _MOST_IN_SUBFOLDER)]
                    yield from (f"{entry.name}/{name}" for name in names)


class Part:
    """Some of another's files, by their names after a prefix."""

    def __init__(self, whole: Files, name: str, prefix: str, names: Iterable[str]) -> None:
        self._whole, self._prefix = whole, prefix
        self.name, self.names, self.commit = name, frozenset(names), whole.commit

    def describe(self, name: str) -> str:
        return self._whole.describe(self._prefix + name)

    def may_lack(self, name: str) -> bool:
        return False

    def open(self, name: str) -> ByteSource:
        return self._whole.open(self._prefix + name)

    def fetch(self, name: str) -> FileSource:
        return self._whole.fetch(self._prefix + name)

    def leave(self, name: str) -> None:
        self._whole.leave(self._prefix + name)

    def download(self) -> bool:
        return self._whole.download()


def subfolder(files: Files, name: str) -> Files:
    if isinstance(files, Folder):
        return Folder(files.path / name, commit=files.commit)
    inside = (each.partition("/")[2] for each in files.names if each.startswith(f"{name}/"))
    return Part(files, files.describe(name), f"{name}/", inside)


def listing(names: Iterable[str], most: int = 8) -> str:
    """Names for a message: "a, b, c and 5 more"."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest
