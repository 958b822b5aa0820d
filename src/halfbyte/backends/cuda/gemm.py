"""Products with packed matrices, and rows of them, through Triton. Nothing here synchronizes."""

from typing import Any, Literal

import torch

from halfbyte.backends.cuda import gemm_kernels, turing
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.gemm_tiles import (
    FEW_TOKENS,
    LONG_BATCH,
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


def linear(
    x: torch.Tensor, weights: PackedLinear, card: Card, prefill: Prefill = "same bits"
) -> torch.Tensor:
    """[tokens, inputs] -> [tokens, outputs]. Only one stream at a time may use the same weights."""
    if not x.is_contiguous() or x.data_ptr() % 16:  # or it would need a kernel of its own
        x = x.clone(memory_format=torch.contiguous_format)
    tokens, start = x.shape[0], 0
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
            _multiply(_in_stored_order(x, matrix), matrix, bias, columns, part_tiles, card)
        start = own.stop
    return out


def embed(table: PackedLinear, token_ids: torch.Tensor) -> torch.Tensor:
    """[tokens] -> [tokens, inputs]: rows of a one-segment matrix."""
    (matrix,) = table.matrices
    return _read_rows(matrix, token_ids.contiguous(), table.inputs, table.dtype)


def _operands(matrix: PackedMatrix) -> tuple[Any, ...]:
    """What `dequantize` takes. Last comes a plane's rows, or the length of a dense row."""
    return matrix.low, matrix.high, matrix.records, matrix.table, matrix.low.shape[1]


def _multiply(
    x: torch.Tensor,
    matrix: PackedMatrix,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    part_tiles: int,
    card: Card,
) -> None:
    tokens, parts = x.shape[0], -(-matrix.tiles // part_tiles)
    tiling = choose_tiling(matrix, tokens, card)
    split = parts > 1 and tokens <= LONG_BATCH
    partials = x.new_empty((parts, tokens, matrix.outputs), dtype=torch.float32) if split else None
    grid = -(-tokens // tiling.tokens), -(-matrix.outputs // tiling.rows), parts if split else 1
    gemm_kernels.multiply[grid](
        x,
        _operands(matrix),
        bias,
        out,
        partials,
        matrix.arrivals,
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
    step = aligned(_SLAB_BYTES // (inputs * x.element_size()), 256)
    for start in range(0, matrix.outputs, step):
        stop = min(start + step, matrix.outputs)
        if matrix.format is None:
            slab = matrix.low[start:stop, :inputs].to(x.dtype)
        else:
            rows = torch.arange(start, stop, dtype=torch.int32, device=x.device)
            slab = _read_rows(matrix, rows, inputs, x.dtype)
        torch.mm(x, slab.T, out=out[:, start:stop])
    if bias is not None:
        out += bias


def _read_rows(
    matrix: PackedMatrix, rows: torch.Tensor, inputs: int, dtype: torch.dtype
) -> torch.Tensor:
    out = rows.new_empty((len(rows), inputs), dtype=dtype)
    gemm_kernels.read_rows[-(-len(rows) // _ROWS_READ_TOGETHER), matrix.tiles](
        _operands(matrix),
        rows,
        matrix.input_index,
        out,
        len(rows),
        matrix.columns,
        inputs,
        matrix.format,
        _ROWS_READ_TOGETHER,
        enable_fp_fusion=False,
    )
    return out


def _in_stored_order(x: torch.Tensor, matrix: PackedMatrix) -> torch.Tensor:
    if matrix.input_index is None:
        return x
    out = x.new_empty((len(x), matrix.columns))
    gemm_kernels.reorder_inputs[len(x), -(-matrix.columns // _COLUMNS_REORDERED_TOGETHER)](
        x,
        matrix.input_index,
        out,
        x.shape[1],
        matrix.columns,
        _COLUMNS_REORDERED_TOGETHER,
        enable_fp_fusion=False,
    )
    return out
