"""One request's output: the engine's updates in, text out."""

from collections.abc import Collection, Sequence

from halfbyte.backends.sampling import Drawn
from halfbyte.engine.messages import Prefill, Request, Update
from halfbyte.frontend.values import Delta, Finish, Options, Token
from halfbyte.sampling import Sampling
from halfbyte.text.detokenizer import Detokenizer
from halfbyte.text.stops import StopStrings
from halfbyte.text.tokenizers.base import Tokenizer

_END_OF_TURN = Finish("stop")


class Generation:
    """Send `request` to the engine, and give `advance` each update until a delta has `finish`.

    Then cancel the request, since the engine knows nothing of stop strings. The whole text is the
    deltas' texts joined, so a stream cannot differ from it.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        sampling: Sampling,
        options: Options,
        *,
        starts_text: bool,
        shown_ids: Collection[int],
        truncated: bool,
    ) -> None:
        self.request = request
        self.prompt_ids = request.prompt
        self.truncated = truncated  # the prompt has lost its start
        self.seed = request.draw.seed if request.draw.temperature else None
        self.tokens: list[Token] = []
        self.finish: Finish | None = None
        self._tokenizer = tokenizer
        self._callers_stop_ids = sampling.stop_token_ids
        self._keep_stop_text = options.keep_stop_text
        self._prefill = Prefill(cached_tokens=0, queue_seconds=0.0, scores=None)
        self._pieces: list[str] = []
        self._stops = StopStrings(sampling.stop, include=options.keep_stop_text)
        context: Sequence[int] = () if starts_text else request.prompt
        if request.grammar:  # it has matched any leading space, which only mid-text output keeps
            context = tokenizer.encode_fragment(".")
        self._detokenizer = Detokenizer(
            tokenizer,
            context,
            skip_special_tokens=options.skip_special_tokens,
            keep=shown_ids,
        )

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def cached_tokens(self) -> int:
        return self._prefill.cached_tokens

    @property
    def queue_seconds(self) -> float:
        return self._prefill.queue_seconds

    def prompt_tokens(self) -> list[Token]:
        """With their scores, if those were asked for; nothing predicts the first."""
        detokenizer = Detokenizer(self._tokenizer)
        tokens = [Drawn(token) for token in self.prompt_ids]
        if self._prefill.scores is not None:
            tokens[1:] = self._prefill.scores
        return [self._describe(drawn, detokenizer.push(drawn.token)) for drawn in tokens]

    def advance(self, update: Update) -> Delta:
        """Raises the update's error, if it has one."""
        if update.error:
            raise update.error
        if update.prefill:
            self._prefill = update.prefill
        if (drawn := update.drawn) is None:
            self.finish = Finish("length")
            return Delta("", None, self.finish)

        if update.finish == "stop":
            asked_for = drawn.token in self._callers_stop_ids
            piece = self._detokenizer.push(drawn.token) if asked_for else ""
            text = self._stops.flush() + (piece if self._keep_stop_text else "")
            self.finish = Finish("stop", drawn.token if asked_for else None)
        else:
            piece = self._detokenizer.push(drawn.token)
            too_early = len(self.tokens) < self.request.min_tokens
            text = piece if too_early else self._stops.push(piece)
            if self._stops.matched is not None:
                self.finish = Finish("stop", self._stops.matched)
            elif update.finish:
                text += self._stops.flush()
                self.finish = Finish("length")

        token = self._describe(drawn, piece, ends_turn=self.finish == _END_OF_TURN)
        self.tokens.append(token)
        self._pieces.append(text)
        return Delta(text, token, self.finish)

    def _describe(self, drawn: Drawn, piece: str, *, ends_turn: bool = False) -> Token:
        special = ends_turn or drawn.token in self._tokenizer.special_ids
        text = self._tokenizer.token_text(drawn.token) if special else piece
        return Token(drawn.token, text, special, drawn.logprob, drawn.rank, drawn.top)
