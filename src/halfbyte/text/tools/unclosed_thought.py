"""Calls that a model makes without closing its thought first, as Qwen3.5 and Gemma 4 often do."""

from halfbyte.text.stops import Piece
from halfbyte.text.tools.parser import ToolParser
from halfbyte.text.tools.syntax import ToolUse


class ThoughtCloser:
    """Closes a thought before its calls, if the turn ends with them.

    Until then they may be only a draft, so they are held back while nothing else follows them.
    """

    def __init__(self, use: ToolUse, closing: str) -> None:
        self._use, self._closing = use, closing
        self._held: list[Piece] = []
        self._trial: ToolParser | None = None

    def push(self, piece: Piece, *, in_thought: bool) -> list[Piece]:
        """Returns the pieces that can now be parsed."""
        if self._trial is None:
            if not (in_thought and piece.marker and piece.marker in self._use.syntax.opening):
                return [piece]
            self._trial = ToolParser(self._use)
        self._held.append(piece)
        if piece.marker != self._closing and _are_calls(self._trial, piece, last=False):
            return []
        return self.flush(ends_turn=False)

    def flush(self, *, ends_turn: bool) -> list[Piece]:
        """Returns what was held back, after the thought's closing marker if it is calls."""
        held, trial, self._held, self._trial = self._held, self._trial, [], None
        if ends_turn and trial and _are_calls(trial, Piece(""), last=True):
            return [Piece("", self._closing), *held]
        return held


def _are_calls(trial: ToolParser, piece: Piece, *, last: bool) -> bool:
    return not any(isinstance(part, str) for part in trial.push(piece, last=last))
