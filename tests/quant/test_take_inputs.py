"""Any choice of a matrix's inputs is exact, in every format, and a back end can multiply by it."""

import numpy as np
import pytest

from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import open_backend
from halfbyte.quant.weight import PADDING
from halfbyte.runtime.planner import plan_checkpoint
from tests.quant.test_on_a_backend import MODULES
from tests.support import corpus, packers


def choices(inputs):
    shuffled = np.random.default_rng(0).permutation(inputs)
    runs = (0, inputs), (0, inputs // 2), (inputs // 2, inputs), (7, inputs - 3), (32, 33)
    return [*(slice(*run) for run in runs), shuffled, shuffled[: inputs // 3]]


def check_every_choice(weight):
    backend = open_backend("cpu", BackendOptions("exact", threads=1))
    whole = weight.dequantize()
    for inputs in choices(weight.shape[1]):
        taken, expected = weight.take_inputs(inputs), whole[:, inputs]
        np.testing.assert_array_equal(taken.dequantize(), expected)
        x = np.random.default_rng(0).normal(size=(2, taken.shape[1])).astype(np.float32)
        found = backend.linear(x, backend.load_linear([taken]))
        assert corpus.relative_error(found, x @ expected.T) < 1e-5


@pytest.mark.parametrize("parts", MODULES.values(), ids=MODULES)
def test_matrices_of_awkward_sizes(parts):
    check_every_choice(packers.plan(parts).load())


@pytest.mark.parametrize("case", corpus.cases("gguf", "unquantized"), ids=corpus.name_of)
def test_blocks_and_dense_matrices(case):
    check_every_choice(
        plan_checkpoint(case.path).layers[0].matrix("down").load().take_rows(slice(24))
    )


@pytest.mark.parametrize("parts", MODULES.values(), ids=MODULES)
def test_shuffled_rows(parts):
    weight = packers.plan(parts).load()
    rows = np.random.default_rng(0).permutation(weight.shape[0])[1:]
    np.testing.assert_array_equal(weight.take_rows(rows).dequantize(), weight.dequantize()[rows])


def test_whole_blocks_are_views_with_no_index():
    weight = plan_checkpoint(corpus.case("gguf-q4-k-m").path).layers[0].matrix("down").load()
    half = weight.take_inputs(slice(256, 512))
    assert half.input_index is None
    for name, factor in half.factors.items():
        assert factor.span == min(weight.factors[name].span, 256)
        assert np.shares_memory(factor.values, weight.factors[name].values)


def test_act_order_groups_in_their_stored_order_need_no_index():
    weight = packers.plan(packers.gptq(packers.grouped(group_size=32, act_order=True))).load()
    half = weight.take_inputs(weight.input_index[128:])
    assert (half.input_index, half.stored_columns, half.group_size) == (None, 128, 32)


def test_a_piece_of_every_group_takes_less_room_than_the_whole():
    matrix = packers.grouped(8, 4096, group_size=32, act_order=True)
    quarter = packers.plan(packers.gptq(matrix)).load().take_inputs(slice(1024))
    assert (quarter.input_index != PADDING).sum() == 1024
    assert quarter.stored_columns < 0.52 * 4096
