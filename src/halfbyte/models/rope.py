"""Rotary frequencies: how fast each pair of a head's elements turns from one position to the next.

The arithmetic is float32, as in the code that these models were trained with. At position
100,000 one unit in a frequency's last place is already a hundredth of a radian.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import assert_never

import numpy as np
from numpy.typing import NDArray

from halfbyte.checkpoint.config import LinearScaling, Llama3Scaling, Rope, YarnScaling

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Floats  # [head_dim / 2], in radians a position
    magnitude: float = 1.0  # multiplies cos and sin


def split_pairs(head_dim: int, rows: int) -> NDArray[np.intp]:
    """Returns the order of rows that moves neighbouring rotary pairs half a head apart."""
    return np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()


@cache
def rotary_of(rope: Rope, head_dim: int) -> Rotary:
    """Gives one object for equal arguments, so that a step computes its rotation once."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    # Rounded once from float64, so that the bits do not depend on the platform's powf.
    periods = (float(np.float32(rope.theta)) ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = np.reciprocal(periods)
    if rope.divisors is not None:
        frequencies /= np.array(rope.divisors, dtype=np.float32)

    match rope.scaling:
        case None:
            return Rotary(frequencies)
        case LinearScaling(factor):
            return Rotary(_slow(frequencies, factor, share=np.ones_like(frequencies)))
        case Llama3Scaling() as scaling:
            return Rotary(_slow(frequencies, scaling.factor, _llama3_share(frequencies, scaling)))
        case YarnScaling() as scaling:
            share = _yarn_share(rope.theta, head_dim, scaling)
            return Rotary(_slow(frequencies, scaling.factor, share), scaling.magnitude)
        case unknown:
            assert_never(unknown)


def _slow(frequencies: Floats, factor: float, share: Floats) -> Floats:
    """Blends each frequency with itself divided by `factor`: not at all at share 0, fully at 1."""
    return np.asarray(share * (frequencies / factor) + (1 - share) * frequencies, np.float32)


def _llama3_share(frequencies: Floats, scaling: Llama3Scaling) -> Floats:
    """Falls from 1 to 0 as the turns made over the original context go from low to high."""
    turns = scaling.original_context / (2 * math.pi / frequencies)
    return (1 - _ramp(turns, scaling.low_freq_factor, scaling.high_freq_factor)).astype(np.float32)


def _yarn_share(theta: float, head_dim: int, scaling: YarnScaling) -> Floats:
    """Rises from 0 to 1 between the pairs that turn `beta_fast` and `beta_slow` times."""

    def pair_that_turns(turns: float) -> float:
        period = scaling.original_context / (2 * math.pi * turns)
        return head_dim / 2 * math.log(period, theta)

    first, last = pair_that_turns(scaling.beta_fast), pair_that_turns(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    pairs = np.arange(head_dim // 2, dtype=np.float32)
    return _ramp(pairs, max(first, 0), min(last, head_dim - 1))


def _ramp(x: Floats, start: float, end: float) -> Floats:
    """Rises from 0 at `start` to 1 at `end`, in a step if they are the same."""
    return np.clip((x - start) / (end - start or 1e-3), 0, 1).astype(np.float32)
