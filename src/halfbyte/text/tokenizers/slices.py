"""Encodes a long text a slice at a time, since tokenizers take over 100 bytes for each character.

Slices overlap. The next one begins at a place from which the tokenizer ends the overlap with the
same tokens as the last one did, and the two are joined among those tokens. So the ids are those of
the whole text, whatever splits and normalizes it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

Encode = Callable[[str], list[int]]

_SLICE_CHARACTERS = 2**16
_OVERLAP_CHARACTERS = 2**11
_LONGEST_TOKEN = 256  # in a run of one character, only one start in this many may be in step


class _Seam(NamedTuple):
    start: int  # of the next slice, in the text
    dropped_before: int  # tokens at the end of the last slice
    dropped_after: int  # tokens at the start of the next


class Slice(NamedTuple):
    """A stretch of a text, its ids, and those of them that belong to the whole text's."""

    start: int
    stop: int
    ids: list[int]
    kept: slice


def in_slices(encode: Encode, text: str) -> list[int]:
    """Returns `encode(text)`, without giving `encode` much of the text at once."""
    if len(text) <= _SLICE_CHARACTERS:
        return encode(text)
    ids: list[int] = []
    shared: dict[int, int] = {}  # an int takes four times the room of a reference to one
    for each in slices(encode, text):
        kept = each.ids[each.kept]
        ids += map(shared.setdefault, kept, kept)
    return ids


def slices(encode: Encode, text: str) -> Iterator[Slice]:
    start, dropped, length = 0, 0, _SLICE_CHARACTERS
    while (stop := start + length) < len(text):
        ids = encode(text[start:stop])
        if seam := _find_seam(encode, text, stop, ids):
            yield Slice(start, stop, ids, slice(dropped, -seam.dropped_before))
            start, dropped, length = seam.start, seam.dropped_after, _SLICE_CHARACTERS
        else:
            length *= 2
    yield Slice(start, len(text), encode(text[start:]), slice(dropped, None))


def _find_seam(encode: Encode, text: str, stop: int, ids: list[int]) -> _Seam | None:
    """Returns a way to go on from a slice that ends at `stop` with `ids`, if there is one."""
    latest = stop - _OVERLAP_CHARACTERS
    for start in range(latest, latest - _LONGEST_TOKEN, -1):
        overlap = encode(text[start:stop])
        if not (third := len(overlap) // 3):
            return None
        if overlap[third:] == ids[third - len(overlap) :]:
            settled = overlap[:-third]
            onward = encode(text[start : stop + _OVERLAP_CHARACTERS])
            return _Seam(start, third, len(settled)) if onward[: len(settled)] == settled else None
    return None
