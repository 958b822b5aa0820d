"""Matrix products against NumPy in float64, for every kind of weight on awkward shapes."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from halfbyte import CheckpointError
from halfbyte.quant.on_load import NF4
from halfbyte.quant.weight import BitField, Factor, QuantizedWeight
from tests.support.weights import KINDS, float8, uniform

SHAPE = ROWS, COLUMNS = 75, 600


WEIGHTS = {
    **{name: partial(make, shape=SHAPE) for name, make in KINDS.items()},
    **{
        f"{bits} bits in whole groups": partial(uniform, shape=(ROWS, 640), bits=bits)
        for bits in (2, 3, 4, 5, 6, 8)
    },
}


@pytest.fixture(params=WEIGHTS)
def weight(request):
    return WEIGHTS[request.param](np.random.default_rng(0))


def inputs(tokens, columns=COLUMNS):
    return np.random.default_rng(1).standard_normal((tokens, columns), np.float32)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


# Rounding a normal input to 8 bits of its block's peak errs by about 0.0055 of its size, and
# rounding NF4's table to 7 bits by about as much again.
@pytest.mark.parametrize(("precision", "bound"), [("exact", 1e-6), ("fast", 0.01)])
def test_product_is_right_and_independent_of_the_batch(backend_for, weight, precision, bound):
    x, bias = inputs(150, weight.shape[1]), inputs(1, ROWS)[0]
    ops = backend_for(precision, threads=3)
    together = ops.linear(x, ops.load_linear([weight], bias))
    assert error(together, x.astype(np.float64) @ weight.dequantize().T + bias) < bound

    ops = backend_for(precision, threads=1)
    linear = ops.load_linear([weight], bias)
    parts = np.split(x, np.cumsum([1, 2, 3, 4, 5, 7, 13, 0]))
    assert np.array_equal(np.concatenate([ops.linear(p, linear) for p in parts]), together)


def test_embedding_rows_are_the_weights(backend_for, weight):
    ops, ids = backend_for(), np.array([ROWS - 1, 0, 33, 33], np.int32)
    assert error(ops.embed(ops.load_linear([weight]), ids), weight.dequantize()[ids]) < 1e-7


@pytest.mark.parametrize("columns", [1, 3, 5, 8, 33])
@pytest.mark.parametrize("by_rows", [True, False])
def test_nibbles_are_found_wherever_rows_begin(backend_for, columns, by_rows):
    data = np.random.default_rng(0).integers(0, 256, -(-ROWS * columns // 2), np.uint8)
    row_step, column_step = (4 * columns, 4) if by_rows else (4, 4 * ROWS)
    field = BitField(data, np.arange(ROWS) * row_step, np.arange(columns) * column_step, 4)
    ops, weight = backend_for(), QuantizedWeight((field,), Factor.constant(1, (ROWS, columns)))
    found = ops.embed(ops.load_linear([weight]), np.arange(ROWS, dtype=np.int32))
    assert np.array_equal(found, field.unpack())


def test_segments_of_different_kinds_are_laid_side_by_side(backend_for):
    rng, ops, x = np.random.default_rng(0), backend_for(threads=2), inputs(5)
    kinds = ["nested factors", "4 bits in groups of 32", "uneven act-order", "float16", "table"]
    segments = [WEIGHTS[kind](rng) for kind in kinds]
    bias = inputs(1, ROWS * len(kinds))[0]
    apart = np.hstack([ops.linear(x, ops.load_linear([weight])) for weight in segments])
    assert np.array_equal(ops.linear(x, ops.load_linear(segments, bias)), apart + bias)


@pytest.mark.parametrize(("bits", "table"), [(4, None), (5, None), (6, None), (8, None), (4, NF4)])
def test_largest_codes_and_inputs_do_not_overflow(backend_for, bits, table):
    codes = np.full((3, 512), (1 << bits) - 1, np.uint8)
    fields, scale = (BitField.from_codes(codes, bits),), Factor.constant(1, codes.shape)
    weight = QuantizedWeight(fields, scale, table=table)
    patterns = [[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, 0, 0], [0, 0, -1, -1], [1, 1, -0.5, -0.5]]
    ops, x = backend_for(), np.tile(np.float32(patterns) * 1e6, 128)
    # Equal inputs all round the same way, by up to half of one level in 31.
    np.testing.assert_allclose(
        ops.linear(x, ops.load_linear([weight])), x @ weight.dequantize().T, rtol=0.05
    )


def test_an_outlier_costs_only_its_own_block_precision(backend_for):
    weight, x = uniform(np.random.default_rng(0), (ROWS, 256), 4, 32), inputs(4, 256)
    weight.scale.values[:, 0] = 0
    x[:, 0] = 200
    ops = backend_for()
    assert error(ops.linear(x, ops.load_linear([weight])), x @ weight.dequantize().T) < 0.01


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_only(backend_for, value):
    ops, x = backend_for(), inputs(3)
    x[1, 77] = value
    found = ops.linear(x, ops.load_linear([uniform(np.random.default_rng(0), SHAPE, 4, 32)]))
    assert np.isfinite(found).sum(axis=1).tolist() == [ROWS, 0, ROWS]


def test_nan_among_float8_codes_is_refused(backend_for):
    weight = float8(np.random.default_rng(0), SHAPE)
    weight.fields[0].data[-1] = 0xFF
    with pytest.raises(CheckpointError, match="NaN"):
        backend_for().load_linear([weight])


def test_descriptions_that_point_outside_their_arrays_are_refused(backend_for):
    ops, good = backend_for(), uniform(np.random.default_rng(0), SHAPE, 4, 32)
    (field,) = good.fields
    for bad, reason in [
        (replace(good, fields=(replace(field, data=field.data[:-1]),)), "outside"),
        (replace(good, fields=(replace(field, row_bits=field.row_bits - 8),)), "outside"),
        (replace(good, scale=Factor(good.scale.values[:, :-1], 32)), "factor's shape"),
        (replace(good, input_index=np.arange(1, COLUMNS + 1, dtype=np.int32)), "does not exist"),
    ]:
        with pytest.raises(ValueError, match=reason):
            ops.load_linear([bad])
    with pytest.raises(ValueError, match="out of range"):
        ops.embed(ops.load_linear([good]), np.array([ROWS], np.int32))
    with pytest.raises(ValueError, match="wrong shape"):
        ops.linear(inputs(1, COLUMNS - 1), ops.load_linear([good]))


@pytest.mark.parametrize(("kind", "code"), [("e5m2", 0x7C), ("e5m2", 0xFF), ("e4m3fnuz", 0x80)])
def test_other_float8_codes_that_are_no_number_are_refused(backend_for, kind, code):
    table = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, f"float8_{kind}"))
    codes, one = np.ones((70, 32), np.uint8), Factor.constant(1, (70, 32))
    weight = QuantizedWeight((BitField.from_codes(codes, 8),), one, table=np.float32(table))
    backend_for().load_linear([weight])
    codes[69, 3] = code
    with pytest.raises(CheckpointError, match="NaN"):
        backend_for().load_linear([weight])
