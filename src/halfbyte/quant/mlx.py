"""MLX: weight[n, k] = scales[n, g] * code[n, k] + biases[n, g], where g = k // group_size.

weight  uint32  [out, in * bits / 32]   a stream of codes, low bits first, that crosses words
scales  float   [out, in / group_size]
biases  float   [out, in / group_size]

The modes mxfp4, nvfp4 and mxfp8 have no biases, and store their 8-bit scales as uint8. The shapes
give only bits * group_size, so it takes the number of inputs to tell the two apart.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfbyte.quant.factors import finite, negated, read_finite
from halfbyte.quant.module import Module, check_shape, matrix_shape, refusal
from halfbyte.quant.nvfp4 import E2M1
from halfbyte.quant.packing import CODE_BITS, row_fields
from halfbyte.quant.planned import PlannedMatrix
from halfbyte.quant.stored import DTYPES, FLOATS, StoredTensor
from halfbyte.quant.weight import Factor, QuantizedWeight

_USUAL_GROUP = 64
_ANOTHER = "Convert the model again with 2, 3, 4, 5, 6 or 8 bits, in one of MLX's usual modes."


class _FloatMode(NamedTuple):
    name: str
    levels: NDArray[np.float32]
    scale_type: str


_E4M3 = np.arange(256, dtype=np.uint8).view(DTYPES["F8_E4M3"]).astype(np.float32)
_FLOAT_MODES = {  # by bits and group size
    (4, 32): _FloatMode("MXFP4", E2M1, "F8_E8M0"),
    (4, 16): _FloatMode("NVFP4", E2M1, "F8_E4M3"),
    (8, 32): _FloatMode("MXFP8", _E4M3, "F8_E8M0"),
}


def plan_affine(module: Module) -> PlannedMatrix:
    packed, scales = module.take("weight", ["U32"]), module.take("scales", FLOATS)
    biases = module.take("biases", FLOATS)
    outputs, inputs, bits, group = _sizes(module, packed, scales)
    check_shape(biases, scales.shape)

    def load() -> QuantizedWeight:
        added = read_finite(biases)
        return QuantizedWeight(
            row_fields(packed.read(), inputs, bits),
            Factor(read_finite(scales), group),
            offset=Factor(negated(added) if added.itemsize == 2 else -added, group),
        )

    factor_bytes = scales.nbytes + biases.nbytes
    return module.planned("MLX", (outputs, inputs), bits, group, load, factor_bytes=factor_bytes)


def plan_floats(module: Module) -> PlannedMatrix:
    packed, scales = module.take("weight", ["U32"]), module.take("scales", ["U8"])
    outputs, inputs, bits, group = _sizes(module, packed, scales)
    if (mode := _FLOAT_MODES.get((bits, group))) is None:
        raise refusal(packed, f"has {bits}-bit floats in groups of {group}", _ANOTHER)

    def load() -> QuantizedWeight:
        values = finite(scales.read().view(DTYPES[mode.scale_type]), scales)
        fields = row_fields(packed.read(), inputs, bits)
        return QuantizedWeight(fields, Factor(values, group), table=mode.levels)

    name, shape = f"MLX {mode.name}", (outputs, inputs)
    return module.planned(name, shape, bits, group, load, factor_bytes=scales.nbytes)


def _sizes(module: Module, packed: StoredTensor, scales: StoredTensor) -> tuple[int, int, int, int]:
    """Returns the outputs, the inputs, the bits of a code and the size of a group."""
    (outputs, words), (_, groups) = matrix_shape(packed), matrix_shape(scales)
    inputs = module.expected[1] or groups * max(module.declared.group_sizes or [_USUAL_GROUP])
    if inputs < groups or 32 * words % inputs or inputs % groups:
        raise refusal(
            packed, f"has {words} words and {groups} groups a row, which fit no {inputs} inputs"
        )
    bits, group = 32 * words // inputs, inputs // groups
    if bits not in CODE_BITS:
        raise refusal(packed, f"has {bits}-bit codes, which are not supported", _ANOTHER)
    module.check_expected(packed, (outputs, inputs))
    check_shape(scales, (outputs, groups))
    module.compare_method("mlx")
    module.compare_sizes(bits, group, inputs)
    return outputs, inputs, bits, group
