"""Recurrent layers' states in one reservation, whose pages are taken as they are written."""

import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

_HUGE_PAGE = 2 << 20
_GIVE_BACK = mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE


class MappedStates:
    """`States` in which a slot's layers lie end to end, so that it is given back as one range."""

    def __init__(self, values: Sequence[int], slots: int) -> None:
        self._slot_bytes = -(-4 * sum(values) // mmap.PAGESIZE) * mmap.PAGESIZE
        self._mapping = mmap.mmap(-1, slots * self._slot_bytes, mmap.MAP_PRIVATE)
        if self._slot_bytes >= 4 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # from a kernel without huge pages
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(self._mapping, np.float32).reshape(slots, -1)
        self.layers = np.split(whole, np.cumsum(values), axis=1)[:-1]

    def release(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self._mapping.madvise(_GIVE_BACK, slot * self._slot_bytes, self._slot_bytes)
