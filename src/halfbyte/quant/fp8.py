"""FP8: weight[n, k] = float8[n, k] * scale, with one scale a tensor, a row, a group or a block.

Writers differ in what they call the scale. Despite its name, `weight_scale_inv` multiplies, except
in GPTQModel's files, whose config says `weight_scale_semantics: inverse`. There it divides.
"""

import numpy as np

from halfbyte.quant.factors import read_finite, read_reciprocal
from halfbyte.quant.grid import find_grid
from halfbyte.quant.module import Module, matrix_shape, refusal
from halfbyte.quant.packing import as_bytes
from halfbyte.quant.planned import PlannedMatrix
from halfbyte.quant.stored import DTYPES, FLOATS
from halfbyte.quant.weight import BitField, QuantizedWeight

CODE_TYPES = ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ")
_SCALE_PARTS = ("weight_scale", "weight_scale_inv", "qscale_weight")


def plan(module: Module) -> PlannedMatrix:
    weight = module.take("weight", CODE_TYPES)
    shape = matrix_shape(weight)
    module.check_expected(weight, shape)
    scale_part = next((part for part in _SCALE_PARTS if part in module.parts), _SCALE_PARTS[0])
    scales = module.take(scale_part, FLOATS)
    grid = find_grid(module, scales, shape)
    take_unused_zero_point(module)
    module.compare_method("fp8", "compressed-tensors", "fbgemm-fp8", "modelopt", "auto-round")
    divides = module.declared.divides_by_scale

    def load() -> QuantizedWeight:
        table = np.arange(256, dtype=np.uint8).view(DTYPES[weight.dtype]).astype(np.float32)
        field = BitField.from_codes(weight.read().view(np.uint8), 8)
        scale = grid.factor(read_reciprocal(scales) if divides else read_finite(scales))
        return grid.groups.apply(QuantizedWeight((field,), scale, table=table))

    return module.planned(
        "FP8" if weight.dtype == "F8_E4M3" else f"FP8 {weight.dtype.removeprefix('F8_')}",
        shape,
        8,
        grid.groups.size,
        load,
        factor_bytes=grid.nbytes("F32" if divides else scales.dtype),
        act_order=grid.groups.act_order,
    )


def take_unused_zero_point(module: Module) -> None:
    """Floating-point codes have no zero point, but some writers save one that is all zeros."""
    zeros = module.take_optional("weight_zero_point")
    if zeros is not None and as_bytes(zeros.read()).any():
        raise refusal(
            zeros,
            "is not zero, which floating-point codes do not allow",
            "Use a symmetric quantization of this model.",
        )
