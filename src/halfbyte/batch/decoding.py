"""From a prompt to its best candidates: drawn or searched for, and scored as OpenNMT-py does."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from halfbyte.batch.values import NEWLINE
from halfbyte.engine.messages import Beams
from halfbyte.frontend.events import Candidate
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Choice, Generation
from halfbyte.frontend.request import Prompt, Request
from halfbyte.sampling import Sampling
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


def for_line(sampling: Sampling, number: int) -> Sampling:
    """Gives a line a seed of its own, so that equal prompts differ. The first keeps the run's."""
    if sampling.seed is None:
        return sampling
    return replace(sampling, seed=(sampling.seed + (number - 1) * _SEED_STRIDE) % 2**64)


class CandidateFinder:
    """Makes each line's generation as `Decoding` asks, and ranks what comes of it."""

    def __init__(self, frontend: Frontend, decoding: Decoding) -> None:
        self.decoding = decoding
        self.frontend = frontend
        unknown = frontend.tokenizer.added.get("<unk>")
        self._banned = frozenset(
            [unknown] if decoding.ban_unk_token and unknown is not None else []
        )
        self._repeatable = _ids_of(decoding.ignore_when_blocking, frontend.tokenizer)

    def request(self, prompt: Prompt, line_number: int) -> Request:
        """Returns the request of a line that has no settings of its own."""
        return Request([prompt], for_line(self.decoding.sampling, line_number))

    def prepare(self, request: Request) -> Generation:
        decoding, sampling = self.decoding, request.sampling
        greedy = sampling.temperature == 0 or sampling.top_k == 1
        request = replace(
            request,
            sampling=sampling if decoding.search else replace(sampling, logprobs=0),
            choices=1 if decoding.search or greedy else decoding.beam_size,
            greedy_by_default=True,
            top_p_first=decoding.top_p_first,
            banned_ids=request.banned_ids | self._banned,
            no_repeat_ngram=request.no_repeat_ngram or decoding.block_ngram_repeat,
            repeatable_ids=self._repeatable,
            beams=decoding.beams if decoding.search else None,
        )
        return self.frontend.prepare(request)

    def candidates(self, generation: Generation) -> list[Candidate]:
        """Returns the `n_best` candidates of a generation that has ended, the best first."""
        found = [each for choice in generation.choices for each in self._scored(choice)]
        ranked, count = sorted(found, key=lambda each: -each.score), self.decoding.n_best
        if not self.decoding.search:
            ranked *= count  # a greedy answer is drawn once, and stands for all
        return ranked[:count]

    def _scored(self, choice: Choice) -> Sequence[Candidate]:
        tokens, end = choice.output.tokens, choice.output.end
        assert end is not None
        if self.decoding.search:
            return end.hypotheses
        logprob = sum(token.logprob or 0.0 for token in tokens) / self.decoding.score_temperature
        score = self.decoding.beams.score(logprob, len(tokens))
        count = sum(token.id not in choice.engine_request.stop_ids for token in tokens)
        output = choice.output
        return [Candidate(output.content, score, end.reason, count, output.reasoning, output.calls)]


def _ids_of(pieces: Sequence[str], tokenizer: Tokenizer) -> frozenset[int]:
    ids = set[int]()
    for piece in pieces:
        spelled = piece.replace(SPACE_MARK, " ").replace(NEWLINE, "\n").encode()
        found = {id_ for id_ in range(tokenizer.size) if tokenizer.token_bytes(id_) == spelled}
        if not found:
            logger.warning("ignore_when_blocking has %r, which is no token of this model.", piece)
        ids |= found
    return frozenset(ids)
