"""Whole models through `LLM(device="cuda")`."""

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.backends.cuda.driver import Gpu, interpreting
from tests.support import corpus, mixtures
from tests.support.bfloat16 import lend_bfloat16
from tests.support.cuda import cuda_llm, fallbacks
from tests.support.images import SEER, image_part, seer_file, seer_messages
from tests.support.matrix import exhaustive, sampled, sampled_cases, slow
from tests.support.tiny import write_tiny

FIRST = corpus.case("gguf-q4-k-m")
ONE_OF_EACH_KIND = {
    (case.architecture, case.family, case.name if "-iq" in case.name else ""): case
    for case in [*reversed(corpus.every_case()), FIRST]
}.values()
"""A case of each architecture in each family of formats, and every codebook."""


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
        drawn = llm.generate([prompt], greedy(tokens))[0].token_ids if tokens else []
    assert corpus.relative_error(logits, expected["logits"]) < corpus.ERROR_BOUNDS[precision]
    assert list(drawn) == expected["greedy"][:tokens].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("case", sampled(ONE_OF_EACH_KIND, [FIRST.name]), ids=corpus.name_of)
def test_the_kernels_give_the_expected_logits(case, quick_start, caplog):
    assert_as_expected(case, "fast", tokens=0 if interpreting() else 16)
    assert fallbacks(caplog) == []


@pytest.mark.slow
@pytest.mark.parametrize("precision", sampled(corpus.ERROR_BOUNDS, ["fast"]))
def test_the_kernels_pass_their_check_and_decode(precision, monkeypatch, caplog):
    if precision == "fast" and interpreting():  # as on a card
        lend_bfloat16(monkeypatch)
        monkeypatch.setattr(Gpu, "activation_type", lambda *_: "bfloat16")
    case = corpus.case("gptq-4bit-g32-act-order")
    prompt = case.expected["input_ids"][:3].tolist()
    with cuda_llm(case.path, precision=precision) as llm:
        [completion] = llm.generate([prompt], greedy(2))
    monkeypatch.undo()
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    [expected] = cuda_llm(case.path, precision="exact").generate([prompt], greedy(2))
    assert completion.token_ids == expected.token_ids
    tolerance = 1e-3 if precision == "exact" else 0.1
    assert list(completion.logprobs) == pytest.approx(list(expected.logprobs), abs=tolerance)
    assert fallbacks(caplog) == []


@pytest.mark.parametrize("dtype", ["float16", slow("bfloat16"), slow("float32")])
@pytest.mark.parametrize("case", sampled_cases(), ids=corpus.name_of)
def test_the_plain_operations_give_the_expected_logits(case, dtype, monkeypatch):
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    monkeypatch.setattr(Gpu, "activation_type", lambda *_: dtype)
    assert_as_expected(case, "exact" if dtype == "float32" else "fast", tokens=2)


@pytest.mark.parametrize("choice", ["plain", exhaustive("triton")])
def test_an_image_gives_the_expected_logits(choice, quick_start, monkeypatch, caplog):
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", choice)
    case = corpus.case(SEER)
    messages = seer_messages(image_part(seer_file("image.png").read_bytes()))
    with cuda_llm(case.path) as llm, np.load(case.root / case.entry["expected"]) as expected:
        assert corpus.relative_error(llm.logits(messages), expected["logits"]) < 0.05
        if choice == "plain" or not interpreting():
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


@pytest.mark.parametrize(
    ("family", "choice"),
    [
        *((family, "plain") for family in ("qwen2_moe", "granitemoe")),
        slow("qwen2_moe", "triton"),
        *(exhaustive(family, "triton") for family in mixtures.FAMILIES if family != "qwen2_moe"),
    ],
)
def test_a_mixture_gives_what_transformers_gives(
    family, choice, tmp_path, quick_start, monkeypatch, caplog
):
    import torch
    from transformers import AutoModelForCausalLM

    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", choice)
    layers = {} if family == "granitemoehybrid" else {"num_hidden_layers": 1}
    path, prompt = mixtures.write_mixture(tmp_path, family, **layers), [1, 5, 9]
    with cuda_llm(path, precision="exact") as llm, torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(path)(torch.tensor([prompt])).logits[0]
        assert corpus.relative_error(llm.logits(prompt), expected.numpy()) < 1e-4
    assert fallbacks(caplog) == []


@pytest.mark.slow
def test_a_long_prompt_in_chunks_gives_what_transformers_gives(tmp_path, monkeypatch, caplog):
    import torch
    from transformers import AutoModelForCausalLM

    if interpreting():  # the kernels would take minutes, and have long tests of their own
        monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    length, chunk = (1200, 500) if interpreting() else (10_000, 2048)
    path = write_tiny(tmp_path, max_position_embeddings=16_384)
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
@pytest.mark.usefixtures("products_in_one_order")
def test_a_request_gives_the_same_bits_alone_and_in_a_crowd(tmp_path, quick_start, caplog):
    path = corpus.case("gptq-4bit-g32-act-order").path
    prompts = [[1, 5, 9], *(list(range(3, length)) for length in (40, 100, 400))]
    if interpreting():
        path, prompts = write_tiny(tmp_path, num_hidden_layers=1), [[1, 5, 9], list(range(3, 20))]
    sampling = Sampling(seed=0, max_tokens=2 if interpreting() else 40, ignore_eos=True, logprobs=0)
    with cuda_llm(path) as llm:
        alone = [llm.generate([prompt], sampling)[0] for prompt in prompts]
    with cuda_llm(path, max_num_batched_tokens=18) as llm:
        assert llm.generate(prompts, sampling) == alone
    assert fallbacks(caplog) == []
