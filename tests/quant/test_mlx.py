"""MLX's formats, against matrices that MLX itself quantized and decoded."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from halfbyte.errors import CheckpointError
from tests.checkpoint.outcomes import assert_refused, assert_same, edit_json
from tests.support import corpus
from tests.support.packers import decode, plan

TENSORS = load_file(corpus.BUNDLED.parent / "mlx.safetensors")
KINDS = sorted({name.partition(".")[0] for name in TENSORS})  # mode, bits and group size
SHAPE = (3, 384)
MIXED = "llama-mlx-mixed-3-6"


def parts_of(kind):
    parts = ("weight", "scales", "biases")
    return {part: TENSORS[f"{kind}.{part}"] for part in parts if f"{kind}.{part}" in TENSORS}


@pytest.mark.parametrize("kind", KINDS)
def test_every_mode_and_width_decodes_as_in_mlx_with_no_settings(kind):
    planned = plan(parts_of(kind), SHAPE)
    assert [planned.bits, planned.group_size] == [int(size) for size in kind.split("-")[1:]]
    found = planned.load().dequantize()
    np.testing.assert_allclose(found, TENSORS[f"{kind}.expected"], rtol=1e-6, atol=1e-6)


def test_the_tensors_outrank_settings_that_would_fit_the_same_shapes():
    planned = plan(parts_of("affine-4-64"), SHAPE, bits=8, group_size=32)
    assert (planned.bits, planned.group_size, len(planned.notes)) == (4, 64, 2)


@pytest.mark.parametrize(
    ("kind", "change", "inputs", "words"),
    [
        ("affine-4-64", {"biases": None}, 384, "needs proj.biases"),
        ("affine-4-64", {"biases": np.ones((3, 5), np.float32)}, 384, "biases has shape"),
        ("affine-4-64", {"biases": np.full((3, 6), np.nan, np.float32)}, 384, "biases has NaN"),
        ("affine-4-64", {"weight": np.ones((3, 12), np.uint32)}, 384, "1-bit codes"),
        ("affine-4-64", {}, 320, "no 320 inputs"),
        ("mxfp4-4-32", {"scales": np.full((3, 12), 255, np.uint8)}, 384, "scales has NaN"),
        ("mxfp4-4-32", {"scales": np.ones((3, 6), np.uint8)}, 384, "floats in groups of 64"),
        ("nvfp4-4-16", {"global_scale": np.ones(1, np.float32)}, 384, "global_scale has no place"),
    ],
)
def test_a_damaged_matrix_is_refused(kind, change, inputs, words):
    parts = {part: array for part, array in (parts_of(kind) | change).items() if array is not None}
    with pytest.raises(CheckpointError, match=words):
        decode(parts, (3, inputs))


def test_mixed_bits_need_no_config(copy_case):
    folder = copy_case(MIXED).path
    with edit_json(folder / "config.json") as config:
        del config["quantization"], config["quantization_config"]
    assert_same(folder, corpus.case(MIXED).path)


@pytest.mark.parametrize("module", ["lm_head", "model.embed_tokens"])
def test_an_unknown_mode_of_one_module_is_refused(copy_case, module):
    folder = copy_case(MIXED).path
    with edit_json(folder / "config.json") as config:
        config["quantization"][module]["mode"] = "ternary"
    assert_refused(folder, "mode", "ternary")


def test_a_model_with_code_of_its_own_is_refused(copy_case):
    folder = copy_case(MIXED).path
    with edit_json(folder / "config.json") as config:
        config["model_file"] = "custom.py"
    assert_refused(folder, "model_file", "custom.py")
