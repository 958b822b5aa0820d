"""Scales and zero points on their way from a file into a `Factor`."""

import numpy as np
from numpy.typing import NDArray

from halfbyte.quant.module import refusal
from halfbyte.quant.planned import Shape
from halfbyte.quant.stored import DTYPES, StoredTensor
from halfbyte.quant.weight import Array, Factor

# NumPy's own test goes through float32 one value at a time for these types.
_FIRST_NON_FINITE = {DTYPES["F16"]: 0x7C00, DTYPES["BF16"]: 0x7F80, DTYPES["F8_E4M3"]: 0x7F}


def finite(values: Array, origin: StoredTensor, what: str = "scales") -> Array:
    """Returns `values`, or refuses the tensor that they came from."""
    if values.dtype in _FIRST_NON_FINITE:
        magnitudes = values.view(f"u{values.itemsize}") & ((1 << (8 * values.itemsize - 1)) - 1)
        is_finite = magnitudes.max(initial=0) < _FIRST_NON_FINITE[values.dtype]
    elif values.dtype == DTYPES["F8_E8M0"]:  # which has no sign
        is_finite = values.view(np.uint8).max(initial=0) < 0xFF
    else:
        is_finite = np.isfinite(values).all()
    if not is_finite:
        raise refusal(
            origin,
            f"has NaN or infinity among its {what}",
            "The file is damaged or its quantizer failed: download it again, or use another.",
        )
    return values


def read_finite(tensor: StoredTensor) -> Array:
    return finite(tensor.read(), tensor, "values")


def read_reciprocal(tensor: StoredTensor) -> Array:
    """Reads divisors as the float32 scales that they stand for. A zero among them is refused."""
    with np.errstate(divide="ignore", over="ignore"):
        return finite(1 / read_finite(tensor).astype(np.float32), tensor)


def negated(halves: Array) -> Array:
    """-x for 16-bit floats, by their sign bit."""
    flipped: Array = halves.view(np.uint16) ^ 0x8000
    return flipped.view(halves.dtype)


def zero_factor(zeros: NDArray[np.uint8], span: int, shape: Shape) -> Factor:
    """[rows, groups] of zero points, which cost a kernel nothing if they are all the same."""
    first = zeros.flat[0]
    if (zeros[0] == first).all() and (zeros == first).all():
        return Factor.constant(float(first), shape)
    return Factor(zeros, span)
