"""Copies a weight into the native kernels' layout."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from halfbyte import _native
from halfbyte.backends.low_rank import within_float16
from halfbyte.backends.protocol import LowRank
from halfbyte.errors import CheckpointError
from halfbyte.native import typed
from halfbyte.quant.weight import (
    FACTOR_NAMES,
    BitField,
    Codebook,
    DenseWeight,
    QuantizedWeight,
    Weight,
)

_E4M3_NANS = [0x7F, 0xFF]  # which packing looks for
_ROWS_AT_ONCE = 64


def pack(device: _native.Device, weight: Weight) -> _native.Matrix:
    if isinstance(weight, DenseWeight):
        return _native.pack_dense(device, typed(weight.values))
    rows, columns = weight.shape
    weight = weight.with_whole_groups(_native.MIN_GROUP)
    matrix = _native.pack_quantized(
        device,
        [_field(field) for field in weight.fields],
        [
            (typed(factor.values), factor.span) if (factor := getattr(weight, name)) else None
            for name in FACTOR_NAMES
        ],
        weight.table,
        weight.input_index,
        _codebook(weight.codebook) if weight.codebook else None,
        _field(weight.signs) if weight.signs else None,
    )
    if matrix.has_nan or _has_no_number(weight):
        raise CheckpointError(
            f"A matrix of {rows} x {columns} float8 weights holds NaN, so the checkpoint is "
            "damaged; download or quantize it again."
        )
    return matrix


def pack_update(device: _native.Device, parts: Sequence[LowRank], *, exact: bool) -> _native.Update:
    """Every adapter in use is read once a step, so unless it is `exact` it is kept in float16."""
    packed, dtype = [], np.float32 if exact else np.float16
    for part in parts:
        a, b, scale = within_float16(part)
        factors = typed(a.astype(dtype)), typed(b.astype(dtype))
        packed.append((part.first_output, *factors, scale, part.bias, part.gain))
    return _native.Update(device, packed)


def _field(
    field: BitField,
) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.int64], int, int]:
    return field.data, field.row_bits, field.column_bits, field.width, field.flip


@cache
def _codebook(codebook: Codebook) -> _native.Codebook:
    return _native.Codebook(codebook.entries, codebook.even_signs, codebook.shared_top_bit)


def _has_no_number(weight: QuantizedWeight) -> bool:
    """Looks for the codes that the rarer kinds of float8 keep for NaN and infinity."""
    bad = ~np.isfinite(() if weight.table is None else weight.table)
    if np.flatnonzero(bad).tolist() in ([], _E4M3_NANS):
        return False
    starts = range(0, weight.shape[0], _ROWS_AT_ONCE)
    return any(bad[weight.take_rows(slice(at, at + _ROWS_AT_ONCE)).codes()].any() for at in starts)
