"""`Executor` on a GPU. Small steps are padded to a few sizes, whether or not they have graphs."""

from bisect import bisect_left

import torch

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.draws import DeviceSampled
from halfbyte.backends.cuda.graphs import Graphs
from halfbyte.backends.cuda.staging import Staging, layout
from halfbyte.backends.protocol import Batch, Forward, Ints, StepLimits
from halfbyte.backends.sampling import Sampled

_SIZES = (
    1,
    2,
    4,
    8,
    16,
    24,
    32,
    48,
    64,
    *range(96, 257, 32),
    320,
    384,
    448,
    *range(512, 1025, 128),
)
_USUAL_LARGEST = 256
"""On all but large cards, a longer step takes more time than Python takes to launch it."""


def padded_sizes(limits: StepLimits, *, large: bool = False) -> list[int]:
    wanted = _SIZES[-1] if large else max(limits.sequences, _USUAL_LARGEST)
    largest = min(limits.tokens, wanted, _SIZES[-1])
    return [size for size in _SIZES if size < largest] + [largest]


class CudaExecutor:
    def __init__(
        self,
        card: Card,
        forward: Forward,
        limits: StepLimits,
        context: int,
        graphs: Graphs | None,
        *,
        large: bool = False,
    ) -> None:
        self._card = card
        self._forward = forward
        self._sizes = padded_sizes(limits, large=large)
        self._staging = Staging(card.device, limits, context)
        self._graphs = graphs

    def run(self, batch: Batch, rows: Ints, previous: Sampled | None) -> torch.Tensor | None:
        size = self._padded_size(batch, len(rows))
        drawn = previous.tokens if isinstance(previous, DeviceSampled) else None
        with self._card.current():
            staged = self._staging.stage(batch, rows, size, drawn)

            def step() -> torch.Tensor | None:
                return self._forward(*staged.resolve())

            # Padded even with images, which only the first rank has: all must sum equal shapes.
            if size is None or batch.images or self._graphs is None:
                hidden: torch.Tensor | None = step()
            else:
                hidden = self._graphs.run((size, layout(batch)), step)
        return hidden

    def _padded_size(self, batch: Batch, rows: int) -> int | None:
        """Returns the size to pad a step to, or None if no recording could serve it."""
        needed = max(len(batch.token_ids), rows)
        if rows == 0 or needed > self._sizes[-1]:
            return None
        return self._sizes[bisect_left(self._sizes, needed)]
