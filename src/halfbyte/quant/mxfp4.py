"""MXFP4: weight[n, k] = e2m1(code[n, k]) * 2 ** (scales[n, k // 32] - 127).

blocks  uint8  [out, in / 32, 16]  neighbours share a byte, low nibble first; bit 3 is the sign
scales  uint8  [out, in / 32]      255 is NaN

Those are gpt-oss's names. compressed-tensors stores the same bytes as `weight_packed`, which is
[out, in / 2], and `weight_scale`.
"""

from halfbyte.quant.factors import finite
from halfbyte.quant.fp8 import take_unused_zero_point
from halfbyte.quant.module import Module, check_shape, matrix_shape
from halfbyte.quant.nvfp4 import E2M1
from halfbyte.quant.packing import ceil_div, row_fields
from halfbyte.quant.planned import PlannedMatrix, Shape
from halfbyte.quant.stored import DTYPES, StoredTensor
from halfbyte.quant.weight import Factor, QuantizedWeight

SCALE_TYPES = ("U8", "F8_E8M0")
_GROUP = 32


def plan_blocks(module: Module) -> PlannedMatrix:
    blocks, scales = module.take("blocks", ["U8"]), module.take("scales", SCALE_TYPES)
    outputs, groups = matrix_shape(scales)
    check_shape(blocks, (outputs, groups, _GROUP // 2))
    module.compare_method("mxfp4")
    return _plan(module, blocks, scales, (outputs, groups * _GROUP))


def plan_packed(module: Module) -> PlannedMatrix:
    packed, scales = module.take("weight_packed", ["U8"]), module.take("weight_scale", SCALE_TYPES)
    outputs, row_bytes = matrix_shape(packed)
    check_shape(scales, (outputs, ceil_div(2 * row_bytes, _GROUP)))
    module.take_optional("weight_shape")
    take_unused_zero_point(module)
    module.compare_method("compressed-tensors", "auto-round")
    return _plan(module, packed, scales, (outputs, 2 * row_bytes))


def _plan(module: Module, codes: StoredTensor, scales: StoredTensor, shape: Shape) -> PlannedMatrix:
    outputs, inputs = shape
    module.check_expected(codes, shape)
    module.compare_sizes(4, _GROUP, inputs)

    def load() -> QuantizedWeight:
        return QuantizedWeight(
            row_fields(codes.read().reshape(outputs, -1), inputs, 4),
            Factor(finite(scales.read().view(DTYPES["F8_E8M0"]), scales), _GROUP),
            table=E2M1,
        )

    return module.planned("MXFP4", shape, 4, _GROUP, load, factor_bytes=scales.nbytes)
