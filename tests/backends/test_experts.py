"""Mixtures of experts and grouped products against NumPy in float64."""

import numpy as np
import pytest

from halfbyte.backends.protocol import Activation, Experts, Routing
from tests.support.weights import KINDS, act_order, dense, nested, symmetric

HIDDEN, INNER, EXPERTS = 290, 37, 5
BOUNDS = [("exact", 2e-6), ("fast", 0.025)]  # three products, each within 0.01 or 1e-6
USUAL = ("uneven act-order", "nested 6 bits", "table", "float8 e4m3", "bfloat16")


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


class Grouped:
    def __init__(self, makers, shape, biased=False, groups=EXPERTS):
        rng = np.random.default_rng(shape)
        self.groups = [[make(rng, shape=shape) for make in makers] for _ in range(groups)]
        self.biases = normal(groups, len(makers) * shape[0]) if biased else None

    def load(self, ops):
        return ops.load_grouped(self.groups, self.biases)

    def __call__(self, x, group):
        weights = np.concatenate([each.dequantize() for each in self.groups[group]])
        return x.astype(np.float64) @ weights.T + (0 if self.biases is None else self.biases[group])


class Layer:
    def __init__(self, *makers, routing=None, biased=False, outliers=0):
        self.gate_up = Grouped((makers * 2)[:2], (INNER, HIDDEN), biased)
        self.down = Grouped(makers[-1:], (HIDDEN, INNER), biased)
        self.outliers = Grouped([dense], (2 * INNER, outliers)) if outliers else None
        self.routing = routing or Routing(2)

    def load(self, ops):
        outliers = self.outliers and self.outliers.load(ops)
        return Experts(self.gate_up.load(ops), self.down.load(ops), self.routing, outliers=outliers)

    def __call__(self, x, logits, large=None):
        top, renormalize, scale = self.routing
        odds = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True))
        taken = np.argsort(np.argsort(-logits, kind="stable")) < top
        weights = scale * odds * taken / (odds * taken if renormalize else odds).sum(1)[:, None]
        total = 0
        for expert in range(EXPERTS):
            both = self.gate_up(x, expert) + (self.outliers(large, expert) if self.outliers else 0)
            gate, up = np.split(both, 2, axis=1)
            inner = gate * (1 + np.tanh(gate / 2)) / 2 * up
            total += weights[:, [expert]] * self.down(inner, expert)
        return total


@pytest.mark.parametrize(("precision", "bound"), BOUNDS)
@pytest.mark.parametrize(
    "kind", [k if k in USUAL else pytest.param(k, marks=pytest.mark.exhaustive) for k in KINDS]
)
def test_a_mixture_is_right_and_independent_of_the_batch(backend_for, kind, precision, bound):
    layer, x, logits = Layer(KINDS[kind], biased=True), normal(40, HIDDEN), normal(40, EXPERTS)
    ops = backend_for(precision, threads=3)
    together = ops.mix_experts(x, logits, layer.load(ops))
    assert error(together, layer(x, logits)) < bound

    ops = backend_for(precision, threads=1)
    experts = layer.load(ops)
    parts = np.split(np.arange(len(x)), np.cumsum([1, 2, 3, 0, 7]))
    apart = [ops.mix_experts(x[rows], logits[rows], experts) for rows in parts]
    assert np.array_equal(np.concatenate(apart), together)


@pytest.mark.parametrize(("precision", "bound"), BOUNDS)
def test_a_long_batch_with_a_favourite_expert_and_outliers(backend_for, precision, bound):
    layer = Layer(symmetric, act_order, routing=Routing(3), outliers=3)
    x, logits, large = normal(700, HIDDEN), normal(700, EXPERTS), 20 * normal(700, 3)
    logits[:, 2] += 3
    ops = backend_for(precision, threads=3)
    experts = layer.load(ops)
    together = ops.mix_experts(x, logits, experts, large)
    assert error(together, layer(x, logits, large)) < bound
    for rows in (slice(0, 1), slice(505, 530), slice(699, 700)):
        alone = ops.mix_experts(x[rows], logits[rows], experts, large[rows])
        assert np.array_equal(alone, together[rows])


