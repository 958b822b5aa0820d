"""A trained model: the right tokens in `exact`, and little lost to each kind of rounding."""

from functools import cache

import pytest

from halfbyte import LLM, Sampling
from tests.models.reference import (
    ROUNDING,
    log_softmax,
    logits_of,
    mean_kl_divergence,
    reference_model,
)
from tests.support.corpus import REPOSITORY, relative_error

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 512


@pytest.fixture(scope="module")
def prose_logprobs():
    """`prose_logprobs(quantize, precision)` -> [TOKENS, vocab]."""
    prose = (REPOSITORY / "tests" / "data" / "prose.txt").read_text(encoding="utf-8")

    @cache
    def compute(quantize, precision):
        with LLM(MODEL, quantize=quantize, precision=precision) as llm:
            logits = llm.logits(llm.tokenize(prose)[:TOKENS])
        assert len(logits) == TOKENS
        return log_softmax(logits)

    return compute


def test_exact_gives_transformers_greedy_tokens():
    messages = [{"role": "user", "content": "Why is the sky blue? Answer at length."}]
    sampling = Sampling(temperature=0, max_tokens=48, ignore_eos=True)
    with LLM(MODEL, precision="exact") as llm:
        prompt = llm.tokenize(messages)
        answer = list(llm.chat(messages, sampling).token_ids)
        logits = llm.logits(prompt + answer)
    # If each token is the reference's best after those before it, its greedy output is the same.
    expected = logits_of(reference_model(MODEL), prompt + answer)
    assert len(answer) == 48
    assert answer == expected[len(prompt) - 1 : -1].argmax(axis=1).tolist()
    assert relative_error(logits, expected) < ROUNDING


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_fast_is_close_to_exact(prose_logprobs, quantize):
    exact, fast = prose_logprobs(quantize, "exact"), prose_logprobs(quantize, "fast")
    divergence = mean_kl_divergence(exact, fast)
    print(f"KL of fast from exact, {quantize or 'unquantized'}: {divergence:.5f}")
    assert divergence < 0.01


@pytest.mark.parametrize(("quantize", "bound"), [("int4", 0.25), ("nf4", 0.3), ("int8", 0.01)])
def test_quantizing_on_load_stays_close_to_the_original(prose_logprobs, quantize, bound):
    original, quantized = prose_logprobs(None, "exact"), prose_logprobs(quantize, "exact")
    divergence = mean_kl_divergence(original, quantized)
    print(f"KL of {quantize} from unquantized: {divergence:.5f}")
    assert 0 < divergence < bound
