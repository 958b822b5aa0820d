"""Measures JSON before it is parsed.

A parser holds the interpreter until it is done, and takes time and memory for each value that it
makes. Counting the values first costs little.
"""

from collections.abc import Iterable

import numpy as np

from halfbyte.errors import RequestError
from halfbyte.options import Limits

PIECE_BYTES = 2**18
"""As much as is measured at once, so that other work gets its turn."""

_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")] = 1
_STEP[list(b"]}")] = -1


class JsonMeter:
    """Measures a JSON text that comes in pieces, without parsing it.

    Attributes:
        depth: The deepest nesting so far.
        items: The arrays, objects and strings, keys included.
        commas: Those between values, which is about the number of values.
    """

    def __init__(self) -> None:
        self.depth = self.items = self.commas = 0
        self._level = 0
        self._in_string = False
        self._open_escape = b""

    def add(self, piece: bytes) -> None:
        text = (self._open_escape + piece).replace(b"\\\\", b"")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        marks = np.frombuffer(text.replace(b'\\"', b"").translate(None, _OTHER_BYTES), np.uint8)
        if not marks.size:
            return
        in_string = np.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
        self._in_string = bool(in_string[-1])
        outside = marks[~in_string]  # with each string's closing quote
        steps = _STEP[outside]
        self.depth = max(self.depth, self._level + int(steps.cumsum().max(initial=0)))
        self._level += int(steps.sum())
        self.items += int(np.count_nonzero((steps > 0) | (outside == ord('"'))))
        self.commas += int(np.count_nonzero(outside == ord(",")))

    def check(self, limits: Limits) -> None:
        """Raises `RequestError` if the text so far is past a limit."""
        if self.depth > limits.max_json_depth:
            raise RequestError(
                f"The JSON nests deeper than {limits.max_json_depth} levels; flatten it."
            )
        _check_counts("The JSON", self.items, self.commas, limits)


def check_together(subject: str, texts: Iterable[str], limits: Limits) -> None:
    """Raises `RequestError` if JSON texts within a body hold more, in all, than a body may."""
    items = commas = 0
    for text in texts:
        meter = JsonMeter()
        for start in range(0, len(text), PIECE_BYTES):
            meter.add(text[start : start + PIECE_BYTES].encode(errors="replace"))
            _check_counts(subject, items + meter.items, commas + meter.commas, limits)
        items, commas = items + meter.items, commas + meter.commas


def _check_counts(subject: str, items: int, commas: int, limits: Limits) -> None:
    for count, most, what in (
        (items, limits.max_json_items, "arrays, objects and strings"),
        (commas, limits.max_json_values, "values"),
    ):
        if count > most:
            raise RequestError(
                f"{subject} has more than {most:,} {what}; send less in one request."
            )
