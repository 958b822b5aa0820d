"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Iterable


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
        safe = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[shown:] if self._include else text[:safe]

    def flush(self) -> str:
        """Releases a near miss when the output ends for another reason."""
        held, self._held = self._held, ""
        return "" if self._include else held


def _partial_start(text: str, stop: str) -> int:
    """Returns where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
