"""Where a container's bytes come from: a local file, or anything that can serve a range."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
from numpy.typing import NDArray

from halfbyte.errors import CheckpointError

# A mapping holds a file descriptor, so small tensors, which callers may keep, are copied instead.
_SMALLEST_MAPPING = 1 << 17


class ByteSource(Protocol):
    """A file to read ranges of, which must lie within `size`. A failure is a `CheckpointError`."""

    name: str  # as messages name it; it ends with the file's own name
    size: int

    @property
    def is_local(self) -> bool:
        """Whether reading it costs no request."""

    def read(self, offset: int, length: int) -> bytes:
        """Returns exactly `length` bytes."""

    def map(self, offset: int, length: int) -> NDArray[np.uint8]:
        """The same as a read-only array, which holds memory only for as long as it lives."""


class FileSource:
    """A local file. It is open only while it is being read."""

    is_local = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        with self._open() as file:
            self.size = os.fstat(file.fileno()).st_size

    def read(self, offset: int, length: int) -> bytes:
        with self._open(needed=offset + length) as file:
            file.seek(offset)
            return file.read(length)

    def map(self, offset: int, length: int) -> NDArray[np.uint8]:
        if length < _SMALLEST_MAPPING:
            return np.frombuffer(self.read(offset, length), np.uint8)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        with self._open(needed=offset + length) as file:
            mapping = mmap.mmap(
                file.fileno(), lead + length, offset=offset - lead, access=mmap.ACCESS_READ
            )
        return np.frombuffer(mapping, np.uint8, offset=lead)

    @contextmanager
    def _open(self, needed: int = 0) -> Iterator[BinaryIO]:
        try:
            # Opening a pipe would block. Reads skip the check, as there are thousands of them.
            if not needed and self.path.exists() and not self.path.is_file():
                raise CheckpointError(f"{self.name} is not a regular file. Download it again.")
            with self.path.open("rb") as file:
                if os.fstat(file.fileno()).st_size < needed:
                    raise CheckpointError(
                        f"{self.name} became shorter while it was being loaded. "
                        "Wait for whatever is writing it, then try again."
                    )
                yield file
        except OSError as error:
            raise CheckpointError(
                f"{self.name} cannot be read: {error.strerror}. Check its path and permissions."
            ) from error
