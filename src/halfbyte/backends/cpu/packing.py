"""Copies a weight into the native kernels' layout."""

from halfbyte import _native
from halfbyte.errors import CheckpointError
from halfbyte.native import typed
from halfbyte.quant.weight import FACTOR_NAMES, DenseWeight, Weight

_MOST_CODE_BYTES = 2**31 - 16


def pack(device: _native.Device, weight: Weight) -> _native.Matrix:
    if isinstance(weight, DenseWeight):
        return _native.pack_dense(device, typed(weight.values))
    rows, columns = weight.shape
    if any(len(field.data) > _MOST_CODE_BYTES for field in weight.fields):
        raise CheckpointError(
            f"A matrix of {rows} x {columns} weights has over 2 GiB of codes, which the kernels "
            "cannot address; if it is a dense output head, --precision exact leaves it dense."
        )
    weight = weight.with_whole_groups(_native.MIN_GROUP)
    matrix = _native.pack_quantized(
        device,
        [(f.data, f.row_bits, f.column_bits, f.width, f.flip) for f in weight.fields],
        [
            (typed(factor.values), factor.span) if (factor := getattr(weight, name)) else None
            for name in FACTOR_NAMES
        ],
        weight.table,
        weight.input_index,
    )
    if matrix.has_nan:
        raise CheckpointError(
            f"A matrix of {rows} x {columns} float8 weights holds NaN, so the checkpoint is "
            "damaged; download or quantize it again."
        )
    return matrix
