"""GPTQ: weight[n, k] = scales[g, n] * (code[k, n] - zero[g, n]), where g = g_idx[k].

qweight  int32    [in * bits / 32, out]      packed along inputs, low bits first
qzeros   int32    [groups, out * bits / 32]  packed along outputs
scales   float16  [groups, out]              negative in some of auto-round's files
g_idx    int32    [in]                       unsorted under act-order; absent in old files

Codes of 3 bits run across words. GPTQModel can also pack into words of 8, 16 or 64 bits.

Version 2 stores the zero itself, and version 1 stores zero - 1. That 1 is taken from every field
of a word in one subtraction, so a zero of 0 borrows from its neighbour. At 3 bits it is taken
from each field alone, except by early GPTQModel, which subtracts other constants from the words.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from halfbyte.quant.factors import read_finite, zero_factor
from halfbyte.quant.groups import find_groups
from halfbyte.quant.module import Module, check_shape, matrix_shape, refusal
from halfbyte.quant.packing import CODE_BITS, ceil_div, steps, stream_fields, unpack_rows
from halfbyte.quant.planned import PlannedMatrix, Shape
from halfbyte.quant.stored import DTYPES, FLOATS, StoredTensor
from halfbyte.quant.weight import PADDING, Array, Factor, QuantizedWeight

_WORD_TYPES = ("I32", "U32", "I16", "I8", "I64")
_EARLY_3_BIT_OFFSETS = np.array([0x24924924, 0x92492492, 0x49249249], np.uint32)
_SAMPLE_ROWS, _SAMPLE_GROUPS = 64, 16

Zeros = NDArray[np.uint8]  # [groups, outputs]
Reading = Callable[[Array, int, int], Zeros]  # of qzeros, given outputs and bits


def plan(module: Module) -> PlannedMatrix:
    qweight = module.take("qweight", _WORD_TYPES)
    qzeros = module.take("qzeros", [qweight.dtype])
    scales = module.take("scales", FLOATS)
    word = 8 * DTYPES[qweight.dtype].itemsize
    count, outputs = matrix_shape(scales)
    bits, inputs = _bits_and_inputs(module, qweight, qzeros, outputs, word)
    shape = outputs, inputs
    module.check_expected(qweight, shape)
    check_shape(qzeros, (count, ceil_div(outputs * bits, word)))
    groups = find_groups(module, scales, inputs, count, "g_idx")
    module.compare_method("gptq", "auto-round")
    module.compare_sizes(bits, groups.size, inputs)
    readings, symmetric = _possible_readings(module, qzeros.first_row()[None], outputs, bits)

    def load() -> QuantizedWeight:
        fields = stream_fields(
            qweight.read(),
            steps(outputs, word),
            inputs,
            bits,
            lambda position: position // word * (outputs * word) + position % word,
        )
        weight = QuantizedWeight(fields, Factor(read_finite(scales).T, groups.span))
        words = qzeros.read()
        if symmetric and (words == words[0]).all():
            zero = Factor.constant(1 << (bits - 1), shape)
            return groups.apply(replace(weight, zero=zero))
        candidates = [
            groups.apply(
                replace(weight, zero=zero_factor(read(words, outputs, bits).T, groups.span, shape))
            )
            for read in readings
        ]
        return _best_centred(candidates)

    factor_bytes = scales.nbytes + (0 if symmetric else count * outputs)
    return module.planned(
        "GPTQ",
        shape,
        bits,
        groups.size,
        load,
        factor_bytes=factor_bytes,
        act_order=groups.act_order,
    )


def _bits_and_inputs(
    module: Module, qweight: StoredTensor, qzeros: StoredTensor, outputs: int, word: int
) -> Shape:
    words, zero_words = matrix_shape(qweight)[0], matrix_shape(qzeros)[1]
    widths = [bits for bits in CODE_BITS if ceil_div(outputs * bits, word) == zero_words]
    if inputs := module.expected[1]:
        for bits in widths:
            if ceil_div(inputs * bits, word) == words:
                return bits, inputs
    if len(widths) > 1:  # so few outputs that several widths fit one word
        widths = [bits for bits in widths if outputs * bits % word == 0]
    if len(widths) != 1:
        raise refusal(
            qzeros,
            f"has shape {list(qzeros.shape)} beside a qweight of {list(qweight.shape)}, "
            "which is not GPTQ at 2, 3, 4, 5, 6 or 8 bits",
        )
    return widths[0], words * word // widths[0]


def _version_2(words: Array, outputs: int, bits: int) -> Zeros:
    return unpack_rows(words, outputs, bits)


def _version_1(words: Array, outputs: int, bits: int) -> Zeros:
    if 8 % bits:
        return (unpack_rows(words, outputs, bits) + np.uint8(1)) & np.uint8((1 << bits) - 1)
    ones = ((1 << 8 * words.itemsize) - 1) // ((1 << bits) - 1)
    return unpack_rows(words.view(f"u{words.itemsize}") + ones, outputs, bits)


def _early_3_bit(words: Array, outputs: int, bits: int) -> Zeros:
    offsets = np.resize(_EARLY_3_BIT_OFFSETS, words.shape[1])
    return unpack_rows(words.view(np.uint32) + offsets, outputs, bits)


def _possible_readings(
    module: Module, first_group: Array, outputs: int, bits: int
) -> tuple[list[Reading], bool]:
    """Returns how the zeros may be stored, likeliest first, and whether they look symmetric."""
    declared = module.declared
    versions: dict[Reading, int] = {_version_1: 1, _version_2: 2}
    if bits == 3 and first_group.itemsize == 4:
        versions[_early_3_bit] = 1
    stated = [read for read, version in versions.items() if version == declared.gptq_version]

    # Symmetric zeros are all the middle code, which gives away how they are stored.
    trust_config = declared.symmetric is False and stated
    for read in stated if trust_config else versions:
        if (read(first_group, outputs, bits) == 1 << (bits - 1)).all():
            if stated and read not in stated:
                names = {1: "gptq", 2: "gptq_v2"}
                module.compare(
                    "checkpoint_format", [names[versions[stated[0]]]], names[versions[read]]
                )
            return [read], True
    if not stated:
        module.notes.append(
            "Nothing says whether GPTQ's zero points are in checkpoint_format gptq or gptq_v2; "
            "assuming gptq, unless the weights are clearly centred only under gptq_v2."
        )
    return stated or list(versions), False


def _best_centred(candidates: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Picks the first reading, unless another's zeros are far closer to their codes' means.

    Trained weights average about 0 in a group, so zeros that are one off add 1 to this error.
    """
    first = candidates[0]
    if len(candidates) == 1:
        return first
    span = min(first.scale.span, first.stored_columns)
    columns = span * min(_SAMPLE_GROUPS, first.stored_columns // span)
    sample = first.take_rows(slice(_SAMPLE_ROWS))
    fields = tuple(replace(f, column_bits=f.column_bits[:columns]) for f in sample.fields)
    codes = replace(sample, fields=fields).codes()
    used = True if first.input_index is None else first.input_index[:columns] != PADDING

    def error(weight: QuantizedWeight) -> float:
        zeros = weight.take_rows(slice(_SAMPLE_ROWS)).factors["zero"].expand(columns)
        levels = (codes - zeros) * used
        return float(np.square(levels.reshape(len(codes), -1, span).mean(axis=2)).mean())

    errors = [error(weight) for weight in candidates]
    best = int(np.argmin(errors))
    return candidates[best] if errors[best] < min(errors[0] - 0.5, errors[0] / 2) else first
