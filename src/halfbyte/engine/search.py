"""Beam search, by OpenNMT-py's rules or by transformers'.

Each step keeps the `size` likeliest continuations of all the beams. Those that end become
hypotheses. The search is over when the very likeliest ends and there are enough hypotheses.

transformers fills the places of those that end with the next likeliest, and goes on until no beam
seems able to beat the `size` best hypotheses. Its repetition penalty multiplies log-probabilities.
"""

import copy
from typing import NamedTuple

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.backends.sampling import Draw, Drawn
from halfbyte.engine.messages import Beams, EngineRequest, Hypothesis, Penalties, Update
from halfbyte.engine.rules import banned_ids, rules_of
from halfbyte.engine.sequence import Sequence
from halfbyte.errors import EngineError, RequestError
from halfbyte.runtime.memory import MemoryPlan
from halfbyte.runtime.pools import Pool


class Beam(Sequence):
    """One of the sequences of a search, which chooses its next token."""

    def __init__(self, request: EngineRequest, search: "Search") -> None:
        super().__init__(request)
        self.search = search

    @property
    def places(self) -> int:
        """The first beam takes the places of the whole search."""
        return self.search.size if self is next(iter(self.search.living)) else 0

    def next_draw(self) -> Draw:
        return self.search.draw(self)

    def fork(self) -> "Beam":
        """Returns a copy that shares the blocks. The caller must raise their reference counts."""
        fork = copy.copy(self)
        fork.tokens, fork._chain, fork.states = self.tokens[:], self._chain[:], self.states.copy()
        fork.tables, fork.passed = [blocks[:] for blocks in self.tables], self.passed[:]
        return fork


def search_of(sequence: Sequence) -> "Search | None":
    return sequence.search if isinstance(sequence, Beam) else None


class Continuation(NamedTuple):
    logprob: float  # of the whole output
    beam: Beam
    token: int


