"""Quantizing on load."""

import ml_dtypes
import numpy as np
import pytest

from halfbyte import CheckpointError
from halfbyte.backends.cpu.packing import pack
from halfbyte.native import open_device
from halfbyte.quant.methods import METHODS
from halfbyte.quant.on_load import NF4, quantize, quantized_bytes
from halfbyte.quant.weight import DenseWeight


def normal(rows, columns):
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32)


def test_the_search_beats_rounding_between_the_extremes(backend_for):
    groups = normal(500, 32)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / 15
    rounded = np.round((groups - low) / step) * step + low
    searched = backend_for().quantize(DenseWeight(groups), "int4").dequantize()
    assert np.square(searched - groups).sum() < 0.9 * np.square(rounded - groups).sum()


def test_nf4_takes_the_nearest_level_of_the_peak(backend_for):
    groups = normal(50, 64)
    peak = np.abs(groups).max(1, keepdims=True)
    nearest = np.abs((groups / peak)[..., None] - NF4).argmin(-1)
    found = backend_for().quantize(DenseWeight(groups), "nf4").dequantize()
    assert np.array_equal(found, NF4[nearest] * peak)


@pytest.mark.parametrize(("method", "bound"), [("int4", 0.08), ("nf4", 0.1), ("int8", 0.007)])
@pytest.mark.parametrize("size", [1e-9, 0.02, 1e7])
def test_any_shape_and_magnitude_is_approximated(backend_for, method, bound, size):
    values = (normal(37, 203) * size).astype(ml_dtypes.bfloat16)
    values[3], values[4] = 0, size
    weight = DenseWeight(values)
    found = backend_for(threads=2).quantize(weight, method).dequantize()
    assert np.linalg.norm(found - weight.dequantize()) < bound * np.linalg.norm(weight.dequantize())
    assert not found[3].any()


@pytest.mark.parametrize("method", METHODS)
def test_the_planned_size_is_the_packed_size(method):
    device, weight = open_device(1), DenseWeight(normal(64, 1024))
    packed = pack(device, quantize(weight, method, device))
    assert packed.nbytes == pytest.approx(quantized_bytes(weight.shape, method), rel=0.01)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused(backend_for, method, value):
    values = normal(5, 70)
    values[4, 69] = value
    with pytest.raises(CheckpointError, match="NaN or infinity"):
        backend_for().quantize(DenseWeight(values), method)
