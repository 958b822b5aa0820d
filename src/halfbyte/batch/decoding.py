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


def line_seed(seed: int, number: int) -> int:
    """Returns a line's own seed, so that equal prompts differ. The first has `seed` itself."""
    return (seed + (number - 1) * _SEED_STRIDE) % 2**64


class CandidateFinder:
    """Makes each line's generation as `Decoding` asks, and ranks what comes of it."""

    def __init__(self, frontend: Frontend, decoding: Decoding) -> None:
        self.decoding = decoding
        self._frontend = frontend
        sampling, unknown = decoding.sampling, frontend.tokenizer.added.get("<unk>")
        banned = [unknown] if decoding.ban_unk_token and unknown is not None else []
        self._greedy = sampling.temperature == 0 or sampling.top_k == 1
        self._template = Request(
            prompts=[],
            sampling=sampling if decoding.search else replace(sampling, logprobs=0),
            choices=1 if decoding.search or self._greedy else decoding.beam_size,
            greedy_by_default=True,
            top_p_first=decoding.top_p_first,
            banned_ids=frozenset(banned),
            no_repeat_ngram=decoding.block_ngram_repeat,
            repeatable_ids=_ids_of(decoding.ignore_when_blocking, frontend.tokenizer),
            beams=decoding.beams if decoding.search else None,
        )

    def prepare(self, prompt: Prompt, line_number: int) -> Generation:
        sampling = self._template.sampling
        if sampling.seed is not None:
            sampling = replace(sampling, seed=line_seed(sampling.seed, line_number))
        return self._frontend.prepare(replace(self._template, prompts=[prompt], sampling=sampling))

    def candidates(self, generation: Generation) -> list[Candidate]:
        """Returns the `n_best` candidates of a generation that has ended, the best first."""
        found = [each for choice in generation.choices for each in self._scored(choice)]
        ranked, count = sorted(found, key=lambda each: -each.score), self.decoding.n_best
        return ranked * count if self._greedy and not self.decoding.search else ranked[:count]

    def _scored(self, choice: Choice) -> Sequence[Candidate]:
        tokens, end = choice.output.tokens, choice.output.end
        assert end is not None
        if self.decoding.search:
            return end.hypotheses
        logprob = sum(token.logprob or 0.0 for token in tokens) / self.decoding.score_temperature
        score = self.decoding.beams.score(logprob, len(tokens))
        stopped = tokens[-1].id in choice.engine_request.stop_ids
        return [Candidate(choice.output.text, score, end.reason, len(tokens) - stopped)]


def _ids_of(pieces: Sequence[str], tokenizer: Tokenizer) -> frozenset[int]:
    ids = set[int]()
    for piece in pieces:
        spelled = piece.replace(SPACE_MARK, " ").replace(NEWLINE, "\n").encode()
        found = {id_ for id_ in range(tokenizer.size) if tokenizer.token_bytes(id_) == spelled}
        if not found:
            logger.warning("ignore_when_blocking has %r, which is no token of this model.", piece)
        ids |= found
    return frozenset(ids)