@pytest.mark.parametrize(
    "routing", [Routing(1), Routing(2, False), Routing(3, True, 2.5), Routing(EXPERTS, False, 0.5)]
)
def test_routing_obeys_its_settings_and_takes_the_lowest_of_equals(backend_for, routing):
    layer, x, logits = (
        Layer(dense, routing=routing),
        normal(50, HIDDEN),
        normal(50, EXPERTS).round(),
    )
    logits[0], logits[1, 1:], logits[2] = 0, -np.inf, [1e4, -1e4, 1e4, 0, 1e4]
    ops = backend_for("exact")
    assert error(ops.mix_experts(x, logits, layer.load(ops)), layer(x, logits)) < 2e-6


def test_each_expert_may_have_a_scheme_of_its_own(backend_for):
    layer, x, logits = Layer(nested), normal(9, HIDDEN), normal(9, EXPERTS)
    for expert, kind in enumerate(USUAL[1:], 1):
        other = Layer(KINDS[kind], act_order)
        layer.gate_up.groups[expert] = other.gate_up.groups[expert]
        layer.down.groups[expert] = other.down.groups[expert]
    ops = backend_for()
    assert error(ops.mix_experts(x, logits, layer.load(ops)), layer(x, logits)) < 0.025


def test_a_sigmoid_gate_scales_each_row(backend_for):
    x, gate = normal(5, 3), np.array([[-1e4], [-2], [0], [3], [1e4]], np.float32)
    expected = x * np.array([[0], [1 / (1 + np.e**2)], [0.5], [1 / (1 + np.e**-3)], [1]])
    assert error(backend_for().sigmoid_gate(x, gate), expected) < 1e-6


def test_experts_take_the_activation_that_they_are_given(backend_for):
    ops, x, activation = backend_for(), normal(3, HIDDEN), Activation(1.702, 0, 1, 0.5)
    layer = Layer(nested, routing=Routing(1))
    gate_up, down = (ops.load_linear(each.groups[0]) for each in (layer.gate_up, layer.down))
    experts = layer.load(ops)._replace(activation=activation)
    found = ops.mix_experts(x, np.zeros((3, EXPERTS), np.float32), experts)
    assert np.array_equal(found, ops.linear(ops.gated(ops.linear(x, gate_up), activation), down))


@pytest.mark.parametrize("renormalize", [True, False])
def test_logits_that_are_no_numbers_spoil_their_own_token_alone(backend_for, renormalize):
    ops, x, logits = backend_for(), normal(12, HIDDEN), normal(12, EXPERTS)
    experts = Layer(nested, routing=Routing(2, renormalize)).load(ops)
    clean = ops.mix_experts(x, logits, experts)
    logits[range(EXPERTS), range(EXPERTS)] = np.nan
    logits[5], logits[6], logits[7, 3], x[8, 0] = np.nan, -np.inf, np.inf, np.nan
    found = ops.mix_experts(x, logits, experts)
    assert np.isnan(found[:9]).all()
    assert np.array_equal(found[9:], clean[9:])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda experts: {"routing": Routing(EXPERTS + 1)}, "that many experts"),
        (lambda experts: {"routing": Routing(0)}, "that many experts"),
        (lambda experts: {"down": experts.gate_up}, "do not fit each other"),
        (lambda experts: {"outliers": experts.gate_up}, "come together"),
    ],
)
def test_parts_that_do_not_fit_are_refused(backend_for, change, complaint):
    ops = backend_for()
    experts = Layer(dense).load(ops)
    with pytest.raises(ValueError, match=complaint):
        ops.mix_experts(normal(2, HIDDEN), normal(2, EXPERTS), experts._replace(**change(experts)))


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_grouped_product_gives_each_group_its_own_columns(backend_for, precision):
    ops, x = backend_for(precision, threads=3), normal(9, 3 * HIDDEN)
    weights = Grouped([act_order, dense], (INNER, HIDDEN), biased=True, groups=3)
    each = zip(np.split(x, 3, axis=1), weights.groups, weights.biases, strict=True)
    expected = [ops.linear(part, ops.load_linear(group, bias)) for part, group, bias in each]
    assert np.array_equal(ops.grouped_linear(x, weights.load(ops)), np.hstack(expected))
