"""Gets the bytes that an image's URL names, as far as the policy allows."""

import binascii
import os
import re
import stat
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote_to_bytes

from halfbyte.images.parts import ImageError
from halfbyte.images.policy import MediaPolicy

Source = str | bytes | Path
"""A text may be a stranger's, so the policy governs it. Only the program can make a `Path`."""

_SCHEME = re.compile(r"(data|file|https?):|[a-z][a-z0-9+.-]{0,30}://", re.ASCII | re.IGNORECASE)
_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)
_LONGEST_PATH = 1024  # a longer text is likely an image in bare base64
_PIECE = re.compile(r".{1,4096}[^%]{0,2}", re.DOTALL)  # never ends inside an escape
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Sources:
    """Fetches the images of one prompt, which share a budget of bytes and of time."""

    def __init__(self, policy: MediaPolicy) -> None:
        self._policy = policy
        self._bytes_left = policy.max_total_bytes
        self._seconds_left = policy.fetch_seconds

    def read(self, source: Source) -> bytes:
        policy = self._policy
        enough = min(policy.max_bytes, self._bytes_left) + 1  # to know that it is too much
        if isinstance(source, Path):
            data = _read_own_file(str(source), enough)
        else:
            data = source if isinstance(source, bytes) else self._follow(source, enough)
        if len(data) > policy.max_bytes:
            raise ImageError(
                f"is over the limit of {policy.max_bytes:,} bytes for an image; scale it down."
            )
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise ImageError(
                f"takes the prompt's images over their limit of {policy.max_total_bytes:,} bytes "
                "in all; send fewer or smaller ones."
            )
        return data

    def _follow(self, url: str, most: int) -> bytes:
        found = _SCHEME.match(url)
        match found[0].lower() if found else None:
            case "data:":
                return _from_data_url(url, most)
            case "http:" | "https:":
                return self._download(url, most)
            case "file:" if self._policy.any_file:
                return _read_own_file(_path_of(url), most)
            case "file:":
                return _read_under(self._policy.folder, _path_of(url), most)
            case None if self._policy.any_file:
                return _read_own_file(url, most)
            case None if 0 < len(url) < _LONGEST_PATH:
                return _read_under(self._policy.folder, url, most)
        raise ImageError("has no data:, http:, https: or file: URL; send data:image/png;base64,...")

    def _download(self, url: str, most: int) -> bytes:
        from halfbyte.images.download import download

        deadline = time.monotonic() + self._seconds_left
        data = download(url, self._policy, most, deadline)
        self._seconds_left = deadline - time.monotonic()
        return data


def _from_data_url(url: str, most: int) -> bytes:
    """Decodes a data URL, or at least `most` bytes. Its declared type, often wrong, is unused."""
    head, _, payload = url.partition(",")
    try:
        # In pieces, since millions of escapes at once would take hundreds of megabytes.
        data = b"".join(unquote_to_bytes(piece[0]) for piece in _PIECE.finditer(payload))
        if "base64" not in map(str.strip, head.lower().split(";")):
            return data
        digits = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")[: (most // 3 + 1) * 4]
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise ImageError("has a data URL that is not valid base64; encode it again.") from None


def _path_of(url: str) -> str:
    if not (match := _FILE_URL.fullmatch(url)):
        raise ImageError("must name its file by an absolute path, as in file:///folder/a.png.")
    return os.fsdecode(unquote_to_bytes(match[1].encode(errors="surrogatepass")))


def _read_own_file(path: str, most: int) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(most)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ImageError(f"names {path[:200]!r}, which can't be read: {reason}.") from None


def _read_under(folder: Path | None, path: str, most: int) -> bytes:
    if folder is None:
        raise ImageError(
            "names a local file, and none may be opened; send data:image/png;base64,..., or allow "
            "a folder with --allowed-local-media-path. In Python, pass a pathlib.Path or set "
            "allowed_local_media_path."
        )
    try:
        with ExitStack() as opened:
            descriptor = _open_under(folder, path, opened)
            with os.fdopen(descriptor, "rb", closefd=False) as file:
                return file.read(most)
    except (OSError, ValueError, RuntimeError):  # one answer, which tells nothing of what exists
        raise ImageError(
            "is not a readable file under --allowed-local-media-path (allowed_local_media_path in "
            "Python); move it there, or send a data URL."
        ) from None


def _open_under(folder: Path, path: str, opened: ExitStack) -> int:
    """Raises ValueError for a path that leads outside, or to anything but a regular file."""
    root, named = folder.resolve(), Path(os.path.normpath(Path(path).absolute()))
    # Judged as text first, so that links outside the folder have no say in the answer.
    spelling = root if named.is_relative_to(root) else os.path.normpath(folder.absolute())
    real = (root / named.relative_to(spelling)).resolve()
    *folders, name = real.relative_to(root).parts

    def step(to: str | Path, flags: int, parent: int | None) -> int:
        # A link that is put in the way after `resolve` is not followed.
        descriptor = os.open(to, os.O_RDONLY | os.O_NOFOLLOW | flags, dir_fd=parent)
        opened.callback(os.close, descriptor)
        return descriptor

    parent = step(root, os.O_DIRECTORY, None)
    for each in folders:
        parent = step(each, os.O_DIRECTORY, parent)
    file = step(name, os.O_NONBLOCK | os.O_NOCTTY, parent)  # a pipe would wait for its writer
    if not stat.S_ISREG(os.fstat(file).st_mode):
        raise ValueError(path)
    return file
