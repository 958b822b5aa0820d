"""GGUF's block types whose weights are looked up, 4 or 8 at a time, in a fixed grid.

IQ1_S, IQ1_M             d * (2 * scale + 1) * (grid[index] + delta)     where delta is 1/8 or -1/8
IQ2_XXS, IQ2_XS, IQ2_S   d * (2 * scale + 1) * grid[index] * sign / 8
IQ3_XXS                  d * (2 * scale + 1) * grid[index] * sign / 4
IQ3_S                    d * (2 * scale + 1) * grid[index] * sign
Q1_0                     d or -d, by one bit: a byte is an index of its own eight bits

A block has one float16 d, and a scale for every 16 or 32 weights. The XXS and XS types store seven
signs of eight; the last makes the number of minuses even. Delta's bit counts as the index's top
bit here, in a grid of twice the size.
"""

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from halfbyte.quant.factors import finite
from halfbyte.quant.packing import BlockBits, steps
from halfbyte.quant.planned import Shape
from halfbyte.quant.stored import StoredTensor
from halfbyte.quant.weight import Array, Codebook, Factor, QuantizedWeight

_SLAB_BLOCKS = 1 << 12


def _read(bits: BlockBits, blocks: NDArray[np.uint16]) -> Array:
    """Returns [numbers, blocks], given [blocks, words]. No number may straddle two words."""
    word, shift = np.divmod(bits.starts, 16)
    return np.asarray(blocks.T[word] >> shift.astype(np.uint16)[:, None] & (1 << bits.width) - 1)


def _at(width: int, byte: int, bit: int, *loops: tuple[int, int]) -> BlockBits:
    """Returns numbers that start here, and repeat in nested loops of (count, stride in bits)."""
    starts = reduce(np.add.outer, [steps(count, stride) for count, stride in loops])
    return BlockBits(width, 8 * byte + bit + starts.reshape(-1))


def _run(width: int, byte: int, count: int) -> BlockBits:
    """Returns numbers that follow one another without gaps."""
    return _at(width, byte, 0, (count, width))


_FIRST_16_BITS = _run(16, 0, 1)


def _signed(*magnitudes: float, unit: float = 1) -> NDArray[np.float32]:
    """Returns the table of codes whose low bits choose a magnitude, and whose bit 3 negates it."""
    half = np.resize(np.array(magnitudes, np.float32), 8) * np.float32(unit)
    return np.concatenate([half, -half])


@cache
def _grids() -> dict[str, str]:
    return tomllib.loads(files(__package__).joinpath("ggml_grids.toml").read_text("ascii"))


