"""AWQ: weight[n, k] = scale[n, g] * (code[n, k] - zero[n, g]) at 4 bits, in three layouts.

           qweight                qzeros                     scales
GEMM       int32 [in, out / 8]    int32 [groups, out / 8]    [groups, out]
GEMV       int32 [out, in / 8]    int32 [out, padded / 8]    [out, padded]
GEMV-fast  int16 [out / 4, in]    float16 [padded, out]      [padded, out]

GEMM's words hold outputs 0, 2, 4, 6, 1, 3, 5, 7 from the lowest nibble up; GEMV's are in order.
GEMV-fast interleaves four rows in runs of 64 inputs and shuffles each 32; its `qzeros`
(`scaled_zeros` in llm-awq) is -scale * zero. Both GEMV layouts pad the groups with zeros, so the
group size need not follow from their shapes.
"""

from collections.abc import Callable

import numpy as np

from halfbyte.quant.factors import negated, read_finite, zero_factor
from halfbyte.quant.groups import Groups, consecutive_size
from halfbyte.quant.module import Module, check_shape, matrix_shape, refusal
from halfbyte.quant.packing import as_bytes, ceil_div, row_fields, steps, unpack_rows
from halfbyte.quant.planned import PlannedMatrix, Shape
from halfbyte.quant.stored import DTYPES, FLOATS, StoredTensor
from halfbyte.quant.weight import BitField, Factor, QuantizedWeight

_WORDS = ("I32", "U32")
_GEMM_SLOTS = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of each of a word's eight outputs
_LABELS = {"gemm": "AWQ GEMM", "gemv": "AWQ GEMV", "gemv_fast": "AWQ GEMV-fast"}


def plan_gemm(module: Module) -> PlannedMatrix:
    qweight, qzeros = module.take("qweight", _WORDS), module.take("qzeros", _WORDS)
    scales = module.take("scales", FLOATS)
    inputs, words = matrix_shape(qweight)
    count, outputs = matrix_shape(scales)[0], 8 * words
    shape = outputs, inputs
    check_shape(scales, (count, outputs))
    check_shape(qzeros, (count, words))
    module.check_expected(qweight, shape)
    span = consecutive_size(scales, inputs, count, module.declared.group_sizes)

    def load() -> QuantizedWeight:
        row_bits = (steps(words, 32)[:, None] + 4 * np.array(_GEMM_SLOTS)).reshape(-1)
        field = BitField(as_bytes(qweight.read()), row_bits, steps(inputs, 32 * words), 4)
        zeros = unpack_rows(qzeros.read(), outputs, 4, _GEMM_SLOTS).T
        scale = Factor(read_finite(scales).T, span)
        return QuantizedWeight((field,), scale, zero=zero_factor(zeros, span, shape))

    return _planned(module, "gemm", shape, Groups(count, span), load, zero_bytes=1)


def plan_gemv(module: Module) -> PlannedMatrix:
    qweight, qzeros = module.take("qweight", _WORDS), module.take("qzeros", _WORDS)
    scales = module.take("scales", FLOATS)
    outputs, words = matrix_shape(qweight)
    shape, padded = (outputs, 8 * words), matrix_shape(scales)[1]
    check_shape(scales, (outputs, padded))
    check_shape(qzeros, (outputs, ceil_div(padded, 8)))
    module.check_expected(qweight, shape)
    groups = _padded_groups(module, scales, shape[1], axis=1)

    def load() -> QuantizedWeight:
        return QuantizedWeight(
            row_fields(qweight.read(), shape[1], 4),
            Factor(read_finite(scales)[:, : groups.count], groups.span),
            zero=zero_factor(unpack_rows(qzeros.read(), groups.count, 4), groups.span, shape),
        )

    return _planned(module, "gemv", shape, groups, load, zero_bytes=1)


def plan_gemv_fast(module: Module) -> PlannedMatrix:
    qweight = module.take("qweight", ["I16"])
    zeros_part = "scaled_zeros" if "scaled_zeros" in module.parts else "qzeros"
    scaled_zeros, scales = module.take(zeros_part, ["F16", "BF16"]), module.take("scales", FLOATS)
    quads, inputs = matrix_shape(qweight)
    outputs = 4 * quads
    check_shape(scales, (matrix_shape(scales)[0], outputs))
    check_shape(scaled_zeros, scales.shape)
    module.check_expected(qweight, (outputs, inputs))
    if inputs % 64:
        raise refusal(qweight, f"has {inputs} inputs, but GEMV-fast packs them in runs of 64")
    groups = _padded_groups(module, scales, inputs, axis=0)

    def load() -> QuantizedWeight:
        n, k = steps(outputs), steps(inputs)
        shuffled = k % 8 // 2 * 8 + k % 2 * 4 + k % 32 // 8
        row_nibbles = n // 4 * (4 * inputs) + n % 4 * 64
        column_nibbles = k // 64 * 256 + k % 64 // 32 * 32 + shuffled
        return QuantizedWeight(
            (BitField(as_bytes(qweight.read()), 4 * row_nibbles, 4 * column_nibbles, 4),),
            Factor(read_finite(scales)[: groups.count].T, groups.span),
            offset=Factor(negated(read_finite(scaled_zeros)[: groups.count]).T, groups.span),
        )

    return _planned(module, "gemv_fast", (outputs, inputs), groups, load, zero_bytes=2)


def _padded_groups(module: Module, scales: StoredTensor, inputs: int, axis: int) -> Groups:
    padded = scales.shape[axis]
    counts = {
        count
        for size in [1 << power for power in range(4, 16)] + list(module.declared.group_sizes)
        if size > 0 and padded in (count := ceil_div(inputs, size), _padded_count(count, size))
    }
    if len(counts) == 1:
        count = counts.pop()
    else:  # no real scale is 0, so the padding shows
        used = np.flatnonzero((scales.read() != 0).any(axis=1 - axis))
        count = int(used[-1]) + 1 if len(used) else 1
    return Groups(count, consecutive_size(scales, inputs, count, module.declared.group_sizes))


def _padded_count(count: int, group_size: int) -> int:
    multiple = 8 * max(1, 128 // group_size)
    return ceil_div(count, multiple) * multiple


def _planned(
    module: Module,
    layout: str,
    shape: Shape,
    groups: Groups,
    load: Callable[[], QuantizedWeight],
    zero_bytes: int,
) -> PlannedMatrix:
    module.compare_method("awq", "auto-round")
    if declared_layout := module.declared.awq_layout:
        module.compare("AWQ version", [declared_layout], layout)
    module.compare_sizes(4, groups.size, shape[1])
    scale_bytes = DTYPES[module.parts["scales"].dtype].itemsize
    factor_bytes = shape[0] * groups.count * (scale_bytes + zero_bytes)
    return module.planned(_LABELS[layout], shape, 4, groups.size, load, factor_bytes=factor_bytes)
