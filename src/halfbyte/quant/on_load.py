"""Quantizes a dense matrix as it is loaded.

int4  groups of 32, with a float16 scale and offset that a search finds: 5 bits a weight
int8  groups of 64, symmetric: 8.5 bits
nf4   bitsandbytes' NF4 in groups of 64, so that a QLoRA adapter meets the base it was trained on
"""

from typing import TYPE_CHECKING

import numpy as np

from halfbyte.errors import CheckpointError
from halfbyte.quant.methods import Method
from halfbyte.quant.weight import BitField, DenseWeight, Factor, QuantizedWeight

if TYPE_CHECKING:
    from halfbyte._native import Device

# The NormalFloat levels of Dettmers et al., "QLoRA" (2023).
NF4 = np.array([
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
], np.float32)  # fmt: skip


_BITS_AND_GROUP = {"int4": (4, 32), "int8": (8, 64), "nf4": (4, 64)}
LARGEST_GROUP = max(size for _, size in _BITS_AND_GROUP.values())  # a multiple of the others
_FACTOR_BYTES = 4  # a group has one float32, or two float16


def quantized_bytes(shape: tuple[int, int], method: Method) -> int:
    """Returns what a matrix of that shape takes in memory once it is quantized."""
    bits, group_size = _BITS_AND_GROUP[method]
    groups = shape[0] * -(-shape[1] // group_size)
    return groups * (group_size * bits // 8 + _FACTOR_BYTES)


def quantize(weight: DenseWeight, method: Method, device: "Device") -> QuantizedWeight:
    from halfbyte import _native  # which a GPU has no other need of
    from halfbyte.native import typed

    bits, group_size = _BITS_AND_GROUP[method]
    rows, columns = weight.shape
    groups = -(-columns // group_size)
    codes = np.empty((rows, groups * group_size), np.uint8)
    scales, offsets = np.empty((2, rows, groups), np.float32)
    values = typed(np.ascontiguousarray(weight.values))
    _native.quantize(
        device, values, _native.Method[method], group_size, NF4, codes, scales, offsets
    )
    if not np.isfinite(scales).all():
        raise CheckpointError(
            f"A matrix of {rows} x {columns} weights holds NaN or infinity, so the checkpoint is "
            "damaged; download or save it again."
        )

    padded = BitField.from_codes(codes, bits)
    fields = (BitField(padded.data, padded.row_bits, padded.column_bits[:columns], bits),)
    if method == "nf4":
        return QuantizedWeight(fields, Factor(scales, group_size), table=NF4)
    if method == "int8":
        zero = Factor.constant(128, weight.shape)
        return QuantizedWeight(fields, Factor(scales, group_size), zero=zero)
    # Weights far outside the usual range keep float32, where float16 would overflow or vanish.
    fits = np.abs(offsets).max() < 1e4 and 1e-4 < scales.max() < 1e4
    scale, offset = (
        Factor(x.astype(np.float16) if fits else x, group_size) for x in (scales, offsets)
    )
    return QuantizedWeight(fields, scale, offset=offset)
