"""Mixtures of experts and Granite against transformers and PEFT: whole, sharded and in batches."""

from functools import partial

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from halfbyte import LLM, Sampling
from tests.checkpoint.outcomes import assert_refused, edit_tensors, rewrite_gguf
from tests.models.reference import ROUNDING, our_logits, random_ids, reference_logits
from tests.models.test_lora import PROMPT, write_adapter
from tests.models.twins import write_consolidated, write_gguf
from tests.parallel.models import check_same_as_one_rank
from tests.support.corpus import ERROR_BOUNDS, relative_error
from tests.support.matrix import exhaustive, slow
from tests.support.mixtures import EXPERTS, SHARED, TOP, WIDTH, write_mixture

WINDOW = {"use_sliding_window": True, "sliding_window": 8}
ODD = {"hidden_size": 60, "num_attention_heads": 6, "num_experts": 67, "moe_intermediate_size": 20}
MODELS = {
    "mixtral": ("mixtral", {"sliding_window": 8, "rope_theta": ...}),
    "qwen2": ("qwen2_moe", {"num_hidden_layers": 3, "mlp_only_layers": [1], **WINDOW}),
    "qwen2-renormalized": ("qwen2_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}),
    "qwen2-odd-sizes": ("qwen2_moe", ODD | {"num_experts_per_tok": 9}),
    "qwen3": ("qwen3_moe", {"attention_bias": True, **WINDOW}),
    "qwen3-as-weighed": ("qwen3_moe", {"norm_topk_prob": ..., "num_experts_per_tok": 1}),
    "qwen3-every-expert": ("qwen3_moe", {"num_experts_per_tok": EXPERTS}),
    "qwen3-saved-by-version-5": ("qwen3_moe", {"num_experts": ..., "num_local_experts": 3}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite-defaults": ("granite", {"attention_multiplier": ..., "logits_scaling": ...}),
    "granitemoe": ("granitemoe", {"tie_word_embeddings": False}),
    "granitemoeshared": ("granitemoeshared", {}),
    "granite-4": ("granitemoehybrid", {}),
    "granite-4-dense": ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0}),
}
FAMILIES = ["qwen2", "granitemoeshared", "mixtral", "qwen3", "granite"]


def graded(names, quick):
    """Leaves the other families to the slow tests, and their variations to the exhaustive ones."""
    return [n if n in quick else slow(n) if n in FAMILIES else exhaustive(n) for n in names]


def write(folder, name):
    model_type, overrides = MODELS[name]
    return write_mixture(folder, model_type, **overrides)


@pytest.mark.parametrize("name", graded(MODELS, FAMILIES[:2]))
def test_logits_are_transformers(tmp_path, name):
    folder = write(tmp_path, name)
    assert relative_error(our_logits(folder, PROMPT), reference_logits(folder, PROMPT)) < ROUNDING


@pytest.mark.parametrize("name", graded(MODELS, FAMILIES[:1]))
def test_ranks_give_the_same(tmp_path, name, thread_ranks):
    check_same_as_one_rank(write(tmp_path, name), [2])


@pytest.mark.parametrize("method", [slow("int4"), exhaustive("int8"), exhaustive("nf4")])
def test_ranks_quantize_the_same_groups(tmp_path, method, thread_ranks):
    check_same_as_one_rank(write_mixture(tmp_path, "qwen2_moe"), [3], quantize=method)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "IQ3_S", "IQ2_XXS"])
