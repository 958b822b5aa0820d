"""The block tables of the running sequences, in one array that lasts from step to step."""

import numpy as np

from halfbyte.backends.protocol import BLOCK_TOKENS, Ints
from halfbyte.engine.sequence import Sequence
from halfbyte.errors import EngineError
from halfbyte.runtime.memory import MemoryPlan


class BlockTables:
    """Gives each running sequence a row, its slot, which is written only when its blocks change."""

    def __init__(self, memory: MemoryPlan, group: int) -> None:
        self._group = group
        slots, longest = memory.step_sequences, -(-memory.max_model_len // BLOCK_TOKENS)
        self._tables = np.zeros((slots, longest), np.int32)  # takes memory only as it is written
        self._widths = [0] * slots
        self._free = list(reversed(range(slots)))

    def add(self, sequence: Sequence) -> None:
        sequence.slot = self._free.pop()
        self.update(sequence)

    def update(self, sequence: Sequence) -> None:
        blocks = sequence.tables[self._group]
        self._widths[sequence.slot] = width = len(blocks)
        self._tables[sequence.slot, :width] = blocks

    def remove(self, sequence: Sequence) -> None:
        self._tables[sequence.slot, : self._widths[sequence.slot]] = 0
        self._widths[sequence.slot] = 0
        self._free.append(sequence.slot)

    def gather(self, slots: Ints) -> Ints:
        """Returns a copy of these rows, padded with zeros."""
        return self._tables[:, : max(self._widths)].take(slots, axis=0)

    def check(self, running: list[Sequence]) -> None:
        """Raises unless exactly these sequences have slots, and those hold their blocks."""
        slots = sorted([*self._free, *(one.slot for one in running)])
        if slots != list(range(len(self._widths))) or any(
            self._tables[one.slot, : self._widths[one.slot]].tolist()
            != one.tables[self._group].tolist()
            for one in running
        ):
            raise EngineError("A block table is out of date; please report this as a bug.")
