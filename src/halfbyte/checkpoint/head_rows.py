"""Turns a matrix that is declared `by_head` into its parts, and back.

Latent attention never applies its `kv_b_proj` to the cache. It takes each head's query back through
that head's key rows, and each head's result on through its value rows. A scale is shared along a
row and not down a column, so a part that is transposed cannot stay packed; it is small.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halfbyte.checkpoint.declaration import HeadRows
from halfbyte.checkpoint.merging import merged, merged_bias
from halfbyte.checkpoint.plan import Matrix, Vector
from halfbyte.quant.weight import Array, DenseWeight

_FLOAT_BYTES = 4


def head_count(matrix: Matrix, parts: Sequence[HeadRows]) -> int:
    return matrix.shape[0] // sum(part.rows for part in parts)


def split_heads(matrix: Matrix, parts: Sequence[HeadRows]) -> dict[str, Matrix]:
    """Plans each part, with the adapter merged in and its heads' matrices one above the other."""
    heads, whole = head_count(matrix, parts), unpacked(matrix) if matrix.lora else matrix
    ends = np.cumsum([part.rows for part in parts])
    rows = np.split(np.arange(matrix.shape[0]).reshape(heads, -1), ends[:-1], axis=1)
    taken = (whole.take_rows(own.size, own.ravel) for own in rows)
    return {
        part.name: _transposed(own, heads) if part.transposed else own
        for part, own in zip(parts, taken, strict=True)
    }


def join_heads(stored: Sequence[Matrix], parts: Sequence[HeadRows], outputs: int) -> Matrix:
    """Plans the float32 matrix that `split_heads` would make these of."""
    heads = outputs // sum(part.rows for part in parts)
    pairs = zip(parts, stored, strict=True)
    upright = [_transposed(own, heads) if part.transposed else own for part, own in pairs]
    shape = outputs, upright[0].shape[1]

    def load() -> DenseWeight:
        by_head = [own.load().dequantize().reshape(heads, -1, shape[1]) for own in upright]
        return DenseWeight(np.concatenate(by_head, axis=1).reshape(shape))

    return replace(upright[0], shape=shape, nbytes=_FLOAT_BYTES * outputs * shape[1], load=load)


def unpacked(matrix: Matrix) -> Matrix:
    """Plans a matrix in float32, with its adapter merged in."""

    def load() -> DenseWeight:
        return DenseWeight(merged(matrix).astype(np.float32, copy=False))

    bias = matrix.bias
    if matrix.lora and (added := matrix.lora.b.bias):
        bias = Vector(added.name, matrix.shape[0], lambda: merged_bias(matrix))
    return replace(matrix, nbytes=_FLOAT_BYTES * matrix.parameters, load=load, bias=bias, lora=None)


def _transposed(matrix: Matrix, heads: int) -> Matrix:
    """Transposes each head's rows. A key's bias adds alike to all scores, so it is dropped."""
    dense, (rows, inputs) = unpacked(matrix) if matrix.quantized else matrix, matrix.shape

    def load() -> DenseWeight:
        weight = dense.load()
        values: Array = weight.values if isinstance(weight, DenseWeight) else weight.dequantize()
        return DenseWeight(
            values.reshape(heads, -1, inputs).swapaxes(1, 2).reshape(heads * inputs, -1)
        )

    return replace(dense, shape=(heads * inputs, rows // heads), load=load, bias=None)
