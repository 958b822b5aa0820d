"""What a source of drafts provides."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from halfbyte.backends.sampling import Draw
from halfbyte.engine.sequence import Sequence

LONGEST_DRAFT = 15

_EXPECTED_CHANCE = 0.7
# Each step moves the figures a little towards drafting, or bad ones would never be measured again.
_IMAGINED_GUESSES, _IMAGINED_SPEED_UP = 0.1, 0.999
_PACE_MEMORY = 8  # steps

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


class ModelRecord:
    """How often a model's guesses at one sequence have been right."""

    def __init__(self) -> None:
        self._rate = HitRate(_EXPECTED_CHANCE)

    def check(self, guesses: Iterable[int], tokens: Iterable[int]) -> int:
        """Learns from the tokens that came, and counts the guesses before the first wrong one."""
        right = 0
        for guess, token in zip(guesses, tokens, strict=False):
            self._rate.add(guess == token)
            if guess != token:
                break
            right += 1
        return right

    def offer(self, pace: "Pace") -> Offer:
        self._rate.add(_EXPECTED_CHANCE, _IMAGINED_GUESSES)
        pace.seconds *= _IMAGINED_SPEED_UP
        return Offer([self._rate.value] * (LONGEST_DRAFT + 1), pace.seconds)


class Pace:
    """How long a model takes to guess one more token of each sequence."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def observe(self, seconds: float) -> None:
        usual = min(self.seconds or seconds, 2 * seconds)  # a first step may have stalled
        self.seconds = usual + (min(seconds, 2 * usual) - usual) / _PACE_MEMORY


def draw_for(sequence: Sequence, position: int) -> Draw:
    """Takes the request's settings and seed, so that where two models agree, so do their tokens."""
    return sequence.request.draw._replace(position=position, logprobs=None)
