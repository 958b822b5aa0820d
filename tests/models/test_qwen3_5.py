"""Qwen3.5 against transformers: other shapes, other writers' layouts, shards and adapters."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from halfbyte.inspection.report import build_report
from halfbyte.options import Settings
from tests.checkpoint.outcomes import assert_refused, edit_json, edit_tensors
from tests.models.quantized import quantize_projections
from tests.models.reference import ROUNDING, our_logits, reference_logits
from tests.models.test_gemma import mlx
from tests.models.test_lora import PROMPT, write_adapter
from tests.models.test_mistral4 import gptq, replaced
from tests.parallel.models import check_same_as_one_rank
from tests.support import corpus, packers
from tests.support.corpus import ERROR_BOUNDS, relative_error
from tests.support.matrix import exhaustive, sampled, slow
from tests.support.qwen3_5 import DENSE, MOE, is_stored_less_one, write_gguf, write_qwen3_5
from tests.support.tiny import write_checkpoint

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
CONFIGS = {
    "odd": {
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 9,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 21,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "moe": MOE,
    "as-published": {
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_value_heads": 2,
        "rope_parameters": DENSE["rope_parameters"] | YARN | {"mrope_section": [11, 11, 10]},
    },
    "attention-first": {
        "layer_types": ["full_attention", "linear_attention", "linear_attention"],
        "rope_parameters": ...,
        "rope_theta": 500.0,
        "partial_rotary_factor": 1.0,
    },
    "no-attention": {"full_attention_interval": 4, "use_cache": False},
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_qwen3_5(tmp_path_factory.mktemp("qwen3_5"))


@pytest.fixture(scope="module")
def logits(dense):
    return our_logits(dense, PROMPT)


@pytest.mark.parametrize("name", [n if n in ("odd", "moe") else exhaustive(n) for n in CONFIGS])
def test_each_shape_matches_transformers(tmp_path, name):
    folder = write_qwen3_5(tmp_path, **CONFIGS[name])
    found = our_logits(folder, PROMPT, max_num_batched_tokens=37)
    assert relative_error(found, reference_logits(folder, PROMPT)) < ROUNDING


@pytest.mark.parametrize("joined", [True, False])
def test_a_gguf_file_gives_its_sources_logits(tmp_path, dense, logits, joined):
    path = write_gguf(dense, tmp_path / "model.gguf", joined)
    assert relative_error(our_logits(path, PROMPT), logits) < ROUNDING


def convert_as_mlx(folder):
    with edit_json(folder / "config.json") as config:
        config["model_type"] = "qwen3_5"
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            x = tensors.pop(name) + is_stored_less_one(name)
            tensors[f"language_model.{name}"] = x.reshape(len(x), -1, 1) if "conv" in name else x
        tensors["vision_tower.merger.norm.weight"] = np.ones(4, np.float32)
    return folder


def test_mlx_has_already_added_one_to_the_norms(tmp_path, logits):
    found = our_logits(convert_as_mlx(write_qwen3_5(tmp_path)), PROMPT)
    np.testing.assert_array_equal(found, logits)


@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize("scheme", [slow("gptq"), exhaustive("awq"), exhaustive("ct")])
def test_every_matrix_may_be_quantized_and_sharded(tmp_path, scheme):
    folders = (write_qwen3_5(tmp_path / name, linear_num_value_heads=8) for name in "ab")
    plain, packed = folders
    quantize_projections(plain, packed, scheme)
    assert relative_error(our_logits(packed, PROMPT), our_logits(plain, PROMPT)) < ROUNDING
    check_same_as_one_rank(packed, [2, 3])


def fp8_blocks(weight):
    grid = [-(-size // 32) for size in weight.shape]
    scales = np.random.default_rng(0).uniform(1e-3, 4e-3, grid).astype(ml_dtypes.bfloat16)
    spread = np.kron(np.float32(scales), np.ones((32, 32), np.float32))[: len(weight)]
    codes = (weight / spread).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, np.float32(codes) * spread


def bitsandbytes(weight):
    return packers.bitsandbytes_4_bit(weight.shape, nested=True)


@pytest.mark.usefixtures("thread_ranks")
@pytest.mark.parametrize(
    ("scheme", "pattern"),
    [
        slow(fp8_blocks, r"_proj(_qkv|_z)?\.weight"),
        exhaustive(gptq, r"experts.*weight"),
        exhaustive(bitsandbytes, r"_proj\w*\.weight"),
        exhaustive(mlx, r"(_proj\w*|gate|embed_tokens|lm_head)\.weight"),
    ],
)
def test_a_mixture_loads_as_its_quantizers_publish_it(tmp_path, scheme, pattern):
    sizes = MOE | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    source = write_qwen3_5(tmp_path / "source", **sizes)
    config, tensors = json.loads((source / "config.json").read_text()), {}
    for name, x in load_file(source / "model.safetensors").items():
        block, stacked, role = name.replace("model.", "model.language_model.").partition("experts.")
        roles = role.split("_")[:-1]
        for number, expert in enumerate(x if stacked else ()):
            for part, rows in zip(roles, np.split(expert, len(roles)), strict=True):
                tensors[f"{block}experts.{number}.{part}_proj.weight"] = rows
        tensors |= {} if stacked else {block: x}
    wrapper = {"model_type": "qwen3_5_moe", "text_config": config}
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}
    stored, held = replaced(tensors, pattern, scheme)
    packed = write_checkpoint(
        tmp_path / "a", wrapper | (blocks if scheme is fp8_blocks else {}), stored
    )
    plain = write_checkpoint(tmp_path / "b", wrapper, {n: np.float32(x) for n, x in held.items()})
    assert relative_error(our_logits(packed, PROMPT), our_logits(plain, PROMPT)) < ROUNDING
    check_same_as_one_rank(packed, [2])


@pytest.mark.slow
@pytest.mark.usefixtures("thread_ranks")
def test_a_quantized_gguf_file_is_sharded_by_key_head():
    case = corpus.case("qwen3_5_moe-gguf-q4-k-m")
    found = our_logits(case.path, case.expected["input_ids"].tolist(), tensor_parallel_size=2)
    assert relative_error(found, case.expected["logits"]) < ERROR_BOUNDS["exact"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.usefixtures("thread_ranks")
def test_an_adapter_matches_peft_on_a_base_of_any_layout(tmp_path, dense):
    adapter = tmp_path / "adapter"
    settings = {"target_modules": "all-linear", "modules_to_save": ["q_norm", "conv1d"]}
    before, expected = write_adapter(dense, adapter, settings)
    assert relative_error(before, expected) > 0.1
    converted = write_gguf(dense, tmp_path / "model.gguf", joined=True)
    for base in dense, convert_as_mlx(write_qwen3_5(tmp_path / "mlx")), converted:
        assert relative_error(our_logits(base, PROMPT, adapter=adapter), expected) < ROUNDING
    check_same_as_one_rank(converted, [2], adapter=adapter)


@pytest.mark.parametrize("method", sampled(["int8", "int4", "nf4"], ["int8"]))
def test_it_is_quantized_on_load(tmp_path, method):
    with edit_tensors(folder := write_qwen3_5(tmp_path)) as tensors:
        tensors["model.embed_tokens.weight"] *= 8  # or random layers magnify any noise tenfold
    found = our_logits(folder, PROMPT, "fast", quantize=method)
    error = relative_error(found, our_logits(folder, PROMPT))
    assert ROUNDING < error < (ERROR_BOUNDS["fast"] if method == "int8" else 0.4)


def test_inspect_describes_the_attention_and_counts_the_recurrent_layers(dense):
    report = build_report(Settings(str(dense)))
    found = report.architecture
    assert (found.heads, found.head_dim, found.recurrent_layers, report.refusals) == (4, 32, 2, [])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"layer_types": ["linear_attention", "sliding_attention", []]}, "layer_types"),
        ({"layer_types": ["linear_attention"]}, "list of 3"),
        ({"linear_num_key_heads": 3}, "4 heads of size 16 over 3"),
        ({"linear_conv_kernel_dim": 2}, "conv1d.weight has shape [192, 1, 4]"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, words):
    folder = write_qwen3_5(tmp_path)
    with edit_json(folder / "config.json") as config:
        config |= change
    assert_refused(folder, words)
