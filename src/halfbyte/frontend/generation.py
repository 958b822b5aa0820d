"""A request in progress. This is the one place where the engine's tokens are parsed into events."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from halfbyte.backends.protocol import Floats
from halfbyte.backends.sampling import Drawn, from_fields
from halfbyte.engine.messages import EngineRequest, Hypothesis, Prefill, Update
from halfbyte.frontend.events import (
    Candidate,
    End,
    Event,
    Markup,
    Output,
    Reasoning,
    Text,
    Token,
)
from halfbyte.frontend.request import Request
from halfbyte.text.chat.conversation import EncodedPrompt
from halfbyte.text.detokenizer import Detokenizer
from halfbyte.text.harmony import ChannelParser, Channels
from halfbyte.text.line_limits import LineWatcher
from halfbyte.text.reasoning import Section, ThoughtParser
from halfbyte.text.stops import Piece, StopFilter
from halfbyte.text.tokenizers.base import Tokenizer
from halfbyte.text.tools.definitions import ToolChoice
from halfbyte.text.tools.parser import ToolCall, ToolParser
from halfbyte.text.tools.unclosed_thought import ThoughtCloser

_END_OF_TURN = End("stop")
_EVENTS: dict[Section, type[Reasoning | Text | Markup]] = {
    Section.THOUGHT: Reasoning,
    Section.ANSWER: Text,
    Section.MARKUP: Markup,
}


class _OutputParser:
    """Splits one output's text into its thought, its answer and its calls."""

    def __init__(self, prompt: EncodedPrompt) -> None:
        thinking, use = prompt.thinking, prompt.tool_use
        self._thought = ThoughtParser(thinking) if thinking else None
        self._tools = ToolParser(use) if use else None
        self._closer = ThoughtCloser(use, thinking.markers.closing) if thinking and use else None
        self.calls = self._tools.calls if self._tools else None
        self.markers = {
            token: text for one in (thinking, use) if one for text, token in one.tokens.items()
        }

    def push(self, pieces: Iterable[Piece], end: End | None) -> list[Event]:
        if not (self._thought or self._tools):
            return [from_fields(Text, (text,)) for text, _ in pieces if text]
        if thought := self._thought:
            parts = [part for piece in self._closed(pieces, end) for part in thought.push(piece)]
            parts += thought.flush() if end else ()
        else:
            parts = [(Section.ANSWER, piece) for piece in pieces]
        events: list[Event] = []
        for section, piece in parts:
            if section is Section.ANSWER:
                events += self._answer(piece)
            elif piece.text:
                events.append(_EVENTS[section](piece.text))
        return events + self._answer(Piece(""), last=True) if end else events

    def _closed(self, pieces: Iterable[Piece], end: End | None) -> Iterator[Piece]:
        """Yields the pieces, each of which must be parsed before the next is asked for."""
        if not (self._closer and self._thought):
            yield from pieces
            return
        for piece in pieces:
            yield from self._closer.push(piece, in_thought=self._thought.in_thought)
        if end:
            yield from self._closer.flush(ends_turn=end == _END_OF_TURN)

    def _answer(self, piece: Piece, *, last: bool = False) -> list[Event]:
        parts = self._tools.push(piece, last=last) if self._tools else [piece.text]
        return [Text(part) if isinstance(part, str) else part for part in parts if part]


class _HarmonyParser:
    """Does the same for an output whose messages name their channels."""

    def __init__(self, channels: Channels, choice: ToolChoice) -> None:
        self._parser = ChannelParser(channels, choice)
        self.calls = self._parser.calls
        self.markers = {token: text for text, token in channels.tokens.items()}

    def push(self, pieces: Iterable[Piece], end: End | None) -> list[Event]:
        parts = [part for piece in pieces for part in self._parser.push(piece)]
        parts += self._parser.push(Piece(""), last=True) if end else ()
        return [part if isinstance(part, ToolCall) else _EVENTS[part[0]](part[1]) for part in parts]


def _parser_for(prompt: EncodedPrompt) -> _OutputParser | _HarmonyParser:
    if prompt.channels is None:
        return _OutputParser(prompt)
    use = prompt.tool_use
    return _HarmonyParser(prompt.channels, use.choice if use else ToolChoice())


