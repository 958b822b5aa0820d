"""Rounds a matrix to weight[n, k] = scales[n, k // group size] * codes[n, k], codes from -8 to 7.

Given samples of the matrix's inputs, it minimizes the error of the outputs as GPTQ does
(Frantar et al., 2022): columns are rounded one by one, and later ones make up for earlier ones.
It takes the form of LDLQ (Chee et al., 2023), which gives the same codes and inverts no matrix.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import Floats
from halfbyte.quant.weight import Array

_LOWEST, _HIGHEST = -8, 7
# Codes to try for a group's largest weight. A scale may be negative, so that either sign gets -8.
_EXTREME_CODES = (*np.linspace(-9.5, -6.75, 12).tolist(), 6.75, 7.0, 7.25, 7.5, 8.0)
_SEARCHED_AT_ONCE = 1 << 16  # weights, which then stay in the processor's cache
_BLOCK = 128  # columns
_DAMPING, _OWN_DAMPING = 0.1, 0.02


class Rounded(NamedTuple):
    codes: NDArray[np.int8]  # [outputs, inputs]
    scales: Array  # [outputs, groups], in the checkpoint's type

    def dequantize(self) -> Floats:
        grouped = self.codes.reshape(*self.scales.shape, -1)
        return (grouped * self.scales.astype(np.float32)[..., None]).reshape(self.codes.shape)


def round_to_nearest(
    weight: Floats, group_size: int, dtype: np.dtype[Any], importance: Floats
) -> Rounded:
    """Uses no data but a guess at each input's mean square."""
    scales = _search_scales(weight, group_size, dtype, importance)
    ratios = weight.reshape(*scales.shape, -1) / scales.astype(np.float32)[..., None]
    return Rounded(_nearest(ratios).astype(np.int8).reshape(weight.shape), scales)


def round_by_gptq(weight: Floats, group_size: int, dtype: np.dtype[Any], x: Floats) -> Rounded:
    """Keeps the outputs for `x`, [tokens, inputs], as close as it can."""
    moments = x.T @ x
    squares = moments.diagonal().copy()
    if not squares.any():  # as for an expert that no token took
        return round_to_nearest(weight, group_size, dtype, np.ones_like(squares))
    # GPTQ damps by the mean, which a first token's few huge inputs can raise above all the rest.
    squares += _DAMPING * np.median(squares[squares > 0]) + _OWN_DAMPING * squares
    np.fill_diagonal(moments, squares)
    scales = _search_scales(weight, group_size, dtype, squares / squares.mean())

    # The largest inputs go first. Their groups stay as they are, so no order has to be stored.
    rising = np.argsort(squares, kind="stable")
    factor = np.linalg.cholesky(moments[np.ix_(rising, rising)])
    del moments
    feedback = np.ascontiguousarray((factor / factor.diagonal()).T[::-1, ::-1])
    order = rising[::-1]
    errors = weight.T[order]  # a column's weights, until it is rounded
    steps = np.ascontiguousarray(scales.T, np.float32)
    codes = np.empty(errors.shape, np.int8)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = errors[block] + feedback[block, :start] @ errors[:start]
        for k, target in enumerate(targets, start):
            step = steps[order[k] // group_size]
            target += feedback[k, start:k] @ errors[start:k]
            codes[order[k]] = nearest = _nearest(target / step)
            errors[k] -= nearest * step
    return Rounded(np.ascontiguousarray(codes.T), scales)


def _nearest(ratios: Floats) -> Floats:
    np.rint(ratios, out=ratios)
    return np.clip(ratios, _LOWEST, _HIGHEST, out=ratios)


def _search_scales(
    weight: Floats, group_size: int, dtype: np.dtype[Any], importance: Floats
) -> Array:
    """Returns each group's scale of least squared error, with its columns weighted. None is 0."""
    scales = np.empty((len(weight), weight.shape[1] // group_size), np.float32)
    rows = max(_SEARCHED_AT_ONCE // weight.shape[1], 1)
    # A group's own axis comes first, where sums over it are fast.
    shares = np.ascontiguousarray(importance.reshape(-1, group_size).T)[:, None]
    for start in range(0, len(weight), rows):
        part = weight[start : start + rows].reshape(-1, scales.shape[1], group_size)
        scales[start : start + rows] = _best_scales(part.transpose(2, 0, 1).copy(), shares)
    stored = scales.astype(dtype)
    stored[stored == 0] = 1
    return stored


def _best_scales(groups: Floats, shares: Floats) -> Floats:
    low, high = groups.min(axis=0), groups.max(axis=0)
    extreme = np.where(-low > high, low, high)
    units = groups / np.where(extreme, extreme, 1)
    best, best_gain = np.zeros_like(extreme), np.zeros_like(extreme)
    for code in _EXTREME_CODES:
        codes = _nearest(units * code)
        weighted = codes * shares
        product = np.einsum("kng,kng->ng", weighted, units)
        scale = product / np.einsum("kng,kng->ng", weighted, codes).clip(1e-30)
        better = (gain := scale * product) > best_gain
        best, best_gain = np.where(better, scale, best), np.maximum(gain, best_gain)
    scales: Floats = best * extreme
    return scales
