"""Experts in every scheme and arrangement, what planning them costs, and their refusals."""

import json
import re
import zlib
from functools import partial

import gguf
import ml_dtypes
import numpy as np
import pytest

from halfbyte.checkpoint.containers.source import FileSource
from halfbyte.errors import CheckpointError
from halfbyte.inspection.report import build_report
from halfbyte.inspection.view import show
from halfbyte.options import Settings
from halfbyte.runtime.planner import plan_checkpoint
from tests.checkpoint.outcomes import assert_refused, edit_json, edit_tensors
from tests.models.reference import ROUNDING, our_logits, random_ids, reference_logits
from tests.models.twins import write_gguf
from tests.support import packers
from tests.support.corpus import relative_error
from tests.support.matrix import exhaustive, slow
from tests.support.mixtures import (
    EXPERTS,
    SINGLE_EXPERT,
    TOP,
    WIDTH,
    stacked,
    tiny_mixture,
    with_gate_up_joined,
    write_mixture,
)
from tests.support.tiny import write_checkpoint

PROMPT = random_ids(30)
SMALL = {"num_hidden_layers": 1}


def integers(write, weight, seed, **options):
    matrix = packers.grouped(*weight.shape, 4, 32, seed=seed, **options)
    matrix.scales *= np.float16(0.3)
    return {part: np.ascontiguousarray(t) for part, t in write(matrix).items()}, matrix.weight


