"""Puts weights in a card's layout. A file's bytes go over as they are, and are sorted there."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import gcd
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.layout import (
    ALIGNMENT,
    PLANE_WIDTHS,
    TILE_COLUMNS,
    FactorSlot,
    Format,
    Levels,
    PackedLinear,
    PackedMatrix,
    aligned,
    column_order,
)
from halfbyte.errors import CheckpointError
from halfbyte.quant.weight import Array, BitField, DenseWeight, Factor, QuantizedWeight, Weight

SLAB_WEIGHTS = 1 << 23
"""Weights that are repacked at a time. Each needs about 16 bytes meanwhile."""

_SMALLEST_GROUP = 8
_FLOAT8_TABLES: dict[Levels, Array] = {
    name: np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype(np.float32)
    for name in ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
}


def load_linear(
    segments: Sequence[Weight], bias: NDArray[np.float32] | None, card: Card
) -> PackedLinear:
    """Packs segments for the card. Like neighbours become one matrix, and take one launch."""
    weights = [
        weight if isinstance(weight, DenseWeight) else weight.with_whole_groups(_SMALLEST_GROUP)
        for weight in segments
    ]
    matrices = []
    for kind, alike in groupby(weights, lambda weight: _kind(weight, card)):
        parts: list[Any] = list(alike)
        if isinstance(kind, _Quantized):
            matrices.append(_pack_quantized(parts, kind.format, card))
        else:
            matrices.append(_pack_dense(parts, kind, card.device))
    on_card = None if bias is None else _upload(bias, card.device)
    return PackedLinear(segments[0].shape[1], card.dtype, tuple(matrices), on_card)


@dataclass(frozen=True)
class _Quantized:
    """All that segments must share to be one matrix."""

    format: Format
    table: bytes | None
    input_index: bytes | None


def _kind(weight: Weight, card: Card) -> _Quantized | torch.dtype:
    if isinstance(weight, DenseWeight):
        return _torch_type(weight.values) if card.dtype == torch.float32 else card.dtype
    table, index = (None if x is None else x.tobytes() for x in (weight.table, weight.input_index))
    return _Quantized(_format(weight, card), table, index)


def _format(weight: QuantizedWeight, card: Card) -> Format:
    factors, common_zero = weight.factors, 0
    if weight.zero and weight.zero.values.shape[1] == 1:
        first = float(weight.zero.values[0, 0])
        if first in range(1 << weight.bits) and (weight.zero.values == first).all():
            common_zero = int(first)
            del factors["zero"]

    def count(factor: Factor) -> int:
        whole_row = factor.span >= weight.stored_columns
        return 1 if whole_row else TILE_COLUMNS // gcd(factor.span, TILE_COLUMNS)

    # Sizes are powers of two, so with the largest first, no slot straddles a word.
    slots: dict[str, Any] = {}
    end = 0
    for name, factor in sorted(factors.items(), key=lambda f: -count(f[1]) * f[1].values.itemsize):
        slots[name] = FactorSlot(
            factor.values.dtype.name, 8 * factor.values.itemsize, count(factor), end
        )
        end += slots[name].bits * slots[name].count
    return Format(
        *PLANE_WIDTHS[weight.bits],
        run=2 if card.wgmma else 4,
        levels=_levels(weight.table),
        record_words=aligned(end, 32) // 32,
        common_zero=common_zero,
        table_words=_table_words(weight.table, card.dtype),
        **slots,
    )


def _levels(table: Array | None) -> Levels:
    if table is None:
        return "uniform"
    same = (name for name, known in _FLOAT8_TABLES.items() if np.array_equal(table, known, True))
    return next(same, "table")


def _pack_dense(
    parts: Sequence[DenseWeight], dtype: torch.dtype, device: torch.device
) -> PackedMatrix:
    outputs, columns = sum(part.shape[0] for part in parts), parts[0].shape[1]
    values = torch.zeros((outputs, aligned(columns)), dtype=dtype, device=device)
    for part, target in zip(parts, torch.split(values, [p.shape[0] for p in parts]), strict=True):
        for rows in _slabs(*part.shape):
            target[rows, :columns] = _upload(part.values[rows], device)
    return PackedMatrix(outputs, columns, None, values, _arrivals(outputs, device))


def _pack_quantized(parts: Sequence[QuantizedWeight], form: Format, card: Card) -> PackedMatrix:
    first, outputs = parts[0], sum(part.shape[0] for part in parts)
    tiles, height = -(-first.stored_columns // TILE_COLUMNS), aligned(outputs)

    def words(*shape: int) -> torch.Tensor:
        return torch.zeros((tiles, *shape), dtype=torch.int32, device=card.device)

    planes = [words(height, 4 * width) for width in (form.low_width, form.high_width) if width]
    records, start = words(form.record_words, height), 0
    for part in parts:
        rows = slice(start, start + part.shape[0])
        _write_codes(part, form.run, [plane[:, rows] for plane in planes])
        _write_records(part, form, records[:, :, rows])
        start = rows.stop
    return PackedMatrix(
        outputs,
        first.stored_columns,
        form,
        planes[0],
        _arrivals(outputs, card.device),
        high=planes[1] if form.high_width else None,
        records=records,
        table=None if first.table is None else _upload(first.table, card.device),
        input_index=None if first.input_index is None else _upload(first.input_index, card.device),
    )


def _write_codes(weight: QuantizedWeight, run: int, planes: Sequence[torch.Tensor]) -> None:
    tiles, height, _ = planes[0].shape
    device, columns = planes[0].device, weight.stored_columns
    sources = {id(field.data): field.data for field in weight.fields}
    files = {key: _upload(data, device) for key, data in sources.items()}
    fields = [_CardField(f, files[id(f.data)], tiles * TILE_COLUMNS) for f in weight.fields]
    bad_codes = [] if weight.table is None else np.flatnonzero(~np.isfinite(weight.table)).tolist()
    damaged = torch.zeros((), dtype=torch.bool, device=device)
    for rows in _slabs(height, columns):
        codes = fields[-1].unpack(rows)
        for field in reversed(fields[:-1]):
            codes = codes << field.width | field.unpack(rows)
        for code in bad_codes:
            damaged |= (codes == code).any()
        codes = codes.view(-1, tiles, TILE_COLUMNS)
        for plane in planes:
            width = plane.shape[2] // 4
            plane[:, rows] = _plane_words(codes, width, run).transpose(0, 1)
            codes = codes >> width
    if bad_codes and damaged:
        raise CheckpointError(
            f"A matrix of {height} x {weight.shape[1]} float8 weights holds NaN, so the checkpoint "
            "is damaged; download or quantize it again."
        )


class _CardField:
    """A `BitField` on the card. Columns past its last one repeat that."""

    def __init__(self, field: BitField, data: torch.Tensor, columns: int) -> None:
        column_bits = np.pad(field.column_bits, (0, columns - len(field.column_bits)), "edge")
        address = np.int32 if 8 * len(field.data) < 2**31 else np.int64
        self.width, self._flip, self._data = field.width, field.flip, data
        self._row_bits = _upload(field.row_bits.astype(address), data.device)
        self._column_bits = _upload(column_bits.astype(address), data.device)

    def unpack(self, rows: slice) -> torch.Tensor:
        address = self._row_bits[rows, None] + self._column_bits
        shifts = address.to(torch.uint8) & 7
        address >>= 3
        found = self._data.index_select(0, address.view(-1)).view_as(address)
        return found >> shifts & (1 << self.width) - 1 ^ self._flip


def _plane_words(codes: torch.Tensor, width: int, run: int) -> torch.Tensor:
    """The low `width` bits of uint8 [..., 128] -> int32 [..., 4 * width]."""
    ordered = codes[..., column_order(width, run, codes.device)] & (1 << width) - 1
    packed, *others = torch.unflatten(ordered, -1, (-1, 8 // width)).unbind(-1)
    for place, other in enumerate(others, 1):
        packed = packed | other << place * width
    return packed.contiguous().view(torch.int32)


def _write_records(weight: QuantizedWeight, form: Format, records: torch.Tensor) -> None:
    tiles, words, height = records.shape
    staged = torch.zeros((height, tiles, 4 * words), dtype=torch.uint8, device=records.device)
    for name, factor in weight.factors.items():
        if slot := getattr(form, name):
            first_columns = np.arange(0, tiles * TILE_COLUMNS, TILE_COLUMNS // slot.count)
            entries = np.minimum(first_columns, weight.stored_columns - 1) // factor.span
            values = _upload(factor.values.view(f"i{slot.bits // 8}"), records.device)
            spread = values.index_select(1, _upload(entries, records.device))
            raw = spread.reshape(-1).view(torch.uint8).view(height, tiles, -1)
            staged[:, :, slot.first_bit // 8 :][:, :, : raw.shape[2]] = raw
    records.copy_(staged.view(torch.int32).permute(1, 2, 0))


def _table_words(table: Array | None, dtype: torch.dtype) -> tuple[int, ...]:
    if table is None or len(table) != 16 or dtype == torch.float32:
        return ()
    by_byte = torch.tensor(table).to(dtype).view(torch.uint8).view(16, 2).T
    return tuple(by_byte.reshape(-1).view(torch.int32).tolist())


def _arrivals(outputs: int, device: torch.device) -> torch.Tensor:
    """A counter for each tile of a split product, which has at most 4 to every 64 outputs."""
    return torch.zeros(aligned(outputs, 64) // ALIGNMENT, dtype=torch.int32, device=device)


def _slabs(rows: int, columns: int) -> Iterator[slice]:
    step = max(1, SLAB_WEIGHTS // columns)
    return (slice(start, start + step) for start in range(0, rows, step))


def _torch_type(values: Array) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, values.dtype.name)
    return dtype


def _upload(values: Array, device: torch.device) -> torch.Tensor:
    """Copies an array to the device. One that is stored transposed goes over as it lies."""
    if values.ndim == 2 and values.flags.f_contiguous and not values.flags.c_contiguous:
        return _upload(values.T, device).T
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    # PyTorch warns of arrays that are read-only, as a mapped file's are, though this only reads.
    address, _ = raw.__array_interface__["data"]
    source = np.ctypeslib.as_array((ctypes.c_uint8 * len(raw)).from_address(address))
    on_device = torch.from_numpy(source).to(device, copy=True)
    return on_device.view(_torch_type(values)).view(values.shape)
