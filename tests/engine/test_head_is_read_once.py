"""However large the vocabulary, a step multiplies by the head once for all its streams."""

import pytest

from halfbyte import LLM, Sampling
from halfbyte.llm import request_path
from halfbyte.runtime import memory

VOCAB = 512


@pytest.fixture(autouse=True)
def slices_of_three_rows(monkeypatch):
    monkeypatch.setattr(memory, "LOGIT_SLICE_BYTES", 3 * VOCAB * 4)


def test_all_streams_share_one_product_but_a_prompts_scores_do_not(tiny_checkpoint, spy_on_backend):
    with LLM(tiny_checkpoint, threads=1) as llm:
        linears = spy_on_backend("linear")
        llm.generate([[5 + n] for n in range(20)], Sampling(max_tokens=2, ignore_eos=True))
        llm.generate([[5] * 8], Sampling(max_tokens=1, prompt_logprobs=0))
    assert [len(x) for x, weights in linears if weights.outputs == VOCAB] == [20, 20, 3, 3, 2]


def test_the_memory_plan_counts_a_row_of_logits_for_each_stream(tiny_checkpoint):
    def activation_bytes(streams):
        with LLM(tiny_checkpoint, threads=1, max_num_seqs=streams) as llm:
            return request_path(llm)[1].engine.runner.memory.activation_bytes

    assert activation_bytes(20) - activation_bytes(1) == (20 - 3) * VOCAB * 4
