"""What a model writes, as events. Every protocol, `LLM` and `batch` render these.

Each generated token gives a `Token`, then any `Reasoning`, `Text`, `Markup` and pieces of a
`ToolCall` that it completes. An output's last event is its `End`.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from halfbyte.text.tools.parser import ToolCall, join_calls

FinishReason = Literal["length", "stop"]


class Token(NamedTuple):
    """A token of the prompt or the output. The scores are None unless they were asked for."""

    id: int
    text: str  # what it adds to the text: "" inside a character; a special token's spelling
    special: bool
    logprob: float | None = None
    rank: int | None = None
    top: tuple[tuple[int, float], ...] = ()  # (id, log-probability), likeliest first


class Text(NamedTuple):
    """Part of the answer: whole characters that can no longer become a stop string or a call."""

    text: str


class Reasoning(NamedTuple):
    """Part of the thought that comes before the answer in a chat."""

    text: str


class Markup(NamedTuple):
    """Text that is neither thought nor answer: a thought's markers, and the white space by them."""

    text: str


class Candidate(NamedTuple):
    """A whole output, with the score by which it ranks among others for the same prompt."""

    text: str
    score: float
    finish_reason: str
    tokens: int  # without the one that ended it
    reasoning: str | None = None  # in a chat; `text` is then the answer alone
    calls: Sequence[ToolCall] = ()
    ending: int | None = None  # the token that ended it


class End(NamedTuple):
    """Why an output ended."""

    reason: FinishReason
    matched: str | int | None = None  # the caller's stop string or id; None for the model's own
    hypotheses: tuple[Candidate, ...] = ()  # of a beam search, the best first


Event = Token | Reasoning | Text | Markup | ToolCall | End


class Output(NamedTuple):
    """Events of one choice, in order: those of one step, or all that it has had.

    A whole reply is rendered from the same events as a stream, so the two cannot differ.
    """

    choice: int  # its place among the request's choices
    events: Sequence[Event]

    @property
    def tokens(self) -> list[Token]:
        return [event for event in self.events if isinstance(event, Token)]

    @property
    def text(self) -> str:
        """All that the model wrote apart from calls, with any thought in its place."""
        return self._joined(Reasoning, Text, Markup)

    @property
    def content(self) -> str:
        """The answer alone."""
        return self._joined(Text)

    @property
    def reasoning(self) -> str | None:
        return self._joined(Reasoning) or None

    @property
    def calls(self) -> list[ToolCall]:
        return join_calls([event for event in self.events if isinstance(event, ToolCall)])

    @property
    def end(self) -> End | None:
        last = self.events[-1] if self.events else None
        return last if isinstance(last, End) else None

    def _joined(self, *kinds: type[Reasoning | Text | Markup]) -> str:
        return "".join([event.text for event in self.events if isinstance(event, kinds)])
