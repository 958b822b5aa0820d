import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from halfbyte.errors import CheckpointError
from tests.support.packers import bitsandbytes_4_bit, decode, plan


@pytest.mark.parametrize("shape", [(80, 256), (10, 96), (7, 100), (5, 33), (3, 16)])
@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("nested", [False, True])
def test_blocks_may_cross_rows(shape, block, nested):
    parts, weight = bitsandbytes_4_bit(shape, block, nested)
    assert_array_equal(decode(parts), weight)


@pytest.mark.parametrize("storage", [ml_dtypes.bfloat16, np.float16, np.float32, np.int8])
def test_the_storage_type_is_only_a_label(storage):
    parts, weight = bitsandbytes_4_bit((8, 64), storage=storage)
    assert_array_equal(decode(parts), weight)


def test_bytes_that_were_cast_are_refused():
    parts, _ = bitsandbytes_4_bit((8, 64))
    parts["weight"] = parts["weight"].astype(np.float16)
    with pytest.raises(CheckpointError, match=r"proj\.weight has 512 bytes.* has 256"):
        plan(parts)


@pytest.mark.parametrize(
    "state",
    [
        {"shape": [2**40, 2**40]},
        {"shape": [-8, -64]},
        {"shape": "8x64"},
        {"blocksize": 0},
        {"blocksize": 32},
        {"nested_blocksize": None},
        {"nested_offset": float("nan")},
        {"nested_offset": 10**400},
    ],
)
def test_a_wrong_state_is_refused(state):
    parts, _ = bitsandbytes_4_bit((8, 64), nested=True)
    right = parts["weight.quant_state.bitsandbytes__nf4"].tobytes()
    wrong = json.dumps(json.loads(right) | state).encode()
    parts["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(wrong, np.uint8)
    with pytest.raises(CheckpointError, match=r"proj\.weight"):
        plan(parts)


def test_state_left_beside_merged_weights_is_ignored():
    parts, weight = bitsandbytes_4_bit((8, 64))
    planned = plan(parts | {"weight": weight}, quant_method="bitsandbytes")
    assert (planned.scheme, len(planned.notes)) == ("float32", 1)
    assert_array_equal(planned.load().dequantize(), weight)


def test_int8():
    rng = np.random.default_rng(0)
    values = rng.integers(-128, 128, (5, 70)).astype(np.int8)
    maxima = rng.uniform(0.1, 1, 5).astype(np.float32)
    parts = {"weight": values, "SCB": maxima, "weight_format": np.array(0, np.uint8)}
    assert_allclose(decode(parts), values * maxima[:, None] / 127, rtol=1e-6)
    with pytest.raises(CheckpointError, match=r"weight_format .* tiled"):
        plan(parts | {"weight_format": np.array(2, np.uint8)})
