"""Lets Triton's interpreter run kernels in bfloat16, which is what they use on a real card."""

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def lend_bfloat16(monkeypatch):
    """The interpreter holds bfloat16 as integers, and cannot compute with it. NumPy can."""
    builder, numpy_type = interpreter.InterpreterBuilder, interpreter._get_np_dtype

    def lent_type(dtype):
        return np.dtype(ml_dtypes.bfloat16) if dtype.scalar == tl.bfloat16 else numpy_type(dtype)

    def convert(_, source, dtype, *rounding):
        return interpreter.TensorHandle(source.data.astype(lent_type(dtype.scalar)), dtype.scalar)

    def as_integers(values):
        return values.view(f"i{values.itemsize}")

    def load(addresses, mask, other, dtype):
        other = as_integers(other)
        return read(addresses, mask, other, other.dtype).view(dtype)

    def store(addresses, values, mask):
        write(addresses, as_integers(values), mask)

    read, write = interpreter._interpreter.load, interpreter._interpreter.store
    monkeypatch.setattr(interpreter._interpreter, "load", load)
    monkeypatch.setattr(interpreter._interpreter, "store", store)
    monkeypatch.setattr(interpreter, "_get_np_dtype", lent_type)
    monkeypatch.setattr(builder, "cast_impl", convert)
    monkeypatch.setattr(builder, "create_fp_to_fp", convert)
