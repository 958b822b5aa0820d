"""Phi-3 and Phi-4 against transformers: fused tensors, partial rotation, windows and LongRoPE."""

import math

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.inspection.report import build_report
from halfbyte.options import Settings
from tests.checkpoint.outcomes import assert_refused, edit_json
from tests.models.quantized import PACKERS, quantize_projections
from tests.models.reference import (
    ROUNDING,
    log_softmax,
    logits_of,
    our_logits,
    random_ids,
    reference_logits,
    reference_model,
)
from tests.models.test_lora import PROMPT, write_adapter
from tests.models.twins import write_gguf
from tests.parallel.models import check_same_as_one_rank
from tests.support.corpus import relative_error
from tests.support.matrix import sampled
from tests.support.tiny import write_tiny

ORIGINAL, CONTEXT, PAIRS = 70, 280, 12
FACTORS = {
    "short_factor": np.linspace(1, 1.5, PAIRS).tolist(),
    "long_factor": np.linspace(1.1, 30, PAIRS).tolist(),
}
MINI = {
    "partial_rotary_factor": 0.75,
    "tie_word_embeddings": True,
    "max_position_embeddings": CONTEXT,
    "original_max_position_embeddings": ORIGINAL,
    "rope_scaling": {"type": "longrope", **FACTORS},
}
"""Phi-4-mini's settings, in the small."""
CONFIGS = {
    "phi-3-4k": {"sliding_window": 20, "num_key_value_heads": ...},
    "su": MINI | {"rope_scaling": {"type": "su", **FACTORS}, "sliding_window": 2 * CONTEXT},
    "transformers-5": {
        "original_max_position_embeddings": ORIGINAL,
        "rope_theta": ...,
        "rope_parameters": {
            **FACTORS,
            "rope_type": "longrope",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.75,
            "attention_factor": 1.4,
        },
    },
}


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("phi"), "phi3", **MINI)


@pytest.fixture(scope="module")
def reference(mini):
    return reference_model(mini)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_kind_of_config_matches_transformers(tmp_path, name):
    folder, ids = write_tiny(tmp_path, "phi3", **CONFIGS[name]), random_ids(90)
    assert relative_error(our_logits(folder, ids), reference_logits(folder, ids)) < ROUNDING


@pytest.mark.parametrize("length", [ORIGINAL, ORIGINAL + 1])
def test_a_prompts_whole_length_chooses_the_factors(mini, reference, length):
    ids = random_ids(length)
    found = our_logits(mini, ids, max_num_batched_tokens=16)
    assert relative_error(found, logits_of(reference, ids)) < ROUNDING


def test_a_gguf_file_matches_on_both_sides_of_the_original_length(tmp_path, mini, reference):
    def describe(writer):
        writer.add_rope_dimension_count(2 * PAIRS)
        writer.add_rope_scaling_orig_ctx_len(ORIGINAL)
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(CONTEXT / ORIGINAL, ORIGINAL)))
        writer.add_sliding_window(0)
        for kind in ("short", "long"):
            writer.add_tensor(f"rope_factors_{kind}.weight", np.float32(FACTORS[f"{kind}_factor"]))

    path = write_gguf(mini, tmp_path / "phi.gguf", "phi3", describe)
    for ids in (random_ids(ORIGINAL), random_ids(ORIGINAL + 1)):
        assert relative_error(our_logits(path, ids), logits_of(reference, ids)) < ROUNDING


@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize("scheme", sampled(PACKERS, ["gptq"]))
def test_fused_matrices_may_be_quantized_and_sharded(tmp_path, scheme):
    dense, packed = (write_tiny(tmp_path / name, "phi3", **MINI) for name in ("dense", "packed"))
    quantize_projections(dense, packed, scheme)
    ids = random_ids(ORIGINAL + 5)
    assert relative_error(our_logits(packed, ids), reference_logits(dense, ids)) < ROUNDING
    check_same_as_one_rank(packed, [2, 3], ids)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.usefixtures("thread_ranks")
def test_an_adapter_on_the_fused_matrices_matches_peft(tmp_path, mini):
    before, expected = write_adapter(mini, tmp_path, {"target_modules": "all-linear"})
    assert relative_error(before, expected) > 0.1
    assert relative_error(our_logits(mini, PROMPT, adapter=tmp_path), expected) < ROUNDING
    check_same_as_one_rank(mini, [2], adapter=tmp_path)


def test_each_token_has_transformers_scores_as_a_sequence_outgrows_the_short_factors(
    mini, reference
):
    prompt = random_ids(ORIGINAL - 3)
    sampling = Sampling(temperature=0, max_tokens=7, ignore_eos=True, logprobs=0)
    with LLM(mini, precision="exact", threads=1) as llm:
        [completion] = llm.generate([prompt], sampling)
    ids = list(completion.token_ids)
    rows = np.stack([logits_of(reference, prompt + ids[:count])[-1] for count in range(len(ids))])
    assert ids == rows.argmax(axis=1).tolist()
    expected = log_softmax(rows).max(axis=1)
    np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)


def test_the_bits_do_not_depend_on_neighbours_with_other_factors(mini):
    """All three share their first two blocks of tokens, but not of keys."""
    prompts = [random_ids(90)[:length] for length in (90, ORIGINAL - 5, ORIGINAL - 1)]
    sampling = Sampling(seed=0, max_tokens=5, ignore_eos=True, logprobs=0)
    alone = []
    for prompt in prompts:
        with LLM(mini, threads=1) as llm:
            alone.append(llm.generate([prompt], sampling)[0].logprobs)
    with LLM(mini, threads=1, max_num_batched_tokens=24) as llm:
        for _ in ("cold", "cached"):
            assert [one.logprobs for one in llm.generate(prompts, sampling)] == alone


def test_inspect_names_the_scaling(mini):
    assert build_report(Settings(str(mini))).architecture.rope_scaling == "longrope"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"partial_rotary_factor": 1.0}, "short_factor has 12 numbers for 16"),
        ({"partial_rotary_factor": 0.1}, "turn 3 elements"),
        ({"rope_scaling": MINI["rope_scaling"] | {"long_factor": [0] * PAIRS}}, "long_factor"),
        ({"rope_scaling": MINI["rope_scaling"] | {"long_mscale": 1.2}}, "long_mscale"),
        ({"num_key_value_heads": 4}, "qkv_proj"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, words):
    folder = write_tiny(tmp_path, "phi3", **MINI)
    with edit_json(folder / "config.json") as config:
        config |= change
    assert_refused(folder, words)
