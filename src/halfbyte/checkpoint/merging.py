"""A planned matrix's values with its adapter added in."""

import numpy as np
from numpy.typing import NDArray

from halfbyte.checkpoint.plan import Lora, Matrix
from halfbyte.quant.weight import Array, DenseWeight


def merged(matrix: Matrix, *, is_table: bool = False) -> Array:
    """Returns [outputs, inputs] in float32, or as the file has it if there is nothing to compute.

    `is_table` is for the embedding, whose adapter's factors are transposed.
    """
    weight = matrix.load()
    if matrix.lora is None:
        return weight.values if isinstance(weight, DenseWeight) else weight.dequantize()
    values, update = weight.dequantize(), _update(matrix.lora)
    values += update.T if is_table else update
    if gain := matrix.lora.gain:
        values *= gain.load() if is_table else gain.load()[:, None]
    return values


def merged_bias(matrix: Matrix) -> NDArray[np.float32]:
    """Returns the bias, which is zeros if neither the matrix nor its adapter has one."""
    bias = matrix.bias.load() if matrix.bias else np.zeros(matrix.shape[0], np.float32)
    if matrix.lora and matrix.lora.b.bias:
        return bias + np.float32(matrix.lora.scale) * matrix.lora.b.bias.load()
    return bias


def _update(lora: Lora) -> NDArray[np.float32]:
    return (np.float32(lora.scale) * lora.b.load().dequantize()) @ lora.a.load().dequantize()
