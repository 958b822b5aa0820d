"""NVFP4: weight[n, k] = e2m1(code[n, k]) * weight_scale[n, k // 16] / weight_global_scale.

weight_packed        uint8          [out, in / 2]   low nibble first; bit 3 is the sign
weight_scale         float8_e4m3fn  [out, in / 16]
weight_global_scale  float32        [1]
"""

import numpy as np

from halfbyte.quant.factors import read_finite, read_reciprocal
from halfbyte.quant.fp8 import take_unused_zero_point
from halfbyte.quant.module import Module, check_shape, matrix_shape
from halfbyte.quant.packing import ceil_div, row_fields
from halfbyte.quant.planned import PlannedMatrix
from halfbyte.quant.stored import FLOATS
from halfbyte.quant.weight import Factor, QuantizedWeight

_GROUP = 16
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E2M1 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])


def plan(module: Module) -> PlannedMatrix:
    packed, scales = module.take("weight_packed", ["U8"]), module.take("weight_scale", ["F8_E4M3"])
    divisor = module.take("weight_global_scale", FLOATS)
    outputs, row_bytes = matrix_shape(packed)
    inputs = 2 * row_bytes
    module.check_expected(packed, (outputs, inputs))
    check_shape(scales, (outputs, ceil_div(inputs, _GROUP)))
    check_shape(divisor, (1,), ())
    module.take_optional("weight_shape")
    take_unused_zero_point(module)
    module.compare_method("compressed-tensors", "auto-round")
    module.compare_sizes(4, _GROUP, inputs)

    def load() -> QuantizedWeight:
        return QuantizedWeight(
            row_fields(packed.read(), inputs, 4),
            Factor(np.broadcast_to(read_reciprocal(divisor), (outputs, 1)), inputs),
            subscale=Factor(read_finite(scales), _GROUP),
            table=E2M1,
        )

    factor_bytes = scales.nbytes + 4 * outputs
    return module.planned("NVFP4", (outputs, inputs), 4, _GROUP, load, factor_bytes=factor_bytes)
