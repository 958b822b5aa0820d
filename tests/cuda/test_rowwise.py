"""Norms, activations and RoPE, by Triton and by PyTorch, against their formulas in float64."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from halfbyte.backends.protocol import GELU, SILU, Activation, Heads
from tests.support.cuda import card_here
from tests.support.cuda_layers import ROUNDING, open_layers, relative_error, to_card

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN

HEADS = [Heads(9, 3, 80), Heads(2, 1, 6)]


@pytest.fixture(params=["triton-fast", "triton-exact", "plain-fast", "plain-exact"])
def layers(request):
    kind, precision = request.param.split("-")
    return open_layers(kind, card_here(precision))


def random(layers, *shape, dtype=None):
    """On the card, and the same in float64."""
    x = to_card(np.random.default_rng(shape).standard_normal(shape), layers.card, dtype)
    return x, x.double().cpu().numpy()


def assert_close(layers, found, expected):
    assert found.dtype == layers.card.dtype
    assert relative_error(found, expected) < ROUNDING[found.dtype]


def normalized(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


@pytest.mark.parametrize("hidden", [64, 5120])
def test_add_rms_norm(layers, hidden):
    x, x64 = random(layers, 3, hidden)
    weight, weight64 = random(layers, hidden, dtype=torch.float32)
    normed, stream = layers.add_rms_norm(x.clone(), None, weight, 0.1)
    assert_close(layers, normed, normalized(x64, 0.1) * weight64)

    normed, stream = layers.add_rms_norm(x.flip(0), stream, weight, 0.1)
    assert_close(layers, normed, normalized(x64 + x64[::-1], 0.1) * weight64)
    assert relative_error(stream, x64 + x64[::-1]) < ROUNDING[torch.float32]


def test_the_residual_stream_may_pass_float16s_range(layers):
    x, weight = to_card([[6e4, -3e4]], layers.card), torch.ones(2, device=layers.card.device)
    stream = None
    for _ in range(3):
        normed, stream = layers.add_rms_norm(x.clone(), stream, weight, 1e-5)
    assert_close(layers, normed, normalized(x.double().cpu().numpy(), 0))


def test_sigmoid_gate(layers):
    (x, x64), (gate, gate64) = random(layers, 3, 200), random(layers, 3, 1, dtype=torch.float32)
    assert_close(layers, layers.sigmoid_gate(x, gate), x64 / (1 + np.exp(-gate64)))


def test_overflow_is_never_flushed(layers):
    def spoiled(x):
        return (~x.isfinite().all(1)).tolist()

    x = to_card([[np.inf, 1], [-np.inf, 1], [np.nan, 1], [1, 1]], layers.card)
    ones, first_three = torch.ones(2, device=x.device), [True, True, True, False]
    assert spoiled(layers.add_rms_norm(x.clone(), None, ones, 1e-5)[0]) == first_three
    for activate in (
        partial(layers.activate, activation=GELU),
        *(partial(layers.gated, activation=a) for a in (SILU, GELU)),
    ):
        assert spoiled(activate(x.clone())) == spoiled(activate(x.flip(1))) == first_three
    squares_overflow = to_card([[1e30, 1]], layers.card, torch.float32)
    assert spoiled(layers.add_rms_norm(x[3:], squares_overflow, ones, 1e-5)[0]) == [True]


def test_activations(layers):
    x, _ = random(layers, 2, 2 * 1100)
    x[0, :2] = to_card([-200, 200], layers.card)
    x64 = x.double().cpu().numpy()
    gate, up = np.split(x64, 2, axis=1)
    assert_close(layers, layers.gated(x, SILU), gate / (1 + np.exp(-gate)) * up)
    assert_close(layers, layers.gated(x, GELU), gelu(gate) * up)
    assert_close(layers, layers.activate(x, GELU), gelu(x64))
    gate, up = np.minimum(gate, 0.7), np.clip(up, -0.7, 0.7)
    expected = gate * (1 + np.tanh((1.7 * gate + 0.1 * gate**3) / 2)) / 2 * (up + 1)
    assert_close(layers, layers.gated(x, Activation(1.7, 0.1, 1.0, 0.7)), expected)


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_norm_heads(layers, heads):
    qkv, expected = random(layers, 3, heads.query + 2 * heads.kv, heads.dim)
    weights, weights64 = random(layers, 2, heads.dim, dtype=torch.float32)
    q, k, _ = np.split(expected, [heads.query, heads.query + heads.kv], axis=1)
    q[:], k[:] = normalized(q, 0.1) * weights64[0], normalized(k, 0.1) * weights64[1]
    found = layers.norm_heads(qkv.flatten(1), heads, weights[0], weights[1].clone(), 0.1)
    assert_close(layers, found, expected.reshape(3, -1))


@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("two_axes", [False, True])
def test_rope(layers, heads, two_axes):
    half = heads.dim // 2
    qkv, expected = random(layers, 3, heads.query + 2 * heads.kv, heads.dim)
    frequencies = np.float32(1e4 ** -np.linspace(0, 1, half))
    positions = np.int32([0, 17, 92_499])
    if two_axes:
        positions = positions[:, None] + np.int32([0, 1])
        frequencies = frequencies * (np.arange(half) % 2 == [[0], [1]])
    angles = np.float64(np.float32(positions).reshape(3, -1) @ np.atleast_2d(frequencies))
    x, y = np.split(expected[:, : heads.query + heads.kv], 2, axis=2)
    turned = (x + 1j * y) * 1.25 * np.exp(1j * angles)[:, None]
    x[:], y[:] = turned.real, turned.imag

    frequencies, positions = (torch.from_numpy(x).to(qkv.device) for x in (frequencies, positions))
    found = layers.rope(qkv.flatten(1), heads, layers.rotation(frequencies, 1.25, positions))
    assert_close(layers, found, expected.reshape(3, -1))
