"""A quantization setting is obeyed, known to be harmless, or refused by name."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from halfbyte.checkpoint.files import Folder
from halfbyte.checkpoint.quantization import read_quantization
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.options import Settings
from halfbyte.quant.config_keys import unknown_settings
from halfbyte.runtime.planner import plan_checkpoint, plan_model
from tests.checkpoint.outcomes import assert_refused, assert_same, edit_json, edit_tensors
from tests.models.twins import write_consolidated
from tests.support import corpus
from tests.support.matrix import sampled

GPTQ, AWQ, COMPRESSED = "gptq-4bit-g32-act-order", "awq-gemm-g128", "ct-w4a16-asym"
K_PROJ = "model.layers.0.self_attn.k_proj"
FILES = (
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
    "hf_quant_config.json",
)

# What writers that the tests cannot run put into their configs, by their sources.
WRITTEN = {
    "AutoGPTQ": """{"bits": 4, "group_size": 128, "damp_percent": 0.1, "desc_act": true,
        "static_groups": false, "sym": true, "true_sequential": true, "model_name_or_path": "x",
        "model_file_base_name": "model", "is_marlin_format": false}""",
    "transformers 4, GPTQ": """{"quant_method": "gptq", "bits": 4, "batch_size": 1,
        "block_name_to_quantize": "model.layers", "cache_block_outputs": true, "dataset": "c4",
        "exllama_config": {"version": 1}, "max_input_length": 4096, "model_seqlen": 4096,
        "module_name_preceding_first_block": ["model.embed_tokens"], "pad_token_id": 2,
        "tokenizer": "x", "use_cuda_fp16": true, "use_exllama": true, "disable_exllama": true}""",
    "transformers 4, AWQ": """{"quant_method": "awq", "bits": 4, "backend": "autoawq",
        "do_fuse": true, "fuse_max_seq_len": 512, "modules_to_fuse": {"use_alibi": false},
        "version": "gemm", "zero_point": true, "modules_to_not_convert": ["gate"]}""",
    "GPTQModel 1": """{"bits": 4, "dynamic": {"+:.*mlp.*": {"bits": 8, "mse": 2.4}, "-:.*o": {}},
        "damp_auto_increment": 0.0015, "checkpoint_format": "gptq", "meta": {"quantizer": "x"}}""",
    "auto-round 0.3": """{"quant_method": "intel/auto-round", "backend": "auto_round:exllamav2",
        "amp": true, "data_type": "int", "enable_minmax_tuning": true, "iters": 1000, "lr": 0.001,
        "enable_quanted_input": true, "gradient_accumulate_steps": 2, "low_gpu_mem_usage": true,
        "minmax_lr": 0.001, "nsamples": 512, "scale_dtype": "torch.float16", "seqlen": 2048,
        "train_bs": 4, "extra_config": {"lm_head": {"bits": 16, "data_type": "float"}}}""",
    "compressed-tensors in transformers 4.45": """{"quant_method": "compressed-tensors",
        "quantization_config": {"format": "int-quantized", "global_compression_ratio": 1.2,
        "quantization_status": "frozen", "config_groups": {"group_0": {"targets": ["Linear"],
        "input_activations": {"dynamic": true, "strategy": "token", "observer": "memoryless"},
        "weights": {"num_bits": 8, "type": "int", "observer_kwargs": {"maxshrink": 0.2}}}}},
        "sparsity_config": {"format": "dense", "global_sparsity": 7.7,
        "registry_requires_subclass": false, "sparsity_structure": "unstructured"}}""",
    "AutoFP8": """{"quant_method": "fp8", "activation_scheme": "static",
        "ignored_layers": ["lm_head"], "kv_cache_scheme": "static"}""",
    "block FP8": """{"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3",
        "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}""",
    "ModelOpt": """{"producer": {"name": "modelopt", "version": "0.19.0"}, "quantization":
        {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}}""",
    "Mistral": '{"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}',
    "MLX": """{"group_size": 64, "bits": 4, "mode": "affine", "model.layers.0.mlp.up_proj": true,
        "model.embed_tokens": {"group_size": 64, "bits": 3, "mode": "affine"}}""",
}


def set_in_config(folder, settings):
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = config.get("quantization_config", {}) | settings


@pytest.mark.parametrize("writer", WRITTEN)
def test_what_writers_write_is_known(tmp_path, writer):
    config = RawConfig({"quantization_config": json.loads(WRITTEN[writer])}, "config.json")
    assert read_quantization(Folder(tmp_path), [config], [])[1] == ()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GPTQConfig", {"bits": 4, "dataset": "c4", "model_seqlen": 64, "max_input_length": 8}),
        ("AwqConfig", {"modules_to_not_convert": ["gate"]}),
        ("AutoRoundConfig", {"sym": True}),
        ("FineGrainedFP8Config", {"modules_to_convert": ["embed_tokens"], "dequantize": True}),
        ("FbgemmFp8Config", {}),
        ("Mxfp4Config", {"modules_to_not_convert": ["lm_head"]}),
        ("AqlmConfig", {}),
    ],
)
def test_what_transformers_writes_is_known(name, arguments):
    import transformers

    settings = json.loads(getattr(transformers, name)(**arguments).to_json_string(use_diff=False))
    assert list(unknown_settings(settings)) == []


def test_the_configs_of_every_reference_checkpoint_are_known():
    roots = {corpus.case(GPTQ).root, Path(os.environ.get("HALFBYTE_CORPUS", __file__))}
    folders = [Folder(path.parent) for root in roots for path in root.rglob("config.json")]
    assert folders
    for folder in folders:
        assert read_quantization(folder, [RawConfig.read(folder, "config.json")], [])[1] == ()


