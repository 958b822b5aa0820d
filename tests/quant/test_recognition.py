"""What holds for every scheme."""

import json
from collections import defaultdict
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.checkpoint.containers.source import FileSource
from halfbyte.errors import CheckpointError
from halfbyte.quant.declared import Declared, read_declared
from halfbyte.quant.dense import read_vector
from halfbyte.quant.schemes import plan_matrix
from halfbyte.quant.stored import DTYPES
from tests.support import corpus, packers
from tests.support.matrix import slow
from tests.support.packers import InMemory, decode, grouped, plan

SHAPE = (32, 256)
MODULES = {
    "gptq": packers.gptq(grouped(act_order=True)),
    "awq-gemm": packers.awq_gemm(grouped()),
    "awq-gemv": packers.awq_gemv(grouped()),
    "awq-gemv-fast": packers.awq_gemv_fast(grouped()),
    "ct-packed": packers.compressed_tensors(grouped(act_order=True), g_idx=True),
    "ct-int8": packers.compressed_tensors(grouped(bits=8), "int8", packed=False),
    "nvfp4": packers.nvfp4(*SHAPE)[0],
    "fp8": {
        "weight": np.ones(SHAPE, ml_dtypes.float8_e4m3fn),
        "weight_scale": np.ones((32, 1), ml_dtypes.bfloat16),
    },
    "nf4": packers.bitsandbytes_4_bit(SHAPE)[0],
    "nf4-nested": packers.bitsandbytes_4_bit(SHAPE, nested=True)[0],
    "bnb-int8": {"weight": np.ones(SHAPE, np.int8), "SCB": np.ones(32, np.float32)},
}
every_scheme = pytest.mark.parametrize("parts", MODULES.values(), ids=MODULES)


@every_scheme
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_scale_that_is_not_finite_is_refused(parts, value):
    floats = [p for p, array in parts.items() if array.dtype.kind not in "iu" and p != "weight"]
    assert floats
    for part in floats:
        broken = parts[part].copy()
        broken.flat[0] = value
        with pytest.raises(CheckpointError, match=rf"proj\.{part} has NaN or infinity"):
            decode(parts | {part: broken}, SHAPE)


@every_scheme
@pytest.mark.parametrize("expected", [(64, 256), (32, 128), (256, 32)])
def test_a_shape_that_the_config_contradicts_is_refused(parts, expected):
    with pytest.raises(CheckpointError, match=r"holds a \[32, 256\] matrix"):
        plan(parts, expected)


@every_scheme
def test_a_missing_part_is_refused_by_name(parts):
    optional = {"g_idx", "weight_g_idx", "weight_zero_point", "weight_shape"}
    for part in parts.keys() - optional:
        rest = {key: array for key, array in parts.items() if key != part}
        method = "bitsandbytes" if "SCB" in parts else None
        with pytest.raises(CheckpointError, match=rf"needs proj\.{part}, which is missing"):
            plan(rest, SHAPE, quant_method=method)


@every_scheme
def test_an_unknown_part_is_refused(parts):
    with pytest.raises(CheckpointError, match=r"proj\.pre_quant_scale has no place"):
        plan(parts | {"pre_quant_scale": np.ones(256, np.float16)})


