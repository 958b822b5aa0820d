"""Decides which tokens each step computes. There are no phases, only tokens left to compute."""

from array import array
from collections import deque
from collections.abc import Callable

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.engine.blocks import BlockPool
from halfbyte.engine.search import Beam, Continuation, Search, search_of
from halfbyte.engine.sequence import Sequence
from halfbyte.runtime.memory import MemoryPlan

Run = tuple[Sequence, int]
"""A sequence, and how many of its pending tokens to compute."""

_PASSED = -1


class Scheduler:
    """Serves sequences first come, first served, under a budget of tokens a step.

    A sequence is admitted when all its tokens fit in the cache, or with a sliding window, as many
    as it will hold at once. When one then needs another block and there is none, the youngest
    gives up its blocks and is later recomputed. The oldest never does, and fits by itself, so
    every request ends. The beams of a search are admitted, aged and preempted together.
    """

    def __init__(
        self, pool: BlockPool, memory: MemoryPlan, computable: Callable[[Sequence], int]
    ) -> None:
        """`computable` says how many of a sequence's pending tokens wait for nothing else."""
        self.pool = pool
        self.max_seqs = memory.step_sequences
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self.prefix_queries = 0
        self.prefix_hits = 0
        self._token_budget = memory.step_tokens
        self._window = memory.window
        self._computable = computable
        self._searches: set[Search] = set()  # those that are running
        self._copies: dict[Sequence, tuple[int, int]] = {}

    def schedule(self) -> list[Run]:
        """Returns the next step's work. Nothing counts as computed until `advance` says so."""
        self._grow()
        ready = [(one, count) for one in self.running if (count := self._computable(one))]
        runs = [run for run in ready if run[1] == 1]
        budget = self._token_budget - len(runs)
        if reading := [run for run in ready if run[1] > 1]:
            # Short prompts may take half of the step, so as not to wait out a very long one.
            budget -= self._admit(runs, budget // 2, whole=True)
            for sequence, count in reading:
                if count := min(count, budget):
                    runs.append((sequence, count))
                    budget -= count
        self._admit(runs, budget, whole=False)
        return runs

    def take_copies(self) -> dict[Sequence, tuple[int, int]]:
        """Blocks to copy, from and to, before the step that was just scheduled."""
        copies, self._copies = self._copies, {}
        return copies

    def must_preempt(self) -> bool:
        """Says whether the running sequences need more new blocks than are available."""
        wanted = (self._reach(one, one.computed) - len(one.blocks) for one in self.running)
        return sum(max(count, 0) for count in wanted) > self.pool.available

    def advance(self, sequence: Sequence, count: int) -> None:
        """Counts a launched run as computed, so that the next step can be planned."""
        sequence.computed += count

    def commit(self, sequence: Sequence, end: int) -> None:
        """Publishes the blocks that a finished run filled, and frees those behind the window.

        Until then the run may fail or be repeated. It ends before position `end`, and the sequence
        must not have been preempted since its launch.
        """
        blocks = sequence.blocks
        while (index := sequence.published_blocks) < end // BLOCK_TOKENS:
            self.pool.publish(blocks[index], sequence.block_hash(index))
            sequence.published_blocks += 1
        while sequence.passed_blocks < self._first_visible(end):
            self.pool.drop([blocks[sequence.passed_blocks]])
            blocks[sequence.passed_blocks] = _PASSED
            sequence.passed_blocks += 1

    def branch(self, search: Search, continuations: list[Continuation]) -> None:
        """Replaces a search's beams. Forks share their blocks until they write to them."""
        beams: dict[Beam, float] = {}
        for logprob, beam, _ in continuations:
            if beam in beams:
                beam = beam.fork()
                self.pool.share(beam.held_blocks)
            beams[beam] = logprob
        for beam, continuation in zip(beams, continuations, strict=True):
            beam.tokens.append(continuation.token)
        for beam in search.living:
            if beam not in beams:
                self.pool.drop(beam.held_blocks)
        place = self.running.index(next(iter(search.living)))
        self.running[place : place + len(search.living)] = beams
        search.living = beams

    def remove(self, sequence: Sequence) -> None:
        """Takes it out of the queue or off the model, with the other beams of its search."""
        search = search_of(sequence)
        for one in [sequence] if search is None else search.living:
            if one.blocks:
                self._stop(one)
            else:
                self.waiting.remove(one)
        if search is not None:
            self._searches.discard(search)

    def check(self) -> None:
        self.pool.check(sequence.held_blocks for sequence in self.running)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.drop(sequence.held_blocks)
        self._copies.pop(sequence, None)
        del sequence.blocks[:]
        sequence.computed = sequence.passed_blocks = sequence.published_blocks = 0

    def _first_visible(self, position: int) -> int:
        """Returns the first block that the token at `position` attends to."""
        return max(0, position - self._window + 1) // BLOCK_TOKENS if self._window else 0

    def _reach(self, sequence: Sequence, computed: int) -> int:
        """Returns how many blocks the sequence's table needs for its next step."""
        end = len(sequence.tokens)
        if self._window:
            end = min(end, max(computed, self._window) + self._token_budget)
        return -(-end // BLOCK_TOKENS)

    def _grow(self) -> None:
        """Finds each running sequence the blocks that it is about to write, oldest first."""
        for sequence in self.running[:]:
            blocks = sequence.blocks  # preemption empties it
            while blocks and len(blocks) < self._reach(sequence, sequence.computed):
                if self._make_room():
                    blocks.append(self.pool.allocate())
            writes_last = isinstance(sequence, Beam) and sequence.pending == 1
            while writes_last and blocks and self.pool.is_shared(blocks[-1]):
                if self._make_room():
                    shared, blocks[-1] = blocks[-1], self.pool.allocate()
                    self.pool.drop([shared])
                    self._copies[sequence] = shared, blocks[-1]

    def _make_room(self) -> bool:
        """Says whether a block is available. If not, it preempts the youngest."""
        if self.pool.available:
            return True
        youngest = self.running[-1]
        self.remove(youngest)
        search = search_of(youngest)
        self.waiting.appendleft(search.restart() if search else youngest)
        self.preemptions += 1
        return False

    def _admit(self, runs: list[Run], budget: int, *, whole: bool) -> int:
        """Adds runs from the head of the queue, and returns their total length."""
        used = 0
        while self.waiting and used < budget and self._has_a_place(sequence := self.waiting[0]):
            passed, found = self._find_prefix(sequence)
            known = passed + len(found)
            pending = len(sequence.tokens) - known * BLOCK_TOKENS
            fresh = self._reach(sequence, known * BLOCK_TOKENS) - known
            # A block is left for each running sequence, or the newcomer would soon be preempted.
            needed = fresh + len(found) - self.pool.count_held(found) + len(self.running)
            if needed > self.pool.available or (whole and pending > budget - used):
                break
            if self._next_block_is_coming(sequence, known):
                break

            self.pool.share(found)
            found += [self.pool.allocate() for _ in range(fresh)]
            sequence.blocks += array("i", [_PASSED] * passed + found)
            sequence.passed_blocks, sequence.published_blocks = passed, known
            sequence.computed = known * BLOCK_TOKENS
            if sequence.begin():
                self.prefix_queries += len(sequence.tokens)
                self.prefix_hits += sequence.computed
            self.running.append(self.waiting.popleft())
            if isinstance(sequence, Beam):
                self._searches.add(sequence.search)
            if count := min(self._computable(sequence), budget - used):
                runs.append((sequence, count))
                used += count
        return used

    def _has_a_place(self, sequence: Sequence) -> bool:
        """Says whether it may be admitted. A search reserves places and blocks for all beams."""
        search, others = search_of(sequence), self._searches
        taken = len(self.running) + sum(other.size - len(other.living) for other in others)
        if search is None:
            return taken < self.max_seqs
        blocks = search.most_blocks + sum(other.most_blocks for other in others)
        return taken + search.size <= self.max_seqs and blocks <= self.pool.total

    def _find_prefix(self, sequence: Sequence) -> tuple[int, list[int]]:
        """Finds the longest cached prefix: how many blocks its window has passed, and the rest."""
        reusable = sequence.reusable_blocks
        blocks: list[int] = []
        gap = end = 0  # just past the last block that is missing; the longest prefix so far
        for index in range(reusable):
            block = self.pool.find(sequence.block_hash(index))
            blocks.append(_PASSED if block is None else block)
            if block is None:
                gap = index + 1
                if gap > self._first_visible(reusable * BLOCK_TOKENS):
                    break
            elif gap <= self._first_visible((index + 1) * BLOCK_TOKENS):
                end = index + 1
        passed = self._first_visible(end * BLOCK_TOKENS)
        return passed, blocks[passed:end]

    def _next_block_is_coming(self, sequence: Sequence, index: int) -> bool:
        """Says whether a running sequence is about to publish it, so that waiting saves work."""
        if not self.pool.max_cached or index >= sequence.reusable_blocks:
            return False
        end = (index + 1) * BLOCK_TOKENS
        return any(
            other.published_blocks <= index
            and end <= other.known
            and other.block_hash(index) == sequence.block_hash(index)
            for other in self.running
        )
