import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.packers import awq_gemm, awq_gemv, awq_gemv_fast, decode, grouped, plan

SIZES = [(64, 32), (64, -1), (320, 32), (320, 64), (512, 128), (512, 256), (1152, 128), (320, 128)]


@pytest.mark.parametrize(("inputs", "group_size"), SIZES)
@pytest.mark.parametrize(("pack", "scheme"), [(awq_gemm, "AWQ GEMM"), (awq_gemv, "AWQ GEMV")])
def test_layout_and_group_size_follow_from_the_tensors(inputs, group_size, pack, scheme):
    matrix = grouped(40, inputs, group_size=group_size)
    assert (matrix.zeros == 0).any()
    planned = plan(pack(matrix), (40, inputs))
    assert (planned.scheme, planned.group_size or -1) == (scheme, group_size)
    assert_array_equal(planned.load().dequantize(), matrix.weight)


@pytest.mark.parametrize(("inputs", "group_size"), SIZES)
@pytest.mark.parametrize("zeros_part", ["qzeros", "scaled_zeros"])
def test_gemv_fast(inputs, group_size, zeros_part):
    matrix = grouped(12, inputs, group_size=group_size)
    parts = awq_gemv_fast(matrix)
    parts[zeros_part] = parts.pop("qzeros")
    float16_rounding_of_offsets = 15 * 0.1 * 2**-11
    assert_allclose(decode(parts), matrix.weight, rtol=0, atol=float16_rounding_of_offsets)


def test_padding_outranks_a_declared_group_size_that_would_also_fit():
    matrix = grouped(inputs=512, group_size=128)
    planned = plan(awq_gemv(matrix), w_bit=4, q_group_size=256, version="GEMM")
    assert len(planned.notes) == 2
    assert_array_equal(planned.load().dequantize(), matrix.weight)


def test_codes_are_not_copied():
    planned = plan(awq_gemm(grouped()))
    assert np.shares_memory(planned.load().fields[0].data, planned.codes.read())