def _grid(name: str, bits: int) -> NDArray[np.uint8]:
    """Returns a grid as [entries, weights], where each weight is a number of `bits`."""
    words = np.frombuffer(bytes.fromhex(_grids()[name]), ">u2")
    return np.array(words[:, None] >> steps(16 // bits, bits) & (1 << bits) - 1, np.uint8)


def _iq1_grid() -> NDArray[np.uint8]:
    return np.concatenate([grid := _grid("iq1", 2), grid | 8])


def _bits_of_bytes() -> NDArray[np.uint8]:
    return np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")


@dataclass(frozen=True)
class CodebookType:
    """Where a block has each of its parts, and what they stand for."""

    block_bytes: int
    grid: Callable[[], NDArray[np.uint8]]
    table: NDArray[np.float32]
    index: Sequence[BlockBits]  # its lowest bits first
    scales: BlockBits | None = None
    signs: BlockBits | None = None
    even_signs: bool = False
    shared_top_bit: bool = False
    d: BlockBits = _FIRST_16_BITS  # or its pieces, the lowest first
    weights: int = 256

    bits = 4

    @property
    def group(self) -> int:
        return self.weights // len(self.scales.starts) if self.scales else self.weights

    @cached_property
    def codebook(self) -> Codebook:
        return Codebook(self.grid(), self.even_signs, self.shared_top_bit)

    def nbytes(self, shape: Shape) -> int:
        """Returns what a matrix takes once loaded, when each scale has four bits."""
        spare_bits = 0
        if self.scales and not self.shared_top_bit:
            spare_bits = (4 - self.scales.width) * len(self.scales.starts)
        return shape[0] * shape[1] // self.weights * (self.block_bytes + spare_bits // 8)

    def load(self, tensor: StoredTensor) -> QuantizedWeight:
        raw = tensor.read()
        d, scales = self._factors(raw.reshape(-1, self.block_bytes).view(np.uint16))
        return QuantizedWeight(
            tuple(part.field(raw, self.block_bytes) for part in self.index),
            Factor(finite(d.reshape(len(raw), -1), tensor), self.weights),
            subscale=Factor(scales.reshape(len(raw), -1), self.group) if self.scales else None,
            table=self.table,
            codebook=self.codebook,
            signs=self.signs.field(raw, self.block_bytes) if self.signs else None,
        )

    def _factors(self, blocks: NDArray[np.uint16]) -> tuple[Array, Array]:
        """Returns each block's d and its values of 2 * scale + 1, reading a slab at a time."""
        d = np.empty(len(blocks), np.uint16)
        scales = np.empty((len(blocks), len(self.scales.starts) if self.scales else 0), np.uint8)
        places = steps(len(self.d.starts), self.d.width).astype(np.uint16)[:, None]
        for start in range(0, len(blocks), _SLAB_BLOCKS):
            slab = slice(start, start + _SLAB_BLOCKS)
            d[slab] = np.bitwise_or.reduce(_read(self.d, blocks[slab]) << places)
            if self.scales:
                scales[slab] = (2 * _read(self.scales, blocks[slab]) + 1).T
        return d.view(np.float16), scales


_TERNARY = np.resize(np.array([-1, 0, 1], np.float32), 8)
_IQ1_LEVELS = np.concatenate([_TERNARY + np.float32(0.125), _TERNARY - np.float32(0.125)])
_IQ2_LEVELS = _signed(8, 25, 43, unit=1 / 8)

CODEBOOK_TYPES = {
    "IQ1_S": CodebookType(
        50,
        _iq1_grid,
        _IQ1_LEVELS,
        index=[
            _run(8, 2, 32),
            *(_at(1, 34, bit, (8, 16), (4, 3)) for bit in range(3)),
            _at(1, 34, 15, (8, 16), (4, 0)),
        ],
        scales=_at(3, 34, 12, (8, 16)),
        shared_top_bit=True,
    ),
    "IQ1_M": CodebookType(
        56,
        _iq1_grid,
        _IQ1_LEVELS,
        index=[_run(8, 0, 32), _run(4, 32, 32)],
        scales=_at(3, 48, 0, (4, 16), (4, 3)),
        d=_at(4, 48, 12, (4, 16)),
    ),
    "IQ2_XXS": CodebookType(
        66,
        partial(_grid, "iq2_xxs", 2),
        _IQ2_LEVELS,
        index=[_at(8, 2, 0, (8, 64), (4, 8))],
        scales=_at(4, 6, 28, (8, 64)),
        signs=_at(1, 6, 0, (8, 64), (4, 7), (8, 1)),
        even_signs=True,
    ),
    "IQ2_XS": CodebookType(
        74,
        partial(_grid, "iq2_xs", 2),
        _IQ2_LEVELS,
        index=[_at(8, 2, 0, (32, 16)), _at(1, 3, 0, (32, 16))],
        scales=_run(4, 66, 16),
        signs=_at(1, 3, 1, (32, 16), (8, 1)),
        even_signs=True,
    ),
    "IQ2_S": CodebookType(
        82,
        partial(_grid, "iq2_s", 2),
        _IQ2_LEVELS,
        index=[_run(8, 2, 32), _run(2, 66, 32)],
        scales=_run(4, 74, 16),
        signs=_run(1, 34, 256),
    ),
    "IQ3_XXS": CodebookType(
        98,
        partial(_grid, "iq3_xxs", 4),
        _signed(4, 12, 20, 28, 36, 44, 52, 62, unit=1 / 4),
        index=[_run(8, 2, 64)],
        scales=_at(4, 66, 28, (8, 32)),
        signs=_at(1, 66, 0, (8, 32), (4, 7), (8, 1)),
        even_signs=True,
    ),
    "IQ3_S": CodebookType(
        110,
        partial(_grid, "iq3_s", 4),
        _signed(*range(1, 16, 2)),
        index=[_run(8, 2, 64), _run(1, 66, 64)],
        scales=_run(4, 106, 8),
        signs=_run(1, 74, 256),
    ),
    "Q1_0": CodebookType(18, _bits_of_bytes, _signed(-1, 1), index=[_run(8, 2, 16)], weights=128),
}
