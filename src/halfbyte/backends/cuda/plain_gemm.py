"""`gemm.py`'s operations in plain PyTorch: dequantize a slab of rows, and then multiply it."""

import torch

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.layout import (
    TILE_COLUMNS,
    FactorSlot,
    PackedLinear,
    PackedMatrix,
    column_order,
    sign_order,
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
    records = matrix.records[:, :, rows].permute(2, 0, 1)
    record_bytes = records.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def read(slot: FactorSlot) -> torch.Tensor:
        raw = record_bytes[..., slot.first_bit // 8 :][..., : slot.count * slot.bits // 8]
        return _fields(raw, slot.bits) if slot.bits < 8 else raw.view(getattr(torch, slot.kind))

    def factor(slot: FactorSlot | None, default: float = 1) -> torch.Tensor | float:
        if slot is None:
            return default
        values = 2.0 * read(slot) + 1 if slot.kind == "odd" else read(slot).float()
        return values.repeat_interleave(form.groups // slot.count, dim=-1)[..., None]

    words = matrix.low[:, rows].transpose(0, 1)
    if matrix.codebook is not None:
        index = words.view(torch.uint8).int()
        if form.index_high:
            index |= read(form.index_high).int() << 8
        words = matrix.codebook[index]
        if form.entry_columns == 4:
            words = (words[..., ::2] | words[..., 1::2] << 8).contiguous()
    width, device = words.shape[-1] // 4, words.device
    codes = _codes(words, column_order(width, form.run, device))
    if matrix.high is not None:
        high = matrix.high[:, rows].transpose(0, 1)
        if form.entry_columns:
            codes |= _codes(high, sign_order(device)) << 3
        else:
            codes |= _codes(high, column_order(form.high_width, form.run, device)) << width
    weights = codes.float() if matrix.table is None else matrix.table[codes.int()]
    weights = torch.unflatten(weights, -1, (form.groups, -1))
    weights -= factor(form.zero, form.common_zero)
    weights *= factor(form.scale) * factor(form.subscale)
    if form.offset:
        weights -= factor(form.offset) * factor(form.suboffset)
    return weights.flatten(1)[:, : matrix.columns]


def _codes(words: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """A plane's int32 [rows, tiles, 4 * width] -> uint8 [rows, tiles, 128]."""
    width = 32 * words.shape[2] // TILE_COLUMNS
    return _fields(words.view(torch.uint8), width)[..., order.argsort()]


def _fields(packed: torch.Tensor, width: int) -> torch.Tensor:
    """Unpacks bytes along the last dimension into values of `width` bits, lowest bits first."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=packed.device)
    return (packed[..., None] >> shifts & (1 << width) - 1).flatten(-2)
