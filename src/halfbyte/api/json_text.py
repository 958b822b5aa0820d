"""Writes JSON in pieces, so that a large reply is never in memory whole and stalls no other.

The encoder keeps the interpreter's lock for as long as one call lasts. So a long array is given as
an iterator, whose items are made and encoded a few at a time.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

# ASCII only: some clients take a raw U+2028 for the end of an event's line.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode

_MOST_ITEMS_AT_ONCE = 256
_PIECE_CHARACTERS = 2**18


@dataclass(frozen=True)
class Encoded:
    """A value that a reply holds several times, and that is encoded only once."""

    pieces: tuple[str, ...]

    @classmethod
    def of(cls, value: object) -> Self:
        return cls(tuple(json_pieces(value)))


def json_text(value: object) -> str:
    """Returns all that `json_pieces` yields."""
    return _if_plain(value) or "".join(json_pieces(value))


def json_pieces(value: object) -> Iterator[str]:
    """Yields the JSON text of a value that may hold iterators and `Encoded` values."""
    gathered, size = [], 0
    for fragment in _fragments(value):
        gathered.append(fragment)
        if (size := size + len(fragment)) >= _PIECE_CHARACTERS:
            yield "".join(gathered)
            gathered, size = [], 0
    if gathered:
        yield "".join(gathered)


def _fragments(value: Any) -> Iterator[str]:
    if isinstance(value, Encoded):
        yield from value.pieces
    elif text := _if_plain(value):
        yield text
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from _fragments(item)
        yield "}"
    else:
        yield from _array(iter(value))


def _array(items: Iterator[object]) -> Iterator[str]:
    separator, count = "", 1
    yield "["
    while some := list(islice(items, count)):
        text = _if_plain(some)
        for fragments in [[text[1:-1]]] if text else map(_fragments, some):
            yield separator
            yield from fragments
            separator = ","
        small = text is not None and len(text) < _PIECE_CHARACTERS
        count = min(2 * count, _MOST_ITEMS_AT_ONCE) if small else 1
    yield "]"


def _if_plain(value: object) -> str | None:
    """Returns a value's text, unless it holds an iterator or an `Encoded`."""
    try:
        return to_json(value)
    except TypeError:
        return None
