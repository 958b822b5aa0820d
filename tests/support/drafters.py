"""Drafters that know the answer, and a speculator whose choices rest on no clock."""

import random

from halfbyte.engine.drafts.costs import StepCosts
from halfbyte.engine.drafts.drafter import LONGEST_DRAFT, Offer
from halfbyte.engine.drafts.speculator import Speculator


class FixedCosts(StepCosts):
    def observe(self, sequences, tokens, seconds):
        pass


def eager(*drafters):
    """Takes every token that is on offer."""
    return Speculator(drafters, FixedCosts(free_tokens=10**9))


class Scripted:
    """Promises to be right, and each token is with a probability of `accuracy`."""

    def __init__(self, answer, accuracy, vocab):
        self._answer, self._accuracy, self._vocab = answer, accuracy, vocab
        self._rng, self._answers = random.Random(0), {}

    def offer(self, sequence):
        return Offer([1.0] * self._rng.randint(1, LONGEST_DRAFT + 1))

    def write(self, counts, computing):
        return {one: self._guess(one, count) for one, count in counts.items()}

    def forget(self, sequence):
        self._answers.pop(sequence, None)

    def _guess(self, sequence, count):
        if sequence not in self._answers:
            self._answers[sequence] = self._answer(sequence.request)
        rest = self._answers[sequence][sequence.known - sequence.prompt_length :][:count]
        return [
            token
            if self._rng.random() < self._accuracy
            else (token + self._rng.randrange(1, self._vocab)) % self._vocab
            for token in rest
        ]
