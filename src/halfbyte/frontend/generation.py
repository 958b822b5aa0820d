"""A request in progress. This is the one place where the engine's tokens are parsed into events."""

from collections.abc import Sequence
from dataclasses import dataclass

from halfbyte.backends.sampling import Drawn
from halfbyte.engine.messages import EngineRequest, Hypothesis, Prefill, Update
from halfbyte.frontend.events import Candidate, End, Event, Output, Text, Token
from halfbyte.frontend.request import Request
from halfbyte.text.chat.conversation import EncodedPrompt
from halfbyte.text.detokenizer import Detokenizer
from halfbyte.text.stops import StopStrings
from halfbyte.text.tokenizers.base import Tokenizer

_END_OF_TURN = End("stop")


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
        self.token_count = 0
        self._events: list[Event] = []
        self.output = Output(index, self._events)  # all events so far
        self._request = request
        self._tokenizer = tokenizer
        self._stops = StopStrings(request.sampling.stop, include=request.keep_stop_text)
        self._tool_parser = prompt.tool_parser()
        self._context: Sequence[int] = () if prompt.starts_text else self.prompt_ids
        if engine_request.grammar:  # it has matched any leading space, which only mid-text keeps
            self._context = tokenizer.encode_fragment(".")
        self._detokenizer = Detokenizer(
            tokenizer,
            self._context,
            skip_special_tokens=request.skip_special_tokens,
            keep=prompt.keep_ids,
        )

    @property
    def has_calls(self) -> bool:
        return bool(self._tool_parser and self._tool_parser.call_count)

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
        events: list[Event]
        if update.drawn is not None:
            events = self._read(update.drawn, update)
        else:  # a beam search has ended, or `max_tokens` is 0
            hypotheses = tuple(map(self._candidate, update.hypotheses))
            events = [End("stop" if update.finish == "stop" else "length", None, hypotheses)]
        self._events += events
        return Output(self.output.choice, events)

    def _read(self, drawn: Drawn, update: Update) -> list[Event]:
        end = None
        if update.finish == "stop":
            asked_for = drawn.token in self._request.sampling.stop_token_ids
            piece = self._detokenizer.push(drawn.token) if asked_for else ""
            text = self._stops.flush() + (piece if self._request.keep_stop_text else "")
            end = End("stop", drawn.token if asked_for else None)
        else:
            piece = self._detokenizer.push(drawn.token)
            too_early = self.token_count < self.engine_request.min_tokens
            text = piece if too_early else self._stops.push(piece)
            if self._stops.matched is not None:
                end = End("stop", self._stops.matched)
            elif update.finish:
                text += self._stops.flush()
                end = End("length")
        self.token_count += 1

        events: list[Event] = [self._token(drawn, piece, ends_turn=end == _END_OF_TURN)]
        parser = self._tool_parser
        parts = parser.push(text, last=end is not None) if parser else [text]
        events += [Text(part) if isinstance(part, str) else part for part in parts if part]
        return [*events, end] if end else events

    def _token(self, drawn: Drawn, piece: str, *, ends_turn: bool = False) -> Token:
        special = ends_turn or drawn.token in self._tokenizer.special_ids
        text = self._tokenizer.token_text(drawn.token) if special else piece
        return Token(drawn.token, text, special, drawn.logprob, drawn.rank, drawn.top)

    def _candidate(self, hypothesis: Hypothesis) -> Candidate:
        ids, score, reason = hypothesis
        shown = ids[:-1] if reason == "stop" else ids
        text = "".join(map(Detokenizer(self._tokenizer, self._context).push, shown))
        return Candidate(text, score, reason, len(shown))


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
