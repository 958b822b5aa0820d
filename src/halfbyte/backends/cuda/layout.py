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

With a codebook, the first plane has the low byte of each index, in the columns' order, and the
records have the other bits. The second plane has the signs, if there are any. Looking the indices
up gives the words of a 4-bit plane whose run is `CODEBOOK_RUN`.

Matrices that are multiplied in one grouped launch are stacked: each tensor gains a first dimension.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch

TILE_COLUMNS = 128
ALIGNMENT = 16
"""Of a quantized matrix's rows and a dense one's columns: what lets Triton widen its loads."""

CODEBOOK_RUN = 32
PLANE_WIDTHS = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}

Levels = Literal["uniform", "table", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]


@dataclass(frozen=True)
class FactorSlot:
    """Where a factor is in a record: `count` values, which share out the tile's columns evenly."""

    kind: str  # the name of their type; or "odd" for (value - 1) / 2, or "bits"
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
    entry_columns: int = 0  # how many an index stands for, if there is a codebook
    index_high: FactorSlot | None = None  # the bits of the indices above their low bytes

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
    """One segment of a linear layer, or several alike; or a stack of such matrices."""

    outputs: int
    columns: int  # stored ones, without the last tile's padding
    format: Format | None  # None if dense
    low: torch.Tensor  # the first plane; or if dense, [outputs, aligned columns]
    arrivals: torch.Tensor  # int32 counters for split products, all zero between launches
    high: torch.Tensor | None = None
    records: torch.Tensor | None = None
    table: torch.Tensor | None = None  # float32
    input_index: torch.Tensor | None = None  # int32 [columns], as in `QuantizedWeight`
    codebook: torch.Tensor | None = None  # int32: each entry's codes, as they lie in a plane's word

    @property
    def tiles(self) -> int:
        return -(-self.columns // TILE_COLUMNS)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, torch.Tensor))

    def at(self, place: int) -> "PackedMatrix":
        """Returns a view of one matrix of a stack."""
        parts = {name: getattr(self, name) for name in ("low", "high", "records", "input_index")}
        return replace(self, **{name: x[place] for name, x in parts.items() if x is not None})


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


@dataclass(frozen=True)
class Stack:
    """The matrices that give the same outputs in several groups, and have one format."""

    matrices: PackedMatrix
    first_output: int
    groups: tuple[int, ...]
    places: torch.Tensor | None  # int32: each group's place here, or -1; None if all have one


@dataclass(frozen=True)
class PackedGroups:
    """A `PackedLinear` for each group, such as an expert or a head. Usually one stack has all."""

    count: int
    inputs: int
    outputs: int
    dtype: torch.dtype  # of activations
    stacks: tuple[Stack, ...]  # in the order of their outputs
    biases: torch.Tensor | None  # float32 [groups, outputs]

    def linear(self, group: int) -> PackedLinear:
        """Returns a view of one group's matrices."""
        own = (s.matrices.at(s.groups.index(group)) for s in self.stacks if group in s.groups)
        bias = None if self.biases is None else self.biases[group]
        return PackedLinear(self.inputs, self.dtype, tuple(own), bias)

    @property
    def nbytes(self) -> int:
        return sum(stack.matrices.nbytes for stack in self.stacks)


def aligned(count: int, multiple: int = ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


def column_order(width: int, run: int, device: torch.device) -> torch.Tensor:
    """The tile's column that each `width` bits of a plane's row belong to, lowest bits first."""
    by_thread = torch.arange(TILE_COLUMNS, device=device).view(-1, 4, run).transpose(0, 1)
    return by_thread.reshape(4 * width, -1, 2).transpose(1, 2).reshape(-1)


def sign_order(device: torch.device) -> torch.Tensor:
    """The same for a codebook's signs. Four words of codes share a word, nibble by nibble."""
    return column_order(4, CODEBOOK_RUN, device).view(4, 4, 8).transpose(1, 2).reshape(-1)
