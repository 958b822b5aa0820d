"""Chooses the `Format` in which a quantized matrix lies on a card."""

from math import gcd
from typing import Any

import ml_dtypes
import numpy as np
import torch

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.layout import (
    CODEBOOK_RUN,
    PLANE_WIDTHS,
    TILE_COLUMNS,
    FactorSlot,
    Format,
    Levels,
    aligned,
)
from halfbyte.quant.weight import Array, QuantizedWeight

_FLOAT8_TABLES: dict[Levels, Array] = {
    name: np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype(np.float32)
    for name in ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
}


def format_of(weight: QuantizedWeight, card: Card) -> Format:
    factors, common_zero = weight.factors, 0
    if weight.zero and weight.zero.values.shape[1] == 1:
        first = float(weight.zero.values[0, 0])
        if first in range(1 << weight.bits) and (weight.zero.values == first).all():
            common_zero = int(first)
            del factors["zero"]

    wanted: dict[str, tuple[str, int, int]] = {}  # each slot's kind, bits and count
    for name, factor in factors.items():
        whole_row = factor.span >= weight.stored_columns
        count = 1 if whole_row else TILE_COLUMNS // gcd(factor.span, TILE_COLUMNS)
        wanted[name] = factor.values.dtype.name, 8 * factor.values.itemsize, count
    entry_columns = weight.codebook.width if weight.codebook else 0
    if entry_columns:
        widths, run = (8 // entry_columns, int(weight.signs is not None)), CODEBOOK_RUN
        if weight.subscale:
            wanted["subscale"] = "odd", 4, max(wanted["subscale"][2], 2)  # whole bytes
        if weight.bits > 8:
            wanted["index_high"] = "bits", weight.bits - 8, TILE_COLUMNS // entry_columns
    else:
        widths, run = PLANE_WIDTHS[weight.bits], 2 if card.wgmma else 4

    # Sizes are powers of two, so with the largest first, no slot straddles a word.
    slots: dict[str, Any] = {}
    end = 0
    for name, (kind, bits, count) in sorted(wanted.items(), key=lambda s: -s[1][1] * s[1][2]):
        slots[name] = FactorSlot(kind, bits, count, end)
        end += bits * count
    return Format(
        *widths,
        run=run,
        levels=_levels(weight.table),
        record_words=aligned(end, 32) // 32,
        common_zero=common_zero,
        table_words=_table_words(weight.table, card.dtype),
        entry_columns=entry_columns,
        **slots,
    )


def _levels(table: Array | None) -> Levels:
    if table is None:
        return "uniform"
    same = (name for name, known in _FLOAT8_TABLES.items() if np.array_equal(table, known, True))
    return next(same, "table")


def _table_words(table: Array | None, dtype: torch.dtype) -> tuple[int, ...]:
    if table is None or len(table) != 16 or dtype == torch.float32:
        return ()
    by_byte = torch.tensor(table).to(dtype).view(torch.uint8).view(16, 2).T
    return tuple(by_byte.reshape(-1).view(torch.int32).tolist())