class Search:
    """One request's beams. It has no output before it ends, so after preemption it starts again."""

    def __init__(
        self, request: EngineRequest, beams: Beams, vocab_size: int, memory: MemoryPlan
    ) -> None:
        self._request = request
        self.size = beams.size
        self.most_blocks = [_most_blocks(request, beams.size, pool) for pool in memory.pools]
        for needed, pool in zip(self.most_blocks, memory.pools, strict=True):
            _check(request, beams, memory.step_sequences, needed, pool.blocks)
        self._beams = beams
        self._rules = rules_of(request)  # held, so that `banned_ids` finds them made
        self._vocab_size = vocab_size
        self._id_limit = min(request.draw.id_limit or vocab_size, vocab_size)
        self.living = {Beam(request, self): 0.0}  # each with its output's log-probability
        self._answers: dict[Beam, Drawn] = {}
        self._hypotheses: list[Hypothesis] = []

    def restart(self) -> Beam:
        """Returns the one beam of a fresh start. The others must have left the scheduler."""
        first, former = Beam(self._request, self), next(iter(self.living))
        first.prefill, first.arrival = former.prefill, former.arrival
        first.first_step, first.long_rope = former.first_step, former.long_rope
        self.living, self._answers, self._hypotheses = {first: 0.0}, {}, []
        return first

    def end(self) -> None:
        for beam in self.living:
            beam.ended = True
        self.living, self._answers = {}, {}  # or they and this would wait for the cycle collector

    def draw(self, beam: Beam) -> Draw:
        """Asks for so many of the likeliest ids that `size` of them are sure to be allowed."""
        useless = len(banned_ids(self._request, beam.tokens)) + self._vocab_size - self._id_limit
        if self._beams.early_stopping is not None:
            useless += len(self._request.stop_ids) + len(self._penalized(beam))
        return Draw(logprobs=min(self.size + useless, self._vocab_size))

    def answer(self, beam: Beam, drawn: Drawn) -> Update | list[Continuation]:
        """Takes a beam's draw. After the last, it returns the result or the next beams."""
        if drawn.failure:
            raise EngineError(f"No token could be chosen: {drawn.failure}.")
        if len(beam.tokens) == len(self._request.prompt):
            beam.end_prefill()
        self._answers[beam] = drawn
        if len(self._answers) < len(self.living):
            return []
        ranked = sorted(self._continuations(), key=lambda one: -one.logprob)
        self._answers = {}
        self._hypotheses += map(self._hypothesis, filter(self._ends, ranked[: self.size]))
        candidates = ranked[: self.size] if self._beams.early_stopping is None else ranked
        going_on = [one for one in candidates if not self._ends(one)][: self.size]
        if going_on and not self._is_over(going_on[0], ranked[0]):
            return going_on
        if not self._hypotheses:
            raise RequestError("No token may come next: the bans rule them all out. Loosen them.")
        best = sorted(self._hypotheses, key=lambda one: -one.score)[: self._beams.best]
        return Update(self._request.id, None, best[0].finish, beam.prefill, hypotheses=tuple(best))

    def _is_over(self, leader: Continuation, likeliest: Continuation) -> bool:
        """Says whether to stop, given the likeliest that goes on and the likeliest of all."""
        beams, request = self._beams, self._request
        if beams.early_stopping is None:
            return len(self._hypotheses) >= beams.best and leader is not likeliest
        if len(self._hypotheses) < self.size:
            return False
        length = len(leader.beam.tokens) + 1 - len(request.prompt)
        if beams.early_stopping == "never" and beams.length_exponent > 0:
            length = request.max_tokens
        worst_kept = sorted(one.score for one in self._hypotheses)[-self.size]
        return beams.early_stopping is True or beams.score(leader.logprob, length) <= worst_kept

    def _penalized(self, beam: Beam) -> set[int]:
        return set(beam.tokens if self._request.penalties.repetition != 1 else ())

    def _continuations(self) -> list[Continuation]:
        found = []
        for beam, so_far in self.living.items():
            banned = set(banned_ids(self._request, beam.tokens))
            factors = dict.fromkeys(self._penalized(beam), self._request.penalties.repetition)
            found += [
                Continuation(so_far + logprob * factors.get(token, 1), beam, token)
                for token, logprob in self._answers[beam].top
                if token < self._id_limit and token not in banned
            ]
        return found

    def _ends(self, one: Continuation) -> bool:
        request = self._request
        is_last = len(one.beam.tokens) + 1 >= len(request.prompt) + request.max_tokens
        return is_last or one.token in request.stop_ids

    def _hypothesis(self, one: Continuation) -> Hypothesis:
        output = (*one.beam.tokens[len(self._request.prompt) :], one.token)
        score = self._beams.score(one.logprob, len(output))
        return Hypothesis(
            output, score, "stop" if one.token in self._request.stop_ids else "length"
        )


def _most_blocks(request: EngineRequest, size: int, pool: Pool) -> int:
    """Returns the most blocks that a search holds, if its beams share only the prompt's."""
    longest = len(request.prompt) + request.max_tokens - 1
    shared = len(request.prompt) // BLOCK_TOKENS
    own = -(-longest // BLOCK_TOKENS) - shared
    return min(pool.blocks_for(shared * BLOCK_TOKENS) + size * own, size * pool.blocks_for(longest))


def _check(request: EngineRequest, beams: Beams, max_seqs: int, needed: int, blocks: int) -> None:
    steered = request.grammar or request.allowed_ids or request.logit_bias
    # A penalty below 1 could lift any token, and a beam's draw lists only the likeliest.
    repetition = 1 if beams.early_stopping is None else max(request.penalties.repetition, 1)
    if steered or request.penalties != Penalties(repetition) or request.prompt_logprobs is not None:
        raise RequestError(
            "Beam search cannot be combined with penalties, biases, allowed ids, an output format "
            "or prompt scores; leave those out, or use one beam."
        )
    if not (1 <= beams.best <= beams.size and request.max_tokens):
        raise RequestError(
            f"A search for {beams.best} outputs of up to {request.max_tokens} tokens cannot work "
            f"with {beams.size} beams; ask for at least one token, and no more outputs than beams."
        )
    if beams.size > max_seqs:
        raise RequestError(
            f"{beams.size} beams are more than the {max_seqs} sequences that run at once; "
            "use fewer beams, or raise --max-num-seqs."
        )
    if needed > blocks:
        raise RequestError(
            f"{beams.size} beams of up to {request.max_tokens} tokens can take "
            f"{needed * BLOCK_TOKENS:,} tokens of cache, and there are {blocks * BLOCK_TOKENS:,}; "
            "use fewer or shorter beams, or a larger cache."
        )