def float8(weight, seed, block=None):
    height, width = block or weight.shape
    grid = -(-weight.shape[0] // height), -(-weight.shape[1] // width)
    scales = np.float32(np.random.default_rng(seed).uniform(0.01, 0.03, grid))
    spread = scales.repeat(height, 0).repeat(width, 1)[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.astype(np.float32) * spread


def mlx(weight, seed):
    matrix = packers.grouped(*weight.shape, 4, 32, seed=seed)
    scales = matrix.scales.astype(np.float32) * np.float32(0.3)
    biases = np.float32(-scales * matrix.zeros)
    parts = {"weight": packers.pack_rows(matrix.codes, 4, np.uint32), "scales": scales}
    values = np.float32(matrix.codes) * scales.repeat(32, 1) + biases.repeat(32, 1)
    return parts | {"biases": biases}, values


def biased_gptq(weight, seed):
    """As AutoGPTQ writes it, with a bias of zeros. Experts that it never saw have no order."""
    parts, values = integers(packers.gptq, weight, seed, act_order=seed % 3 > 0)
    return parts | {"bias": np.zeros(len(weight), np.float16)}, values


def any_scheme(weight, seed):
    choices = [biased_gptq, float8, lambda weight, _: ({"weight": weight}, weight)]
    return choices[seed % 3](weight, seed)


SCHEMES = {
    "gptq": (biased_gptq, {"quant_method": "gptq", "sym": False}),
    "awq": (partial(integers, packers.awq_gemm), {"quant_method": "awq", "version": "gemm"}),
    "compressed-tensors": (partial(integers, packers.compressed_tensors), {}),
    "bitsandbytes": (
        lambda weight, seed: packers.bitsandbytes_4_bit(weight.shape, nested=True, seed=seed),
        {"quant_method": "bitsandbytes"},
    ),
    "fp8": (float8, {"quant_method": "fp8"}),
    "fp8-blocks": (
        partial(float8, block=(64, 64)),
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
    ),
    "nvfp4": (lambda weight, seed: packers.nvfp4(*weight.shape, seed=seed), {}),
    "mlx": (mlx, {"bits": 4, "group_size": 32}),
    "mixed": (any_scheme, {}),
}


def quantized(tensors, quantize, chosen=SINGLE_EXPERT):
    """-> the tensors with the chosen modules quantized, and with the weights that those hold."""
    packed, held = dict(tensors), dict(tensors)
    for name in filter(chosen.fullmatch, tensors):
        parts, held[name] = quantize(packed.pop(name), zlib.crc32(name.encode()))
        packed |= {f"{name.removesuffix('weight')}{part}": t for part, t in parts.items()}
    return packed, {name: np.ascontiguousarray(t, np.float32) for name, t in held.items()}


def check(folder, config, settings, packed, held):
    expected = reference_logits(write_checkpoint(folder / "held", config, held), PROMPT)
    model = write_checkpoint(folder / "model", config | {"quantization_config": settings}, packed)
    for count in (1, 2):
        found = our_logits(model, PROMPT, tensor_parallel_size=count)
        assert relative_error(found, expected) < ROUNDING


def bare(module, projection, part):
    """transformers 5's name for a part of a stack."""
    return f"{module}.{projection}{part.removeprefix('weight')}"


@pytest.mark.parametrize("scheme", [s if s == "gptq" else slow(s) for s in SCHEMES])
def test_experts_stored_singly_match_transformers(tmp_path, scheme, thread_ranks):
    (quantize, settings), (config, tensors) = SCHEMES[scheme], tiny_mixture("qwen2_moe", **SMALL)
    check(tmp_path, config, settings, *quantized(tensors, quantize))


@pytest.mark.parametrize(
    "scheme", [slow("mlx"), *map(exhaustive, ["gptq", "awq", "fp8", "compressed-tensors"])]
)
def test_stacked_experts_match_transformers(tmp_path, scheme, thread_ranks):
    (quantize, settings), (config, tensors) = SCHEMES[scheme], tiny_mixture("qwen3_moe", **SMALL)
    packed, held = quantized(tensors, quantize)
    module = "switch_mlp" if scheme == "mlx" else "experts"
    packed = stacked(packed, lambda *names: ".".join(names).replace("experts", module))
    check(tmp_path, config, settings, packed, held)


@pytest.mark.parametrize("scheme", ["fp8-blocks", exhaustive("gptq"), exhaustive("nvfp4")])
def test_stacks_with_gate_and_up_joined_match_transformers(tmp_path, scheme, thread_ranks):
    (quantize, settings), (config, tensors) = SCHEMES[scheme], tiny_mixture("qwen3_moe", **SMALL)
    packed, held = quantized(with_gate_up_joined(tensors), quantize)
    names = bare if "fp8" in scheme else lambda *names: ".".join(names)
    check(tmp_path, config, settings, stacked(packed, names), stacked(held, bare))


@pytest.mark.exhaustive
def test_joined_float8_may_keep_a_scale_for_gate_and_one_for_up(tmp_path, thread_ranks):
    config, tensors = tiny_mixture("qwen3_moe", **SMALL)
    packed, held = quantized(tensors, float8)
    packed = stacked(with_gate_up_joined(packed), bare)
    packed["model.layers.0.mlp.experts.down_proj_activation_scale"] = np.ones(EXPERTS, np.float32)
    check(tmp_path, config, {"quant_method": "fp8"}, packed, held)


@pytest.mark.parametrize("nested", [slow(True), exhaustive(False)])
def test_bitsandbytes_quantizes_a_stack_as_one_tensor(tmp_path, nested, thread_ranks):
    config, tensors = tiny_mixture("qwen3_moe", **SMALL)
    held = stacked(with_gate_up_joined(tensors), bare)
    packed = dict(held)
    for name in [name for name in held if ".experts." in name]:
        parts, held[name] = packers.bitsandbytes_4_bit(held[name].shape, nested=nested)
        packed |= {name + part.removeprefix("weight"): t for part, t in parts.items()}
    check(tmp_path, config, {"quant_method": "bitsandbytes"}, packed, held)


@pytest.mark.slow
def test_granites_joined_matrices_may_be_quantized_one_expert_at_a_time(tmp_path, thread_ranks):
    (quantize, settings), (config, tensors) = SCHEMES["awq"], tiny_mixture("granitemoeshared")
    stacks = {name: tensors.pop(name) for name in list(tensors) if tensors[name].ndim == 3}
    singly = {
        n: [n.replace("weight", f"experts.{i}.weight") for i in range(EXPERTS)] for n in stacks
    }
    for name, values in stacks.items():
        tensors |= zip(singly[name], values, strict=True)
    packed, held = quantized(tensors, quantize, re.compile(r".*put_linear\..*"))
    held |= {name: np.stack([held.pop(one) for one in singly[name]]) for name in stacks}
    check(tmp_path, config, settings, packed, held)


@pytest.mark.exhaustive
def test_stacks_in_a_torch_file_may_be_views(tmp_path):
    import torch

    config, tensors = tiny_mixture("granitemoe", **SMALL)
    expected = our_logits(write_checkpoint(tmp_path, config, tensors), PROMPT)
    (tmp_path / "model.safetensors").unlink()
    views = {name: torch.from_numpy(np.asfortranarray(t)) for name, t in tensors.items()}
    torch.save(views, tmp_path / "pytorch_model.bin")
    np.testing.assert_array_equal(our_logits(tmp_path, PROMPT), expected)


def test_an_early_gguf_file_has_a_tensor_for_each_expert(tmp_path):
    def describe(writer):
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(TOP)

    source = write_mixture(tmp_path / "source", "mixtral", **SMALL)
    write = partial(write_gguf, source, describe=describe, quantized=True)
    early, later = write(tmp_path / "early.gguf", stack=False), write(tmp_path / "later.gguf")
    assert "blk.0.ffn_down.4.weight" in [tensor.name for tensor in gguf.GGUFReader(early).tensors]
    np.testing.assert_array_equal(our_logits(early, PROMPT), our_logits(later, PROMPT))


def test_planning_reads_no_more_for_many_experts_than_for_few(tmp_path, monkeypatch):
    reads, read = [], FileSource.read
    monkeypatch.setattr(FileSource, "read", lambda *call: reads.append(call) or read(*call))

    def count_reads(experts):
        sizes = {"num_experts": experts, "moe_intermediate_size": 32, "hidden_size": 32}
        config, tensors = tiny_mixture("qwen3_moe", **sizes | SMALL)
        folder = write_checkpoint(tmp_path, config, quantized(tensors, biased_gptq)[0])
        reads.clear()
        plan_checkpoint(folder)
        return len(reads)

    assert 0 < count_reads(2) == count_reads(12)


def test_inspect_counts_all_experts_and_those_of_one_token(tmp_path, capsys):
    config, tensors = tiny_mixture("qwen2_moe", mlp_only_layers=[0])
    folder = write_checkpoint(tmp_path, config, tensors)
    report = build_report(Settings(str(folder), device="cpu", precision="exact", threads=1))
    matrices = [values for values in tensors.values() if values.ndim == 2]
    assert report.architecture.parameters == sum(matrix.size for matrix in matrices)
    assert report.memory.weight_bytes == sum(matrix.nbytes for matrix in matrices)
    idle = (EXPERTS - TOP) * 3 * WIDTH * config["hidden_size"]
    assert report.experts.active_parameters == report.architecture.parameters - idle
    assert json.loads(json.dumps(report.as_json()))["experts"]["count"] == EXPERTS
    show(report)
    assert "2 of 5 experts of 96 in 1 layer" in capsys.readouterr().out


def without(pattern):
    return lambda tensors: [tensors.pop(n) for n in list(tensors) if re.search(pattern, n)]


def cut(pattern, index):
    return lambda tensors: tensors.update({n: t[index] for n, t in tensors.items() if pattern in n})


def copied(old, new):
    return lambda ts: ts.update({n.replace(old, new): t for n, t in ts.items() if old in n})


@pytest.mark.parametrize(
    ("model_type", "damage", "words"),
    [
        (
            "mixtral",
            without(r"1\.block_sparse_moe\.experts\.3"),
            ["1.block_sparse_moe.experts.3.w1"],
        ),
        ("qwen3_moe", without(r"0\.mlp\.experts\.4\.down"), ["0.mlp.experts.4.down_proj", "lack"]),
        ("qwen3_moe", without(r"1\.mlp\.gate\."), ["layers.1.mlp.gate.weight", "lack"]),
        ("qwen2_moe", without("shared_expert_gate"), ["shared_expert_gate", "lack"]),
        ("granitemoe", without(r"1\..*input_linear"), ["1.block_sparse_moe.input_linear"]),
        ("qwen3_moe", cut("mlp.gate.", np.s_[:4]), ["mlp.gate.weight", "[4, 128]", "[5, 128]"]),
        ("mixtral", cut("moe.gate.", np.s_[:, :64]), ["moe.gate.weight", "[5, 64]", "[5, 128]"]),
        ("qwen3_moe", cut("experts.2.up", np.s_[:64]), ["experts.2.up_proj", "[64, 128]"]),
        ("granitemoe", cut("output_linear", np.s_[:4]), ["output_linear", "5 experts"]),
        ("granitemoe", cut("input_linear", np.s_[:, :96]), ["input_linear", "192 rows"]),
        ("qwen3_moe", copied("experts.4.", "experts.5."), ["experts.5.", "no such expert"]),
        ("mixtral", copied("experts.1.w2", "experts.1.down_proj"), ["two names"]),
        ("granitemoe", copied("output_linear", "experts.0.down_proj"), ["two names"]),
    ],
)
def test_missing_surplus_or_misshapen_tensors_are_refused(tmp_path, model_type, damage, words):
    with edit_tensors(write_mixture(tmp_path, model_type)) as tensors:
        damage(tensors)
    assert_refused(tmp_path, *words)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("mixtral", "num_experts_per_tok", 6),
        ("mixtral", "num_experts_per_tok", 0),
        ("mixtral", "num_local_experts", 10**9),
        ("qwen3_moe", "mlp_only_layers", "0"),
        ("qwen3_moe", "scoring_func", "sigmoid"),
        ("granite", "residual_multiplier", 0),
        ("granitemoehybrid", "layer_types", ["attention", "mamba"]),
        ("granitemoehybrid", "position_embedding_type", "nope"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(tmp_path, model_type, key, value):
    with edit_json(write_mixture(tmp_path, model_type) / "config.json") as config:
        config[key] = value
    assert_refused(tmp_path, key)


def test_loading_names_the_expert_that_is_damaged(tmp_path):
    name = "model.layers.0.mlp.experts.3.down_proj.weight"
    with edit_tensors(write_mixture(tmp_path, "qwen3_moe", **SMALL)) as tensors:
        tensors[name][5, 5] = np.nan
    with pytest.raises(CheckpointError, match=f"^{name}: .*NaN"):
        our_logits(tmp_path, PROMPT)
