"""A trained mixture of experts: transformers' logits in `exact`, and a sound answer in int4."""

import pytest

from halfbyte import LLM, Sampling
from tests.models.reference import logits_of
from tests.support.corpus import ERROR_BOUNDS, relative_error

pytestmark = pytest.mark.slow

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def widened_reference():
    """Computes in float32, but holds one widened layer at a time, and so works only once."""
    import torch
    from transformers import AutoModelForCausalLM

    def widen(layer, _):
        layer.float()

    def narrow(layer, *_):
        layer.to("meta")  # each layer runs once

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        module.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(narrow)
    return model


def test_exact_gives_transformers_logits():
    with LLM(MODEL, precision="exact", max_model_len=256) as llm:
        prompt = llm.tokenize(QUESTION)
        logits = llm.logits(prompt)
    error = relative_error(logits, logits_of(widened_reference(), prompt))
    print(f"Relative error over {len(prompt)} tokens: {error:.2e}")
    assert error < ERROR_BOUNDS["exact"]


def test_it_chats_in_int4():
    with LLM(MODEL, quantize="int4", max_model_len=256) as llm:
        answer = llm.chat(QUESTION, Sampling(temperature=0, max_tokens=64))
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
