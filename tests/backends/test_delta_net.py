"""The recurrence on the processor follows its formula, in the same bits however it is cut."""

import numpy as np
import pytest

from tests.support.corpus import relative_error
from tests.support.delta_net import Layer

TOKENS = 70


def runner(ops, layer, slots=8):
    states = ops.allocate_states([3, layer.state_values], slots).layers[1]
    states[:] = np.nan

    def run(*runs):
        qkvz, ba, batch = layer.step(*runs)
        return ops.delta_net(qkvz, ba, layer.rule, states, batch)

    return run


@pytest.mark.parametrize("shape", [(4, 2, 32, 64, 4), (3, 1, 6, 41, 3), (2, 2, 16, 8, 1)], ids=str)
def test_snapshots_batches_and_threads_change_no_bit(backend_for, shape):
    layer = Layer.random(shape, TOKENS)
    whole = runner(backend_for(), layer)((0, TOKENS, -1, {69: 0}))
    assert relative_error(whole, layer.expected()) < 1e-5

    run = runner(backend_for(threads=3), layer)
    np.testing.assert_array_equal(run((0, 40, -1, {0: 0, 31: 1, 32: 2, 39: 3})), whole[:40])
    found = run((1, 1, 0, {1: 4}), (32, 38, 1, {69: 5}), (0, 2, -1, {1: 6}), (32, 1, 1, {32: 7}))
    np.testing.assert_array_equal(found, whole[[1, *range(32, 70), 0, 1, 32]])
    found = run((2, 3, 4, {4: 0}), (33, 2, 2, {34: 1}), (40, 1, 3, {40: 5}))
    np.testing.assert_array_equal(found, whole[[2, 3, 4, 33, 34, 40]])


def test_a_slot_past_the_last_is_refused(backend_for):
    run = runner(backend_for(), Layer.random((1, 1, 4, 4, 2), 1), slots=2)
    with pytest.raises(ValueError, match="out of range"):
        run((0, 1, -1, {0: 2}))


def test_a_released_slot_is_forgotten_in_every_layer_and_no_other_is(backend_for):
    states = backend_for().allocate_states([5, 2000], 3)
    for layer in states.layers:
        layer[:] = 1
    states.release([1])
    assert [layer.sum(axis=1).tolist() for layer in states.layers] == [[5, 0, 5], [2000, 0, 2000]]


def test_a_wide_gate_weighs_each_column(backend_for):
    x, gate = np.float32(np.random.default_rng(0).normal(0, 40, (2, 3, 29)))
    found = backend_for().sigmoid_gate(x[:, :21].copy(), gate)
    np.testing.assert_allclose(found, (x / (1 + np.exp(-np.float64(gate))))[:, :21], 1e-5, 1e-30)
