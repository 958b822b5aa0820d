"""A step computes the logits that are wanted, a few rows at a time, and no others."""

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.backends.protocol import BackendOptions, Batch
from halfbyte.backends.sampling import Draw
from halfbyte.backends.select import open_backend
from halfbyte.runtime import memory
from halfbyte.runtime.loader import load_runner
from halfbyte.runtime.planner import plan_checkpoint
from tests.models.reference import our_logits, random_ids

PROMPT = random_ids(100)


def test_prompt_scores_come_in_slices_and_equal_the_logits(
    tiny_checkpoint, monkeypatch, spy_on_backend
):
    logits = our_logits(tiny_checkpoint, PROMPT)[:-1]
    expected = logits[np.arange(99), PROMPT[1:]] - np.logaddexp.reduce(logits, axis=1)
    monkeypatch.setattr(memory, "LOGIT_SLICE_BYTES", 7 * 512 * 4)
    linears = spy_on_backend("linear")
    with LLM(tiny_checkpoint, precision="exact", threads=1) as llm:
        [completion] = llm.generate([PROMPT], Sampling(max_tokens=1, prompt_logprobs=0))
    assert max(len(x) for x, weights in linears if weights.outputs == 512) == 7
    np.testing.assert_allclose(completion.prompt_logprobs[1:], expected, atol=1e-4)


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_logits_do_not_depend_on_chunks_or_slices(tiny_checkpoint, monkeypatch, precision):
    whole = our_logits(tiny_checkpoint, PROMPT, precision)
    monkeypatch.setattr(memory, "LOGIT_SLICE_BYTES", 7 * 512 * 4)
    pieces = our_logits(tiny_checkpoint, PROMPT, precision, max_num_batched_tokens=33)
    np.testing.assert_array_equal(pieces, whole)


def test_unwanted_rows_stop_after_the_last_attention(tiny_checkpoint, spy_on_backend):
    with LLM(tiny_checkpoint, threads=1, max_num_batched_tokens=60) as llm:
        linears = spy_on_backend("linear")
        llm.generate([PROMPT], Sampling(max_tokens=1))
    # All of the first layer and the last one's q/k/v; then its other three matrices and the head.
    assert [len(x) for x, _ in linears] == [60] * 5 + [40] * 5 + [1] * 4


def test_rows_may_repeat_and_come_in_any_order(tiny_checkpoint):
    runner = load_runner(
        plan_checkpoint(tiny_checkpoint), open_backend("cpu", BackendOptions(threads=1))
    )
    first, second = PROMPT[:40], PROMPT[40:45]
    batch = Batch(
        token_ids=np.array(first + second, dtype=np.int32),
        positions=np.array([*range(40), *range(5)], dtype=np.int32),
        starts=np.array([0, 40, 45], dtype=np.int32),
        block_tables=(np.array([[9, 2], [4, 0]], dtype=np.int32),),
    )
    rows = np.array([44, 3, 39, 3], dtype=np.int32)
    drawn = runner.draw(runner.forward(batch, rows), [Draw()] * len(rows)).result()
    logits = np.concatenate([runner.logits(first), runner.logits(second)])
    assert [one.token for one in drawn] == logits[rows].argmax(axis=1).tolist()


def test_logits_leave_a_running_request_undisturbed(tiny_checkpoint):
    sampling = Sampling(temperature=0, max_tokens=30, ignore_eos=True)
    with LLM(tiny_checkpoint, threads=1) as llm:
        alone = llm.generate([PROMPT], sampling)[0].text
        pieces = llm.stream(PROMPT, sampling)
        first = next(pieces)
        llm.logits(PROMPT[::-1])
        assert first + "".join(pieces) == alone
