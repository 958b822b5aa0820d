"""Divides a matrix of cases into a sample that always runs and the rest, for `make test-full`."""

import pytest

from tests.support import corpus


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def sampled(values, sample):
    """Marks all the values but those in `sample`. A case of the corpus goes by its name."""
    return [v if getattr(v, "name", v) in sample else exhaustive(v) for v in values]


def sampled_cases():
    """The corpus, with the cases in the repository as its sample: one or two of each family."""
    cases = corpus.every_case()
    return sampled(cases, [c.name for c in cases if c.root == corpus.BUNDLED])
