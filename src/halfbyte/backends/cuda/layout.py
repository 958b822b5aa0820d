"""How a weight matrix lies in a card's memory. One layout serves every scheme.

Stored columns are cut into tiles of 128, and rows come second, so that what a program reads in
one step of its loop is one contiguous piece.

planes   int32 [tiles, rows, 4 * width]   one or two, each with `width` bits of every code
records  int32 [tiles, words, rows]       a row's factors in the tile, each in its own type

Codes lie in the order that tensor cores want them, so that they go from a thread's load to its
operand with no exchange between threads. Four threads share a row, and take turns at `run`
consecutive columns. A thread's 32 codes fill `width` consecutive words, with neighbours 16 bits
apart: one shift and one mask then give a pair of 16-bit floats. `column_order` spells it out.

Factors share whole words because only loads of 4 bytes and up can be asynchronous.
"""

from dataclasses import dataclass
from typing import Literal

import torch

TILE_COLUMNS = 128
ALIGNMENT = 16
"""Of a quantized matrix's rows and a dense one's columns: what lets Triton widen its loads."""

PLANE_WIDTHS = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}

Levels = Literal["uniform", "table", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]


@dataclass(frozen=True)
class FactorSlot:
    """Where a factor is in a record: `count` values, which share out the tile's columns evenly."""

    kind: str  # the name of their type
    bits: int  # of one value
    count: int
    first_bit: int


@dataclass(frozen=True)
class Format:
    """What a kernel is compiled for. Matrices of one format can be multiplied in one launch."""

    low_width: int
    high_width: int  # 0 if there is one plane
    run: int
    levels: Levels
    record_words: int
    scale: FactorSlot
    subscale: FactorSlot | None = None
    zero: FactorSlot | None = None
    offset: FactorSlot | None = None
    suboffset: FactorSlot | None = None
    common_zero: int = 0  # where there is no slot for it
    table_words: tuple[int, ...] = ()  # 16 levels as 16-bit floats: low bytes, then high bytes

    @property
    def bits(self) -> int:
        return self.low_width + self.high_width

    @property
    def fits_16_bits(self) -> bool:
        """Whether codes and zeros, plus 128, are exact in bfloat16."""
        return self.bits < 8 and (self.zero is None or self.zero.kind == "uint8")

    @property
    def groups(self) -> int:
        """Equal runs of a tile's columns, each of which shares all its factors."""
        slots = self.scale, self.subscale, self.zero, self.offset, self.suboffset
        return max(slot.count for slot in slots if slot)


@dataclass(frozen=True)
class PackedMatrix:
    """One segment of a linear layer, or several alike."""

    outputs: int
    columns: int  # stored ones, without the last tile's padding
    format: Format | None  # None if dense
    low: torch.Tensor  # the first plane; or if dense, [outputs, aligned columns]
    arrivals: torch.Tensor  # int32 counters for split products, all zero between launches
    high: torch.Tensor | None = None
    records: torch.Tensor | None = None
    table: torch.Tensor | None = None  # float32
    input_index: torch.Tensor | None = None  # int32 [columns], as in `QuantizedWeight`

    @property
    def tiles(self) -> int:
        return -(-self.columns // TILE_COLUMNS)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, torch.Tensor))


@dataclass(frozen=True)
class PackedLinear:
    """Matrices that share their inputs, and whose outputs lie side by side."""

    inputs: int
    dtype: torch.dtype  # of activations
    matrices: tuple[PackedMatrix, ...]
    bias: torch.Tensor | None  # float32 [outputs]
    float32_outputs: bool = False  # or else they are rounded to the activations' type

    def new_outputs(self, x: torch.Tensor) -> torch.Tensor:
        """Returns unwritten memory for the product with `x`."""
        dtype = torch.float32 if self.float32_outputs else x.dtype
        return x.new_empty((x.shape[0], self.outputs), dtype=dtype)

    @property
    def outputs(self) -> int:
        return sum(matrix.outputs for matrix in self.matrices)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)


def aligned(count: int, multiple: int = ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


def column_order(width: int, run: int, device: torch.device) -> torch.Tensor:
    """The tile's column that each `width` bits of a plane's row belong to, lowest bits first."""
    by_thread = torch.arange(TILE_COLUMNS, device=device).view(-1, 4, run).transpose(0, 1)
    return by_thread.reshape(4 * width, -1, 2).transpose(1, 2).reshape(-1)
