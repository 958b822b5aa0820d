"""Each kind of RoPE scaling, however it is spelled, against transformers."""

import numpy as np
import pytest

from halfbyte.models.rope import rotary_of
from halfbyte.runtime.planner import plan_checkpoint
from tests.models.reference import (
    ROUNDING,
    logits_of,
    our_logits,
    random_ids,
    reference_logits,
    reference_model,
)
from tests.models.twins import write_consolidated, write_gguf
from tests.support.corpus import ERROR_BOUNDS, relative_error
from tests.support.matrix import sampled
from tests.support.tiny import write_tiny

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
VARIANTS = {
    "default": {"rope_theta": 1e6},
    "default-in-rope-parameters": {
        "rope_theta": ...,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 2.5}},
    "linear-as-type": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {"rope_theta": 5e5, "rope_scaling": LLAMA3},
    "llama3-in-rope-parameters": {
        "rope_theta": ...,
        "rope_parameters": LLAMA3 | {"rope_theta": 5e5, "factor": 32.0},
    },
    "yarn": {"rope_theta": 1e6, "rope_scaling": YARN},
    "yarn-betas": {"rope_scaling": YARN | {"beta_fast": 16.0, "beta_slow": 2.0}},
    "yarn-untruncated": {"rope_scaling": YARN | {"truncate": False}},
    "yarn-attention-factor": {"rope_scaling": YARN | {"attention_factor": 0.8}},
    "yarn-attn-factor": {"rope_scaling": YARN | {"attn_factor": 0.88}},
    "yarn-mscale": {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
}
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 131072,
}
PAST_8192 = random_ids(8500)
LAST = slice(-64, None)


@pytest.mark.parametrize("head_dim", sampled([64, 80, 128], [80]))
@pytest.mark.parametrize("name", VARIANTS)
def test_frequencies_are_transformers_own(tmp_path, name, head_dim):
    folder = write_tiny(tmp_path, **SMALL, **VARIANTS[name], head_dim=head_dim)
    rotary = rotary_of(plan_checkpoint(folder).config.attention[0].rope, head_dim)
    expected = reference_model(folder).model.rotary_emb
    assert rotary.frequencies.dtype == np.float32
    # Not bit for bit: PyTorch's own pow differs in the last place between instruction sets.
    np.testing.assert_array_max_ulp(rotary.frequencies, expected.inv_freq.numpy(), maxulp=4)
    assert rotary.magnitudes == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize("name", sampled(VARIANTS, ["linear", "llama3", "yarn"]))
def test_logits_match_transformers_near_and_far(tmp_path, name):
    """Under a window the last tokens need no earlier ones, which spares the reference 40,000."""
    folder = write_tiny(tmp_path, "mistral", **SMALL, **VARIANTS[name], sliding_window=100)
    ids = random_ids(40_000)
    logits, model = our_logits(folder, ids), reference_model(folder)
    assert relative_error(logits[:200], logits_of(model, ids[:200])) < ROUNDING
    far = logits_of(model, ids[-200:], first_position=len(ids) - 200)
    assert relative_error(logits[LAST], far[LAST]) < ERROR_BOUNDS["exact"]


def test_llama3_scaling_applies_past_8192_from_a_config_or_from_rope_freqs(tmp_path):
    plain = reference_model(write_tiny(tmp_path / "plain", **SMALL, rope_theta=5e5))
    folder = write_tiny(tmp_path / "scaled", **SMALL, **VARIANTS["llama3"])
    scaled = reference_model(folder)
    divisors = (plain.model.rotary_emb.inv_freq / scaled.model.rotary_emb.inv_freq).numpy()
    twin = write_gguf(
        folder,
        tmp_path / "twin.gguf",
        describe=lambda writer: writer.add_tensor("rope_freqs.weight", divisors),
    )
    expected = logits_of(scaled, PAST_8192)[LAST]
    assert relative_error(logits_of(plain, PAST_8192)[LAST], expected) > 10 * ERROR_BOUNDS["exact"]
    for model in (folder, twin):
        assert relative_error(our_logits(model, PAST_8192)[LAST], expected) < ERROR_BOUNDS["exact"]


@pytest.mark.parametrize("name", ["linear", "yarn", "yarn-attn-factor", "yarn-untruncated"])
def test_scaling_in_gguf_metadata_matches_transformers(tmp_path, name):
    def describe(writer):
        scaling = VARIANTS[name]["rope_scaling"]
        writer.add_string("llama.rope.scaling.type", scaling["rope_type"])
        writer.add_rope_scaling_factor(scaling["factor"])
        if name != "linear":
            writer.add_rope_scaling_orig_ctx_len(YARN["original_max_position_embeddings"])
            writer.add_rope_scaling_yarn_attn_factor(scaling.get("attn_factor", 1.0))
            writer.add_bool("llama.rope.scaling.yarn_truncate", scaling.get("truncate", True))

    folder = write_tiny(tmp_path / "source", **SMALL, **VARIANTS[name])
    twin = write_gguf(folder, tmp_path / "twin.gguf", describe=describe)
    ids = random_ids(1000)
    assert relative_error(our_logits(twin, ids), reference_logits(folder, ids)) < ROUNDING


@pytest.mark.parametrize("apply_scale", [True, False])
def test_yarn_in_mistrals_params_matches_transformers_past_its_original_context(
    tmp_path, apply_scale
):
    sizes = SMALL | {"max_position_embeddings": 4096}
    shared = {"factor": 16.0, "original_max_position_embeddings": 256}
    scaling = YARN | shared | ({} if apply_scale else {"attention_factor": 1.0})
    folder = write_tiny(tmp_path / "source", "mistral", **sizes, rope_scaling=scaling)
    yarn = shared | {"beta": 32, "alpha": 1, "apply_scale": apply_scale}
    twin = write_consolidated(folder, tmp_path / "twin", yarn=yarn)
    ids = random_ids(1000)
    assert relative_error(our_logits(twin, ids), reference_logits(folder, ids)) < ROUNDING
