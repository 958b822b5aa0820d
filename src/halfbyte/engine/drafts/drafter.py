"""What a source of drafts provides."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from halfbyte.engine.sequence import Sequence

LONGEST_DRAFT = 15

Drafts = dict[Sequence, list[int]]


class Offer(NamedTuple):
    """What a drafter expects of its guesses at the tokens after a sequence's `known` ones."""

    chances: list[float]  # that each is right, if those before it are
    seconds: float = 0.0  # to write one more, for all sequences at once


class Drafter(Protocol):
    """Guesses tokens. A wrong guess only wastes time, so it may return any valid ids."""

    def offer(self, sequence: Sequence) -> Offer | None:
        """Is quick, and learns from the tokens that have come since the last offer."""

    def write(self, counts: Mapping[Sequence, int]) -> Drafts:
        """Returns up to that many tokens of each latest offer. It may be interrupted."""

    def forget(self, sequence: Sequence) -> None:
        """Hears that a sequence has ended, whether or not it knows it."""


class HitRate:
    """The share of recent guesses that were right, starting from an expectation."""

    def __init__(self, expected: float) -> None:
        self.value = expected
        # About as many guesses as hold two of the rarer outcome, so that neither is too noisy.
        self._memory = max(2 / min(expected, 1 - expected), 8)
        self._guesses = self._memory / 3  # what the expectation is worth

    def add(self, outcome: float, weight: float = 1.0) -> None:
        self._guesses = min(self._guesses + weight, self._memory)
        self.value += (outcome - self.value) * weight / self._guesses
