"""Puts weights in a card's layout. A file's bytes go over as they are, and are sorted there.

Small matrices, such as experts, go a batch at a time, since launches would take most of the time.
"""

import ctypes
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.formats import format_of
from halfbyte.backends.cuda.layout import (
    TILE_COLUMNS,
    FactorSlot,
    Format,
    PackedGroups,
    PackedLinear,
    PackedMatrix,
    Stack,
    aligned,
    column_order,
    sign_order,
)
from halfbyte.errors import CheckpointError
from halfbyte.quant.weight import (
    PADDING,
    Array,
    BitField,
    Codebook,
    DenseWeight,
    QuantizedWeight,
    Weight,
)

SLAB_WEIGHTS = 1 << 23
"""Weights that are repacked at a time. Each needs about 16 bytes meanwhile."""

_SMALLEST_GROUP = 8
_COUNTERS = 5  # the most tiles that a split product has for each group and 64 outputs


class _Quantized(NamedTuple):
    """All that quantized matrices must share to be read by one launch."""

    format: Format
    table: bytes | None
    codebook: Codebook | None


_Kind = _Quantized | torch.dtype


def load_linear(
    segments: Sequence[Weight], bias: NDArray[np.float32] | None, card: Card
) -> PackedLinear:
    """Packs segments for the card. Like neighbours become one matrix, and take one launch."""
    return load_grouped([segments], None if bias is None else bias[None], card).linear(0)


