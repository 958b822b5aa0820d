"""Products with packed matrices, and rows of them, through Triton. Nothing here synchronizes."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch

from halfbyte.backends.cuda import gemm_kernels, turing
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.gemm_tiles import (
    FEW_TOKENS,
    LONG_BATCH,
    Tiling,
    choose_tiling,
    multiplies_by_element,
    tiles_in_part,
)
from halfbyte.backends.cuda.layout import PackedLinear, PackedMatrix, aligned

Prefill = Literal["same bits", "fused", "cublas"]
"""How batches of over `LONG_BATCH` tokens are multiplied.

same bits  the kernel, adding up the parts that a small batch would have
fused      the kernel, with one sum for the whole row
cublas     a slab of weights is dequantized to memory, and PyTorch multiplies it
"""

_SLAB_BYTES = 128 << 20
_ROWS_READ_TOGETHER = 16
_COLUMNS_REORDERED_TOGETHER = 1024


class Grouping(NamedTuple):
    """Which matrix of a stack multiplies each tile of the output's rows."""

    groups: torch.Tensor | None = None  # int32 [tiles]; None if there is only one matrix
    counts: torch.Tensor | None = None  # int32 [tiles]: a tile's rows, or more if it is full
    members: torch.Tensor | None = None  # int32 [tiles, a tile's rows]; None: each row is a tile
    sharers: int = 1  # so many consecutive rows of the output have one row of the input
    places: torch.Tensor | None = None  # see `Stack`


_UNGROUPED = Grouping()  # Triton 3.6 cannot compare such a tuple with None


def linear(
    x: torch.Tensor, weights: PackedLinear, card: Card, prefill: Prefill = "same bits"
) -> torch.Tensor:
    """[tokens, inputs] -> [tokens, outputs]. Only one stream at a time may use the same weights."""
    x, tokens, start = well_aligned(x), x.shape[0], 0
    out = weights.new_outputs(x)
    if not tokens:
        return out
    by_element = multiplies_by_element(card)
    by_slabs = tokens > FEW_TOKENS if by_element else tokens > LONG_BATCH and prefill == "cublas"
    for matrix in weights.matrices:
        own = slice(start, start + matrix.outputs)
        bias = None if weights.bias is None else weights.bias[own]
        columns = out if len(weights.matrices) == 1 else out[:, own]
        if by_slabs or (by_element and matrix.format is None and out.dtype == x.dtype):
            _multiply_slabs(x, matrix, bias, columns)
        else:
            whole = tokens > LONG_BATCH and prefill == "fused"
            part_tiles = matrix.tiles if whole else tiles_in_part(matrix, card)
            stored = x if matrix.input_index is None else in_stored_order(x, matrix)
            tiling, few = choose_tiling(matrix, tokens, card), tokens <= LONG_BATCH
            multiply(stored, matrix, bias, columns, card, tiling, part_tiles, split=few)
        start = own.stop
    return out


def embed(table: PackedLinear, token_ids: torch.Tensor) -> torch.Tensor:
    """[tokens] -> [tokens, inputs]: rows of a one-segment matrix."""
    (matrix,) = table.matrices
    return read_rows(matrix, token_ids.contiguous(), table.inputs, table.dtype)


def well_aligned(x: torch.Tensor) -> torch.Tensor:
    """Copies a view that would need a kernel of its own."""
    usual = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if usual else x.clone(memory_format=torch.contiguous_format)


def _operands(matrix: PackedMatrix) -> tuple[Any, ...]:
    """What `dequantize` takes. Last comes a plane's rows, or the length of a dense row."""
    length = matrix.low.shape[-2 if matrix.format else -1]
    return matrix.low, matrix.high, matrix.records, matrix.table, matrix.codebook, length


def multiply(
    x: torch.Tensor,
    matrix: PackedMatrix,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    card: Card,
    tiling: Tiling,
    part_tiles: int,
    *,
    split: bool,
    grouping: Grouping = _UNGROUPED,
) -> None:
    """Launches the product, whose inputs are in stored order. `split` gives each part a program."""
    tokens, parts = out.shape[0], -(-matrix.tiles // part_tiles)
    split = split and parts > 1
    partials = x.new_empty((parts, tokens, matrix.outputs), dtype=torch.float32) if split else None
    row_tiles = -(-matrix.outputs // tiling.rows)
    if grouping.groups is not None:
        tiles = len(grouping.groups) * row_tiles, 1
    else:
        tiles = -(-tokens // tiling.tokens), row_tiles
    assert not split or tiles[0] * tiles[1] <= len(matrix.arrivals)
    gemm_kernels.multiply[*tiles, parts if split else 1](
        x,
        _operands(matrix),
        bias,
        out,
        partials,
        matrix.arrivals,
        grouping,
        tokens,
        x.shape[1],
        matrix.outputs,
        out.stride(0),
        matrix.tiles,
        part_tiles,
        matrix.format,
        tiling.rows,
        tiling.tokens,
        parts > 1 and not split,
        multiplies_by_element(card),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers,
        # The compiler might fuse in one tiling and not in another. By element, the products
        # are exact, so fusing changes nothing.
        enable_fp_fusion=multiplies_by_element(card),
        **turing.OPTIONS if card.turing else {},
    )


def _multiply_slabs(
    x: torch.Tensor, matrix: PackedMatrix, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    x, inputs = x.to(out.dtype), x.shape[1]
    for start, stop in slabs(matrix.outputs, inputs * x.element_size(), 256):
        if matrix.format is None:
            slab = matrix.low[start:stop, :inputs].to(x.dtype)
        else:
            rows = torch.arange(start, stop, dtype=torch.int32, device=x.device)
            slab = read_rows(matrix, rows, inputs, x.dtype)
        torch.mm(x, slab.T, out=out[:, start:stop])
    if bias is not None:
        out += bias


def slabs(count: int, item_bytes: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
    """Cuts rows or matrices into the ranges that are dequantized to memory at a time."""
    step = aligned(max(_SLAB_BYTES // item_bytes, 1), multiple)
    return ((start, min(start + step, count)) for start in range(0, count, step))


def read_rows(
    matrix: PackedMatrix,
    rows: torch.Tensor,
    inputs: int,
    dtype: torch.dtype,
    places: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns these rows of a matrix, or those of each of these matrices of a stack, end to end."""
    matrices = 1 if places is None else len(places)
    out = rows.new_empty((matrices * len(rows), inputs), dtype=dtype)
    gemm_kernels.read_rows[-(-len(rows) // _ROWS_READ_TOGETHER), matrix.tiles, matrices](
        _operands(matrix),
        rows,
        places,
        matrix.input_index,
        out,
        len(rows),
        matrix.outputs,
        matrix.columns,
        inputs,
        matrix.format,
        _ROWS_READ_TOGETHER,
        enable_fp_fusion=False,
    )
    return out


def in_stored_order(
    x: torch.Tensor, matrix: PackedMatrix, by_row: Grouping = _UNGROUPED
) -> torch.Tensor:
    """Applies the matrix's `input_index`; or for a stack, that of each row's own group."""
    rows = len(x if by_row.groups is None else by_row.groups)
    out = x.new_empty((rows, matrix.columns))
    gemm_kernels.reorder_inputs[rows, -(-matrix.columns // _COLUMNS_REORDERED_TOGETHER)](
        x,
        matrix.input_index,
        out,
        by_row,
        x.shape[1],
        matrix.columns,
        _COLUMNS_REORDERED_TOGETHER,
        enable_fp_fusion=False,
    )
    return out
