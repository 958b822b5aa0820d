"""`gemm.py`'s operations in plain PyTorch: dequantize a slab of rows, and then multiply it."""

import torch

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.layout import (
    TILE_COLUMNS,
    FactorSlot,
    PackedLinear,
    PackedMatrix,
    column_order,
)
from halfbyte.quant.weight import PADDING

SLAB_WEIGHTS = 1 << 23
"""Weights that are dequantized at a time. Each needs about 16 bytes meanwhile."""


def linear(x: torch.Tensor, weights: PackedLinear, card: Card) -> torch.Tensor:
    """[tokens, inputs] -> [tokens, outputs]."""
    out, start = weights.new_outputs(x), 0
    work = torch.float32 if card.interpreted else out.dtype  # processors are slow in 16 bits
    x = x.to(work)
    for matrix in weights.matrices:
        stored = x
        if matrix.input_index is not None:
            stored = x[:, matrix.input_index].masked_fill_(matrix.input_index == PADDING, 0)
        step = max(1, SLAB_WEIGHTS // matrix.columns)
        for first in range(0, matrix.outputs, step):
            slab = _dequantize(matrix, slice(first, min(first + step, matrix.outputs))).to(work)
            own = slice(start, start + len(slab))
            bias = None if weights.bias is None else weights.bias[own].to(work)
            out[:, own] = torch.nn.functional.linear(stored, slab, bias)
            start = own.stop
    return out


def embed(table: PackedLinear, token_ids: torch.Tensor) -> torch.Tensor:
    """[tokens] -> [tokens, inputs]: rows of a one-segment matrix."""
    (matrix,) = table.matrices
    rows = _dequantize(matrix, token_ids)
    if matrix.input_index is not None:
        rows = rows[:, matrix.input_index.argsort()[-table.inputs :]]  # padding sorts first
    return rows.to(table.dtype).contiguous()


def _dequantize(matrix: PackedMatrix, rows: slice | torch.Tensor) -> torch.Tensor:
    """[rows, stored columns]."""
    form = matrix.format
    if form is None or matrix.records is None:
        return matrix.low[rows, : matrix.columns]
    codes = _codes(matrix.low[:, rows], form.run)
    if matrix.high is not None:
        codes |= _codes(matrix.high[:, rows], form.run) << form.low_width
    weights = codes.float() if matrix.table is None else matrix.table[codes.int()]

    records = matrix.records[:, :, rows].permute(2, 0, 1)
    record_bytes = records.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def factor(slot: FactorSlot | None, default: float = 1) -> torch.Tensor | float:
        if slot is None:
            return default
        raw = record_bytes[..., slot.first_bit // 8 :][..., : slot.count * slot.bits // 8]
        values = raw.view(getattr(torch, slot.kind)).float()
        return values.repeat_interleave(form.groups // slot.count, dim=-1)[..., None]

    weights = torch.unflatten(weights, -1, (form.groups, -1))
    weights -= factor(form.zero, form.common_zero)
    weights *= factor(form.scale) * factor(form.subscale)
    if form.offset:
        weights -= factor(form.offset) * factor(form.suboffset)
    return weights.flatten(1)[:, : matrix.columns]


def _codes(words: torch.Tensor, run: int) -> torch.Tensor:
    """A plane's int32 [tiles, rows, 4 * width] -> uint8 [rows, tiles, 128]."""
    width = 32 * words.shape[2] // TILE_COLUMNS
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=words.device)
    packed = words.view(torch.uint8).transpose(0, 1)
    fields = (packed[..., None] >> shifts & (1 << width) - 1).flatten(-2)
    return fields[..., column_order(width, run, words.device).argsort()]
