"""The number of ranks changes neither whether a model loads nor what it says."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from halfbyte import LLM, Sampling
from halfbyte.runtime.planner import plan_checkpoint
from halfbyte.runtime.ranks.plan import most_ranks
from tests.parallel.models import (
    BIASES,
    ODD_MODELS,
    check_images_and_beams,
    check_same_as_one_rank,
    outputs,
    shape,
)
from tests.support import corpus
from tests.support.matrix import exhaustive, sampled, sampled_cases
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.usefixtures("thread_ranks")


@pytest.mark.parametrize("counts", [[3], exhaustive([2, 4])], ids=str)
@pytest.mark.parametrize("case", sampled_cases(), ids=corpus.name_of)
def test_every_case_of_the_corpus(case, counts):
    prompt = case.expected["input_ids"].tolist()
    most, _ = most_ranks(plan_checkpoint(case.path))
    counts = {min(count, most) for count in counts}
    check_same_as_one_rank(case.path, counts, prompt, adapter=case.adapter)


@pytest.mark.parametrize("case", sampled(corpus.cases(), ["gguf-q4-k-m"]), ids=corpus.name_of)
def test_fast_precision_keeps_its_bound(case):
    expected = case.expected
    prompt = expected["input_ids"].tolist()
    logits, ids = outputs(case.path, 4, prompt, adapter=case.adapter, precision="fast")
    assert corpus.relative_error(logits, expected["logits"]) < corpus.ERROR_BOUNDS["fast"]
    assert ids == expected["greedy"].tolist()[: len(ids)]


@pytest.mark.parametrize("name", sampled(ODD_MODELS, list(ODD_MODELS)[::3]))
def test_odd_shapes_on_every_count(tmp_path, name):
    folder = ODD_MODELS[name](tmp_path)
    heads = plan_checkpoint(folder).config.attention[0].heads
    check_same_as_one_rank(folder, range(2, heads + 1))


@pytest.mark.parametrize("method", ["int4", "int8", "nf4"])
def test_quantizing_on_load_rounds_the_same_groups(tmp_path, method):
    folder = write_tiny(tmp_path, **shape(6, 3, 48, 160))
    check_same_as_one_rank(folder, (2, 3, 5), quantize=method)


def write_adapter(folder, base):
    """On every matrix, with the biases that only `lora_bias` gives."""
    rng, plan, tensors = np.random.default_rng(0), plan_checkpoint(base), {}
    for matrix in plan.matrices():
        name = f"base_model.model.{matrix.name.rpartition('.')[0]}.lora_"
        rows, columns = matrix.shape
        shapes = {"A.weight": (4, columns), "B.weight": (rows, 4), "B.bias": (rows,)}
        if matrix is plan.embedding:
            shapes = {"embedding_A": (4, rows), "embedding_B": (columns, 4)}
        for part, size in shapes.items():
            tensors[name + part] = rng.normal(0, 0.1, size).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ".*"}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_bias": True}))
    return folder


def test_an_adapter_follows_act_order(tmp_path):
    base = ODD_MODELS["act-order, 7 groups, 5 heads, biases"](tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", base)
    assert np.abs(outputs(base, 1, adapter=adapter)[0] - outputs(base, 1)[0]).max() > 0.1
    check_same_as_one_rank(base, (2, 4), adapter=adapter)


def test_a_crowd_in_a_small_cache_says_what_it_says_on_one_rank(tmp_path):
    folder = write_tiny(tmp_path, **shape(6, 3, 16, 160), **BIASES)
    prompts = [list(range(3, 3 + length)) for length in (1, 33, 70, 71)]
    sampling = Sampling(seed=0, max_tokens=30, ignore_eos=True, prompt_logprobs=0)
    options = {"precision": "exact", "max_num_batched_tokens": 17, "kv_cache_memory": "220KiB"}
    found = []
    for count in (1, 4):
        with LLM(folder, device="cpu", threads=1, tensor_parallel_size=count, **options) as llm:
            found.append(llm.generate(prompts, sampling))
    for one, four in zip(*found, strict=True):
        assert four.token_ids == one.token_ids
        assert four.prompt_logprobs[1:] == pytest.approx(one.prompt_logprobs[1:], abs=1e-4)


def test_images_and_beams():
    check_images_and_beams(3)
