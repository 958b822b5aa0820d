"""Scripts that were written for vLLM's offline interface."""

import json
import logging

import numpy as np
import pytest

import halfbyte
from halfbyte import Sampling
from halfbyte.vllm import LLM, LoRARequest, PoolingParams, SamplingParams, StructuredOutputsParams
from tests.support import corpus
from tests.support.protocols import MESSAGES, TOOLS

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def theirs(tiny_checkpoint):
    options = {"dtype": "half", "trust_remote_code": True, "swap_space": 4, "cpu_offload_gb": 0.0}
    options |= {"gpu_memory_utilization": 0.9, "enable_prefix_caching": False, "revision": None}
    return LLM(model=tiny_checkpoint, threads=1, max_model_len=1024, **options)


def test_generate_has_vllms_defaults_and_outputs(theirs, llm):
    ids = llm.tokenize("Hello")
    params = SamplingParams(n=2, seed=5, logprobs=2, prompt_logprobs=0, ignore_eos=True)
    outputs = theirs.generate(["Hello", {"prompt_token_ids": ids}], params)
    sampling = Sampling(seed=5, logprobs=2, prompt_logprobs=0, ignore_eos=True, max_tokens=16)
    expected = llm.generate("Hello", sampling, n=2)
    assert [output.prompt for output in outputs] == ["Hello", None]
    for output in outputs:
        assert output.prompt_token_ids == ids
        assert output.prompt_logprobs[0] is None
        assert output.prompt_logprobs[1][ids[1]].logprob == expected[0].prompt_logprobs[1]
        for one, ours in zip(output.outputs, expected, strict=True):
            assert (one.text, one.token_ids) == (ours.text, ours.token_ids)
            assert one.cumulative_logprob == sum(ours.logprobs)
            assert one.logprobs[0].keys() == {ours.token_ids[0], *ours.top_logprobs[0]}


@pytest.mark.slow
def test_chat_takes_one_conversation_or_several(trained_checkpoint):
    model = LLM(str(trained_checkpoint), quantization="gptq", threads=1, max_model_len=64)
    params = SamplingParams(temperature=0, stop=[" is"], include_stop_str_in_output=True)
    params.max_tokens = 1000  # more than fit
    for outputs in (model.chat(QUESTION, params), model.chat([QUESTION] * 2, [params] * 2, False)):
        answer = outputs[-1].outputs[0]
        assert (answer.text, answer.stop_reason) == ("The capital of France is", " is")
        assert QUESTION[0]["content"] in outputs[-1].prompt
    assert len(outputs) == 2


def test_a_format_is_enforced_and_a_call_stays_in_the_text(theirs):
    call = json.dumps({"name": "get_time", "arguments": {}})
    params = SamplingParams(
        structured_outputs=StructuredOutputsParams(choice=[call]), max_tokens=99
    )
    assert theirs.chat(MESSAGES, params, tools=TOOLS)[0].outputs[0].text == call


def test_an_empty_schema_still_asks_for_json(theirs, llm):
    params = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(json={}))
    (expected,) = llm.generate("a", Sampling(temperature=0, max_tokens=16, json_schema={}))
    assert theirs.generate("a", params)[0].outputs[0].token_ids == expected.token_ids


def test_a_prompt_is_truncated_to_what_fits(theirs):
    ids, params = [5, 6, 7] * 400, SamplingParams(truncate_prompt_tokens=-1, max_tokens=4)
    assert theirs.generate(ids, params)[0].prompt_token_ids == ids[-1020:]


def test_embed_gives_lists(theirs, llm):
    (output,) = theirs.embed("Hello", pooling_params=PoolingParams(dimensions=8), use_tqdm=False)
    np.testing.assert_array_equal(output.outputs.embedding, llm.embed("Hello", dimensions=8)[0])


@pytest.mark.slow
def test_an_adapter_is_loaded_when_a_request_names_it():
    case, greedy = corpus.case("bnb-nf4-lora"), SamplingParams(temperature=0, logprobs=0)
    model = LLM(case.path, enable_lora=True, max_lora_rank=64, threads=1)
    tuned, base = model.generate(
        ["a"] * 2, greedy, lora_request=[LoRARequest("x", 1, case.adapter), None]
    )
    alone = halfbyte.LLM(case.path, adapter=case.adapter, threads=1)
    (expected,) = alone.generate("a", Sampling(temperature=0, logprobs=0, max_tokens=16))
    assert tuned.outputs[0].cumulative_logprob == sum(expected.logprobs)
    assert base.outputs[0].cumulative_logprob != sum(expected.logprobs)


def test_options_are_ignored_or_refused_as_the_flags_are(tiny_checkpoint, theirs, caplog):
    with caplog.at_level(logging.INFO):
        LLM(tiny_checkpoint, threads=1, block_size=16)
    assert "block_size in LLM() has no effect" in caplog.text
    for refused, message in [
        (lambda: LLM(tiny_checkpoint, pipeline_parallel_size=2), "pipeline_parallel_size"),
        (lambda: LLM(tiny_checkpoint, max_model_length=9), "did you mean max_model_len"),
        (lambda: SamplingParams(logits_processors=[print]), "logits_processors"),
        (lambda: SamplingParams(temprature=0), "temprature"),
        (lambda: SamplingParams(top_p=2), "top_p"),
        (lambda: theirs.generate({"prompt": "a", "multi_modal_data": {"image": 1}}), "multi_modal"),
        (lambda: theirs.chat(QUESTION, chat_template="{{ x }}"), r"give it to LLM\(\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            refused()