@pytest.mark.parametrize("name", sampled([GPTQ, AWQ, COMPRESSED, "bnb-nf4-lora"], [GPTQ]))
def test_an_unknown_key_is_refused_until_it_is_overruled(copy_case, name):
    folder = copy_case(name).path
    set_in_config(folder, {"twist": None, "unused": False, "empty": {}, "blank": ""})
    assert_same(folder, corpus.case(name).path)
    set_in_config(folder, {"twist": "left"})
    assert_refused(folder, "config.json", "twist to 'left'", "--ignore-config-keys twist ")
    assert_refused(folder, "twist", ignore_config_keys=["another"])
    assert_same(folder, corpus.case(name).path, note="twist", ignore_config_keys=["twist"])
    assert plan_model(Settings(str(folder), ignore_config_keys=("twist",))).quantized


def test_the_remedy_names_every_unknown_key_at_once(copy_case):
    folder = copy_case(AWQ).path
    set_in_config(folder, {"twist": 1, "turn": 2})
    assert_refused(folder, "sets turn", "keys twist,turn ", ignore_config_keys=["twist"])


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"dynamic": {"+:.*": {"twist": 1}}}, "twist"),
        ({"extra_config": {"lm_head": {"twist": 1}}}, "twist"),
        ({"config_groups": {"a": {"twist": 1}}}, "twist"),
        ({"config_groups": {"a": {"weights": {"twist": 1}}}}, "twist"),
        ({"config_groups": {"a": {"input_activations": {"twist": 1}}}}, "twist"),
        ({"sparsity_config": {"twist": 1}}, "twist"),
        ({"quantization_config": {"twist": 1}}, "twist"),
        ({"config_groups": {"a": {"weights": {"type": "codebook"}}}}, "type"),
        ({"data_type": "nf4"}, "data_type"),
        ({"weight_scale_semantics": "logarithmic"}, "weight_scale_semantics"),
        ({"adapter": {"name": "lora", "path": "eora"}}, "adapter"),
    ],
)
def test_an_unknown_key_or_value_is_found_at_any_depth(copy_case, settings, key):
    folder = copy_case(COMPRESSED).path
    set_in_config(folder, settings)
    assert_refused(folder, f"--ignore-config-keys {key} ")


def test_an_unknown_packing_of_familiar_tensors_is_refused(copy_case):
    folder = copy_case(COMPRESSED).path
    set_in_config(folder, {"format": "lut-b"})
    assert_refused(folder, "lut-b format")


def test_plain_weights_that_are_meant_to_be_quantized_as_they_run_are_refused(folder):
    set_in_config(folder, {"quant_method": "bitnet", "quantization_mode": "online"})
    assert_refused(folder, "quantization_mode")


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(("key", "value"), [("twist", True), ("rotation", "hadamard")])
def test_each_of_the_quantizers_files_is_checked(copy_case, file, key, value):
    folder = copy_case(GPTQ).path
    set_in_config(folder, {key: None})
    with edit_json(folder / file) as settings:
        settings[key] = value
    assert_refused(folder, file, key)


@pytest.mark.parametrize("section", ["quantization", "quantization_config"])
def test_mistrals_own_config_is_checked(folder, tmp_path, section):
    native = write_consolidated(folder, tmp_path / "native")
    with edit_json(native / "params.json") as params:
        params[section] = {"qformat_weight": "fp8_e4m3", "twist": 1}
    assert_refused(native, "params.json", "twist")


@pytest.mark.parametrize(
    "settings",
    [
        {"rotation": "hadamard"},
        {"rotation": "random"},
        {"extra_config": {K_PROJ: {"rotation_config": {"block_size": 32}}}},
    ],
)
def test_a_rotation_cannot_be_overruled(copy_case, settings):
    folder = copy_case(GPTQ).path
    set_in_config(folder, settings)
    assert_refused(folder, "asks for rotations", ignore_config_keys=["rotation", "rotation_config"])


@pytest.mark.parametrize("file", ["hadamard_packing.json", "rotation.safetensors"])
def test_a_file_of_rotations_is_refused_even_beside_plain_weights(folder, tiny_checkpoint, file):
    (folder / "rotation_benchmark.json").write_text("{}")
    assert_same(folder, tiny_checkpoint)
    (folder / file).write_text('{"kind": "hadamard-weight-fold"}')
    assert_refused(folder, file, "rotations")


@pytest.mark.parametrize(
    "settings", [{"weight_scale_semantics": "inverse"}, {"weight_scale_method": "row"}]
)
@pytest.mark.parametrize("block", [(64, 128), (1, 128), (32, 64)], ids=["tensor", "row", "block"])
def test_gptqmodels_fp8_divides_by_its_scale(folder, settings, block):
    with edit_tensors(folder) as tensors:
        weight = tensors[f"{K_PROJ}.weight"].astype(np.float32)
        tiles = weight.reshape(64 // block[0], block[0], -1, block[1])
        inverse = 448 / np.abs(tiles).max(axis=(1, 3), keepdims=True)
        codes = (tiles * inverse).astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{K_PROJ}.weight"] = codes.reshape(weight.shape)
        tensors[f"{K_PROJ}.weight_scale_inv"] = inverse.squeeze()
    set_in_config(folder, {"quant_method": "fp8", "format": "float8_e4m3fn", **settings})
    found = plan_checkpoint(folder).layers[0].matrix("k").load().dequantize()
    np.testing.assert_allclose(found.reshape(tiles.shape), codes.astype("f4") / inverse, rtol=1e-6)
    assert corpus.relative_error(found, weight) < 0.05
