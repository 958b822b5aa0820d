"""Decides which tokens each step computes. There are no phases, only tokens left to compute."""

from collections import deque

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.engine.blocks import BlockPool
from halfbyte.engine.sequence import Sequence

Run = tuple[Sequence, int]
"""A sequence, and how many of its pending tokens to compute."""


class Scheduler:
    """First come, first served, under a budget of tokens a step.

    A sequence is admitted when all its tokens fit in the cache. When one then needs another
    block and there is none, the youngest gives up its blocks and is later recomputed. The oldest
    never does, and fits by itself, so every request ends.
    """

    def __init__(self, pool: BlockPool, max_seqs: int, token_budget: int) -> None:
        self.pool = pool
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self.prefix_queries = 0
        self.prefix_hits = 0
        self._max_seqs = min(max_seqs, token_budget)  # so that each can have a token every step
        self._token_budget = token_budget

    def schedule(self) -> list[Run]:
        """The next step's work. Nothing counts as computed until `advance` says so."""
        self._grow()
        runs = [(sequence, 1) for sequence in self.running if sequence.pending == 1]
        budget = self._token_budget - len(runs)
        if len(runs) < len(self.running):
            reading = [sequence for sequence in self.running if sequence.pending > 1]
            # Short prompts may take half of the step, so as not to wait out a very long one.
            budget -= self._admit(runs, budget // 2, whole=True)
            for sequence in reading:
                if count := min(sequence.pending, budget):
                    runs.append((sequence, count))
                    budget -= count
        self._admit(runs, budget, whole=False)
        return runs

    def advance(self, sequence: Sequence, count: int) -> None:
        """Records a computed run, and offers the blocks that it filled to other requests."""
        start = sequence.computed
        sequence.computed += count
        for index in range(start // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index))

    def remove(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self.running.remove(sequence)
            self.pool.drop(sequence.blocks)
            del sequence.blocks[:]
            sequence.computed = 0
        else:
            self.waiting.remove(sequence)

    def check(self) -> None:
        self.pool.check(sequence.blocks for sequence in self.running)

    def _grow(self) -> None:
        """Finds room for each running sequence's newest token, oldest first."""
        for sequence in self.running:  # preemption shortens the list, from its far end
            while sequence.blocks and len(sequence.tokens) > len(sequence.blocks) * BLOCK_TOKENS:
                if self.pool.available:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    youngest = self.running[-1]
                    self.remove(youngest)
                    self.waiting.appendleft(youngest)
                    self.preemptions += 1

    def _admit(self, runs: list[Run], budget: int, *, whole: bool) -> int:
        """Adds runs from the head of the queue, and returns their total length."""
        used = 0
        while self.waiting and used < budget and len(self.running) < self._max_seqs:
            sequence = self.waiting[0]
            found = self.pool.find(map(sequence.block_hash, range(sequence.reusable_blocks)))
            pending = len(sequence.tokens) - len(found) * BLOCK_TOKENS
            fresh = -(-pending // BLOCK_TOKENS)
            # A block is left for each running sequence, or the newcomer would soon be preempted.
            needed = fresh + len(found) - self.pool.count_held(found) + len(self.running)
            if needed > self.pool.available or (whole and pending > budget - used):
                break
            if self._next_block_is_coming(sequence, len(found)):
                break

            self.pool.share(found)
            sequence.blocks.extend(found + [self.pool.allocate() for _ in range(fresh)])
            sequence.computed = len(found) * BLOCK_TOKENS
            if sequence.begin():
                self.prefix_queries += len(sequence.tokens)
                self.prefix_hits += sequence.computed
            self.running.append(self.waiting.popleft())
            count = min(pending, budget - used)
            runs.append((sequence, count))
            used += count
        return used

    def _next_block_is_coming(self, sequence: Sequence, index: int) -> bool:
        """Whether another is about to compute it: better to wait and share than do it twice."""
        if not self.pool.max_cached or index >= sequence.reusable_blocks:
            return False
        end = (index + 1) * BLOCK_TOKENS
        return any(
            other.computed < end <= len(other.tokens)
            and other.block_hash(index) == sequence.block_hash(index)
            for other in self.running
        )
