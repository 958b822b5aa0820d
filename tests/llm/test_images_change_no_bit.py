"""Gemma's and Qwen3.5's images give the same bits whatever the engine does with their tokens."""

from dataclasses import replace

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.engine.messages import Beams, EngineRequest
from halfbyte.llm import request_path
from halfbyte.runtime import loader
from halfbyte.runtime.runner import Runner
from halfbyte.text.chat.conversation import Conversation
from tests.models.reference import log_softmax
from tests.support import towers
from tests.support.drafters import Scripted, eager
from tests.support.images import noise
from tests.support.matrix import exhaustive
from tests.support.pretend import finish

pytestmark = pytest.mark.slow

SAMPLING = Sampling(seed=0, max_tokens=20, ignore_eos=True, logprobs=0)
CHATS = [
    towers.conversation(),
    towers.conversation(question="And now, in many more words than before, what do they share?"),
    towers.conversation(second=noise(45, 120, seed=2)),
    [{"role": "user", "content": "Only text, which is long enough for several small steps."}],
]


@pytest.fixture(
    scope="module", params=["gemma3", "qwen3_5", exhaustive("gemma4"), exhaustive("gemma4_e")]
)
def load(request, tmp_path_factory):
    folder = towers.shared(tmp_path_factory, request.param)
    return lambda **options: LLM(folder, **{"threads": 1, "draft": "off"} | options)


@pytest.fixture(scope="module")
def alone(load):
    def cold(chat):
        with load() as llm:
            return llm.chat(chat, SAMPLING)

    return list(map(cold, CHATS))


@pytest.fixture
def batches(monkeypatch):
    seen, forward = [], Runner.forward
    monkeypatch.setattr(Runner, "forward", lambda *given: seen.append(given[1]) or forward(*given))
    return seen


@pytest.mark.parametrize("budget", [5, exhaustive(100)])
def test_batched_in_any_steps_cold_or_cached(load, alone, batches, budget):
    with load(max_num_batched_tokens=budget, max_num_seqs=4, threads=2) as llm:
        assert llm.generate(CHATS, SAMPLING) == alone
        again = llm.generate(CHATS, SAMPLING)
        whole = llm._local.engine.runner.memory.whole_image_tokens
    assert again == alone
    assert again[0].cached_tokens >= 32
    for batch in batches:
        assert len(batch.token_ids) <= max(budget, 3 + whole if batch.images else 0)
        for image in batch.images if whole else ():
            assert image.first_feature == 0
            assert batch.token_ids[image.rows[-1] + 1 :][:1].tolist() != [512]


def test_through_preemption(load, monkeypatch):
    chats = [towers.conversation(noise(70, 30, seed))[:1] for seed in range(2)]
    sampling, options = replace(SAMPLING, max_tokens=170), {"max_model_len": 288}
    with load(**options) as llm:
        memory, expected = llm._local.engine.runner.memory, llm.generate(chats, sampling)
    # Two sequences have places, but only one has room to finish.
    states = memory.state_pool and memory.state_pool._replace(blocks=8)
    small = replace(memory, blocks=9, state_pool=states, step_sequences=2)
    monkeypatch.setattr(loader, "plan_memory", lambda *_: small)
    with load(**options) as llm:
        assert llm.generate(chats, sampling) == expected
        assert llm._local.engine.stats().preemptions


def test_with_drafts_of_which_some_are_rejected(load, alone):
    with load() as llm:
        answers = {tuple(llm.tokenize(CHATS[i])): alone[i].token_ids for i in range(2)}
        llm._local.engine.speculator = eager(Scripted(lambda r: answers[r.prompt], 0.7, 512))
        completions = llm.generate(CHATS[:2], SAMPLING)
    assert completions == alone[:2]
    assert all(0 < one.accepted < one.drafted for one in completions)


def test_each_beam_has_the_score_of_its_own_tokens(load):
    with load() as llm:
        prompt = request_path(llm)[0].encode(Conversation(CHATS[0]))
        request = EngineRequest(
            0, tuple(prompt.token_ids), 5, images=prompt.images, beams=Beams(3, 3)
        )
        [update] = finish(llm._local.engine, request)[0]
        assert len(update.hypotheses) == 3
        for beam in update.hypotheses:
            logits = llm._local.logits(request.prompt + beam.token_ids, prompt.images)[-6:-1]
            expected = log_softmax(logits)[range(5), beam.token_ids].sum()
            assert beam.score == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("thread_ranks")
def test_two_ranks_give_what_one_does(load):
    results = []
    for ranks in 1, 2:
        with load(precision="exact", tensor_parallel_size=ranks, max_num_batched_tokens=30) as llm:
            results.append(
                (llm.logits(CHATS[0]), llm.chat(CHATS[0], replace(SAMPLING, max_tokens=4)))
            )
    (logits, answer), (found_logits, found) = results
    np.testing.assert_allclose(found_logits, logits, atol=1e-3)
    np.testing.assert_allclose(found.logprobs, answer.logprobs, atol=1e-3)
