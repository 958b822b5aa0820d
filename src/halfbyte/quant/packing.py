"""Integers packed end to end into bytes, lowest bits first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd

import numpy as np
from numpy.typing import NDArray

from halfbyte.quant.weight import Array, BitField

CODE_BITS = (2, 3, 4, 5, 6, 8)

Offsets = NDArray[np.int64]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def steps(count: int, stride: int = 1) -> Offsets:
    return np.arange(count, dtype=np.int64) * stride


def as_bytes(array: Array) -> NDArray[np.uint8]:
    """Returns an array's bytes in one dimension: a view, unless it was saved with strides."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def stream_fields(
    packed: Array,
    row_bits: Offsets,
    columns: int,
    bits: int,
    locate: Callable[[Offsets], Offsets] = lambda position: position,
) -> tuple[BitField, ...]:
    """Returns the fields of rows whose codes form a stream of bits, which `locate` may scatter."""
    data, width = as_bytes(packed), gcd(bits, 8)
    return tuple(
        BitField(data, row_bits, locate(steps(columns, bits) + low), width)
        for low in range(0, bits, width)
    )


def row_fields(packed: Array, columns: int, bits: int) -> tuple[BitField, ...]:
    """Returns the fields of [rows, words] in which each row holds its own codes."""
    rows, words = packed.shape
    return stream_fields(packed, steps(rows, 8 * words * packed.itemsize), columns, bits)


@dataclass(frozen=True, eq=False)
class BlockBits:
    """Numbers of `width` bits in every block of a row, and the bit at which each one starts."""

    width: int
    starts: Offsets
    flip: int = 0

    def field(self, raw: Array, block_bytes: int) -> BitField:
        """Returns where they lie in a tensor of [rows, bytes in a row]."""
        row_bits, column_bits = _block_offsets(self, *raw.shape, block_bytes)
        return BitField(as_bytes(raw), row_bits, column_bits, self.width, self.flip)


@lru_cache(maxsize=16)  # a layer's experts are all alike
def _block_offsets(
    bits: BlockBits, rows: int, row_bytes: int, block_bytes: int
) -> tuple[Offsets, Offsets]:
    block_starts = steps(row_bytes // block_bytes, 8 * block_bytes)
    return steps(rows, 8 * row_bytes), (block_starts[:, None] + bits.starts).reshape(-1)


def signed_byte_field(codes: Array) -> BitField:
    """Returns the field of int8 [rows, columns], read as each value plus 128."""
    return BitField.from_codes(codes.view(np.uint8), 8, flip=0x80)


def unpack_rows(
    packed: Array, count: int, bits: int, slots: Sequence[int] = range(8)
) -> NDArray[np.uint8]:
    """[rows, words] -> [rows, count], for zero points. Of each 8, value i is at `slots[i]`."""
    rows, octets = len(packed), ceil_div(count, 8)
    data = as_bytes(packed).reshape(rows, -1)[:, : octets * bits]
    if short := octets * bits - data.shape[1]:
        data = np.pad(data, ((0, 0), (0, short)))
    data = data.reshape(-1, bits)
    values = np.empty((len(data), 8), np.uint8)
    for index, slot in enumerate(slots):
        byte, shift = divmod(slot * bits, 8)
        value = data[:, byte] >> shift
        if shift + bits > 8:
            value |= data[:, byte + 1] << (8 - shift)
        np.bitwise_and(value, (1 << bits) - 1, out=values[:, index])
    return values.reshape(rows, -1)[:, :count]
