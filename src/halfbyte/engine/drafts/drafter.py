"""What a source of drafts provides."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from halfbyte.engine.sequence import Sequence

LONGEST_DRAFT = 15

Drafts = dict[Sequence, list[int]]
Interruptible = AbstractContextManager[object]
"""The only context in which a signal's handler, such as Ctrl-C's, may raise during a step."""


class Offer(NamedTuple):
    """What a drafter expects of its guesses at the tokens after a sequence's `known` ones."""

    chances: list[float]  # that each is right, if those before it are
    seconds: float = 0.0  # to write one more, for all sequences at once


class Drafter(Protocol):
    """Guesses tokens. A wrong guess only wastes time, so it may return any valid ids."""

    def offer(self, sequence: Sequence) -> Offer | None:
        """Says quickly what a draft would be worth, and learns from the sequence's new tokens."""

    def write(self, counts: Mapping[Sequence, int], computing: Interruptible) -> Drafts:
        """Returns the tokens last offered, up to each count. A model runs inside `computing`."""

    def forget(self, sequence: Sequence) -> None:
        """Frees what it holds for a sequence that has ended, which it may never have seen."""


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
