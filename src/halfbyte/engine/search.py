"""Beam search, by OpenNMT-py's rules.

Each step keeps the `size` likeliest continuations of all the beams. Those that end become
hypotheses. The search is over when the very likeliest ends and there are enough hypotheses.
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
        likeliest = sorted(self._continuations(), key=lambda one: -one.logprob)[: self.size]
        self._answers = {}
        going_on = [one for one in likeliest if not self._ends(one)]
        enough = len(self._hypotheses) >= self._beams.best
        if going_on and not (enough and going_on[0] is not likeliest[0]):
            return going_on
        if not self._hypotheses:
            raise RequestError("No token may come next: the bans rule them all out. Loosen them.")
        best = sorted(self._hypotheses, key=lambda one: -one.score)[: self._beams.best]
        return Update(self._request.id, None, best[0].finish, beam.prefill, hypotheses=tuple(best))

    def _continuations(self) -> list[Continuation]:
        found = []
        for beam, so_far in self.living.items():
            banned = set(banned_ids(self._request, beam.tokens))
            found += [
                Continuation(so_far + logprob, beam, token)
                for token, logprob in self._answers[beam].top
                if token < self._id_limit and token not in banned
            ]
        return found

    def _ends(self, one: Continuation) -> bool:
        """Says whether the continuation ends its output, and if so keeps it as a hypothesis."""
        request = self._request
        stops = one.token in request.stop_ids
        if not stops and len(one.beam.tokens) + 1 < len(request.prompt) + request.max_tokens:
            return False
        output = (*one.beam.tokens[len(request.prompt) :], one.token)
        score = self._beams.score(one.logprob, len(output))
        self._hypotheses.append(Hypothesis(output, score, "stop" if stops else "length"))
        return True


def _most_blocks(request: EngineRequest, size: int, pool: Pool) -> int:
    """Returns the most blocks that a search holds, if its beams share only the prompt's."""
    longest = len(request.prompt) + request.max_tokens - 1
    shared = len(request.prompt) // BLOCK_TOKENS
    own = -(-longest // BLOCK_TOKENS) - shared
    return min(pool.blocks_for(shared * BLOCK_TOKENS) + size * own, size * pool.blocks_for(longest))


def _check(request: EngineRequest, beams: Beams, max_seqs: int, needed: int, blocks: int) -> None:
    steered = request.grammar or request.allowed_ids or request.logit_bias
    if steered or request.penalties != Penalties() or request.prompt_logprobs is not None:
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
