"""The input, as numbered lines. Only a line feed ends one."""

import codecs
import io
import itertools
import os
import queue
import re
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from halfbyte.batch.values import BatchError, Line

LONGEST_LINE = 64 << 20  # characters; room for several images

_MARKS = {  # UTF-32's first, since UTF-16's begins one of them
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNPACK = "Pipe it in unpacked: {} FILE | halfbyte batch MODEL --src -"
_EXPORT = "Save the prompts as CSV, Parquet, JSON Lines or plain text."
_NOT_TEXT = {  # how a file begins, what it then is, and the remedy
    rb"\x1f\x8b\x08": ("is compressed with gzip", _UNPACK.format("zcat")),
    rb"\x28\xb5\x2f\xfd": ("is compressed with zstd", _UNPACK.format("zstdcat")),
    rb"BZh\d1AY&SY": ("is compressed with bzip2", _UNPACK.format("bzcat")),
    rb"\xfd7zXZ\0": ("is compressed with xz", _UNPACK.format("xzcat")),
    rb"PK\x03\x04": ("is a zip archive, as Excel and Word files are too", _EXPORT),
    rb"\xd0\xcf\x11\xe0": ("is an Excel or Word file", _EXPORT),
    rb"(?s).{257}ustar(\0|  \0)": ("is a tar archive", "Unpack it."),
    rb"PAR1\x15": ("is a Parquet file", "Leave out --format."),
    rb"ARROW1\0|\xff{4}": ("is an Arrow file", _EXPORT),
    rb"SQLite format 3\0": ("is an SQLite database", _EXPORT),
    rb"%PDF-\d": ("is a PDF document", _EXPORT),
    rb"version https://git-lfs": ("is a Git LFS pointer", "Fetch the file with git lfs pull."),
}
UNDECODABLE = "\udfff"  # a lone surrogate, which no valid text decodes to
_OPENING_LINES = 20
_READ_AHEAD_LINES = 64
_CHUNK_BYTES = 1 << 16

codecs.register_error("halfbyte.mark", lambda error: (UNDECODABLE, error.end))


def open_input(path: str) -> io.BufferedReader:
    """Opens a file, or standard input for `-`."""
    try:
        # Not sys.stdin, whose lock a blocked reader would hold while the interpreter exits.
        return os.fdopen(os.dup(0), "rb") if path == "-" else Path(path).expanduser().open("rb")
    except OSError as error:
        raise BatchError(f"Cannot read --src {path}: {error.strerror}.") from None


def is_regular(file: io.BufferedReader) -> bool:
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)


def spool(file: io.BufferedReader, folder: Path | None) -> io.BufferedReader:
    """Returns a nameless copy of a pipe. It is best in `folder`, as /tmp may be held in memory."""
    folder = folder or Path(tempfile.gettempdir())
    try:
        with file, tempfile.TemporaryFile(dir=folder) as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            return os.fdopen(os.dup(copy.fileno()), "rb")
    except OSError as error:
        raise BatchError(
            f"Cannot keep a copy of the input in {folder}: {error.strerror}. Make room there, or "
            "give --src a file."
        ) from None


