"""Scales with outputs as their first axis: one a tensor, a row, a group of inputs or a block."""

from dataclasses import dataclass

import numpy as np

from halfbyte.quant.groups import Groups, consecutive_size, find_groups
from halfbyte.quant.module import Module, refusal
from halfbyte.quant.planned import Shape
from halfbyte.quant.stored import DTYPES, StoredTensor
from halfbyte.quant.weight import Array, Factor


@dataclass(frozen=True)
class Grid:
    """Each scale covers `height` outputs and one of `groups`."""

    outputs: int
    height: int
    groups: Groups

    def spread(self, values: Array) -> Array:
        """Anything shaped like the scales, as [outputs, groups]."""
        values = values.reshape(-1, self.groups.count)
        if self.height == 1:
            return values
        return values[np.arange(self.outputs) // self.height]

    def factor(self, values: Array) -> Factor:
        return Factor(self.spread(values), self.groups.span)

    def nbytes(self, dtype: str) -> int:
        return self.outputs * self.groups.count * DTYPES[dtype].itemsize


def find_grid(module: Module, scales: StoredTensor, shape: Shape) -> Grid:
    outputs, inputs = shape
    match scales.shape:
        case () | (1,):
            rows, count = 1, 1
        case (rows,) if rows == outputs:
            count = 1
        case (rows, count) if 0 < rows <= outputs and 0 < count <= inputs:
            pass
        case _:
            raise refusal(
                scales, f"has shape {list(scales.shape)}, which cannot scale a {list(shape)} matrix"
            )
    if rows == outputs or (rows, count) == (1, 1):
        groups = find_groups(module, scales, inputs, count, "weight_g_idx")
        return Grid(outputs, outputs // rows, groups)
    block = module.declared.block_shape or ()
    if (rows, count) == (2, 1) and not block and outputs % 2 == 0:  # gate's, then up's
        return Grid(outputs, outputs // 2, Groups(1, inputs))
    height = consecutive_size(scales, outputs, rows, block[:1], "outputs")
    return Grid(outputs, height, Groups(count, consecutive_size(scales, inputs, count, block[1:])))
