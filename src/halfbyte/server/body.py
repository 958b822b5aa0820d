"""A request's body: measured piece by piece as it arrives, and only then parsed.

A parser holds the interpreter until it is done, and takes time and memory for each value that it
makes. So the values are counted first, which costs little.
"""

import codecs

import numpy as np
from pydantic_core import from_json

from halfbyte.api.bodies import JsonObject
from halfbyte.api.protocol import StatusError
from halfbyte.options import Limits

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
        """Raises if the text so far is past a limit."""
        if self.depth > limits.max_json_depth:
            raise StatusError(
                400, f"The JSON nests deeper than {limits.max_json_depth} levels; flatten it."
            )
        for count, most, what in (
            (self.items, limits.max_json_items, "arrays, objects and strings"),
            (self.commas, limits.max_json_values, "values"),
        ):
            if count > most:
                raise StatusError(
                    400, f"The JSON has more than {most:,} {what}; send less in one request."
                )


def parse(content: bytes) -> JsonObject:
    """Reads a body as JSON, whatever its content type says. NaN and lone surrogates are refused."""
    try:
        data = from_json(content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        hint = " (a lone surrogate is no character)" if "hex escape" in str(error) else ""
        raise StatusError(400, f"The body is not valid JSON: {error}{hint}.") from None
    if not isinstance(data, dict):
        raise StatusError(400, "The body must be a JSON object.")
    return data
