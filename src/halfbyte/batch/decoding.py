"""From a prompt to its best candidates: drawn or searched for, and scored as OpenNMT-py does."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from halfbyte.batch.values import NEWLINE, Part
from halfbyte.engine.messages import Beams, Hypothesis, Request, Update
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.values import Options
from halfbyte.sampling import Sampling
from halfbyte.text.chat.request import ChatPrompt
from halfbyte.text.detokenizer import Detokenizer
from halfbyte.text.tokenizers.base import SPACE_MARK, Tokenizer

logger = logging.getLogger(__name__)

_SEED_STRIDE = 0x9E3779B97F4A7C15  # odd and irregular, so that nearby seeds share no line's


@dataclass(frozen=True)
class Decoding:
    """How each prompt is answered. The names are OpenNMT-py's, and so are the meanings."""

    sampling: Sampling = field(default_factory=Sampling)
    search: bool = False  # `beam_size` beams, rather than that many independent draws
    beam_size: int = 1
    n_best: int = 1
    length_penalty: Literal["avg", "wu", "none"] = "avg"
    alpha: float = 1.0
    block_ngram_repeat: int = 0
    ignore_when_blocking: tuple[str, ...] = ()  # pieces of the vocabulary
    ban_unk_token: bool = False
    top_p_first: bool = False  # before top-k
    score_temperature: float = 1.0  # divides a drawn candidate's score

    @property
    def beams(self) -> Beams:
        offset, unit = (6, 6) if self.length_penalty == "wu" else (1, 1)
        exponent = 0.0 if self.length_penalty == "none" else self.alpha
        return Beams(self.beam_size, self.n_best, exponent, offset, unit)


class Candidate(NamedTuple):
    text: str
    score: float
    finish_reason: str
    tokens: int  # without the one that ended it


def line_seed(seed: int, number: int) -> int:
    """Each line has its own, so equal prompts get different draws. The first has `seed` itself."""
    return (seed + (number - 1) * _SEED_STRIDE) % 2**64


class Decoder:
    def __init__(self, frontend: Frontend, decoding: Decoding) -> None:
        self.decoding = decoding
        self._frontend = frontend
        self._beams = decoding.beams
        self._repeatable = _ids_of(decoding.ignore_when_blocking, frontend.tokenizer)
        sampling = decoding.sampling
        hints = sampling.seed, sampling.top_k, sampling.top_p, sampling.min_p
        self._options = Options(fallback_temperature=float(any(h is not None for h in hints)))
        unknown = frontend.tokenizer.added.get("<unk>")
        self._banned = ((unknown,),) if decoding.ban_unk_token and unknown is not None else ()
        self._sampling = sampling if decoding.search else replace(sampling, logprobs=0)

    def start(
        self, prompt: ChatPrompt, number: int, *, starts_text: bool
    ) -> tuple[Sequence[Part], Callable[[], list[Candidate]]]:
        """The work for one line, and what gives its candidates afterwards, the best first."""
        decoding, sampling = self.decoding, self._sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=line_seed(sampling.seed, number))
        greedy = sampling.temperature == 0 or sampling.top_k == 1
        draws = 1 if decoding.search or greedy else decoding.beam_size
        generations = self._frontend.prepare_all(
            [prompt], sampling, self._options, chat=starts_text, choices=draws
        )
        for generation in generations:
            generation.request = self._complete(generation.request)
        if decoding.search:
            search = _Search(generations[0].request, self._frontend.tokenizer, starts_text)
            return [search], search.candidates

        def best() -> list[Candidate]:
            ranked = sorted(map(self._candidate, generations), key=lambda each: -each.score)
            return ranked * decoding.n_best if greedy else ranked[: decoding.n_best]

        return generations, best

    def _complete(self, request: Request) -> Request:
        decoding = self.decoding
        return replace(
            request,
            draw=replace(request.draw, top_p_first=True) if decoding.top_p_first else request.draw,
            banned=request.banned + self._banned,
            no_repeat_ngram=decoding.block_ngram_repeat,
            repeatable_ids=self._repeatable,
            beams=self._beams if decoding.search else None,
        )

    def _candidate(self, generation: Generation) -> Candidate:
        tokens, finish = generation.tokens, generation.finish
        assert finish is not None
        logprob = sum(token.logprob or 0.0 for token in tokens) / self.decoding.score_temperature
        ended = tokens[-1].id in generation.request.stop_ids
        score = self._beams.score(logprob, len(tokens))
        return Candidate(generation.text, score, finish.reason, len(tokens) - ended)


class _Search:
    """A beam search, whose one update holds its results."""

    def __init__(self, request: Request, tokenizer: Tokenizer, starts_text: bool) -> None:
        self.request = request
        self.finish: Sequence[Hypothesis] | None = None
        self._tokenizer = tokenizer
        self._context = () if starts_text else request.prompt

    def advance(self, update: Update) -> None:
        if update.error:
            raise update.error
        if update.finish:
            self.finish = update.hypotheses

    def candidates(self) -> list[Candidate]:
        found = []
        for ids, score, reason in self.finish or ():
            shown = ids[:-1] if reason == "stop" else ids
            text = "".join(map(Detokenizer(self._tokenizer, self._context).push, shown))
            found.append(Candidate(text, score, reason, len(shown)))
        return found


def _ids_of(pieces: Sequence[str], tokenizer: Tokenizer) -> frozenset[int]:
    ids = set[int]()
    for piece in pieces:
        spelled = piece.replace(SPACE_MARK, " ").replace(NEWLINE, "\n").encode()
        found = {id_ for id_ in range(tokenizer.size) if tokenizer.token_bytes(id_) == spelled}
        if not found:
            logger.warning("ignore_when_blocking has %r, which is no token of this model.", piece)
        ids |= found
    return frozenset(ids)
