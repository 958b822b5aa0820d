"""Where answers go: a file that appears whole or not at all, or a stream."""

import codecs
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

from halfbyte.batch.journal import SUFFIX, cannot_write
from halfbyte.batch.order import ReorderBuffer
from halfbyte.batch.values import BatchError, LineResult

# These name a descriptor. Replacing the file behind one would cut off whoever opened it.
_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/[^/]+/fd/\d+")
_SNIFFED_BYTES = 1 << 16

Write = Callable[[BinaryIO, Iterable[LineResult]], None]


def resolve_file(output: str) -> Path | None:
    """Returns the file to replace, behind any links, or None for a pipe, a device or stdout."""
    path = Path(output).expanduser()
    if output == "-" or _DESCRIPTOR.fullmatch(str(path.absolute())):
        return None
    if path.is_dir() or output.endswith("/"):
        raise BatchError(f"--output {output} is a folder; give the name of a file.")
    if path.exists() and not path.is_file():
        return None
    path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise BatchError(f"--output {output} is in {path.parent}, which does not exist; make it.")
    if path.exists() and not os.access(path, os.W_OK):
        raise BatchError(f"--output {output} is read-only; give another file.")
    return path


def is_standard_output(output: str) -> bool:
    return output in ("-", "/dev/stdout", "/dev/fd/1")


def refuse_overwriting(
    output: str, log_file: Path | None, inputs: Mapping[str, Path | int]
) -> None:
    """Raises if the output or the log is one of `inputs`: paths or descriptors, by their names."""
    written: list[str | Path | int] = [1 if output == "-" else Path(output).expanduser()]
    if file := resolve_file(output):
        written += [file.with_name(file.name + SUFFIX), _draft(file)]
    targets = set(map(_identify, written)) - {None}
    for name, read in inputs.items():
        if _identify(read) in targets:
            raise BatchError(
                f"The output and {name} are the same file, which writing would destroy. "
                "Give another --output."
            )
    if log_file and _is_among(log_file, [*written, *inputs.values()]):
        raise BatchError(f"log_file {log_file} is also read or written by the run; give another.")


def refuse_binary(file: Path, *, parquet: bool = False) -> None:
    """Raises for a file that cannot hold earlier answers, such as an image that a line names."""
    if _is_binary(file, parquet):
        raise BatchError(
            f"{file} is not text, so it holds no earlier answers, and writing would destroy it. "
            "Give another file."
        )


def has_contents(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


def unused_name_beside(file: Path) -> Path:
    """Returns a name like out.partial.txt or out.partial-2.txt that no file has."""
    marks = chain(["partial"], (f"partial-{number}" for number in count(2)))
    names = (file.with_name(f"{file.stem}.{mark}{file.suffix}") for mark in marks)
    return next(name for name in names if not os.path.lexists(name))


def write_lines(out: BinaryIO, answers: Iterable[LineResult]) -> None:
    out.writelines(encode(answer.output) for answer in answers)


def publish(
    file: Path,
    answers: Iterable[LineResult],
    expected: int,
    output: Path,
    write: Write = write_lines,
) -> None:
    """Replaces `file` in one step, once all of it is on the disk. It is as private as `output`."""
    draft = _draft(output)
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as out:
            with suppress(OSError):
                shutil.copymode(output, draft)
            write(out, _all_of(answers, expected))
            out.flush()
            os.fsync(out.fileno())
        draft.replace(file)
        _sync_folder(file.parent)  # or a power cut could undo this, but not the journal's removal
    except OSError as error:
        raise cannot_write(file, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _all_of(answers: Iterable[LineResult], expected: int) -> Iterator[LineResult]:
    written = 0
    for answer in answers:
        written += 1
        yield answer
    if written != expected:
        raise BatchError(
            f"The saved answer to line {written + 1} is damaged. Run the same command again."
        )


class StreamWriter:
    """Writes each answer as soon as those before it are written."""

    def __init__(self, output: str) -> None:
        self._name = "standard output" if output == "-" else output
        self._order = ReorderBuffer[str]()
        try:
            if is_standard_output(output):
                self._descriptor = os.dup(1)
            else:
                self._descriptor = os.open(Path(output).expanduser(), os.O_WRONLY | os.O_APPEND)
        except OSError as error:
            raise BatchError(f"Cannot write to {self._name}: {error.strerror}.") from None

    @property
    def is_terminal(self) -> bool:
        return os.isatty(self._descriptor)

    def add(self, answer: LineResult) -> None:
        self.write("".join(self._order.put(answer.line, answer.output)))

    def write(self, text: str) -> None:
        data = encode(text)
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except BrokenPipeError:
            raise
        except OSError as error:
            raise BatchError(
                f"Cannot write to {self._name}: {error.strerror}. Give --output a file, and a run "
                "that stops can be resumed."
            ) from None

    def close(self) -> None:
        os.close(self._descriptor)


def encode(output: str) -> bytes:
    """Encodes as UTF-8. A lone surrogate, which only a JSON string can hold, becomes an escape."""
    return output.encode(errors="backslashreplace")


def _draft(file: Path) -> Path:
    return file.with_name(f".{file.name}.halfbyte-draft")


def _identify(file: str | Path | int) -> tuple[int, int] | None:
    """Returns a regular file's device and inode. Other files have no contents to lose."""
    try:
        status = os.stat(file)  # noqa: PTH116  (it may be a descriptor)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _is_among(path: Path, others: Iterable[str | Path | int]) -> bool:
    """Says whether a file, which need not exist yet, is one of the others under any name."""
    if path.exists():
        return _identify(path) in set(map(_identify, others)) - {None}
    return any(not isinstance(x, int) and Path(x).resolve() == path.resolve() for x in others)


def _is_binary(file: Path, parquet: bool) -> bool:
    if not file.is_file():
        return False
    try:
        with file.open("rb") as opened:
            head = opened.read(_SNIFFED_BYTES)
        if parquet and head.startswith(b"PAR1"):
            return False
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return b"\0" in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    except OSError:
        return False
    return False


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
