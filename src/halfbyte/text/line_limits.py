"""llama.cpp's ways to end a completion of code at a line: by indentation, or by time."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from halfbyte.text.stops import Piece


class LineLimits(NamedTuple):
    indent: int = 0  # a line after the first that has fewer spaces and tabs ends the output
    seconds: float = 0.0  # so long after the first token, a line break ends it; 0 is never


class LineWatcher:
    """Finds where one output passes its limits."""

    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._started_at: float | None = None
        self._indent = limits.indent  # of the current line, until that is known to be enough

    def last_pieces(self, pieces: Sequence[Piece]) -> list[Piece] | None:
        """Returns what is kept of these pieces if the output ends in them, and otherwise None."""
        now = time.monotonic()
        self._started_at = self._started_at or now
        is_late = 0 < self._limits.seconds < now - self._started_at
        text = "".join(piece.text for piece in pieces)
        for place, character in enumerate(text):
            if character in " \t":
                self._indent += 1
            elif self._indent < self._limits.indent:
                return [Piece(text[:place])]
            elif character == "\n":
                if is_late:
                    return [Piece(text[: place + 1])]
                self._indent = 0
        return None
