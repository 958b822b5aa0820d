"""The two forms of a weight matrix between its file and a back end: dense, or quantized.

Every quantization scheme is, without loss,

    w = (table[code] - zero) * (scale * subscale) - offset * suboffset

where all but `code` and `scale` is optional. A scheme does not unpack its codes; it says where
their bits lie in the mapped file. Reordering or slicing a matrix then moves no weights, and a
back end reads each code once, straight into its own layout.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Rows = slice | NDArray[np.integer[Any]]

PADDING = -1
"""In `input_index`: a stored column that multiplies no input."""

FACTOR_NAMES = ("scale", "subscale", "zero", "offset", "suboffset")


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
        """The field of a [rows, columns] array that holds one code a byte."""
        rows, columns = codes.shape
        row_bits = np.arange(rows, dtype=np.int64) * (8 * columns)
        column_bits = np.arange(columns, dtype=np.int64) * 8
        return cls(np.ascontiguousarray(codes).reshape(-1), row_bits, column_bits, width, flip)

    def unpack(self) -> NDArray[np.uint8]:
        address = self.row_bits[:, None] + self.column_bits
        shifted = self.data[address >> 3] >> (address & 7).astype(np.uint8)
        return np.asarray((shifted & ((1 << self.width) - 1)) ^ self.flip, np.uint8)


@dataclass(frozen=True)
class Factor:
    """One term of the formula: `values[r, c // span]` applies to stored column c of row r.

    `values` keeps the narrowest type that is exact, since back ends store it as it is: float32,
    float16, bfloat16, float8_e4m3fn, uint8 or int8. It may be any view, strided or broadcast.
    """

    values: Array  # [rows, ceil(columns / span)]
    span: int

    @classmethod
    def constant(cls, value: float, shape: tuple[int, int]) -> Self:
        """The same value all over a matrix of [rows, stored columns]."""
        return cls(np.broadcast_to(np.float32(value), (shape[0], 1)), shape[1])

    def expand(self, columns: int) -> NDArray[np.float32]:
        return self.values.astype(np.float32)[:, np.arange(columns) // self.span]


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

    def dequantize(self) -> NDArray[np.float32]:
        return self.values.astype(np.float32)


@dataclass(frozen=True)
class QuantizedWeight:
    """[outputs, inputs] as codes of 2, 3, 4, 5, 6 or 8 bits. The module docstring has the formula.

    Stored columns are ordered so that groups are consecutive. Where that is not the order of
    the inputs (act-order), stored column c multiplies input `input_index[c]`.
    """

    fields: tuple[BitField, ...]  # the code's lowest bits first
    scale: Factor
    subscale: Factor | None = None
    zero: Factor | None = None
    offset: Factor | None = None
    suboffset: Factor | None = None
    table: NDArray[np.float32] | None = None  # [16] for 4 bits, or [256] for 8
    input_index: NDArray[np.int32] | None = None  # each input once, and any number of PADDING

    @property
    def bits(self) -> int:
        return sum(field.width for field in self.fields)

    @property
    def stored_columns(self) -> int:
        return len(self.fields[0].column_bits)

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
        fields = tuple(replace(field, row_bits=field.row_bits[rows]) for field in self.fields)
        return self._with(fields, lambda factor: Factor(factor.values[rows], factor.span))

    def regroup(self, group_of_column: NDArray[np.integer[Any]], span: int) -> QuantizedWeight:
        """Sorts the stored columns by group and pads each group to a multiple of `span`.

        Entry g of every factor that has more than one entry a row belongs to group g, whatever
        that factor's span says. This is how an act-order index, even or not, becomes an order.
        """
        sizes = np.bincount(group_of_column)
        spans_of_group = -(-sizes // span)
        padding_before = (np.cumsum(spans_of_group) - spans_of_group) * span - (
            np.cumsum(sizes) - sizes
        )
        order = np.argsort(group_of_column, kind="stable")
        source = np.full(int(spans_of_group.sum()) * span, PADDING)
        source[np.arange(len(order)) + padding_before[group_of_column[order]]] = order
        group_of_span = np.repeat(np.arange(len(sizes)), spans_of_group)
        unmoved = np.array_equal(group_of_span, np.arange(len(group_of_span)))

        def move(factor: Factor) -> Factor:
            if factor.values.shape[1] == 1:
                return Factor(factor.values, len(source))
            entries = slice(len(group_of_span)) if unmoved else group_of_span
            return Factor(factor.values[:, entries], span)

        inputs = source if self.input_index is None else self.input_index[source]
        fields = tuple(replace(f, column_bits=f.column_bits[source]) for f in self.fields)
        input_index = np.where(source == PADDING, PADDING, inputs).astype(np.int32)
        return replace(self._with(fields, move), input_index=input_index)

    def codes(self) -> NDArray[np.uint8]:
        """[rows, stored columns], one code a byte."""
        codes = self.fields[-1].unpack()
        for field in reversed(self.fields[:-1]):
            codes = (codes << field.width | field.unpack()).astype(np.uint8)
        return codes

    def dequantize(self) -> NDArray[np.float32]:
        """The formula itself, as float32 [outputs, inputs]. Slow: a reference, not a kernel."""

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

    def _with(
        self, fields: tuple[BitField, ...], change: Callable[[Factor], Factor]
    ) -> QuantizedWeight:
        changed: dict[str, Any] = {name: change(f) for name, f in self.factors.items()}
        return replace(self, fields=fields, **changed)


Weight = DenseWeight | QuantizedWeight
