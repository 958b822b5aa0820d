"""Norms, activations and RoPE against NumPy, on widths that fill no whole vector."""

import math

import numpy as np

from halfbyte.backends.protocol import GELU, SILU, Heads


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rms_norm(x, weight):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-2) * weight


def test_add_rms_norm(backend_for):
    x, residual, weight = normal(3, 37), normal(3, 37, seed=1), normal(37, seed=2)
    for given, total in [(None, x), (residual.copy(), x + residual)]:
        normed, summed = backend_for().add_rms_norm(x.copy(), given, weight, 1e-2)
        np.testing.assert_allclose(normed, rms_norm(total, weight), rtol=1e-6)
        assert np.array_equal(summed, total)


def test_add_layer_norm(backend_for):
    x, residual, (weight, bias) = normal(3, 37) + 5, normal(3, 37, seed=1), normal(2, 37, seed=2)
    for given, total in [(None, x), (residual.copy(), x + residual)]:
        normed, summed = backend_for().add_layer_norm(x.copy(), given, weight, bias, 1e-2)
        expected = rms_norm(total - total.mean(1, np.float64, keepdims=True), weight) + bias
        np.testing.assert_allclose(normed, expected, atol=1e-5)
        assert np.array_equal(summed, total)


def test_a_norm_that_overflows_gives_nan_rather_than_zeros(backend_for):
    normed, _ = backend_for().add_rms_norm(normal(1, 37) * 1e30, None, normal(37), 1e-5)
    assert np.isnan(normed).all()


def test_swiglu(backend_for):
    gate, up = np.linspace(-200, 200, 3 * 1001, dtype=np.float32).reshape(3, -1), normal(3, 1001)
    expected = gate / (1 + np.exp(-gate.astype(np.float64))) * up
    found = backend_for().gated(np.hstack([gate, up]), SILU)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-30)


def test_gelu_alone_and_gated(backend_for):
    gate, up = np.linspace(-20, 20, 3 * 1001, dtype=np.float32).reshape(3, -1), normal(3, 1001)
    expected = gate * np.vectorize(math.erfc)(-gate.astype(np.float64) / math.sqrt(2)) / 2
    ops = backend_for()
    np.testing.assert_allclose(ops.gated(np.hstack([gate, up]), GELU), expected * up, 1e-6, 1e-6)
    np.testing.assert_allclose(ops.activate(gate, GELU), expected, 1e-6, 1e-6)


def test_head_norms_and_rope_leave_values_alone(backend_for):
    ops, heads = backend_for(), Heads(4, 2, 22)
    qkv, norms = normal(3, 8, 22), normal(2, 22, seed=1)
    positions, frequencies = np.int32([0, 7, 90_000]), np.abs(normal(11))
    normed = np.hstack([rms_norm(qkv[:, :4], norms[0]), rms_norm(qkv[:, 4:6], norms[1])])
    angles = (np.float32(positions)[:, None, None] * frequencies).astype(np.float64)
    turned = (normed[..., :11] + 1j * normed[..., 11:]) * 1.2 * np.exp(1j * angles)
    expected = np.hstack([np.dstack([turned.real, turned.imag]), qkv[:, 6:]])

    found = ops.norm_heads(qkv.reshape(3, -1).copy(), heads, *norms, 1e-2)
    found = ops.rope(found, heads, ops.rotation(frequencies, np.float32([1.2]), positions))
    np.testing.assert_allclose(found.reshape(qkv.shape), expected, atol=1e-5)
