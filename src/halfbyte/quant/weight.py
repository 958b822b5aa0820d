"""The two forms of a weight matrix between its file and a back end: dense, or quantized.

Every quantization scheme is, without loss,

    w = (table[code] - zero) * (scale * subscale) - offset * suboffset

where all but `code` and `scale` is optional. A scheme does not unpack its codes; it says where
their bits lie in the mapped file. Reordering or slicing a matrix then moves no weights, and a
back end reads each code once, straight into its own layout.

With a codebook, the file holds an index for each few columns, and perhaps a sign for each one:

    code = codebook[index][column] | sign << 3

Back ends keep those, and look the codes up as they multiply.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Integers = NDArray[np.integer[Any]]
Rows = slice | Integers

PADDING = -1
"""In `input_index`: a stored column that multiplies no input."""

FACTOR_NAMES = ("scale", "subscale", "zero", "offset", "suboffset")

CODEBOOK_RUN = 8
"""Stored columns of a matrix with a codebook stay together in runs of this many."""

_WORD_BITS = 32
_SHORT_SPANS = (128, 64, 32, 16)  # what every back end multiplies without padding it further


@dataclass(frozen=True)
class BitField:
    """`width` bits of every code: code [r, c] has them at bit `row_bits[r] + column_bits[c]`.

    Bit 0 is the lowest bit of `data[0]`. Offsets are not negative, and a field never crosses a
    byte boundary; codes that do, such as GPTQ's of 3 bits, are several fields.
    """

    data: NDArray[np.uint8]  # one dimension, contiguous
    row_bits: NDArray[np.int64]
    column_bits: NDArray[np.int64]
    width: int
    flip: int = 0  # XORed into the field: 0x80 turns int8 into its value plus 128

    @classmethod
    def from_codes(cls, codes: NDArray[np.uint8], width: int, flip: int = 0) -> Self:
        """Returns the field of a [rows, columns] array that holds one code a byte."""
        rows, columns = codes.shape
        row_bits = np.arange(rows, dtype=np.int64) * (8 * columns)
        column_bits = np.arange(columns, dtype=np.int64) * 8
        return cls(np.ascontiguousarray(codes).reshape(-1), row_bits, column_bits, width, flip)

    def take_rows(self, rows: Rows) -> BitField:
        """Returns these rows as a view, but copies shuffled rows out of GPTQ's kind of layout.

        There a row has one word in each line of the data, and would cost a cache miss for each.
        """
        count, taken = len(self.row_bits), self.row_bits[rows]
        line, within = np.divmod(self.column_bits, count * _WORD_BITS)
        if (
            (np.diff(taken) > 0).all()
            or not np.array_equal(self.row_bits, np.arange(count) * _WORD_BITS)
            or within.max() >= _WORD_BITS
            or 8 * len(self.data) % (count * _WORD_BITS)
        ):
            return replace(self, row_bits=taken)
        words = self.data.view(np.uint32).reshape(-1, count).take(taken // _WORD_BITS, axis=1)
        return replace(
            self,
            data=words.reshape(-1).view(np.uint8),
            row_bits=np.arange(len(taken), dtype=np.int64) * _WORD_BITS,
            column_bits=line * (len(taken) * _WORD_BITS) + within,
        )

    def take_columns(self, columns: Integers) -> BitField:
        return replace(self, column_bits=self.column_bits[columns])

    def unpack(self) -> NDArray[np.uint8]:
        address = self.row_bits[:, None] + self.column_bits
        shifted = self.data[address >> 3] >> (address & 7).astype(np.uint8)
        return np.asarray((shifted & ((1 << self.width) - 1)) ^ self.flip, np.uint8)


@dataclass(frozen=True)
class Factor:
    """One term of the formula: `values[r, c // span]` applies to stored column c of row r.

    `values` keeps the narrowest type that is exact, since back ends store it as it is: float32,
    float16, bfloat16, float8_e4m3fn, float8_e8m0fnu, uint8 or int8. It may be any view, strided
    or broadcast.
    """

    values: Array  # [rows, ceil(columns / span)]
    span: int

    @classmethod
    def constant(cls, value: float, shape: tuple[int, int]) -> Self:
        """Returns the same value all over a matrix of [rows, stored columns]."""
        return cls(np.broadcast_to(np.float32(value), (shape[0], 1)), shape[1])

    def expand(self, columns: int) -> NDArray[np.float32]:
        return self.values.astype(np.float32)[:, np.arange(columns) // self.span]

    def for_runs(self, firsts: Integers, span: int, columns: int) -> Factor:
        """For `columns` new ones, whose run i of `span` had the value of old column `firsts[i]`."""
        entries = firsts // self.span
        while span < columns and np.array_equal(entries[:-1:2], entries[1::2]):
            entries, span = entries[::2], 2 * span
        taken = slice(entries[0], entries[-1] + 1) if (np.diff(entries) == 1).all() else entries
        return Factor(self.values[:, taken], min(span, columns))


@dataclass(frozen=True, eq=False)
class Codebook:
    """The runs of 4-bit codes that an index chooses from. Matrices of one format share one."""

    entries: NDArray[np.uint8]  # [2 ** bits of an index, 4 or 8 columns]
    even_signs: bool = False  # each eighth sign is not stored, but is the XOR of the seven before
    shared_top_bit: bool = False  # a group's indices have the same one, and subscales are below 16

    @property
    def width(self) -> int:
        """How many columns one index stands for."""
        return int(self.entries.shape[1])

    def codes(self, indices: Integers, signs: BitField | None) -> NDArray[np.uint8]:
        """Returns [rows, stored columns] of codes, one a byte."""
        codes = self.entries[indices].reshape(len(indices), -1, CODEBOOK_RUN)
        if signs:
            negative = signs.unpack().reshape(codes.shape)
            if self.even_signs:
                negative[..., -1] = np.bitwise_xor.reduce(negative[..., :-1], axis=-1)
            codes |= negative << 3
        return codes.reshape(len(indices), -1)


@dataclass(frozen=True)
class DenseWeight:
    """[outputs, inputs] in float32, float16 or bfloat16."""

    values: Array

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.values.shape
        return rows, columns

    def take_rows(self, rows: Rows) -> DenseWeight:
        return DenseWeight(self.values[rows])

    def take_inputs(self, inputs: Rows) -> DenseWeight:
        return DenseWeight(self.values[:, inputs])

    def dequantize(self) -> NDArray[np.float32]:
        return self.values.astype(np.float32)


@dataclass(frozen=True)
class QuantizedWeight:
    """[outputs, inputs] as codes of 2, 3, 4, 5, 6 or 8 bits. The module docstring has the formula.

    Stored columns are ordered so that groups are consecutive. Where that is not the order of
    the inputs (act-order), stored column c multiplies input `input_index[c]`.

    With a codebook, `fields` hold indices of 8, 9, 10 or 12 bits, one for each `codebook.width`
    stored columns. There is a table, and no factor but the scale and perhaps a subscale. That is
    an odd uint8 below 32, so back ends keep it in four bits.
    """

    fields: tuple[BitField, ...]  # the code's lowest bits first
    scale: Factor
    subscale: Factor | None = None
    zero: Factor | None = None
    offset: Factor | None = None
    suboffset: Factor | None = None
    table: NDArray[np.float32] | None = None  # [16] for 4 bits, or [256] for 8
    input_index: NDArray[np.int32] | None = None  # each input once, and any number of PADDING
    codebook: Codebook | None = None
    signs: BitField | None = None  # with a codebook: one bit for each stored column

    @property
    def bits(self) -> int:
        """The width of a code, or of a codebook's index."""
        return sum(field.width for field in self.fields)

    @property
    def stored_columns(self) -> int:
        return len(self.fields[0].column_bits) * self._field_width

    @property
    def shape(self) -> tuple[int, int]:
        padding = 0 if self.input_index is None else int((self.input_index == PADDING).sum())
        return len(self.fields[0].row_bits), self.stored_columns - padding

    @property
    def factors(self) -> dict[str, Factor]:
        """The factors that are present, by name."""
        return {name: factor for name in FACTOR_NAMES if (factor := getattr(self, name))}

    @property
    def group_size(self) -> int:
        """How many consecutive stored columns share all their factors."""
        spans = [f.span for f in self.factors.values() if f.span < self.stored_columns]
        return gcd(*spans) or self.stored_columns

    def take_rows(self, rows: Rows) -> QuantizedWeight:
        fields = tuple(field.take_rows(rows) for field in self.fields)
        taken = replace(self, fields=fields, signs=self.signs and self.signs.take_rows(rows))
        return taken._with(lambda factor: Factor(factor.values[rows], factor.span))

    def take_inputs(self, inputs: Rows) -> QuantizedWeight:
        """Returns the matrix whose input j is this one's `inputs[j]`. None may be named twice.

        Stored columns keep their order. A group that loses some is padded, so any choice is
        exact; whole groups in their stored order need neither padding nor an index.
        """
        chosen = np.arange(self.shape[1])[inputs]
        renumbered = np.full(self.shape[1] + 1, PADDING, np.int32)  # the last is PADDING's own
        renumbered[chosen] = np.arange(len(chosen))
        input_of = renumbered[:-1] if self.input_index is None else renumbered[self.input_index]
        run = CODEBOOK_RUN if self.codebook else 1
        kept = np.flatnonzero((input_of != PADDING).reshape(-1, run).any(axis=1).repeat(run))
        sizes = np.bincount(kept // self.group_size)
        span = self._cheapest_span(sizes[sizes > 0])
        places = _padded_places(kept // self.group_size, span)

        source = np.full(places[-1] + 1, kept[0])
        input_index = np.full(len(source), PADDING, np.int32)
        source[places], input_index[places] = kept, input_of[kept]
        taken = self._codes_at(source)._with(
            lambda factor: factor.for_runs(source[::span], span, len(source))
        )
        in_order = np.array_equal(input_index, np.arange(len(source)))
        return replace(taken, input_index=None if in_order else input_index)

    def with_whole_groups(self, multiple: int) -> QuantizedWeight:
        """Pads groups whose size is no multiple of a back end's smallest."""
        size, columns = self.group_size, self.stored_columns
        if size % multiple == 0 or size == columns:
            return self
        by_group: dict[str, Any] = {
            name: Factor(factor.values[:, np.arange(0, columns, size) // factor.span], size)
            for name, factor in self.factors.items()
            if factor.span < columns
        }
        padded_size = -(-size // multiple) * multiple
        return replace(self, **by_group).regroup(np.arange(columns) // size, padded_size)

    def regroup(self, group_of_column: Integers, span: int) -> QuantizedWeight:
        """Sorts the stored columns by group and pads each group to a multiple of `span`.

        Entry g of every factor that has more than one entry a row belongs to group g, whatever
        that factor's span says. This is how an act-order index, even or not, becomes an order.
        """
        spans_of_group = -(-np.bincount(group_of_column) // span)
        order = np.argsort(group_of_column, kind="stable")
        source = np.full(int(spans_of_group.sum()) * span, PADDING)
        source[_padded_places(group_of_column[order], span)] = order
        group_of_span = np.repeat(np.arange(len(spans_of_group)), spans_of_group)
        unmoved = np.array_equal(group_of_span, np.arange(len(group_of_span)))

        def move(factor: Factor) -> Factor:
            if factor.values.shape[1] == 1:
                return Factor(factor.values, len(source))
            entries = slice(len(group_of_span)) if unmoved else group_of_span
            return Factor(factor.values[:, entries], span)

        inputs = source if self.input_index is None else self.input_index[source]
        input_index = np.where(source == PADDING, PADDING, inputs).astype(np.int32)
        return replace(self._codes_at(source)._with(move), input_index=input_index)

    def codes(self) -> NDArray[np.uint8]:
        """[rows, stored columns], one code a byte."""
        if self.codebook:
            return self.codebook.codes(self.indices(), self.signs)
        return self._joined_fields(np.uint8)

    def indices(self) -> NDArray[np.uint16]:
        """Returns a codebook's indices, [rows, stored columns / its width]."""
        return self._joined_fields(np.uint16)

    def dequantize(self) -> NDArray[np.float32]:
        """Applies the formula, giving float32 [outputs, inputs]. It is a slow reference."""

        def term(factor: Factor | None, default: float) -> NDArray[np.float32] | np.float32:
            return factor.expand(self.stored_columns) if factor else np.float32(default)

        codes = self.codes()
        levels = codes.astype(np.float32) if self.table is None else self.table[codes]
        stored = (levels - term(self.zero, 0)) * (term(self.scale, 1) * term(self.subscale, 1))
        stored -= term(self.offset, 0) * term(self.suboffset, 1)
        if self.input_index is None:
            return stored
        used = np.flatnonzero(self.input_index != PADDING)
        return stored[:, used[np.argsort(self.input_index[used])]]

    @property
    def _field_width(self) -> int:
        """How many stored columns one column of `fields` stands for."""
        return self.codebook.width if self.codebook else 1

    def _joined_fields(self, dtype: type[np.integer[Any]]) -> Array:
        joined = self.fields[-1].unpack().astype(dtype, copy=False)
        for field in reversed(self.fields[:-1]):
            joined = joined << field.width | field.unpack()
        return joined

    def _codes_at(self, source: Integers) -> QuantizedWeight:
        """Returns a copy whose stored column c has the code of this one's `source[c]`."""
        columns = source[:: self._field_width] // self._field_width
        fields = tuple(field.take_columns(columns) for field in self.fields)
        return replace(self, fields=fields, signs=self.signs and self.signs.take_columns(source))

    def _cheapest_span(self, sizes: Integers) -> int:
        """Picks a span for groups of these sizes: a short one pads less, but repeats factors."""
        factor_bits = sum(
            8 * f.values.itemsize for f in self.factors.values() if f.span < self.stored_columns
        )

        def bits(span: int) -> int:
            runs = -(-sizes // span)
            columns = runs[:-1].sum() * span + sizes[-1]
            return int(columns * self.bits // self._field_width + runs.sum() * factor_bits)

        return min([self.group_size, *(s for s in _SHORT_SPANS if s < self.group_size)], key=bits)

    def _with(self, change: Callable[[Factor], Factor]) -> QuantizedWeight:
        changed: dict[str, Any] = {name: change(f) for name, f in self.factors.items()}
        return replace(self, **changed)


Weight = DenseWeight | QuantizedWeight


def _padded_places(groups: Integers, span: int) -> Integers:
    """Where columns go, given each one's group in rising order, if groups fill whole spans."""
    padding = -np.bincount(groups) % span
    places: Integers = np.arange(len(groups)) + (np.cumsum(padding) - padding)[groups]
    return places