class FileInput:
    """A file that is read through once beforehand, so that a fault in it costs no computing."""

    total: int | None

    def __init__(self, file: io.BufferedReader, name: str, encoding: str | None) -> None:
        self._file, self._name, self._encoding = file, name, encoding
        self._start = file.tell()
        self._state = self._stat()
        self.opening: list[str] = []  # the first lines that are not blank, cut short
        self.is_blank = True
        count, digest = 0, xxhash.xxh3_128()
        for count, text, fault in self.lines():
            if count == 1 and "\r" in text:
                self._refuse_old_line_ends()
            digest.update(f"{fault or ''}\0{text}\n".encode(errors="surrogatepass"))
            self.is_blank &= not (text or fault)
            if text and len(self.opening) < _OPENING_LINES:
                self.opening.append(text[:_CHUNK_BYTES])
        self.total = count
        self.digest = digest.hexdigest()  # of the lines, so the same however they are saved

    def lines(self) -> Iterator[Line]:
        for line in self._read():
            self.check_unchanged()
            yield line
        self.check_unchanged()

    def _read(self) -> Iterator[Line]:
        self._file.seek(self._start)
        return _decode(self._file, self._name, self._encoding)

    def ready(self) -> bool:
        return True

    def _stat(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._stat() != self._state:
            raise BatchError(
                f"{self._name} was changed while it was being read. Wait for whatever is writing "
                "it, and run the command again."
            )

    def _refuse_old_line_ends(self) -> None:
        offset = self._start
        while chunk := os.pread(self._file.fileno(), _CHUNK_BYTES, offset):
            if b"\n" in chunk:
                return
            offset += len(chunk)
        raise BatchError(
            f"{self._name} has carriage returns and no line feed, so it would be one prompt. "
            "Save it with Unix or Windows line ends."
        )


class StreamInput:
    """A pipe or a terminal, read by a thread so that a slow writer holds up no answer."""

    total: int | None = None

    def __init__(self, file: io.BufferedReader, name: str, encoding: str | None) -> None:
        lines = _decode(file, name, encoding)
        self._blanks, self._first = 0, list[Line]()
        for line in lines:
            if line.text or line.fault:
                self._first.append(line)
                break
            self._blanks += 1
        self.opening = [line.text for line in self._first if line.text]
        self._queue: queue.Queue[Line | Exception | None] = queue.Queue(_READ_AHEAD_LINES)
        threading.Thread(target=self._read, args=(lines,), daemon=True).start()

    def lines(self) -> Iterator[Line]:
        while (item := self._queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    def ready(self) -> bool:
        """Says whether the next line, or the end, can be had without waiting."""
        return not self._queue.empty()

    def _read(self, rest: Iterator[Line]) -> None:
        blanks = (Line(index + 1, "") for index in range(self._blanks))
        try:
            for line in itertools.chain(blanks, self._first, rest):
                self._queue.put(line)
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)


Input = FileInput | StreamInput


@contextmanager
def decoding(
    file: io.BufferedReader, name: str, given: str | None, *, newline: str
) -> Iterator[tuple[io.TextIOWrapper, str | None]]:
    """Gives the text, in the encoding of a byte order mark, or else `given`, or else UTF-8.

    That encoding comes with it, or None if nothing has settled it.
    """
    head = file.peek(4)
    for beginning, (kind, remedy) in _NOT_TEXT.items():
        if re.match(beginning, head):
            raise BatchError(f"{name} {kind}. {remedy}")
    encoding = next((code for mark, code in _MARKS.items() if head.startswith(mark)), given)
    if encoding is None and b"\0" in head[:_CHUNK_BYTES]:
        raise _ambiguous(name, "holds NUL characters", "utf-16-le, utf-16-be or utf-8")
    reader = io.TextIOWrapper(file, encoding or "utf-8", "halfbyte.mark", newline=newline)
    try:
        yield reader, encoding
    except UnicodeError:  # only a decoder that needs a mark raises one
        raise _ambiguous(name, "has no byte order mark", f"{given}-le or {given}-be") from None
    finally:
        if not file.closed:
            reader.detach()


def _decode(file: io.BufferedReader, name: str, given: str | None) -> Iterator[Line]:
    with decoding(file, name, given, newline="\n") as (reader, encoding):
        for number in itertools.count(1):
            if not (text := reader.readline(LONGEST_LINE)):
                return
            if len(text) == LONGEST_LINE:
                while text and not text.endswith("\n"):
                    text = reader.readline(LONGEST_LINE)
                yield Line(number, "", f"The line has over {LONGEST_LINE:,} characters.")
            elif UNDECODABLE not in text:
                # Files that were joined have marks in the middle.
                yield Line(number, text.removeprefix("\ufeff").strip())
            elif encoding:
                yield Line(number, "", f"The line is not valid {encoding}.")
            else:
                raise not_utf_8(name, number)


def not_utf_8(name: str, line_number: int) -> BatchError:
    return _ambiguous(name, f"is not UTF-8 in line {line_number}", "cp1252 or shift_jis")


def _ambiguous(name: str, found: str, examples: str) -> BatchError:
    return BatchError(
        f"{name} {found}, so its encoding is ambiguous. Save it as UTF-8, or give --encoding, "
        f"such as {examples}."
    )
