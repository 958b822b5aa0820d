"""Drafts with a smaller model that has the same vocabulary."""

import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from halfbyte.backends.protocol import BLOCK_TOKENS, Batch
from halfbyte.engine.blocks import BlockPool
from halfbyte.engine.drafts.drafter import (
    LONGEST_DRAFT,
    Drafts,
    Interruptible,
    ModelRecord,
    Offer,
    Pace,
    draw_for,
)
from halfbyte.engine.sequence import Sequence
from halfbyte.runtime.protocol import Model


@dataclass
class _Progress:
    """How much of a sequence the draft model has in its own cache."""

    blocks: list[int] = field(default_factory=list)
    computed: int = 0
    published: int = 0  # blocks
    # The last draft, which starts at `computed`. All but its last token are in the cache.
    guesses: list[int] = field(default_factory=list)
    record: ModelRecord = field(default_factory=ModelRecord)


class DraftModel:
    """A `Drafter` with a cache and cached prefixes of its own.

    It reads a sequence only when a draft is wanted, and at most a step's tokens at a time.
    """

    def __init__(self, runner: Model, max_cached_blocks: int) -> None:
        self._runner = runner
        self._pool = BlockPool(runner.memory.blocks, max_cached_blocks)
        self._progress: dict[Sequence, _Progress] = {}
        self._pace = Pace()  # of a step that reads no prompt

    def offer(self, sequence: Sequence) -> Offer | None:
        progress = self._progress.setdefault(sequence, _Progress())
        if progress.guesses and sequence.known > progress.computed:
            self._check_guesses(sequence, progress)
        end = min(sequence.known + LONGEST_DRAFT, sequence.longest)
        lacking = _blocks_for(end) - len(progress.blocks)
        if end > self._runner.memory.max_model_len or lacking > self._pool.available:
            return None
        return progress.record.offer(self._pace)

    def write(self, counts: Mapping[Sequence, int], computing: Interruptible) -> Drafts:
        budget, runs = self._runner.memory.step_tokens, {}
        for one in [*counts][: self._runner.memory.step_sequences]:
            progress = self._progress[one]
            progress.guesses = []
            if budget and self._reserve(one, progress, one.known + counts[one] - 1):
                start = min(progress.computed, one.known - 1)
                runs[one] = start, one.tokens[start : min(one.known, start + budget)]
                budget -= len(runs[one][1])
        drafts: Drafts = {one: [] for one in runs}
        while runs:
            with computing:
                drawn = self._step(runs)
            last_runs, runs = runs, {}
            for (one, (start, tokens)), token in zip(last_runs.items(), drawn, strict=True):
                end = start + len(tokens)
                if end <= one.known:
                    self._note_computed(one, end)
                if end >= one.known and token >= 0:
                    drafts[one].append(token)
                    if len(drafts[one]) < counts[one]:
                        runs[one] = end, array("i", [token])
        for one, draft in drafts.items():
            self._progress[one].guesses = draft
        return drafts

    def forget(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence, None):
            self._pool.drop(progress.blocks)
            if surplus := self._pool.take_surplus():
                for pool in range(len(self._runner.memory.pools)):  # one table serves them all
                    self._runner.release(pool, surplus)

    def _check_guesses(self, sequence: Sequence, progress: _Progress) -> None:
        """Keeps the cached guesses that came true."""
        actual = sequence.tokens[progress.computed : sequence.known]
        guesses, progress.guesses = progress.guesses, []
        right = progress.record.check(guesses, actual)
        self._note_computed(sequence, progress.computed + min(right, len(guesses) - 1))

    def _reserve(self, sequence: Sequence, progress: _Progress, end: int) -> bool:
        """Takes any cached prefix and the blocks up to `end`, and says whether there was room."""
        while not progress.blocks[progress.published :] and (
            (progress.published + 1) * BLOCK_TOKENS < sequence.known
            and (block := self._pool.find(sequence.block_hash(progress.published))) is not None
        ):
            self._pool.share([block])
            progress.blocks.append(block)
            progress.published += 1
            progress.computed = progress.published * BLOCK_TOKENS
        lacking = _blocks_for(end) - len(progress.blocks)
        if lacking > self._pool.available:
            return False
        progress.blocks += [self._pool.allocate() for _ in range(lacking)]
        return True

    def _note_computed(self, sequence: Sequence, end: int) -> None:
        progress = self._progress[sequence]
        progress.computed = end
        for index in range(progress.published, end // BLOCK_TOKENS):
            self._pool.publish(progress.blocks[index], sequence.block_hash(index))
            progress.published = index + 1

    def _step(self, runs: dict[Sequence, tuple[int, "array[int]"]]) -> list[int]:
        """Computes tokens from a position on, and draws one to follow each run: -1 if it cannot."""
        started, runner = time.monotonic(), self._runner
        ids = np.concatenate([tokens for _, tokens in runs.values()], dtype=np.int32)
        ids[ids >= runner.vocab_size] = 0  # the larger model may have a few more
        spans = [range(start, start + len(tokens)) for start, tokens in runs.values()]
        starts = np.array([0, *accumulate(map(len, spans))], np.int32)
        tables = [self._progress[one].blocks for one in runs]
        table = np.zeros((len(runs), max(map(len, tables))), np.int32)
        for row, blocks in zip(table, tables, strict=True):
            row[: len(blocks)] = blocks
        batch = Batch(ids, np.concatenate(spans, dtype=np.int32), starts, (table,))
        draws = [draw_for(one, span.stop) for one, span in zip(runs, spans, strict=True)]
        drawn = runner.draw(runner.forward(batch, starts[1:] - 1), draws).result()
        if len(ids) <= 2 * len(runs):
            self._pace.observe(time.monotonic() - started)
        return [one.token for one in drawn]


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
