"""Bans and penalties are transformers' own, and many of them cost a step no more than few."""

import random
import sys
from array import array
from dataclasses import replace

import numpy as np
import pytest

from halfbyte.engine.messages import EngineRequest, Penalties
from halfbyte.engine.rules import banned_ids, rules_of
from halfbyte.engine.sampler import Sampler

VOCAB = 6


def adjusted(logits, adjustments):
    logits = logits.copy()
    if adjustments:
        ids, repetition = adjustments.ids, adjustments.repetition
        assert len(set(ids)) == len(ids)
        logits[ids] = np.where(logits[ids] > 0, logits[ids] / repetition, logits[ids] * repetition)
        logits[ids] += adjustments.bias
    return logits


@pytest.mark.parametrize("reads_prompt", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_logits_are_changed_as_transformers_changes_them(seed, reads_prompt):
    import torch
    from transformers.generation import logits_process as theirs

    rng = random.Random(seed)
    prompt = tuple(rng.choices(range(VOCAB), k=8))
    runs = {tuple(rng.choices(range(VOCAB), k=length)) for length in (1, 2, 2, 2, 3, 3, 3, 3)}
    request = EngineRequest(
        0,
        prompt,
        40,
        penalties=Penalties(repetition=rng.choice([1.0, 1.3])),
        banned=tuple(runs),
        banned_first=(1, 2),
        bans_read_prompt=reads_prompt,
        no_repeat_ngram=rng.choice([0, 2, 3]),
        stop_ids=frozenset({3}),
        min_tokens=4,
    )
    bans = [theirs.NoBadWordsLogitsProcessor([list(run) for run in runs])]
    if request.no_repeat_ngram:
        bans.append(theirs.NoRepeatNGramLogitsProcessor(request.no_repeat_ngram))
    others = theirs.LogitsProcessorList(
        [
            theirs.RepetitionPenaltyLogitsProcessor(request.penalties.repetition),
            theirs.SuppressTokensAtBeginLogitsProcessor([1, 2], len(prompt)),
            theirs.MinNewTokensLengthLogitsProcessor(len(prompt), 4, 3),
        ]
    )
    sampler, tokens = Sampler(request, None), array("i", prompt)
    for _ in range(request.max_tokens):
        logits = np.float32([rng.gauss(0, 1) for _ in range(VOCAB)])
        hidden = [VOCAB + position for position in range(len(prompt))]  # ids that no ban names
        seen = list(tokens) if reads_prompt else [*hidden, *tokens[len(prompt) :]]
        expected = torch.tensor([[*logits, *[0.0] * len(prompt)]], dtype=torch.float32)
        expected = others(torch.tensor([list(tokens)]), expected)
        expected = theirs.LogitsProcessorList(bans)(torch.tensor([seen]), expected)[0, :VOCAB]
        np.testing.assert_array_equal(adjusted(logits, sampler.draw(tokens).adjustments), expected)
        assert set(banned_ids(request, tokens)) == set(np.flatnonzero(expected.isinf()))
        tokens.append(rng.randrange(VOCAB))
        sampler.accept(tokens[-1])


def lines_run(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize(
    "fields",
    [
        lambda count: {"banned": tuple((number,) for number in range(count))},
        lambda count: {"banned": tuple((number, 5, 6) for number in range(count))},
        lambda count: {"banned": tuple((5, 5, number) for number in range(count))},
        lambda count: {"logit_bias": tuple((number, 1.0) for number in range(count))},
        lambda count: {"allowed_ids": tuple(range(count))},
        lambda count: {"stop_ids": frozenset(range(count)), "min_tokens": 10**6},
    ],
    ids=["words of one id", "of three", "that begin alike", "biases", "allowed ids", "stop ids"],
)
@pytest.mark.parametrize("penalties", [Penalties(), Penalties(1.1, 1, 1, 1)], ids=["", "penalties"])
def test_a_step_runs_no_more_code_for_long_lists_and_outputs(fields, penalties):
    def step_with(count):
        request = EngineRequest(0, (1,), 10**6, penalties=penalties, **fields(count))
        sampler, tokens = Sampler(request, None), array("i", [1, *range(count), 5, 5])
        for token in tokens[1:]:
            sampler.accept(token)
        return lines_run(lambda: (sampler.draw(tokens), sampler.accept(5)))

    assert step_with(2048) == step_with(8)


def test_the_choices_of_a_request_share_their_tables():
    request = EngineRequest(0, (1,), 5, logit_bias=((4, 1.0),), stop_ids=frozenset({2}))
    rules = rules_of(request)
    assert rules_of(replace(request, id=1, prompt=(2,))) is rules
    assert rules_of(replace(request, min_tokens=1)) is not rules
    assert rules_of(replace(request, logit_bias=((4, 2.0),))) is not rules
