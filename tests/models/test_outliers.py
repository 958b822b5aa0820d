"""Channels that a norm makes very large cost neither `fast` nor `--quantize` any accuracy.

Multiplying a norm's weight and dividing the columns that read it changes nothing in exact
arithmetic, so the unchanged model is the reference.
"""

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.backends.cuda.driver import interpreting
from halfbyte.runtime.outliers import columns_of
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import edit_tensors
from tests.models.reference import our_logits
from tests.models.twins import write_gguf
from tests.support import corpus
from tests.support.corpus import ERROR_BOUNDS, relative_error
from tests.support.matrix import sampled_cases
from tests.support.tiny import write_tiny

BASE = corpus.case("base-bf16")
PROMPT = BASE.expected["input_ids"].tolist()
READERS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head")


def with_outliers(folder, channels=(7, 50), gain=128, readers=READERS):
    with edit_tensors(folder) as tensors:
        for name, values in tensors.items():
            tensors[name] = values = values.astype(np.float32)
            if name.endswith("norm.weight"):
                values[list(channels)] *= gain
            elif name.split(".")[-2] in readers:
                values[:, list(channels)] /= gain
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_outliers(BASE.copy_to(tmp_path_factory.mktemp("outliers")).path)


@pytest.mark.parametrize("quantize", [None, "int4", "int8", "nf4"])
def test_fast_stays_close_to_exact(model, quantize):
    fast, exact = (
        our_logits(model, PROMPT, precision=p, quantize=quantize) for p in ("fast", "exact")
    )
    assert relative_error(fast, exact) < ERROR_BOUNDS["fast"]


@pytest.mark.parametrize(("count", "gain"), [(2, 3), (2, 16), (2, 4096), (40, 128)])
def test_so_it_does_on_a_file_that_was_quantized_elsewhere(tmp_path, count, gain):
    folder = with_outliers(BASE.copy_to(tmp_path).path, range(3, 6 * count, 6), gain)
    file = write_gguf(folder, tmp_path / "x.gguf", quantized=True)
    fast, exact = (our_logits(file, PROMPT, precision=p) for p in ("fast", "exact"))
    assert relative_error(fast, exact) < ERROR_BOUNDS["fast"]


@pytest.mark.parametrize(("channels", "gain"), [((7, 50), 1 / 128), (range(0, 256, 3), 128)])
def test_so_it_does_with_tiny_channels_or_very_many(tmp_path, channels, gain):
    folder = with_outliers(BASE.copy_to(tmp_path).path, channels, gain)
    fast, exact = (our_logits(folder, PROMPT, p, quantize="int4") for p in ("fast", "exact"))
    assert relative_error(fast, exact) < ERROR_BOUNDS["fast"]
    usual = relative_error(our_logits(BASE.path, PROMPT, quantize="int4"), BASE.expected["logits"])
    assert relative_error(exact, BASE.expected["logits"]) < 1.2 * usual


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 1), ("cpu", 2), ("cuda", 1)])
def test_quantizing_on_load_loses_no_more_than_without_them(
    model, device, ranks, thread_ranks, monkeypatch
):
    if device == "cuda" and not interpreting():
        pytest.skip("only tests/cuda may take a real GPU")
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    usual = relative_error(our_logits(BASE.path, PROMPT, quantize="int4"), BASE.expected["logits"])
    found = our_logits(model, PROMPT, quantize="int4", device=device, tensor_parallel_size=ranks)
    assert relative_error(found, BASE.expected["logits"]) < 1.2 * usual


def test_a_tied_embedding_keeps_its_small_columns(tmp_path):
    folder = write_tiny(tmp_path, tie_word_embeddings=True, num_hidden_layers=1)
    with_outliers(folder, readers=["embed_tokens", "gate_proj", "up_proj"])
    fast, exact = (our_logits(folder, PROMPT, precision=p) for p in ("fast", "exact"))
    assert relative_error(fast, exact) < 0.02


def test_the_bits_do_not_depend_on_the_batch(model):
    prompts, sampling = [PROMPT, PROMPT[:3], PROMPT[9:]], Sampling(max_tokens=5, logprobs=1, seed=0)
    with LLM(model, quantize="int4", threads=1, max_num_batched_tokens=7) as llm:
        alone = [llm.generate([prompt], sampling)[0] for prompt in prompts]
    with LLM(model, quantize="int4", threads=2) as llm:
        assert llm.generate(prompts, sampling) == alone


def test_a_model_without_them_does_no_more_work(spy_on_backend, tmp_path):
    splits = spy_on_backend("split_columns")
    with_dead_channels = with_outliers(BASE.copy_to(tmp_path).path, gain=1e-3, readers=())
    our_logits(with_dead_channels, PROMPT, precision="fast", quantize="int4")
    assert splits == []


@pytest.mark.parametrize("case", sampled_cases(), ids=corpus.name_of)
def test_a_few_columns_decode_as_the_whole_matrix_does(case):
    weight = plan_checkpoint(case.path).layers[0].matrices[0].load()
    channels = np.int32([0, 37, 38, weight.shape[1] - 1])
    np.testing.assert_array_equal(columns_of(weight, channels), weight.dequantize()[:, channels])
