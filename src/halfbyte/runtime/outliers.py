"""Finds the channels that a norm makes far larger than the rest, and sets their weights apart.

Inputs that are rounded to 8 bits share a scale, which one such channel would use up. Its weights
tend to be as much smaller than theirs, and quantizing on load would round them to noise. So these
few columns are multiplied in floating point, as in LLM.int8() (Dettmers et al., 2022). They are
chosen from the weights alone, so a token's bits still do not depend on its batch.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from halfbyte.backends.protocol import Backend, Floats, Ints
from halfbyte.checkpoint.plan import Vector
from halfbyte.models.layers import LowRank, Outliers
from halfbyte.quant.weight import DenseWeight, Factor, Weight

_RATIO = 4
"""To the upper quartile. Below it, a block's other inputs lose less than a bit."""


def outlier_channels(norms: Iterable[Vector]) -> Ints:
    found = [np.zeros(0, np.intp)]
    for norm in norms:
        gains = np.abs(norm.load())
        if typical := np.sort(gains)[3 * len(gains) // 4]:
            found.append(np.flatnonzero(gains > _RATIO * typical))
    return np.array(sorted(set(np.concatenate(found))), np.int32)


def columns_of(weight: Weight, channels: Ints) -> Floats:
    """Returns these inputs' weights, [outputs, channels], and decodes no others."""
    if isinstance(weight, DenseWeight):
        return weight.take_inputs(channels).dequantize()
    order = weight.input_index
    stored = channels if order is None else np.nonzero(channels[:, None] == order)[1]
    fields = tuple(replace(field, column_bits=field.column_bits[stored]) for field in weight.fields)
    factors: dict[str, Any] = {
        name: Factor(factor.values[:, stored // factor.span], 1)
        for name, factor in weight.factors.items()
    }
    return replace(weight, fields=fields, input_index=None, **factors).dequantize()


def load_outliers(ops: Backend, channels: Ints, columns: Floats) -> Outliers:
    return Outliers(ops.load_indices(channels), ops.load_linear([DenseWeight(columns)]))


def table_correction(ops: Backend, channels: Ints, errors: Floats, width: int) -> LowRank:
    """Returns the update that adds `errors`, [vocab, channels], to an embedding's rows."""
    places = (np.arange(width)[:, None] == channels).astype(np.float32)
    return LowRank(ops.load_linear([DenseWeight(errors)]), ops.load_linear([DenseWeight(places)]))
