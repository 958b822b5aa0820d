"""The recurrence by Triton and by PyTorch, against its formula in float64."""

import numpy as np
import pytest
import torch

from halfbyte.backends.cuda.states import CardStates, LayerStates
from tests.support.cuda_layers import BOTH, ROUNDING, open_layers, relative_error, to_card
from tests.support.delta_net import Layer
from tests.support.matrix import exhaustive

PADDING = 0, 1, -1, {}


def runner(layer, card):
    states = CardStates([layer.state_values], 5, card.device).layers[0].fill_(torch.nan)
    vectors = (to_card(vector, card, torch.float32) for vector in layer.rule[6:])
    rule = type(layer.rule)(*layer.rule[:6], *vectors)

    def run(kind, *runs):
        qkvz, ba, batch = layer.step(*runs)
        where = (to_card(each, card, torch.int32) for each in (batch.state_slots, batch.positions))
        inputs = to_card(qkvz, card), to_card(ba, card, torch.float32)
        return open_layers(kind, card).delta_net(*inputs, rule, LayerStates(states), *where)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 1, 6, 12, 3), exhaustive((4, 2, 16, 8, 4))], ids=str)
def test_steps_and_neighbours_change_no_bit(card, shape, monkeypatch):
    monkeypatch.setattr("halfbyte.backends.cuda.triton_layers._RUNS_AT_ONCE", 3)
    layer = Layer.random(shape, 4)
    run, expected = runner(layer, card), layer.expected()
    whole = run("triton", (0, 4, -1, {0: 0, 2: 1, 3: 2}))
    assert relative_error(whole, expected) < ROUNDING[card.dtype]
    found = run("triton", (3, 1, 1, {3: 3}), (1, 2, 0, {2: 4}), PADDING)
    assert torch.equal(found, whole[[3, 1, 2, 0]])
    # The plain version may take over at any step.
    found = run("plain", (3, 1, 4, {3: 3}))
    assert relative_error(found, expected[3:]) < ROUNDING[card.dtype]


@pytest.mark.slow
def test_the_end_of_a_long_run_is_found(card):
    layer = Layer.random((1, 1, 4, 4, 2), 70)
    found = runner(layer, card)("triton", (0, 70, -1, {}), (0, 33, -1, {}), (0, 32, -1, {}))
    expected = layer.expected()[np.r_[:70, :33, :32]]
    assert relative_error(found, expected) < ROUNDING[card.dtype]


@pytest.mark.parametrize("shape", [(6, 2, 8, 12, 4), (1, 1, 4, 4, 1)], ids=str)
def test_the_plain_version_resumes_from_any_slot(exact_card, shape):
    layer = Layer.random(shape, 9)
    run, expected = runner(layer, exact_card), layer.expected()
    assert relative_error(run("plain", (0, 6, -1, {1: 0, 5: 1})), expected[:6]) < 1e-5
    found = run("plain", (6, 3, 1, {8: 2}), (0, 1, -1, {0: 3}), (2, 1, 0, {2: 4}), PADDING)
    assert relative_error(found, expected[[6, 7, 8, 0, 2, 0]]) < 1e-5


@BOTH
def test_a_wide_gate_weighs_each_column(card, kind):
    x, gate = to_card(np.random.default_rng(0).normal(0, 2, (2, 2, 29)), card)
    expected = (x.double() * gate.double().sigmoid())[:, :21].cpu().numpy()
    found = open_layers(kind, card).sigmoid_gate(x[:, :21].contiguous(), gate)
    assert relative_error(found, expected) < ROUNDING[card.dtype]