class Choice:
    """One output for one prompt, which is one sequence to the engine."""

    def __init__(
        self,
        index: int,
        request: Request,
        prompt: EncodedPrompt,
        engine_request: EngineRequest,
        tokenizer: Tokenizer,
    ) -> None:
        self.engine_request = engine_request
        self.prompt_ids = engine_request.prompt
        self.truncated = len(self.prompt_ids) < len(prompt.token_ids)
        self.seed = engine_request.draw.seed if engine_request.draw.temperature else None
        self.prefill = Prefill(cached_tokens=0, queue_seconds=0.0, scores=None)
        self.token_count = self.drafted = self.accepted = 0
        self.pooled: Floats | None = None  # of a request for embeddings, once it has ended
        self._events: list[Event] = []
        self.output = Output(index, self._events)  # all events so far
        self._request = request
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._parser = _parser_for(prompt)
        self._context: Sequence[int] = () if prompt.starts_text else self.prompt_ids
        sampling = request.sampling
        formats = sampling.json_schema, sampling.regex, sampling.choice, sampling.grammar
        if any(one is not None for one in formats):
            # It has matched any leading space, which only mid-text keeps.
            self._context = tokenizer.encode_fragment(".")
        self._stops = StopFilter(sampling.stop, include=request.keep_stop_text)
        self._lines = LineWatcher(request.line_limits) if request.line_limits else None
        in_stops = {token for stop in sampling.stop for token in tokenizer.specials_in(stop)}
        self._skips = sampling.skip_special_tokens is not False
        self._detokenizer = Detokenizer(
            tokenizer, self._context, skip_special_tokens=self._skips, keep=in_stops
        )
        shown = request.keep_stop_text or not self._skips
        self._only_for_stops = set() if shown else in_stops

    @property
    def has_calls(self) -> bool:
        return bool(self._parser.calls and self._parser.calls.count)

    def prompt_tokens(self) -> list[Token]:
        """Returns the prompt's tokens. If scores were asked for, all but the first have them."""
        detokenizer = Detokenizer(self._tokenizer)
        tokens = [Drawn(token) for token in self.prompt_ids]
        if self.prefill.scores is not None:
            tokens[1:] = self.prefill.scores
        return [self._token(drawn, detokenizer.push(drawn.token)) for drawn in tokens]

    def advance(self, update: Update) -> Output:
        """Returns the events that an update of the engine adds, or raises the update's error."""
        if update.error:
            raise update.error
        if update.prefill:
            self.prefill = update.prefill
        self.drafted += update.drafted
        self.accepted += update.accepted
        events: list[Event]
        if update.drawn is not None:
            events = self._read(update.drawn, update)
        else:  # a beam search has ended, or `max_tokens` is 0
            self.pooled = update.pooled
            hypotheses = tuple(map(self._candidate, update.hypotheses))
            events = [End("stop" if update.finish == "stop" else "length", None, hypotheses)]
        self._events += events
        return from_fields(Output, (self.output.choice, events))

    def _read(self, drawn: Drawn, update: Update) -> list[Event]:
        token, end = drawn.token, None
        if update.finish == "stop":
            asked_for = token in self._request.sampling.stop_token_ids
            text = self._detokenizer.push(token) if asked_for else ""
            pieces = self._stops.flush() + [Piece(text)] * self._request.keep_stop_text
            end = End("stop", token if asked_for else None)
        else:
            text = self._detokenizer.push(token)
            pieces = self._stops.push(
                from_fields(Piece, (text, self._parser.markers.get(token))),
                hidden=token in self._only_for_stops,
                may_stop=self.token_count >= self.engine_request.min_tokens,
            )
            if self._stops.matched is not None:
                end = End("stop", self._stops.matched)
            elif update.finish:
                pieces += self._stops.flush()
                end = End("length")
        if self._lines and (kept := self._lines.last_pieces(pieces)) is not None:
            pieces, end = kept, End("length")
        self.token_count += 1

        events: list[Event] = [self._token(drawn, text, ends_turn=end == _END_OF_TURN)]
        events += self._parser.push(pieces, end)
        return [*events, end] if end else events

    def _token(self, drawn: Drawn, piece: str, *, ends_turn: bool = False) -> Token:
        special = ends_turn or drawn.token in self._tokenizer.special_ids
        text = self._tokenizer.token_text(drawn.token) if special else piece
        token, logprob, rank, top, _ = drawn
        return from_fields(Token, (token, text, special, logprob, rank, top))

    def _candidate(self, hypothesis: Hypothesis) -> Candidate:
        ids, score, reason = hypothesis
        shown = ids[:-1] if reason == "stop" else ids
        detokenizer = Detokenizer(self._tokenizer, self._context, skip_special_tokens=self._skips)
        parser = _parser_for(self._prompt)
        pieces = [Piece(detokenizer.push(token), parser.markers.get(token)) for token in shown]
        output = Output(0, parser.push(pieces, End("stop" if reason == "stop" else "length")))
        ending = ids[-1] if reason == "stop" else None
        return Candidate(
            output.content, score, reason, len(shown), output.reasoning, output.calls, ending
        )


@dataclass(eq=False)
class Generation:
    """A request that has been checked and tokenized. A `Dispatcher` runs it, and keeps it current.

    Attributes:
        choices: Those of the first prompt, then those of the next.
        unfinished: How many of them the engine is working on.
        started_at, ended_at: Readings of `time.monotonic`.
    """

    choices: Sequence[Choice]
    unfinished: int = 0
    started_at: float = 0.0
    ended_at: float = 0.0

    @property
    def queue_seconds(self) -> float:
        """How long the first choice waited for the engine."""
        return self.choices[0].prefill.queue_seconds
