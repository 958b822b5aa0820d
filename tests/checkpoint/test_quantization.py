"""Quantization metadata against the tensors, on checkpoints from real quantizers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from halfbyte.errors import CheckpointError
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import (
    assert_refused,
    assert_same,
    assert_same_weights,
    edit_json,
    edit_tensors,
)
from tests.models.reference import ROUNDING, our_logits, random_ids
from tests.support import corpus, packers
from tests.support.matrix import exhaustive
from tests.support.tiny import write_tiny

GPTQ, AWQ, COMPRESSED = "gptq-4bit-g32-act-order", "awq-gemm-g128", "ct-w4a16-asym"
K_PROJ = "model.layers.0.self_attn.k_proj"


def take_settings(folder):
    (folder / "quantize_config.json").unlink(missing_ok=True)
    with edit_json(folder / "config.json") as config:
        return config.pop("quantization_config")


def declare(folder, settings):
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = settings


def gptq_twins(tmp_path, module_names, group_size=128, g_idx=True):
    """(a checkpoint with these modules in 4-bit GPTQ, one with their values as float32)."""
    dense, packed = (write_tiny(tmp_path / name) for name in ("dense", "packed"))
    rng = np.random.default_rng(0)

    def pack(codes):  # along the first axis
        nibbles = codes.reshape(-1, 8, codes.shape[1]) << (4 * np.arange(8))[:, None]
        return nibbles.sum(axis=1).astype(np.uint32).view(np.int32)

    with edit_tensors(dense) as values, edit_tensors(packed) as tensors:
        for module in module_names:
            outputs, inputs = tensors.pop(f"{module}.weight").shape
            group = np.arange(inputs) // group_size
            codes = rng.integers(0, 16, (inputs, outputs))
            zeros = rng.integers(6, 10, (group[-1] + 1, outputs))
            scales = rng.uniform(0.01, 0.03, zeros.shape).astype(np.float16)
            weight = (codes - zeros[group]) * scales[group].astype(np.float32)
            values[f"{module}.weight"] = weight.T.astype(np.float32)
            parts = {"qweight": pack(codes), "qzeros": pack(zeros.T - 1).T, "scales": scales}
            parts |= {"g_idx": group.astype(np.int32)} if g_idx else {}
            tensors.update({f"{module}.{part}": array for part, array in parts.items()})
    declare(packed, {"quant_method": "gptq", "bits": 4, "group_size": group_size})
    return packed, dense


@pytest.mark.parametrize("case", corpus.cases(), ids=corpus.name_of)
def test_a_quantizers_own_output_needs_no_repair(case):
    plan = plan_checkpoint(case.path, adapter=case.adapter)
    assert plan.quantized == (not case.name.startswith("base"))
    assert [note for note in plan.notes if "OpenNMT-py" not in note] == []


def test_the_quantization_is_described_as_the_tensors_have_it():
    plan = plan_checkpoint(corpus.case(GPTQ).path)
    assert plan.quantization == "GPTQ 4-bit, groups of 32, act-order"
    assert [sum(m.format == name for m in plan.matrices()) for name in plan.formats()] == [14, 2]


def test_gptq_settings_may_be_in_the_quantizers_file_only(copy_case):
    folder = copy_case(GPTQ).path
    settings = take_settings(folder)
    del settings["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    assert_same(folder, corpus.case(GPTQ).path)


def test_awq_settings_may_be_in_the_quantizers_file_only(copy_case):
    folder = copy_case(AWQ).path
    take_settings(folder)
    settings = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings))
    assert_same(folder, corpus.case(AWQ).path)


@pytest.mark.parametrize("in_config", [None, {"quant_method": "gptq", "bits": 4}])
def test_the_zero_format_is_taken_from_the_quantizers_file(tmp_path, in_config):
    packed, dense = gptq_twins(tmp_path, [K_PROJ])
    with edit_tensors(packed) as tensors:
        zeros = tensors[f"{K_PROJ}.qzeros"]
        tensors[f"{K_PROJ}.qzeros"] = (zeros.view(np.uint32) + 0x11111111).view(np.int32)
    declare(packed, in_config)
    settings = {"bits": 4, "group_size": 128, "checkpoint_format": "gptq_v2"}
    (packed / "quantize_config.json").write_text(json.dumps(settings))
    assert_same(packed, dense)


def test_the_two_files_of_settings_disagreeing_is_reported(copy_case):
    folder = copy_case(GPTQ).path
    with edit_json(folder / "quantize_config.json") as settings:
        settings["checkpoint_format"] = "gptq_v2"
    assert_same(folder, corpus.case(GPTQ).path, note="gptq_v2 in quantize_config.json")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("formats", [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_the_weights_settle_a_disagreement_on_the_zero_format(folder, version, formats):
    matrix = packers.rounded(64, 128, 4, 32)
    with edit_tensors(folder) as tensors:
        del tensors[f"{K_PROJ}.weight"]
        tensors |= {f"{K_PROJ}.{p}": t for p, t in packers.gptq(matrix, version=version).items()}
    settings = [{"quant_method": "gptq", "sym": False, "checkpoint_format": f} for f in formats]
    declare(folder, settings[0])
    (folder / "quantize_config.json").write_text(json.dumps(settings[1]))
    found = plan_checkpoint(folder).layers[0].matrix("k").load().dequantize()
    np.testing.assert_array_equal(found, matrix.weight)


@pytest.mark.parametrize("name", [GPTQ, AWQ, COMPRESSED, "awq-gemv-g128", "gptq-3bit-g64"])
def test_no_settings_are_needed(copy_case, name):
    folder = copy_case(name).path
    take_settings(folder)
    assert_same_weights(plan_checkpoint(folder), plan_checkpoint(corpus.case(name).path))


@pytest.mark.parametrize("name", [GPTQ, AWQ])
@pytest.mark.parametrize(("key", "value"), [("group_size", 64), ("bits", 8)])
def test_shapes_outrank_declared_values(copy_case, name, key, value):
    folder = copy_case(name).path
    declare(folder, take_settings(folder) | {key: value})
    assert_same(folder, corpus.case(name).path, note=str(value))


def test_shapes_that_allow_no_reading_are_refused(copy_case):
    folder = copy_case(GPTQ).path
    with edit_tensors(folder) as tensors:
        tensors[f"{K_PROJ}.scales"] = tensors[f"{K_PROJ}.scales"][:3]
    assert_refused(folder, K_PROJ, "3", "8")


def test_a_quantized_embedding_leaves_float_layers_to_be_quantized_on_load(tiny_checkpoint):
    plan = plan_checkpoint(tiny_checkpoint)
    assert not replace(plan, embedding=replace(plan.embedding, quantized=True)).quantized


def test_a_merge_that_left_plain_weights_loads_as_plain(folder, tiny_checkpoint):
    declare(folder, {"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert_same(folder, tiny_checkpoint, note="bitsandbytes")


@pytest.mark.parametrize(
    "skipped", [["gate"], *map(exhaustive, [None, [], ["transformer.h.0.k_proj"], [K_PROJ]])]
)
@pytest.mark.parametrize("name", [AWQ, COMPRESSED, "bnb-nf4-lora"])
def test_each_tensor_says_whether_it_is_quantized(copy_case, name, skipped):
    clean, folder = plan_checkpoint(corpus.case(name).path), copy_case(name).path
    with edit_tensors(folder) as tensors:
        for key in [key for key in tensors if key.startswith(K_PROJ)]:
            del tensors[key]
        tensors[f"{K_PROJ}.weight"] = clean.layers[0].matrix("k").load().dequantize()
    lists = dict.fromkeys(("modules_to_not_convert", "ignore", "llm_int8_skip_modules"), skipped)
    declare(folder, take_settings(folder) | lists)
    layer = assert_same(folder, clean).layers[0]
    assert [layer.matrix(role).quantized for role in ("q", "k", "gate")] == [True, False, True]


def test_q_k_and_v_may_each_have_a_format_of_their_own(copy_case, tmp_path):
    folder = copy_case(GPTQ).path
    awq = load_file(corpus.case(AWQ).path / "model.safetensors")
    v_proj = K_PROJ.replace("k_proj", "v_proj")
    k = plan_checkpoint(corpus.case(AWQ).path).layers[0].matrix("k").load().dequantize()
    v = plan_checkpoint(folder).layers[0].matrix("v").load().dequantize()
    with edit_tensors(folder) as tensors:
        for key in [key for key in tensors if key.startswith((K_PROJ, v_proj))]:
            del tensors[key]
        tensors.update({f"{K_PROJ}.weight": k, f"{v_proj}.weight": v})
    expected = our_logits(folder, random_ids(20))
    with edit_tensors(folder) as tensors:
        del tensors[f"{K_PROJ}.weight"]
        tensors.update({key: values for key, values in awq.items() if key.startswith(K_PROJ)})
    assert len({matrix.format for matrix in plan_checkpoint(folder).layers[0].matrices[:3]}) == 3
    assert corpus.relative_error(our_logits(folder, random_ids(20)), expected) < ROUNDING


@pytest.mark.parametrize(
    ("settings", "parts", "word"),
    [
        ({"quant_method": "aqlm"}, {"codes": np.int16, "codebooks": np.float16}, "aqlm"),
        ({}, {"W_q": np.uint8, "scale": np.float16, "zero": np.float16}, "hqq"),
    ],
)
def test_an_unsupported_method_is_refused_with_a_tensor(folder, settings, parts, word):
    with edit_tensors(folder) as tensors:
        del tensors[f"{K_PROJ}.weight"]
        tensors.update({f"{K_PROJ}.{p}": np.zeros((64, 16), dtype) for p, dtype in parts.items()})
    declare(folder, settings)
    assert word in assert_refused(folder, K_PROJ).lower()


def test_rotations_at_run_time_are_refused(copy_case):
    folder = copy_case(COMPRESSED).path
    rotation = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}
    transforms = {"transform_config": {"config_groups": {"v": rotation}}}
    declare(folder, take_settings(folder) | transforms)
    assert_refused(folder, "transform_config")


@pytest.mark.parametrize(
    ("module", "g_idx"),
    [
        ("model.layers.0.mlp.down_proj", True),  # 192 inputs: a short last group
        ("model.layers.0.mlp.down_proj", False),
        (K_PROJ, False),
        ("lm_head", True),
    ],
)
def test_gptq_gives_the_logits_of_its_dequantized_twin(tmp_path, module, g_idx):
    packed, dense = gptq_twins(tmp_path, [module], g_idx=g_idx)
    assert_same(packed, dense)
    expected = our_logits(dense, random_ids(20))
    assert corpus.relative_error(our_logits(packed, random_ids(20)), expected) < ROUNDING


def test_a_gptq_bias_is_applied_and_one_of_zeros_changes_nothing(tmp_path):
    packed, dense = gptq_twins(tmp_path, [K_PROJ])
    prompt = random_ids(20)
    plain = our_logits(packed, prompt)
    with edit_tensors(packed) as tensors:
        tensors[f"{K_PROJ}.bias"] = np.zeros(64, np.float16)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(16, np.float32)
    np.testing.assert_array_equal(our_logits(packed, prompt), plain)
    for folder in (packed, dense):
        with edit_tensors(folder) as tensors:
            tensors[f"{K_PROJ}.bias"] = np.ones(64, np.float16)
    biased = our_logits(packed, prompt)
    assert corpus.relative_error(biased, our_logits(dense, prompt)) < ROUNDING
    assert corpus.relative_error(biased, plain) > 0.01


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("name", "part"), [(GPTQ, "scales"), (AWQ, "scales"), (COMPRESSED, "weight_scale")]
)
def test_a_scale_that_is_not_finite_stops_the_load(copy_case, name, part, value):
    folder = copy_case(name).path
    with edit_tensors(folder) as tensors:
        tensors[f"{K_PROJ}.{part}"][-1, -1] = value
    with pytest.raises(CheckpointError, match=f"{K_PROJ}.{part}"):
        our_logits(folder, [1])
