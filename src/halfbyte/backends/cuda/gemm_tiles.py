"""How a product is cut into programs: from the card, the matrix and the batch, never by timing.

A row's bits depend only on where its sum is cut into parts, and that depends on the card and the
matrix alone. Small batches give each part a program, to fill the card; in large ones a program
adds up the same parts in the same order.
"""

from dataclasses import dataclass

import torch

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.layout import TILE_COLUMNS, PackedMatrix

LONG_BATCH = 256
"""Above this many tokens, there are programs enough without one for each part."""

FEW_TOKENS = 16
"""Without tensor cores, more tokens than this are worth dequantizing the weights to memory."""

_TOKEN_TILES = (16, 32, 64, 128)
_LONGEST_GROUPED = 2048  # longer batches are tiled as one of this length is
_CODEBOOK_SCRATCH = 2 * TILE_COLUMNS + 32  # a row's weights and factors go through shared memory
_MOST_PARTS = 8
_FEWEST_TILES_IN_PART = 4  # or the pipeline would hardly fill
_PROGRAMS_A_PROCESSOR = 2.75  # so that some dequantize while others wait for memory


@dataclass(frozen=True)
class Tiling:
    rows: int
    tokens: int
    warps: int
    stages: int
    registers: int | None = 255  # left to itself, the assembler may spill to fit one more program


def warm_up_counts(most_tokens: int) -> list[int]:
    """Returns batch sizes that between them use every tiling that up to `most_tokens` can."""
    edges = 1, *_TOKEN_TILES[:-1], LONG_BATCH
    return [1] + [edge + 1 for edge in edges if edge < most_tokens]


def grouped_warm_up_counts() -> list[int]:
    """Returns batch sizes that between them give every result that `tokens_in_group` can."""
    lengths = range(FEW_TOKENS.bit_length(), _LONGEST_GROUPED.bit_length())
    return [1, 2] + [(1 << length - 1) + 1 for length in lengths]


def tokens_in_group(tokens: int, top: int, groups: int) -> int:
    """Returns how many tokens a tile should hold, if each token chooses `top` of the groups.

    Routers are uneven, and a group's second tile reads its weights again, so small tiles have room
    for twice the mean.
    """
    if tokens <= FEW_TOKENS:
        return tokens
    longest = min(1 << (tokens - 1).bit_length(), _LONGEST_GROUPED)
    mean = -(-longest * top // groups)
    return max(mean, min(2 * mean, 32), 2)


def multiplies_by_element(card: Card) -> bool:
    """Says whether 16-bit products do without `tl.dot`, so that their bits follow the batch."""
    return not card.tensor_cores and card.dtype != torch.float32


def tiles_in_part(matrix: PackedMatrix, card: Card, top: int = 1) -> int:
    """Cuts a row's sum so that one token fills the card, with `top` such matrices at once."""
    if card.dtype == torch.float32:  # bound by arithmetic, and its small tiles fill the card
        return matrix.tiles
    programs, parts = top * -(-matrix.outputs // 64), 1
    while (
        parts < _MOST_PARTS
        and programs * parts < _PROGRAMS_A_PROCESSOR * card.processors
        and matrix.tiles >= 2 * parts * _FEWEST_TILES_IN_PART
    ):
        parts *= 2
    return -(-matrix.tiles // parts)


def choose_tiling(matrix: PackedMatrix, tokens: int, card: Card) -> Tiling:
    """Weights are the tensor cores' tall operand, so that few tokens waste little.

    With `wgmma`, fewer than 64 rows would take another instruction, which may round differently.
    """
    width = token_tile(tokens, card)
    if card.dtype == torch.float32:
        return Tiling(128, width, 4, 1) if card.interpreted else Tiling(32, width, 8, 2)
    if multiplies_by_element(card):
        return Tiling(128, width, 8, 1)
    # Every program reads all its tokens' inputs, so more tokens want fewer, taller programs.
    rows, warps = (64, 4) if width < 64 else (128, 8)
    if width == 32 and not card.wgmma:  # or warps would share rows, and each dequantize them
        rows = 128
    stage_bytes = rows * _row_bytes(matrix) + width * TILE_COLUMNS * card.dtype.itemsize
    # Small tiles leave room for three programs on a processor.
    budget = card.shared_bytes // (3 if width < 64 else 1)
    if matrix.format and matrix.format.entry_columns:
        budget -= rows * _CODEBOOK_SCRATCH
    buffers = min(max(budget // stage_bytes, 2), 4)
    if card.wgmma:
        return Tiling(rows, width, warps, buffers, registers=None)
    return Tiling(rows, width, warps, buffers + 1)  # one stage is in registers


def token_tile(tokens: int, card: Card) -> int:
    """Returns how many tokens one program takes."""
    if card.dtype == torch.float32:
        return 64 if card.interpreted else 16
    if multiplies_by_element(card):
        return 1 if tokens == 1 else 4
    widest = 128 if card.wgmma else 64
    return next((tile for tile in _TOKEN_TILES if tokens <= tile < widest), widest)


def _row_bytes(matrix: PackedMatrix) -> int:
    if matrix.format is None:
        return TILE_COLUMNS * matrix.low.element_size()
    return TILE_COLUMNS * matrix.format.bits // 8 + 4 * matrix.format.record_words
