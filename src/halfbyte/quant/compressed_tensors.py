"""compressed-tensors' integers: weight[n, k] = weight_scale[n, g] * (value[n, k] - zero[n, g]).

weight_packed      int32  [out, in * bits / 32]      value + 2^(bits - 1), low bits first
  or weight        int8   [out, in]                  the value itself
weight_shape       int64  [2]                        as packing pads the inputs
weight_scale       float  [out, groups]              or one for the tensor, or one a block
weight_zero_point  int32  [out * bits / 32, groups]  packed like the values, but along outputs
                   or int8, shaped like the scales   the zero itself; absent if symmetric
weight_g_idx       int32  [in]                       only under `actorder: group`

W8A8 files also ask for quantized activations, which only loses accuracy and is not imitated.
"""

from collections.abc import Callable

import numpy as np

from halfbyte.quant import dense
from halfbyte.quant.factors import read_finite, zero_factor
from halfbyte.quant.grid import Grid, find_grid
from halfbyte.quant.module import Module, check_shape, matrix_shape, refusal
from halfbyte.quant.packing import CODE_BITS, ceil_div, row_fields, signed_byte_field, unpack_rows
from halfbyte.quant.planned import PlannedMatrix, Shape
from halfbyte.quant.stored import FLOATS, StoredTensor
from halfbyte.quant.weight import BitField, Factor, QuantizedWeight


def plan_packed(module: Module) -> PlannedMatrix:
    packed = module.take("weight_packed", ["I32"])
    outputs, words = matrix_shape(packed)
    inputs = _inputs(module, outputs)
    widths = [bits for bits in CODE_BITS if ceil_div(inputs * bits, 32) == words]
    if len(widths) > 1:
        widths = [bits for bits in widths if bits in module.declared.bits]
    if len(widths) != 1:
        raise refusal(packed, f"has {words} words for {inputs} inputs, which fits no bit width")
    bits = widths[0]
    return _plan(
        module, packed, (outputs, inputs), bits, lambda: row_fields(packed.read(), inputs, bits)
    )


def plan_int8(module: Module) -> PlannedMatrix:
    weight = module.take("weight", ["I8"])
    module.take_optional("weight_shape")
    return _plan(
        module, weight, matrix_shape(weight), 8, lambda: (signed_byte_field(weight.read()),)
    )


def plan_uncompressed(module: Module) -> PlannedMatrix:
    """Plans floating-point weights beside scales: never rounded, or codes that were cast."""
    weight = module.take("weight")
    if not module.declared.uncompressed:
        raise refusal(
            weight,
            f"has type {weight.dtype} but also a weight_scale, so it may or may not be scaled",
            "Use the files as their quantizer wrote them, with no cast.",
        )
    for part in ("weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale"):
        module.take_optional(part)
    module.notes.append("The weights were saved uncompressed; using them without their scales.")
    return dense.plan(module)


def _inputs(module: Module, outputs: int) -> int:
    if "weight_shape" not in module.parts and module.expected[1]:
        return module.expected[1]
    tensor = module.take("weight_shape", ["I64", "I32"])
    check_shape(tensor, (2,))
    rows, inputs = map(int, tensor.read())
    if rows != outputs or inputs <= 0:
        raise refusal(tensor, f"says {[rows, inputs]}, but weight_packed has {outputs} rows")
    return inputs


def _plan(
    module: Module,
    codes: StoredTensor,
    shape: Shape,
    bits: int,
    read_fields: Callable[[], tuple[BitField, ...]],
) -> PlannedMatrix:
    module.check_expected(codes, shape)
    scales = module.take("weight_scale", FLOATS)
    grid = find_grid(module, scales, shape)
    read_zero = _plan_zero(module, scales, grid, shape, bits)
    module.compare_method("compressed-tensors", "auto-round")
    module.compare_sizes(bits, grid.groups.size, shape[1])

    def load() -> QuantizedWeight:
        scale = grid.factor(read_finite(scales))
        return grid.groups.apply(QuantizedWeight(read_fields(), scale, zero=read_zero()))

    zero_bytes = grid.nbytes("U8") if "weight_zero_point" in module.parts else 0
    return module.planned(
        f"compressed-tensors int{bits}",
        shape,
        bits,
        grid.groups.size,
        load,
        factor_bytes=grid.nbytes(scales.dtype) + zero_bytes,
        act_order=grid.groups.act_order,
    )


def _plan_zero(
    module: Module, scales: StoredTensor, grid: Grid, shape: Shape, bits: int
) -> Callable[[], Factor]:
    middle = 1 << (bits - 1)
    if "weight_zero_point" not in module.parts and module.declared.symmetric is not False:
        return lambda: Factor.constant(middle, shape)
    stored = module.take("weight_zero_point", ["I32", "I8"])
    packed = stored.dtype == "I32" and stored.shape != scales.shape
    rows = ceil_div(shape[0], grid.height)
    check_shape(stored, (ceil_div(rows * bits, 32), grid.groups.count) if packed else scales.shape)

    def read() -> Factor:
        values = stored.read()
        if packed:
            zeros = unpack_rows(values.T, rows, bits).T
        elif -middle <= values.min() and values.max() < middle:
            zeros = values.astype(np.uint8) + np.uint8(middle)
        else:
            raise refusal(stored, f"has values that do not fit in {bits} bits")
        return zero_factor(grid.spread(zeros), grid.groups.span, shape)

    return read