def test_ranks_cut_through_the_blocks_of_a_narrow_expert(tmp_path, kind, thread_ranks):
    """Any bytes are a valid block, as long as its scales are finite."""
    source = write_mixture(tmp_path, "qwen3_moe", moe_intermediate_size=768, num_hidden_layers=1)
    kind, rng = gguf.GGMLQuantizationType[kind], np.random.default_rng(0)

    def blocks(name, values):
        if "down_exps" not in name:
            return values, gguf.GGMLQuantizationType.F32
        data = rng.integers(0, 256, (values.size // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        scales = {"Q4_K": slice(0, 4), "Q6_K": slice(-2, None)}.get(kind.name, slice(0, 2))
        data[:, scales].view(np.float16)[:] = rng.uniform(1e-4, 3e-4, (len(data), 1))
        return data.reshape(*values.shape[:2], -1), kind

    file = write_gguf(source, tmp_path / "x.gguf", "qwen3moe", describe_experts, encode=blocks)
    check_same_as_one_rank(file, [2, 4])


@pytest.mark.parametrize("precision", ["fast", exhaustive("exact")])
def test_the_bits_do_not_depend_on_the_batch(tmp_path, precision):
    open_model = partial(
        LLM, write_mixture(tmp_path, "qwen2_moe"), quantize="int4", precision=precision
    )
    prompts = [random_ids(count) for count in (1, 3, 40, 70)]
    sampling = Sampling(max_tokens=5, logprobs=2, seed=0)
    with open_model(threads=1, max_num_batched_tokens=7) as llm:
        alone = [llm.generate([prompt], sampling)[0] for prompt in prompts]
    with open_model(threads=2) as llm:
        assert llm.generate(prompts, sampling) == alone


def describe_experts(writer, width=768):
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(TOP)
    writer.add_expert_feed_forward_length(width)


def describe_as_converted(writer):
    describe_experts(writer, WIDTH)
    if writer.arch in ("qwen2moe", "granitemoe"):
        writer.add_expert_shared_feed_forward_length(SHARED)
    if writer.arch == "granitemoe":
        writer.add_attention_scale(0.3)
        writer.add_embedding_scale(6)
        writer.add_residual_scale(0.22)
        writer.add_logit_scale(0.25)


@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [
        exhaustive("mixtral", "llama"),
        exhaustive("qwen3_moe", "qwen3moe"),
        ("qwen2_moe", "qwen2moe"),
        ("granitemoeshared", "granitemoe"),
    ],
)
def test_a_gguf_file_gives_what_its_source_does(tmp_path, model_type, architecture):
    source = write_mixture(tmp_path / "source", model_type)
    file = write_gguf(source, tmp_path / "x.gguf", architecture, describe_as_converted)
    assert relative_error(our_logits(file, PROMPT), our_logits(source, PROMPT)) < ROUNDING


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("expert_gating_func", 2),
        exhaustive("expert_weights_scale", 2.5),
        exhaustive("expert_new", 1),
    ],
)
def test_another_kind_of_routing_in_a_gguf_file_is_refused(tmp_path, key, value):
    source = write_mixture(tmp_path / "source", "mixtral", num_hidden_layers=1)
    file = write_gguf(source, tmp_path / "x.gguf", describe=describe_as_converted)
    assert_refused(rewrite_gguf(file, tmp_path / "y.gguf", {f"llama.{key}": value}), key)


def test_mistrals_own_layout_gives_the_same(tmp_path):
    source = write_mixture(tmp_path / "source", "mixtral")
    moe = {"num_experts": EXPERTS, "num_experts_per_tok": TOP}
    native = write_consolidated(source, tmp_path / "native", moe=moe)
    np.testing.assert_array_equal(our_logits(native, PROMPT), our_logits(source, PROMPT))


SHARED_EXPERT = ["shared_expert_gate", "shared_expert.up_proj", "shared_expert.down_proj"]
ROUTER = {"target_parameters": ["mlp.gate.weight"], "rank_pattern": {"gate.weight": 2}}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        slow("qwen2_moe", {"target_modules": SHARED_EXPERT, **ROUTER}),
        exhaustive("mixtral", {"target_modules": ["o_proj", "gate"]}),
        slow("granitemoeshared", {"target_modules": ["input_linear", "output_linear", "lm_head"]}),
    ],
)
def test_an_adapter_beside_the_experts_matches_peft(tmp_path, model_type, settings, thread_ranks):
    base, adapter = write_mixture(tmp_path / "base", model_type), tmp_path / "adapter"
    before, expected = write_adapter(base, adapter, settings)
    assert relative_error(before, expected) > ERROR_BOUNDS["fast"]
    found = our_logits(base, PROMPT, adapter=adapter, tensor_parallel_size=2)
    assert relative_error(found, expected) < ROUNDING


def test_an_adapter_of_the_experts_is_refused(tmp_path):
    base, adapter = write_mixture(tmp_path / "base", "qwen3_moe"), tmp_path / "adapter"
    adapter.mkdir()
    name = "base_model.model.model.layers.0.mlp.experts.3.up_proj.lora_A.weight"
    save_file({name: np.ones((2, 128), np.float32)}, adapter / "adapter_model.safetensors")
    # Each expert is a module in transformers 4, and their stack a bare parameter in 5.
    config = adapter / "adapter_config.json"
    config.write_text('{"r": 2, "target_modules": ["up_proj"]}')
    assert_refused(base, name, "adapts a mixture's experts", adapter=adapter)
    config.write_text('{"r": 2, "target_parameters": ["mlp.experts.down_proj"]}')
    assert_refused(base, "adapts experts", "mlp.experts.down_proj", adapter=adapter)


@pytest.mark.parametrize("gain", [128, exhaustive(1 / 128)])
@pytest.mark.parametrize("ranks", [1, exhaustive(2)])
def test_outlier_channels_cost_the_experts_no_accuracy(tmp_path, gain, ranks, thread_ranks):
    """Every token takes every expert, so that no change of route hides the rounding."""
    folder = write_mixture(tmp_path, "qwen2_moe", num_experts_per_tok=EXPERTS)
    expected = our_logits(folder, PROMPT)
    usual = relative_error(our_logits(folder, PROMPT, "fast", quantize="int8"), expected)
    with edit_tensors(folder) as tensors:
        for name, values in tensors.items():
            if "post_attention_layernorm" in name:
                values[[7, 50]] *= gain
            elif ".mlp." in name and "down_proj" not in name:
                values[:, [7, 50]] /= gain
    found = our_logits(folder, PROMPT, "fast", quantize="int8", tensor_parallel_size=ranks)
    assert relative_error(found, expected) < 1.2 * usual
