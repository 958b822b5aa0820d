"""The answers that are finished, kept beside the output so that a stopped run can go on.

Version 2 is ASCII text. The first line is a JSON object, which every version will begin alike:

    {"format": "halfbyte-batch-resume", "version": 2, "context": 4096, "run": {...}}

`run` holds whatever decides the answers, by name. Each later line is one answer, in the order of
finishing: the CRC-32 of a JSON object in eight hex digits, a space, and that object.

    b3b4499a {"line": 2, "output": "Paris.\\n", "error": null, "score": -0.02, "tokens": 3}

`output` is the text that the output gains or, if `run` has a table's format, the row's new cells as
a JSON object. Version 1 had no tables, and is otherwise read and added to in the same way.

Lines are only ever appended. One that is torn or damaged is passed over, and computed again.
"""

import errno
import fcntl
import json
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from halfbyte.batch.order import ReorderBuffer
from halfbyte.batch.values import BatchError, LineResult

logger = logging.getLogger(__name__)

VERSION = 2
SUFFIX = ".halfbyte-resume"

_MAGIC = b'{"format": "halfbyte-batch-resume", '
_SYNC_SECONDS = 5.0  # the most work that a power cut can cost


class Header(NamedTuple):
    context: int  # the longest sequence, which free memory may have decided
    run: dict[str, Any]


class Journal:
    """The resume file of one output. It is locked while open, to keep a second run out."""

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(output.name + SUFFIX)
        self._descriptor = _open_locked(self.path, output)
        self._synced_at = time.monotonic()
        self._passed_over: dict[int, int] = {}  # the offsets of answers to redo, by line
        if not _MAGIC.startswith(os.pread(self._descriptor, len(_MAGIC), 0)):
            os.close(self._descriptor)
            raise BatchError(
                f"{self.path} is where this run would keep its answers, but it holds something "
                "else. Move it away, or give another --output."
            )

    def header(self) -> Header | None:
        """Returns the stored header, or None if the file holds no answer."""
        lines = self._lines()
        _, first = next(lines, (0, b""))
        if not first:
            return None
        try:
            fields = json.loads(first)
            if fields["version"] > VERSION:
                raise BatchError(
                    f"{self.path} was written by a newer halfbyte (format {fields['version']}; "
                    f"this one reads {VERSION}). Upgrade to finish that run, or delete that file "
                    "to start again."
                )
            header = Header(int(fields["context"]), dict(fields["run"]))
        except (ValueError, KeyError, TypeError):
            raise BatchError(
                f"The first line of {self.path} is damaged, so nothing says which run its answers "
                "belong to. Delete it to start again."
            ) from None
        return header if next(lines, None) else None

    def begin(self, header: Header) -> None:
        """Discards whatever was there."""
        fields = json.dumps({"version": VERSION, **header._asdict()})
        self._truncate(0)
        self._write(_MAGIC + fields[1:].encode() + b"\n")

    def recover(
        self, needs_redoing: Callable[[LineResult], bool] = lambda _: False
    ) -> Iterator[LineResult]:
        """Yields every whole answer, and then cuts off a torn one so that more can be added.

        A line's first answer is passed over if it `needs_redoing`. Its second is the redone one.
        """
        end = 0
        for offset, line in self._lines():
            end = offset + len(line)
            if offset and (answer := _parse(line)):
                if answer.line not in self._passed_over and needs_redoing(answer):
                    self._passed_over[answer.line] = offset
                else:
                    yield answer
        self._truncate(end)

    def add(self, answer: LineResult) -> None:
        fields = json.dumps(answer._asdict()).encode()
        self._write(b"%08x %b\n" % (zlib.crc32(fields), fields))

    def in_order(self) -> Iterator[LineResult]:
        """Yields the answers from line 1 on, up to the first that is missing."""
        places = ReorderBuffer[tuple[int, int]]()
        for offset, line in self._lines():
            if offset and (answer := _parse(line)) and self._passed_over.get(answer.line) != offset:
                for start, size in places.put(answer.line, (offset, len(line))):
                    due = answer if start == offset else _parse(self._read(start, size))
                    if due is None:
                        return
                    yield due

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def close(self) -> None:
        """Leaves the file only if there is something in it to come back to."""
        if not os.fstat(self._descriptor).st_size:
            self.remove()
        os.close(self._descriptor)

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Yields each line that has its line feed, with its offset."""
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            offset = file.seek(0)
            for line in file:
                if line.endswith(b"\n"):
                    yield offset, line
                offset += len(line)

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def _truncate(self, size: int) -> None:
        try:
            os.ftruncate(self._descriptor, size)
        except OSError as error:
            raise cannot_write(self.path, error) from None

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                os.fsync(self._descriptor)
                self._synced_at = time.monotonic()
        except OSError as error:
            raise cannot_write(self.path, error) from None


def cannot_write(path: Path, error: OSError) -> BatchError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return BatchError(
        f"Cannot write {path}: {error.strerror}. "
        f"{'Make room on the disk' if full else 'Put that right'}, and run the same command again."
    )


def _parse(line: bytes) -> LineResult | None:
    checksum, _, fields = line.rstrip(b"\n").partition(b" ")
    return LineResult(**json.loads(fields)) if checksum == b"%08x" % zlib.crc32(fields) else None


def _open_locked(path: Path, output: Path) -> int:
    mode = output.stat().st_mode & 0o666 | 0o600 if output.exists() else 0o666  # as private as it
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, mode)
        except OSError as error:
            raise cannot_write(path, error) from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise BatchError(
                f"Another run is writing {output}. Wait for it to end, or give another --output."
            ) from None
        except OSError:
            logger.warning("%s cannot be locked; start no second run on %s.", path, output)
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)  # a run that ended just now removed it
