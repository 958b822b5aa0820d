"""Reduces a prompt's hidden states to one vector, however the prompt was divided among steps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import Floats
from halfbyte.checkpoint.embeddings import Pooling
from halfbyte.errors import EngineError


class Pooler:
    """Takes hidden states in the order of their positions, from `next` to the prompt's end."""

    def __init__(self, modes: Sequence[Pooling], length: int) -> None:
        self._modes, self._length = modes, length
        self._held: dict[Pooling, NDArray[np.float64]] = {}
        self.next = length - 1 if set(modes) == {"lasttoken"} else 0

    def add(self, states: Floats) -> None:
        # One at a time, since NumPy's order of a sum depends on the number of its terms.
        for state in states.astype(np.float64):
            self.next += 1
            for mode in set(self._modes):
                term = state * self.next if mode == "weightedmean" else state
                if mode == "lasttoken" or mode not in self._held:
                    self._held[mode] = term.copy()
                elif mode == "max":
                    np.maximum(self._held[mode], term, out=self._held[mode])
                elif mode != "cls":
                    self._held[mode] += term

    def result(self) -> Floats | None:
        """Returns the modes' vectors end to end, once every position has been added."""
        if (count := self.next) < self._length:
            return None
        divisors = {
            "mean": count,
            "mean_sqrt_len_tokens": count**0.5,
            "weightedmean": count * (count + 1) / 2,
        }
        parts = [self._held[mode] / divisors.get(mode, 1) for mode in self._modes]
        vector: Floats = np.concatenate(parts, dtype=np.float32)
        if not np.isfinite(vector).all():
            raise EngineError("No vector could be made: the model's hidden states are not finite.")
        return vector
