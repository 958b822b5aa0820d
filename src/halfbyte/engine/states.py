"""The states of recurrent layers, each of which sums up all the tokens before one position.

A step reads one slot and writes others, so it may run twice, and beams share a slot with no copy. A
state cannot be cut at a token. So a cached prefix is a snapshot at a block's edge, and a draft has
a slot for each of its tokens.
"""

import numpy as np

from halfbyte.backends.protocol import BLOCK_TOKENS, Ints
from halfbyte.engine.blocks import BlockPool
from halfbyte.engine.sequence import Sequence
from halfbyte.runtime.pools import SLOTS_A_SEQUENCE

_OUTPUT_SNAPSHOT_TOKENS = 256  # an output keeps one snapshot, at the last multiple of this
_NONE = -1


class States:
    """Lends out slots. Every place in a step is sure of two; snapshots and drafts get the rest."""

    def __init__(self, slots: int, max_cached: int, places: int) -> None:
        self.pool = BlockPool(slots, max_cached, kept_spare=SLOTS_A_SEQUENCE)
        self._most_extra = slots - SLOTS_A_SEQUENCE * places
        self._extra: set[int] = set()  # the slots that are held for a snapshot or a draft

    def has(self, sequence: Sequence, position: int) -> bool:
        return not position or self.pool.find(_hash_at(sequence, position)) is not None

    def touch(self, sequence: Sequence, position: int) -> None:
        """Makes the snapshot at a position, if there is one, the last to be evicted."""
        if (slot := self.pool.find(_hash_at(sequence, position))) is not None:
            self.pool.touch([slot])

    def start(self, sequence: Sequence) -> None:
        """Takes hold of the snapshot that `has` found at the sequence's position."""
        if position := sequence.computed:
            slot = self.pool.find(_hash_at(sequence, position))
            assert slot is not None
            self.pool.share([slot])
            sequence.states[position] = slot

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Takes slots for a draft's tokens, and says for how many."""
        first = len(sequence.tokens) + 1
        return sum(self._take_extra(sequence, position) for position in range(first, first + count))

    def slots(self, sequence: Sequence, end: int, drafted: int) -> Ints:
        """Returns the `Batch.state_slots` of a run that ends before `end`, and of its draft."""
        start, states = sequence.computed, sequence.states
        if end not in states:
            states[end] = self.pool.allocate()
        for position in sequence.checkpoints:
            if start < position < end:
                self._take_extra(sequence, position)
        slots = np.full((end + drafted - start, 2), _NONE, np.int32)
        slots[0, 0] = states.get(start, _NONE)
        for position, slot in states.items():
            if start < position <= end + drafted:
                slots[position - start - 1, 1] = slot
        return slots

    def forget_ahead(self, sequence: Sequence) -> None:
        """Frees the slots of tokens that were planned or drafted, and never counted as computed."""
        for position in [one for one in sequence.states if one > sequence.computed]:
            self._drop(sequence, position)

    def advance(self, sequence: Sequence) -> None:
        """Frees the state that a launched run reads, since the device will have read it first."""
        if sequence.computed:
            self._drop(sequence, sequence.computed)

    def commit(self, sequence: Sequence, end: int) -> None:
        """Publishes the snapshots up to `end`, and keeps only the state there."""
        for position, slot in sorted(sequence.states.items()):
            if position > end:
                break
            if position in sequence.checkpoints:
                self.pool.publish(slot, _hash_at(sequence, position))
            elif position > sequence.prompt_length and not position % _OUTPUT_SNAPSHOT_TOKENS:
                self.pool.publish(slot, _hash_at(sequence, position))
                if (earlier := position - _OUTPUT_SNAPSHOT_TOKENS) > sequence.prompt_length:
                    self.pool.retract(_hash_at(sequence, earlier))
            if position < end:
                self._drop(sequence, position)
            else:
                self._extra.discard(slot)

    def stop(self, sequence: Sequence) -> None:
        for position in list(sequence.states):
            self._drop(sequence, position)

    def _take_extra(self, sequence: Sequence, position: int) -> bool:
        if position not in sequence.states and len(self._extra) < self._most_extra:
            self._extra.add(sequence.states.setdefault(position, self.pool.allocate()))
        return position in sequence.states

    def _drop(self, sequence: Sequence, position: int) -> None:
        slot = sequence.states.pop(position)
        self._extra.discard(slot)
        self.pool.drop([slot])


def _hash_at(sequence: Sequence, position: int) -> bytes:
    return sequence.block_hash(position // BLOCK_TOKENS - 1)