def load_grouped(
    groups: Sequence[Sequence[Weight]], biases: NDArray[np.float32] | None, card: Card
) -> PackedGroups:
    """Packs each group's segments, and stacks the groups' like matrices."""
    alike: dict[tuple[int, tuple[int, ...], _Kind], dict[int, list[Weight]]] = defaultdict(dict)
    for group, segments in enumerate(groups):
        inputs, outputs = segments[0].shape[1], 0
        for kind, parts in _like_neighbours(segments, card):
            heights = tuple(part.shape[0] for part in parts)
            alike[outputs, heights, kind][group] = parts
            outputs += sum(heights)

    stacks = []
    for (first_output, heights, kind), by_group in sorted(
        alike.items(), key=lambda item: item[0][0]
    ):
        matrices: list[Any] = list(by_group.values())
        counters = len(groups) * -(-sum(heights) // 64) * _COUNTERS
        arrivals = torch.zeros(counters, dtype=torch.int32, device=card.device)
        if isinstance(kind, _Quantized):
            packed = _pack_quantized(matrices, kind.format, arrivals)
        else:
            packed = _pack_dense(matrices, kind, arrivals)
        places = np.full(len(groups), -1, np.int32)
        places[list(by_group)] = range(len(by_group))
        on_card = _upload(places, card.device) if len(by_group) < len(groups) else None
        stacks.append(Stack(packed, first_output, tuple(by_group), on_card))
    on_card = None if biases is None else _upload(biases, card.device).contiguous()
    return PackedGroups(len(groups), inputs, outputs, card.dtype, tuple(stacks), on_card)


def _like_neighbours(
    segments: Sequence[Weight], card: Card
) -> Iterator[tuple[_Kind, list[Weight]]]:
    """Yields the runs of segments that have one kind and one order of the inputs."""

    def kind_and_order(weight: Weight) -> tuple[_Kind, bytes | None]:
        if isinstance(weight, DenseWeight):
            return _torch_type(weight.values) if card.dtype == torch.float32 else card.dtype, None
        arrays = weight.table, weight.input_index
        table, order = (None if x is None else x.tobytes() for x in arrays)
        return _Quantized(format_of(weight, card), table, weight.codebook), order

    weights = (
        weight if isinstance(weight, DenseWeight) else weight.with_whole_groups(_SMALLEST_GROUP)
        for weight in segments
    )
    return ((kind, list(parts)) for (kind, _), parts in groupby(weights, kind_and_order))


def _pack_dense(
    matrices: Sequence[Sequence[DenseWeight]], dtype: torch.dtype, arrivals: torch.Tensor
) -> PackedMatrix:
    heights, columns = [part.shape[0] for part in matrices[0]], matrices[0][0].shape[1]
    count, outputs, device = len(matrices), sum(heights), arrivals.device
    values = torch.zeros((count, outputs, aligned(columns)), dtype=dtype, device=device)
    for parts, matrix in zip(matrices, values, strict=True):
        for part, target in zip(parts, torch.split(matrix, heights), strict=True):
            for rows in _slabs(*part.shape):
                target[rows, :columns] = _upload(part.values[rows], device)
    return PackedMatrix(outputs, columns, None, values, arrivals)


def _pack_quantized(
    matrices: Sequence[Sequence[QuantizedWeight]], form: Format, arrivals: torch.Tensor
) -> PackedMatrix:
    first, outputs = matrices[0][0], sum(part.shape[0] for part in matrices[0])
    columns = max(parts[0].stored_columns for parts in matrices)
    tiles, height, device = -(-columns // TILE_COLUMNS), aligned(outputs), arrivals.device

    def words(*shape: int) -> torch.Tensor:
        return torch.zeros((len(matrices), tiles, *shape), dtype=torch.int32, device=device)

    planes = [words(height, 4 * width) for width in (form.low_width, form.high_width) if width]
    records, start = words(form.record_words, height), 0
    for segment in zip(*matrices, strict=True):
        rows = slice(start, start + segment[0].shape[0])
        for places in _batches(segment):
            batch = segment[places]
            staged = _staged_records(batch, form, tiles, device)
            targets = [plane[places, :, rows].transpose(1, 2) for plane in planes]
            if not _write_codes(batch, form, targets, staged):
                shape = " x ".join(map(str, batch[0].shape))
                among = " among this layer's experts" * (len(matrices) > 1)
                raise CheckpointError(
                    f"A matrix of {shape} float8 weights holds NaN{among}, so the "
                    "checkpoint is damaged; download or quantize it again."
                )
            records[places, :, :, rows] = staged.view(torch.int32).permute(0, 2, 3, 1)
        start = rows.stop
    orders = _input_orders([parts[0] for parts in matrices], columns)
    return PackedMatrix(
        outputs,
        columns,
        form,
        planes[0],
        arrivals,
        high=planes[1] if form.high_width else None,
        records=records,
        table=None if first.table is None else _upload(first.table, device),
        input_index=None if orders is None else _upload(orders, device),
        codebook=_upload(_entry_words(first.codebook), device) if first.codebook else None,
    )


def _batches(weights: Sequence[QuantizedWeight]) -> Iterator[slice]:
    """Cuts matrices into runs that are stored alike, and that fit in a slab if they are several."""

    def storage(weight: QuantizedWeight) -> Hashable:
        fields = ((field.width, field.flip) for field in weight.fields)
        return weight.stored_columns, *fields, *(f.span for f in weight.factors.values())

    most, end = max(1, SLAB_WEIGHTS // (weights[0].shape[0] * weights[0].stored_columns)), 0
    for _, run in groupby(weights, storage):
        start, end = end, end + len(list(run))
        yield from (slice(first, min(first + most, end)) for first in range(start, end, most))


def _input_orders(weights: Sequence[QuantizedWeight], columns: int) -> Array | None:
    """Returns every matrix's `input_index`, padded to one length, if any has one."""
    if all(weight.input_index is None for weight in weights):
        return None
    orders = np.full((len(weights), columns), PADDING, np.int32)
    for order, weight in zip(orders, weights, strict=True):
        own = np.arange(weight.shape[1]) if weight.input_index is None else weight.input_index
        order[: len(own)] = own
    return orders


def _entry_words(codebook: Codebook) -> Array:
    """Returns each entry's codes in a word, with neighbours 16 bits apart."""
    pair, half = np.divmod(np.arange(codebook.width), 2)
    words: Array = (codebook.entries << 4 * pair + 16 * half).sum(axis=1).astype(np.int32)
    return words


def _staged_records(
    batch: Sequence[QuantizedWeight], form: Format, tiles: int, device: torch.device
) -> torch.Tensor:
    """Returns the factors in their slots: uint8 [matrices, rows, tiles, a record's bytes]."""
    shape = len(batch), batch[0].shape[0], tiles
    staged = torch.zeros((*shape, 4 * form.record_words), dtype=torch.uint8, device=device)
    for name, factor in batch[0].factors.items():
        if slot := getattr(form, name):
            first_columns = np.arange(0, tiles * TILE_COLUMNS, TILE_COLUMNS // slot.count)
            entries = np.minimum(first_columns, batch[0].stored_columns - 1) // factor.span
            values = _joined([getattr(weight, name).values for weight in batch])
            on_card = _upload(values.view(f"i{values.itemsize}"), device)
            spread = on_card.index_select(1, _upload(entries, device))
            raw = spread.reshape(-1).view(torch.uint8).view(*shape, -1)
            _fill_slot(staged, slot, _packed(raw >> 1, slot.bits) if slot.kind == "odd" else raw)
    return staged


def _fill_slot(staged: torch.Tensor, slot: FactorSlot, raw: torch.Tensor) -> None:
    staged[..., slot.first_bit // 8 :][..., : raw.shape[-1]] = raw


def _write_codes(
    batch: Sequence[QuantizedWeight],
    form: Format,
    planes: Sequence[torch.Tensor],
    staged: torch.Tensor,
) -> bool:
    """Fills the planes, [matrices, rows, tiles, words], and a codebook's part of the records.

    Returns whether every code stands for a finite number.
    """
    first, device = batch[0], staged.device
    count, height, tiles, _ = staged.shape
    fields = _upload_fields(batch, tiles, device)
    signs = fields.pop() if first.signs else None
    bad_codes = [] if first.table is None else np.flatnonzero(~np.isfinite(first.table)).tolist()
    damaged = torch.zeros((), dtype=torch.bool, device=device)
    for rows in _slabs(height, count * first.stored_columns):
        if first.codebook:
            planes[0][:, rows] = fields[0].unpack(rows).view(torch.int32)
            if form.index_high:
                high = _packed(_unpack(fields[1:], rows), form.index_high.bits)
                _fill_slot(staged[:, rows], form.index_high, high)
            if signs:
                planes[1][:, rows] = _sign_words(signs.unpack(rows), first.codebook)
            continue
        codes = _unpack(fields, rows)
        for code in bad_codes:
            damaged |= (codes == code).any()
        for plane in planes:
            width = plane.shape[-1] // 4
            ordered = codes[..., column_order(width, form.run, device)] & (1 << width) - 1
            plane[:, rows] = _packed(ordered, width).view(torch.int32)
            codes = codes >> width
    return not (bad_codes and damaged)


def _sign_words(signs: torch.Tensor, codebook: Codebook) -> torch.Tensor:
    if codebook.even_signs:
        by_eight = torch.unflatten(signs, -1, (-1, 8))
        by_eight[..., -1] = by_eight[..., :-1].sum(-1, dtype=torch.uint8) & 1
    return _packed(signs[..., sign_order(signs.device)], 1).view(torch.int32)


def _packed(values: torch.Tensor, width: int) -> torch.Tensor:
    """Packs uint8 values of `width` bits along the last dimension, lowest bits first."""
    packed, *others = torch.unflatten(values, -1, (-1, 8 // width)).unbind(-1)
    for place, other in enumerate(others, 1):
        packed = packed | other << place * width
    return packed.contiguous()


class _CardField(NamedTuple):
    """The same `BitField` of several matrices, on the card."""

    data: torch.Tensor
    row_bits: torch.Tensor  # [matrices, rows, 1, 1]
    column_bits: torch.Tensor  # [matrices, 1, tiles, a tile's columns]
    width: int
    flip: int

    def unpack(self, rows: slice) -> torch.Tensor:
        address = self.row_bits[:, rows] + self.column_bits
        shifts = address.to(torch.uint8) & 7
        address >>= 3
        found = self.data.index_select(0, address.view(-1)).view_as(address)
        return found >> shifts & (1 << self.width) - 1 ^ self.flip


def _unpack(fields: Sequence[_CardField], rows: slice) -> torch.Tensor:
    codes = fields[-1].unpack(rows)
    for field in reversed(fields[:-1]):
        codes = codes << field.width | field.unpack(rows)
    return codes


def _upload_fields(
    batch: Sequence[QuantizedWeight], tiles: int, device: torch.device
) -> list[_CardField]:
    """Uploads the fields, with the signs last. Columns past the last one repeat that."""
    by_matrix = [[*w.fields, w.signs] if w.signs else w.fields for w in batch]
    data, starts = _used_bytes(by_matrix)
    on_card, address = _upload(data, device), np.int32 if 8 * len(data) < 2**31 else np.int64
    uploaded = []
    for index, fields in enumerate(zip(*by_matrix, strict=True)):
        first, rows = fields[0], np.stack([field.row_bits for field in fields])
        stored = len(first.column_bits)
        wanted = np.arange(tiles * TILE_COLUMNS * stored // batch[0].stored_columns)
        columns = np.stack([field.column_bits for field in fields])[:, wanted.clip(max=stored - 1)]
        lowest = columns.min(axis=1, keepdims=True)  # so that both terms are small
        rows += lowest + starts[:, index, None]
        row_bits = _upload(rows.astype(address)[..., None, None], device)
        by_tile = (columns - lowest).astype(address).reshape(len(batch), 1, tiles, -1)
        column_bits = _upload(by_tile, device)
        uploaded.append(_CardField(on_card, row_bits, column_bits, first.width, first.flip))
    return uploaded


def _used_bytes(by_matrix: Sequence[Sequence[BitField]]) -> tuple[Array, Array]:
    """Joins the bytes that the fields read, which may be one expert's of a tensor that has all.

    Also returns the bit at which each field's data would start in them: [matrices, fields].
    """
    pieces, starts, end = [], np.empty((len(by_matrix), len(by_matrix[0])), np.int64), 0
    for fields, own in zip(by_matrix, starts, strict=True):
        by_source = defaultdict(list)
        for index, field in enumerate(fields):
            by_source[_address(field.data), len(field.data)].append(index)
        for indices in by_source.values():
            readers = [fields[index] for index in indices]
            first = min(int(f.row_bits.min() + f.column_bits.min()) for f in readers) // 8
            last = max(int(f.row_bits.max() + f.column_bits.max()) for f in readers) // 8
            pieces.append(readers[0].data[first : last + 1])
            own[indices], end = 8 * (end - first), end + len(pieces[-1])
    return _joined(pieces), starts


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _slabs(rows: int, columns: int) -> Iterator[slice]:
    step = max(1, SLAB_WEIGHTS // columns)
    return (slice(start, start + step) for start in range(0, rows, step))


def _torch_type(values: Array) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, values.dtype.name)
    return dtype


def _address(values: Array) -> int:
    return int(values.__array_interface__["data"][0])


def _upload(values: Array, device: torch.device) -> torch.Tensor:
    """Copies an array to the device. One that is stored transposed goes over as it lies."""
    if values.ndim == 2 and values.flags.f_contiguous and not values.flags.c_contiguous:
        return _upload(values.T, device).T
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    # PyTorch warns of arrays that are read-only, as a mapped file's are, though this only reads.
    source = np.ctypeslib.as_array((ctypes.c_uint8 * len(raw)).from_address(_address(raw)))
    on_device = torch.from_numpy(source).to(device, copy=True)
    return on_device.view(_torch_type(values)).view(values.shape)
