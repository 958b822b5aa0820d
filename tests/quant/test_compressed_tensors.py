import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from halfbyte.errors import CheckpointError
from tests.support.packers import compressed_tensors, decode, grouped, nvfp4, plan


def settings(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("zero_point", [None, "packed", "int8"])
@pytest.mark.parametrize(("group_size", "act_order"), [(32, False), (32, True), (-1, False)])
def test_packed_integers_of_awkward_sizes(bits, zero_point, group_size, act_order):
    matrix = grouped(13, 101, bits, group_size, zero_point is None, act_order)
    planned = plan(compressed_tensors(matrix, zero_point, g_idx=act_order))
    assert (planned.shape, planned.bits, planned.act_order) == ((13, 101), bits, act_order)
    assert_array_equal(planned.load().dequantize(), matrix.weight)


@pytest.mark.parametrize("zero_point", [None, "int8"])
@pytest.mark.parametrize("group_size", [-1, 64])
def test_plain_int8(zero_point, group_size):
    matrix = grouped(bits=8, group_size=group_size, symmetric=zero_point is None)
    parts = compressed_tensors(matrix, zero_point, packed=False)
    planned = plan(parts | {"input_scale": np.ones(1, np.float32)})
    assert_array_equal(planned.load().dequantize(), matrix.weight)


def test_an_index_of_minus_ones_was_never_filled_in():
    matrix = grouped()
    parts = compressed_tensors(matrix) | {"weight_g_idx": np.full(256, -1, np.int32)}
    assert_array_equal(decode(parts), matrix.weight)


@pytest.mark.parametrize(
    ("weights", "missing"),
    [({"symmetric": False}, "weight_zero_point"), ({"actorder": "group"}, "weight_g_idx")],
)
def test_a_declared_tensor_that_was_not_saved_is_refused(weights, missing):
    with pytest.raises(CheckpointError, match=missing):
        plan(compressed_tensors(grouped(), zero_point=None), **settings(**weights))


def test_zero_points_wider_than_the_codes_are_refused():
    parts = compressed_tensors(grouped(), "int8")
    parts["weight_zero_point"][0, 0] = 8
    with pytest.raises(CheckpointError, match=r"weight_zero_point .* 4 bits"):
        decode(parts)


def test_floats_beside_scales_load_only_if_declared_uncompressed():
    matrix = grouped()
    parts = {"weight": matrix.weight, "weight_scale": matrix.scales}
    assert_array_equal(decode(parts, quantization_status="frozen", **settings()), matrix.weight)
    with pytest.raises(CheckpointError, match="weight_scale"):
        plan(parts, quantization_status="compressed", **settings())


def test_nvfp4():
    parts, weight = nvfp4()
    assert_allclose(decode(parts), weight, rtol=1e-6)
    with pytest.raises(CheckpointError, match="weight_global_scale"):
        decode(parts | {"weight_global_scale": np.zeros(1, np.float32)})


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("part", ["weight_scale", "weight_scale_inv", "qscale_weight"])
@pytest.mark.parametrize(
    ("grid", "block"),
    [
        ((), (200, 300)),
        ((1,), (200, 300)),
        ((200,), (1, 300)),
        ((200, 1), (1, 300)),
        ((200, 5), (1, 64)),
        ((2, 3), (128, 128)),
    ],
)
def test_fp8_scales_of_every_extent(dtype, part, grid, block):
    rng = np.random.default_rng(0)
    codes = rng.normal(0, 50, (200, 300)).astype(dtype)
    scales = np.asarray(rng.uniform(0.01, 0.1, grid), np.float32)
    spread = np.kron(scales.reshape(-(-200 // block[0]), -1), np.ones(block, np.float32))
    found = decode({"weight": codes, part: scales}, quant_method="fp8")
    assert_array_equal(found, codes.astype(np.float32) * spread[:200, :300])


def test_the_declared_block_settles_what_shapes_cannot():
    parts = {
        "weight": np.ones((192, 192), ml_dtypes.float8_e4m3fn),
        "weight_scale_inv": np.array([[1, 2], [3, 4]], np.float32),
    }
    found = decode(parts, quant_method="fp8", weight_block_size=[96, 128])
    assert found[95:97, 127:129].tolist() == [[1, 2], [3, 4]]
