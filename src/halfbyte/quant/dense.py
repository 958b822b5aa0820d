"""Tensors that are not quantized: float32, float16 or bfloat16."""

import numpy as np
from numpy.typing import NDArray

from halfbyte.quant.factors import finite, read_finite
from halfbyte.quant.module import Module, matrix_shape, refusal
from halfbyte.quant.planned import PlannedMatrix
from halfbyte.quant.stored import DTYPES, FLOATS, StoredTensor
from halfbyte.quant.weight import DenseWeight


def plan(module: Module) -> PlannedMatrix:
    weight = module.take("weight", FLOATS)
    shape, dtype = matrix_shape(weight), DTYPES[weight.dtype]
    module.check_expected(weight, shape)
    return module.planned(
        dtype.name, shape, 8 * dtype.itemsize, None, lambda: DenseWeight(weight.read())
    )


def read_vector(tensor: StoredTensor, unbounded: bool = False) -> NDArray[np.float32]:
    """Copies a norm's weight or a bias out of its file. Only `unbounded` ones may be infinite."""
    if tensor.dtype not in (*FLOATS, "F64"):
        raise refusal(
            tensor,
            f"has type {tensor.dtype}, but should be floating-point",
            "Use a version of this model in which only the matrices are quantized.",
        )
    if unbounded:
        values = tensor.read().astype(np.float32)
        finite(values[~np.isinf(values)], tensor, "values")
        return values
    return read_finite(tensor).astype(np.float32)
