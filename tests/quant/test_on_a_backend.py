"""What the schemes make of awkward sizes is something that a back end can multiply by."""

import ml_dtypes
import numpy as np
import pytest

from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import open_backend
from tests.support import packers
from tests.support.corpus import relative_error
from tests.support.packers import grouped


def uneven():
    matrix = grouped()
    matrix.group_of = np.random.default_rng(0).integers(0, 4, 256)
    return matrix


def fp8(dtype, grid):
    rng = np.random.default_rng(0)
    scales = np.asarray(rng.uniform(0.01, 0.1, grid), np.float32)
    return {"weight": rng.normal(0, 40, (200, 300)).astype(dtype), "weight_scale": scales}


MODULES = {
    "gptq, short last group": packers.gptq(grouped(40, 200, group_size=128)),
    "gptq, short act-order group": packers.gptq(grouped(40, 200, group_size=128, act_order=True)),
    "gptq, uneven groups": packers.gptq(uneven()),
    "gptq, groups of 24": packers.gptq(grouped(40, 96, group_size=24)),
    "gptq, groups of 8": packers.gptq(grouped(40, 96, bits=8, group_size=8)),
    "gptq, 3 bits": packers.gptq(grouped(32, 96, bits=3, group_size=32, act_order=True)),
    "awq gemm": packers.awq_gemm(grouped(40, 320, group_size=128)),
    "awq gemv-fast": packers.awq_gemv_fast(grouped(12, 320, group_size=128)),
    "compressed-tensors": packers.compressed_tensors(grouped(13, 101, group_size=32)),
    "int8 a row": packers.compressed_tensors(grouped(13, 101, 8, -1), "int8", packed=False),
    "nf4, 96 inputs": packers.bitsandbytes_4_bit((10, 96))[0],
    "nf4, 100 inputs": packers.bitsandbytes_4_bit((7, 100))[0],
    "nf4, 33 inputs": packers.bitsandbytes_4_bit((5, 33))[0],
    "nvfp4": packers.nvfp4()[0],
    "fp8 blocks": fp8(ml_dtypes.float8_e4m3fn, (2, 3)),
    "fp8 e5m2": fp8(ml_dtypes.float8_e5m2, ()),
    "fp8 fnuz": fp8(ml_dtypes.float8_e4m3fnuz, (200,)),
}


@pytest.mark.parametrize(("precision", "bound"), [("exact", 1e-5), ("fast", 0.02)])
@pytest.mark.parametrize("parts", MODULES.values(), ids=MODULES)
def test_the_product_is_that_of_the_dequantized_matrix(parts, precision, bound):
    weight = packers.plan(parts).load()
    backend = open_backend("cpu", BackendOptions(precision, threads=1))
    x = np.random.default_rng(0).normal(size=(3, weight.shape[1])).astype(np.float32)
    found = backend.linear(x, backend.load_linear([weight]))
    assert relative_error(found, x @ weight.dequantize().T) < bound