@every_scheme
@pytest.mark.parametrize("tries", [75, slow(300)])
def test_any_shapes_and_types_decode_in_bounds_or_are_refused(parts, tries):
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(tries):
        broken = dict(parts)
        for part in rng.choice(list(parts), rng.integers(1, 3)):
            dtype, shape = parts[part].dtype, list(parts[part].shape)
            axis = rng.integers(len(shape))
            shape[axis] = int(shape[axis] * rng.choice([0, 0.5, 1, 1, 2]) + rng.choice([0, 0, 1]))
            shape = [shape, shape, shape, shape[::-1], shape[1:], [*shape, 1]][rng.integers(6)]
            if rng.random() < 0.3:
                dtype = list(DTYPES.values())[rng.integers(len(DTYPES))]
            broken[part] = np.resize(parts[part], shape).astype(np.float32).clip(1, 3).astype(dtype)
        try:
            planned = plan(broken, [SHAPE, (None, 256), (None, None)][rng.integers(3)])
            weight = planned.load()
        except CheckpointError:
            refused += 1
            continue
        assert weight.dequantize().shape == planned.shape  # NumPy checks every address
        for factor in getattr(weight, "factors", {}).values():
            assert factor.values.shape == (
                planned.shape[0],
                -(-weight.stored_columns // factor.span),
            )
    assert tries / 3 < refused < tries


@pytest.mark.parametrize(
    ("parts", "settings", "name"),
    [
        (["codes", "codebooks", "scales"], {}, "AQLM"),
        (["weight", "weight_scale"], {"quant_method": "bitnet"}, "bitnet"),
        (["qweight", "qzeros", "scales"], {"quant_method": "quark"}, "quark"),
        (
            ["qweight", "scales"],
            {"quant_method": "gptq", "checkpoint_format": "bitblas"},
            "bitblas",
        ),
        (["qweight", "scales"], {"quant_method": "awq", "version": "marlin"}, "marlin"),
        (["weight", "weight_scale"], {}, "MXFP4"),
    ],
)
def test_other_methods_are_refused_by_name(parts, settings, name):
    with pytest.raises(CheckpointError, match=rf"proj\.\w+ is .*{name}.* not supported"):
        plan({part: np.ones((8, 8), np.uint8) for part in parts}, **settings)


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "aqlm"])
def test_plain_weights_load_whatever_the_config_says(method):
    planned = plan({"weight": np.ones(SHAPE, ml_dtypes.bfloat16)}, quant_method=method)
    assert (planned.scheme, planned.quantized, planned.nbytes) == ("bfloat16", False, 16384)


def test_vectors_must_be_finite_floats():
    assert read_vector(InMemory("norm", np.array([1.5], ml_dtypes.bfloat16))).tolist() == [1.5]
    for values in (np.array([np.nan], np.float16), np.array([1], np.int8)):
        with pytest.raises(CheckpointError, match="norm"):
            read_vector(InMemory("norm", values))


def transforms(*locations):
    steps = [{"targets": ["Linear"], "location": location} for location in locations]
    return {"transform_config": {"config_groups": {"u": {"type": "hadamard", "apply": steps}}}}


@pytest.mark.parametrize(
    "settings",
    [
        transforms("weight_input", "input"),
        {"transform_config": {"R4": 1}},
        {"rotation_config": {"a": 1}},
    ],
)
def test_rotations_at_run_time_are_refused(settings):
    with pytest.raises(CheckpointError, match=rf"config\.json: {next(iter(settings))}"):
        read_declared(settings, "config.json")


@pytest.mark.parametrize(
    "settings",
    [
        transforms("weight_input", "weight_output"),
        {"transform_config": {}},
        {"bits": "four", "group_size": [1], "sym": {}, "dynamic": 3, "config_groups": {"a": None}},
    ],
)
def test_settings_that_change_nothing(settings):
    assert read_declared(settings, "config.json") == Declared()


@cache
def projections(folder):
    modules = defaultdict(dict)
    for path in folder.glob("*.safetensors"):
        for name, tensor in open_container(FileSource(path)).tensors.items():
            module, found, part = name.partition("_proj.")
            if found and part != "bias":
                modules[module][part] = tensor
    return modules


QUANTIZED_CASES = [
    c for c in corpus.cases() if c.name.startswith(("gptq", "awq", "auto", "bnb", "ct"))
]


@pytest.mark.parametrize("case", QUANTIZED_CASES, ids=corpus.name_of)
def test_real_files_agree_with_their_settings_and_do_not_need_them(case):
    settings = json.loads((case.folder / "config.json").read_text())["quantization_config"]
    originals = projections(corpus.case("base-bf16").folder)
    assert projections(case.folder).keys() == originals.keys()
    for module, parts in projections(case.folder).items():
        original = originals[module]["weight"].read().astype(np.float32)
        planned = plan_matrix(parts, original.shape, read_declared(settings, "config.json"))
        assert planned.notes == ()
        weight = planned.load().dequantize()
        assert np.corrcoef(weight.ravel(), original.ravel())[0, 1] > 0.7
        unaided = plan_matrix(parts, (None, None), Declared()).load().dequantize()
        np.testing.assert_array_equal(unaided, weight)
