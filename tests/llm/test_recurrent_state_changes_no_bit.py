"""A model with recurrent layers gives the same bits whatever the engine does with its states."""

import random
from dataclasses import replace

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.engine.drafts.costs import StepCosts
from halfbyte.engine.messages import Beams, EngineRequest
from tests.models.reference import log_softmax
from tests.support.drafters import Scripted, eager
from tests.support.pretend import finish
from tests.support.qwen3_5 import write_qwen3_5

_rng = random.Random(0)
_LONG = _rng.choices(range(3, 512), k=100)
PROMPTS = [_LONG[:1], _LONG[:64], _LONG, _LONG[:70] + [7] * 9, _LONG[::-3]]
SAMPLING = Sampling(seed=0, max_tokens=30, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = write_qwen3_5(tmp_path_factory.mktemp("qwen3_5"), head_dim=256)  # blocks run out first
    return lambda **options: LLM(folder, **{"threads": 1, "draft": "off"} | options)


@pytest.fixture(scope="module")
def alone(load):
    completions = [load().generate([prompt], SAMPLING)[0] for prompt in PROMPTS]
    assert not any(one.cached_tokens for one in completions)
    return completions


def test_decoding_gives_the_scores_of_reading_it_all_as_a_prompt(load, alone):
    ids = list(alone[2].token_ids)
    scores = log_softmax(load().logits(_LONG + ids))[len(_LONG) - 1 + np.arange(len(ids)), ids]
    np.testing.assert_allclose(alone[2].logprobs, scores, atol=1e-5)


@pytest.mark.parametrize("budget", [13, 512])
def test_batched_in_any_steps_cold_or_cached(load, alone, budget):
    llm = load(max_num_batched_tokens=budget, threads=2)
    assert llm.generate(PROMPTS, SAMPLING) == alone
    again = llm.generate(PROMPTS, SAMPLING)
    assert again == alone
    assert again[2].cached_tokens >= 64


def test_through_preemption(load):
    prompts, sampling = [_LONG[:40], _LONG[40:80]], replace(SAMPLING, max_tokens=120)
    with load() as llm:
        expected = llm.generate(prompts, sampling)
        memory = llm._local.engine.runner.memory
    llm = load(kv_cache_memory=memory.bytes_for(190) + 5 * memory.state_pool.block_bytes)
    assert llm.generate(prompts, sampling) == expected
    assert llm._local.engine.stats().preemptions > 0


def test_with_drafts_of_which_some_are_rejected(load, alone, monkeypatch):
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)
    answers = {tuple(p): one.token_ids for p, one in zip(PROMPTS, alone, strict=True)}
    llm = load(draft="lookup")
    llm._local.engine.speculator = eager(Scripted(lambda r: answers[r.prompt], 0.7, 512))
    completions = llm.generate(PROMPTS, SAMPLING)
    assert completions == alone
    assert all(0 < one.accepted < one.drafted for one in completions)


def test_each_beam_has_the_scores_of_its_own_tokens(load):
    llm = load()
    request = EngineRequest(0, tuple(_LONG[:30]), 8, beams=Beams(3, 3))
    beams = finish(llm._local.engine, request)[0][-1].hypotheses
    assert len({beam.token_ids for beam in beams}) == 3
    for beam in beams:
        ids = list(beam.token_ids)
        scores = log_softmax(llm.logits(_LONG[:30] + ids))[29 + np.arange(len(ids)), ids]
        assert beam.score == pytest.approx(scores.sum(), abs=1e-4)
