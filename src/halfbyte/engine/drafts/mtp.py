"""Drafts with the model's own MTP head."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from halfbyte.backends.protocol import Batch, Ints
from halfbyte.engine.caches import Caches
from halfbyte.engine.drafts.drafter import Drafts, Interruptible, ModelRecord, Offer, Pace, draw_for
from halfbyte.engine.sequence import Sequence
from halfbyte.engine.step import pack
from halfbyte.runtime.protocol import Model


class MtpHead:
    """A `Drafter` that writes in the blocks and slots of the step that will check its draft.

    It draws with the model's own sampler, so no token of the step may still be in flight.
    """

    def __init__(self, runner: Model, caches: Caches) -> None:
        self._runner, self._caches, self._pace = runner, caches, Pace()
        self._records = defaultdict[Sequence, ModelRecord](ModelRecord)
        self._unchecked: dict[Sequence, tuple[int, list[int]]] = {}  # a position, and its draft

    def offer(self, sequence: Sequence) -> Offer:
        record = self._records[sequence]
        start, draft = self._unchecked.pop(sequence, (0, []))
        record.check(draft, sequence.tokens[start : start + len(draft)])
        return record.offer(self._pace)

    def write(self, counts: Mapping[Sequence, int], computing: Interruptible) -> Drafts:
        sequences, runner = list(counts), self._runner
        blanks = {one: [0] * (count - 1) for one, count in counts.items()}
        _, whole, _ = pack([(one, 1) for one in sequences], blanks, self._caches)
        drafts: Drafts = {one: [] for one in sequences}
        runs, depth = list(range(len(sequences))), 0
        while runs:
            started, going_on = time.monotonic(), []
            batch = _one_token_each(whole, np.array(runs, np.int32), depth)
            draws = [draw_for(sequences[run], sequences[run].known + depth) for run in runs]
            with computing:
                drawn = runner.draw(runner.guess(batch), draws).result()
            depth += 1
            for run, one in zip(runs, drawn, strict=True):
                if not one.failure:
                    drafts[sequences[run]].append(one.token)
                    if depth < counts[sequences[run]]:
                        whole.token_ids[whole.starts[run] + depth] = one.token
                        going_on.append(run)
            runs = going_on
            self._pace.observe(time.monotonic() - started)
        self._unchecked |= {one: (one.known, draft) for one, draft in drafts.items()}
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self._unchecked.pop(sequence, None)


def _one_token_each(whole: Batch, runs: Ints, depth: int) -> Batch:
    """Takes the token at this depth of these runs, which reads the slot of the one before it."""
    assert whole.state_slots is not None
    rows = whole.starts[runs] + depth
    slots = whole.state_slots[rows]
    if depth:
        slots[:, 0] = whole.state_slots[rows - 1, 1]
    return replace(
        whole,
        token_ids=whole.token_ids[rows],
        positions=whole.positions[rows],
        starts=np.arange(len(rows) + 1, dtype=np.int32),
        block_tables=tuple(table[runs] for table in whole.block_tables),
        rotary_positions=None if whole.rotary_positions is None else whole.rotary_positions[rows],
        adapters=None if whole.adapters is None else whole.adapters[rows],
        state_slots=slots,
    )
