"""Finds the channels that a norm makes far larger than the rest, and sets their weights apart.

Inputs that are rounded to 8 bits share a scale, which one such channel would use up. Its weights
tend to be as much smaller than theirs, and quantizing on load would round them to noise. So these
few columns are multiplied in floating point, as in LLM.int8() (Dettmers et al., 2022). They are
chosen from the weights alone, so a token's bits still do not depend on its batch.

The mirror image, a tiny input with large weights, does the same harm and is treated alike.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from halfbyte.backends.protocol import Backend, Floats, Ints
from halfbyte.checkpoint.plan import Vector
from halfbyte.models.layers import TableUpdate
from halfbyte.quant.weight import DenseWeight, Factor, Weight

_RATIO = 4
"""To the upper quartile. Below it, a block's other inputs lose less than a bit."""
_MEDIAN_RATIO = 16
"""For when so many channels are large that the quartile is one of them, and for tiny ones."""
_COLUMN_RATIO = 8
_SAMPLED_ROWS, _ORDINARY_COLUMNS = 256, 8


def large_inputs(norms: Iterable[Vector]) -> Ints:
    found = []
    for norm in norms:
        gains = np.abs(norm.load())
        median, quartile = np.sort(gains)[[len(gains) // 2, 3 * len(gains) // 4]]
        if quartile:
            limit = min(_RATIO * quartile, _MEDIAN_RATIO * median or np.inf)
            found += np.flatnonzero(gains > limit).tolist()
    return np.unique(np.array(found, np.int32))


def tiny_inputs(norm: Vector) -> tuple[Ints, Ints]:
    """Returns the channels that a norm makes far smaller than most, and a few ordinary ones."""
    gains = np.abs(norm.load())
    ordinary = np.argsort(gains, kind="stable")[len(gains) // 2 :][:_ORDINARY_COLUMNS]
    tiny = np.flatnonzero(_MEDIAN_RATIO * gains < gains[ordinary[0]])
    return tiny.astype(np.int32), ordinary.astype(np.int32)


def large_columns(norms: Iterable[Vector], weights: Sequence[Weight]) -> Ints:
    """Returns the tiny inputs whose weights make up for it. Most tiny inputs are merely unused."""
    found = []
    for norm in norms:
        tiny, ordinary = tiny_inputs(norm)
        for weight in weights if len(tiny) else ():
            sample = weight.take_rows(slice(0, _SAMPLED_ROWS))
            usual, sizes = (np.abs(columns_of(sample, each)).mean(0) for each in (ordinary, tiny))
            found += tiny[sizes > _COLUMN_RATIO * np.median(usual)].tolist()
    return np.unique(np.array(found, np.int32))


def without_columns(weight: Weight, channels: Ints) -> Weight:
    """Zeroes these columns of a dense weight, so that they use up no group's range."""
    if not (len(channels) and isinstance(weight, DenseWeight)):
        return weight
    values = weight.values.copy()
    values[:, channels] = 0
    return DenseWeight(values)


def columns_of(weight: Weight, channels: Ints) -> Floats:
    """Returns these inputs' weights, [outputs, channels], and decodes no others."""
    if isinstance(weight, DenseWeight) or weight.codebook:
        return weight.take_inputs(channels).dequantize()
    order = weight.input_index
    stored = channels if order is None else np.nonzero(channels[:, None] == order)[1]
    fields = tuple(replace(field, column_bits=field.column_bits[stored]) for field in weight.fields)
    factors: dict[str, Any] = {
        name: Factor(factor.values[:, stored // factor.span], 1)
        for name, factor in weight.factors.items()
    }
    return replace(weight, fields=fields, input_index=None, **factors).dequantize()


def table_correction(ops: Backend, channels: Ints, errors: Floats, width: int) -> TableUpdate:
    """Returns the update that adds `errors`, [vocab, channels], to an embedding's rows."""
    places = (np.arange(width)[:, None] == channels).astype(np.float32)
    return TableUpdate(
        ops.load_linear([DenseWeight(errors)]), ops.load_linear([DenseWeight(places)])
    )
