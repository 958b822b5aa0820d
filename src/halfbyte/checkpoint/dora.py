"""DoRA (Liu et al., 2024): each row of base + update is scaled to a length that was trained.

So it is LoRA with a gain for each output: magnitude / length of that row. The lengths are those of
the base that is served, as they are in PEFT. In an embedding they are the columns'.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from halfbyte.checkpoint.plan import Lora, Matrix, Vector
from halfbyte.errors import CheckpointError
from halfbyte.quant.weight import Weight

_WEIGHTS_AT_ONCE = 1 << 18  # so that they are still in the cache when they are read again


def with_gain(
    lora: Lora, magnitude: Vector, base: Matrix, as_run: Callable[[Weight], Weight], is_table: bool
) -> Lora:
    """Plans the gain, which reads all of `base` when it is loaded."""

    def load() -> NDArray[np.float32]:
        a, b = lora.a.load().dequantize(), lora.scale * lora.b.load().dequantize()
        left, right = (a.T, b.T) if is_table else (b, a)
        slabs = (slab + left[rows] @ right for rows, slab in _slabs(base, as_run))
        if is_table:
            squares = sum(np.square(slab).sum(axis=0, dtype=np.float64) for slab in slabs)
        else:
            squares = np.concatenate([np.einsum("ij,ij->i", slab, slab) for slab in slabs])
        with np.errstate(all="ignore"):
            gain: NDArray[np.float32] = (magnitude.load() / np.sqrt(squares)).astype(np.float32)
        if not np.isfinite(gain).all():
            raise CheckpointError(
                f"{magnitude.name} scales a row that is zero or not finite, so DoRA has no result. "
                "Use the base that the adapter was trained on, or an earlier save."
            )
        return gain

    return replace(lora, gain=replace(magnitude, load=load))


def _slabs(
    matrix: Matrix, as_run: Callable[[Weight], Weight]
) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    weight, (count, columns) = matrix.load(), matrix.shape
    step = max(_WEIGHTS_AT_ONCE // columns, 1)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        yield rows, as_run(weight.take_rows(rows)).dequantize()
