"""Stop strings, found in text that arrives in pieces."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple


class Piece(NamedTuple):
    """The text of a token, or part of it."""

    text: str
    marker: str | None = None  # the token's spelling, if it delimits a thought or a call


class StopStrings:
    """Passes text on until a stop string, holding back only what could be the start of one.

    The stop string that is complete first wins, and the longest of those that end together, so
    the result does not depend on how the text was cut into pieces. `include` keeps it in the text.
    """

    def __init__(self, stops: Iterable[str], *, include: bool = False) -> None:
        self._stops = [stop for stop in stops if stop]
        self._include = include
        self._held = ""
        self.matched: str | None = None
        """The stop string that ended the text, once one has."""

    def push(self, piece: str) -> str:
        """Returns the text that can now be shown."""
        if self.matched is not None:
            return ""
        text = self._held + piece
        shown = len(self._held) if self._include else 0
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.matched, self._held = text[start:end], ""
            return text[shown : end if self._include else start]
        safe = min((partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[shown:] if self._include else text[:safe]

    def flush(self) -> str:
        """Releases a near miss when the output ends for another reason."""
        held, self._held = self._held, ""
        return "" if self._include else held


class StopFilter:
    """Applies stop strings to pieces, of which markers must come out whole and in their place."""

    def __init__(self, stops: Iterable[str], *, include: bool = False) -> None:
        stops = [stop for stop in stops if stop]
        self._stops, self._any = StopStrings(stops, include=include), bool(stops)
        self._waiting: deque[tuple[Piece, bool]] = deque()
        self._cleared = 0  # how many of the waiting characters are no part of a stop string

    @property
    def matched(self) -> str | None:
        return self._stops.matched

    def push(self, piece: Piece, *, hidden: bool = False, may_stop: bool = True) -> list[Piece]:
        """Returns the pieces that can now be shown. A `hidden` one comes out without its text."""
        if not (self._any or hidden):
            return [piece]
        self._waiting.append((piece, hidden))
        text = self._stops.push(piece.text) if may_stop else piece.text
        return self._release(len(text), last=self.matched is not None)

    def flush(self) -> list[Piece]:
        """Releases a near miss when the output ends for another reason."""
        return self._release(len(self._stops.flush()), last=True)

    def _release(self, count: int, *, last: bool) -> list[Piece]:
        self._cleared += count
        released = []
        while self._waiting:
            piece, hidden = self._waiting[0]
            if len(piece.text) <= self._cleared:
                self._waiting.popleft()
            elif self._cleared and (last or not piece.marker):
                self._waiting[0] = Piece(piece.text[self._cleared :]), hidden
                piece = Piece(piece.text[: self._cleared])
            else:
                break
            self._cleared -= len(piece.text)
            released.append(Piece("", piece.marker) if hidden else piece)
        return released


def partial_start(text: str, stop: str) -> int:
    """Returns where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
