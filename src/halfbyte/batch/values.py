"""The values that the parts of a batch run hand to one another."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from halfbyte.errors import HalfbyteError
from halfbyte.frontend.generation import Generation

NEWLINE = "｟newline｠"
"""Stands for a line feed inside a line of text, in prompts and in answers."""


class BatchError(HalfbyteError):
    """The run as a whole cannot go on, because of its input, its output or its saved answers."""


class Line(NamedTuple):
    """One line of the input, without the white space at its ends."""

    number: int  # from 1
    text: str
    fault: str | None = None  # why it could not be read; it then has no text


class LineResult(NamedTuple):
    """All that is kept of a finished line."""

    line: int
    output: str  # exactly what the output gains, with its line feeds
    error: str | None = None
    score: float | None = None  # of the best candidate
    tokens: int = 0  # generated for the best candidate, without the one that ended it


class Task(NamedTuple):
    """One line's work."""

    generation: Generation
    conclude: Callable[[], LineResult]  # once the generation has ended


class LineFormat(Protocol):
    """How a kind of file asks, and how it is answered."""

    @property
    def blank(self) -> str:
        """The output for a blank line."""

    def start(self, line: Line) -> Task:
        """Prepares a line's work, or raises `RequestError` for a bad line."""

    def failure(self, line: Line, error: HalfbyteError) -> str:
        """Returns the output that keeps a bad line's place."""
