"""Whole models through `LLM(device="cuda")`."""

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.backends.cuda.driver import Gpu, interpreting
from tests.support import corpus
from tests.support.cuda import cuda_llm, fallbacks
from tests.support.images import SEER, image_part, seer_file, seer_messages
from tests.support.tiny import write_tiny

ONE_OF_EACH_FAMILY = list({case.family: case for case in reversed(corpus.cases())}.values())


@pytest.fixture(autouse=True)
def skip_without_its_tokenizer(request):
    """The machine that `benchmarks.gpu` is for may lack it."""
    case = request.getfixturevalue("case") if "case" in request.fixturenames else None
    if "image" in request.node.name or (case and case.name == SEER):
        pytest.importorskip("mistral_common")


def greedy(tokens):
    return Sampling(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)


def assert_as_expected(case, precision, tokens):
    expected = case.expected
    prompt = expected["input_ids"].tolist()
    with cuda_llm(case.path, adapter=case.adapter, precision=precision) as llm:
        logits = llm.logits(prompt)
        [completion] = llm.generate([prompt], greedy(tokens))
    assert corpus.relative_error(logits, expected["logits"]) < corpus.ERROR_BOUNDS[precision]
    assert list(completion.token_ids) == expected["greedy"][:tokens].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("case", ONE_OF_EACH_FAMILY, ids=corpus.name_of)
def test_the_kernels_give_the_expected_logits(case, caplog):
    assert_as_expected(case, "fast", tokens=2 if interpreting() else 16)
    assert fallbacks(caplog) == []


@pytest.mark.slow
def test_the_kernels_give_the_expected_logits_in_float32(caplog):
    assert_as_expected(corpus.case("gptq-4bit-g32-act-order"), "exact", tokens=2)
    assert fallbacks(caplog) == []


@pytest.mark.parametrize(
    "dtype",
    ["float16", *(pytest.param(t, marks=pytest.mark.slow) for t in ("bfloat16", "float32"))],
)
@pytest.mark.parametrize("case", corpus.cases(), ids=corpus.name_of)
def test_the_plain_operations_give_the_expected_logits(case, dtype, monkeypatch):
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    monkeypatch.setattr(Gpu, "activation_type", lambda *_: dtype)
    assert_as_expected(case, "exact" if dtype == "float32" else "fast", tokens=2)


@pytest.mark.parametrize("choice", ["plain", pytest.param("triton", marks=pytest.mark.slow)])
def test_an_image_gives_the_expected_logits(choice, monkeypatch, caplog):
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", choice)
    case = corpus.case(SEER)
    messages = seer_messages(image_part(seer_file("image.png").read_bytes()))
    with cuda_llm(case.path) as llm, np.load(case.root / case.entry["expected"]) as expected:
        assert corpus.relative_error(llm.logits(messages), expected["logits"]) < 0.05
        assert list(llm.chat(messages, greedy(2)).token_ids) == expected["greedy"][:2].tolist()
    assert fallbacks(caplog) == []


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"kv_cache_dtype": "int8"}], ids=str)
def test_options_that_change_the_numbers_agree_with_the_cpu(options, monkeypatch):
    pytest.importorskip("halfbyte._native")
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    case = corpus.case("base-bf16")
    prompt = case.expected["input_ids"].tolist()
    expected = LLM(case.path, device="cpu", precision="exact", threads=1, **options).logits(prompt)
    found = cuda_llm(case.path, precision="exact", **options).logits(prompt)
    assert corpus.relative_error(found, expected) < 0.01


@pytest.mark.slow
def test_a_long_prompt_in_chunks_gives_what_transformers_gives(tmp_path, caplog):
    import torch
    from transformers import AutoModelForCausalLM

    # Either is long enough for the last tokens' keys to be split between programs.
    length, chunk = (600, 320) if interpreting() else (10_000, 2048)
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    path = write_tiny(tmp_path, max_position_embeddings=16_384, **small if interpreting() else {})
    prompt = np.random.default_rng(0).integers(3, 512, length).tolist()
    with cuda_llm(path, max_num_batched_tokens=chunk) as llm:
        [completion] = llm.generate([prompt], greedy(3))

    ids = torch.tensor([prompt + list(completion.token_ids)])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(path)(ids).logits[0, length - 1 : -1]
    expected = logits.log_softmax(-1).gather(1, ids[0, length:, None])[:, 0]
    tolerance = 0.01 if interpreting() else 0.1  # float16, and bfloat16
    assert list(completion.logprobs) == pytest.approx(expected.tolist(), abs=tolerance)
    assert fallbacks(caplog) == []


@pytest.mark.slow
def test_a_request_gives_the_same_bits_alone_and_in_a_crowd(trained_checkpoint, caplog):
    prompts = [[1, 5, 9], list(range(3, 40)), [7]]
    sampling = Sampling(seed=0, max_tokens=3 if interpreting() else 40, ignore_eos=True, logprobs=0)
    with cuda_llm(trained_checkpoint) as llm:
        alone = [llm.generate([prompt], sampling)[0] for prompt in prompts]
    with cuda_llm(trained_checkpoint, max_num_batched_tokens=18) as llm:
        assert llm.generate(prompts, sampling) == alone
    assert fallbacks(caplog) == []
