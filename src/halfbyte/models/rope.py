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

from halfbyte.backends.protocol import Floats, Ints
from halfbyte.checkpoint.config import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    Rope,
    YarnScaling,
)


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Floats  # [head_dim / 2] or [axes, head_dim / 2], in radians a position
    magnitudes: Floats  # [head_dim / 2]: they multiply cos and sin
    # [axes, head_dim / 2], for a batch's rotary positions: LongRoPE's short and long frequencies,
    # or M-RoPE's for time, rows and columns.
    by_axis: Floats | None = None


def long_rope_positions(positions: Ints, is_long: NDArray[np.bool_] | bool) -> Ints:
    """Puts each position on the axis of its sequence's frequencies, and 0 on the other."""
    on_long = positions * is_long
    return np.stack([positions - on_long, on_long], axis=1)


def split_pairs(head_dim: int, rows: int) -> NDArray[np.intp]:
    """Returns the order of rows that moves neighbouring rotary pairs half a head apart."""
    return np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()


def spread_span(head_dim: int, span: int, rows: int) -> NDArray[np.intp]:
    """Returns the order of rows that moves the halves of a rotary span half a head apart."""
    head = np.hstack([np.arange(span).reshape(2, -1), np.arange(span, head_dim).reshape(2, -1)])
    return np.arange(rows).reshape(-1, head_dim)[:, head.ravel()].ravel()


@cache
def rotary_of(rope: Rope, head_dim: int) -> Rotary:
    """Gives one object for equal arguments, so that a step computes its rotation once."""
    span = rope.span or head_dim
    exponents = np.arange(0, span, 2, dtype=np.float32) / np.float32(span)
    # Rounded once from float64, so that the bits do not depend on the platform's powf.
    periods = (float(np.float32(rope.theta)) ** exponents.astype(np.float64)).astype(np.float32)
    periods[len(periods) - rope.still :] = np.inf
    frequencies = np.reciprocal(periods)
    if rope.divisors is not None:
        frequencies /= np.array(rope.divisors, dtype=np.float32)

    magnitudes, unturned = np.ones(head_dim // 2, np.float32), (0, (head_dim - span) // 2)
    match scaling := rope.scaling:
        case LinearScaling(factor):
            frequencies = _slow(frequencies, factor, share=np.ones_like(frequencies))
        case Llama3Scaling(factor):
            frequencies = _slow(frequencies, factor, _llama3_share(frequencies, scaling))
        case YarnScaling(factor):
            frequencies = _slow(frequencies, factor, _yarn_share(rope.theta, span, scaling))
            magnitudes[: span // 2] = scaling.magnitude
        case LongRopeScaling(short, long):
            both = np.reciprocal(np.array([short, long], np.float32) * periods)
            both = np.pad(both, ((0, 0), unturned))
            magnitudes[: span // 2] = scaling.magnitude
            return Rotary(both[0], magnitudes, both)
        case unknown if unknown is not None:
            assert_never(unknown)
    frequencies = np.pad(frequencies, unturned)
    by_axis = _by_section(frequencies, rope.sections) if rope.sections else None
    return Rotary(frequencies, magnitudes, by_axis)


def _by_section(frequencies: Floats, sections: tuple[int, ...]) -> Floats:
    """Deals the pairs out to three axes in turn. Those beyond a section's share follow time."""
    turn, axis = np.divmod(np.arange(len(frequencies)), 3)
    axis[turn >= np.take(sections, axis)] = 0
    return np.where(np.arange(3)[:, None] == axis, frequencies, np.float32(0))


def _slow(frequencies: Floats, factor: float, share: Floats) -> Floats:
    """Blends each frequency with itself divided by `factor`: not at all at share 0, fully at 1."""
    return np.asarray(share * (frequencies / factor) + (1 - share) * frequencies, np.float32)


def _llama3_share(frequencies: Floats, scaling: Llama3Scaling) -> Floats:
    """Falls from 1 to 0 as the turns made over the original context go from low to high."""
    with np.errstate(divide="ignore"):  # by a pair that stands still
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
