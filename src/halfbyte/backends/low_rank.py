"""Brings an adapter's factors into the range of 16-bit floats, for either back end."""

import math

import numpy as np

from halfbyte.backends.protocol import Floats, LowRank


def within_float16(part: LowRank) -> tuple[Floats, Floats, float]:
    """Returns `a` and `b`, each scaled to a peak of about 1, and the power of two that undoes it.

    A barely trained `b` would otherwise lie among float16's subnormal numbers.
    """
    (a, a_power), (b, b_power) = map(_normalized, (part.a, part.b))
    return a, b, math.ldexp(1, a_power + b_power)


def _normalized(values: Floats) -> tuple[Floats, int]:
    _, power = math.frexp(max(values.max(), -values.min()))
    return np.ldexp(values, -power), power
