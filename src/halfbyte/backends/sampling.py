"""What a back end needs to pick one token from one row of logits, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Adjustments(NamedTuple):
    """Penalties and biases, each id once: l / repetition (times, if l < 0), plus bias."""

    ids: NDArray[np.int32]
    repetition: NDArray[np.float32]
    bias: NDArray[np.float32]  # -inf bans the id


class Draw(NamedTuple):
    """Applied in order: adjustments, allowed ids, temperature, top-k, top-p, min-p, typical-p."""

    temperature: float = 0.0  # 0 is greedy: the lowest id among the best
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    top_p_first: bool = False  # top-p measures the whole distribution, not what top-k leaves
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0  # unsigned 64 bits; with `position`, the only source of randomness
    id_limit: int | None = None  # ids from here up are padding, and never drawn
    logprobs: int | None = None  # None computes none; n also lists the n likeliest ids
    processed_logprobs: bool = False  # of the distribution drawn from, not of the raw logits
    # The rest may differ between the draws of one request.
    position: int = 0
    adjustments: Adjustments | None = None
    allowed: NDArray[np.uint32] | None = None  # bit i % 32 of word i // 32; no id past its end
    given: int | None = None  # score this id instead of drawing one, as for a prompt


settings_of: Callable[[Draw], tuple[Any, ...]] = itemgetter(slice(Draw._fields.index("position")))
"""Returns the leading fields of a draw, which all the draws of a request share."""

from_fields = tuple.__new__
"""Makes a named tuple from all its fields. That takes a third of its own constructor's time, which
counts for those that are made for every token."""


class Drawn(NamedTuple):
    """A token; or, with `failure`, why this row has none."""

    token: int
    logprob: float | None = None
    rank: int | None = None  # 1 for the likeliest
    top: tuple[tuple[int, float], ...] = ()  # (id, log-probability), likeliest first
    failure: str | None = None  # the logits were not finite, or no id was allowed


class Sampled(Protocol):
    """Draws that may still be under way on the device."""

    def result(self) -> list[Drawn]:
        """Waits for them. It may be called again."""


@dataclass(frozen=True)
class Finished:
    """`Sampled`, where there is nothing to wait for."""

    drawn: list[Drawn]

    def result(self) -> list[Drawn]:
        return self.drawn
