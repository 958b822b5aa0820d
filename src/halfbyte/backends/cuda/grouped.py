"""Products in which each row has a matrix of its own choice: an expert's or a head's.

A token and one of its choices are a pair. Pairs are sorted into tiles of one group each, on the
card, and one launch multiplies all the tiles. Grids depend on the number of tokens alone, so a
graph can hold them; programs whose tile is empty end at once.
"""

import torch

from halfbyte.backends.cuda import gemm, routing_kernels
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.gemm import Grouping
from halfbyte.backends.cuda.gemm_tiles import (
    FEW_TOKENS,
    LONG_BATCH,
    choose_tiling,
    multiplies_by_element,
    tiles_in_part,
    token_tile,
    tokens_in_group,
)
from halfbyte.backends.cuda.layout import PackedGroups, PackedMatrix

_PAIRS_SORTED_TOGETHER = 2048


class GroupedProduct:
    """Multiplies by the groups that `choices`, int32 [tokens, top], name. A token's all differ."""

    def __init__(self, choices: torch.Tensor, groups: int, card: Card) -> None:
        self._choices, self._card = choices.view(-1), card
        self._tokens, self._top = choices.shape
        self._in_group = tokens_in_group(self._tokens, self._top, groups)
        self._by_slabs = multiplies_by_element(card) and self._in_group > 2 * FEW_TOKENS
        if self._tokens == 1:
            self._grouping = Grouping(self._choices)
        elif self._by_slabs:
            self._grouping = sort_into_tiles(choices, groups, min(self._in_group, LONG_BATCH))
        else:
            self._grouping = sort_into_tiles(choices, groups, token_tile(self._in_group, card))

    def __call__(self, x: torch.Tensor, weights: PackedGroups) -> torch.Tensor:
        """[tokens or pairs, inputs] -> [pairs, outputs], with a token's pairs side by side."""
        x, pairs, card = gemm.well_aligned(x), len(self._choices), self._card
        out = x.new_empty((pairs + self._by_slabs, weights.outputs))
        for stack in weights.stacks:
            matrices = stack.matrices
            own = slice(stack.first_output, stack.first_output + matrices.outputs)
            biases = None if weights.biases is None else weights.biases[:, own]
            grouping = self._grouping._replace(sharers=pairs // len(x), places=stack.places)
            if self._by_slabs:
                _multiply_slabs(x, matrices, biases, out[:, own], grouping)
                continue
            stored = x
            if matrices.input_index is not None:
                by_row = Grouping(self._choices, None, None, grouping.sharers, stack.places)
                stored = gemm.in_stored_order(x, matrices, by_row)
                grouping = grouping._replace(sharers=1)
            gemm.multiply(
                stored,
                matrices,
                biases,
                out[:, own],
                card,
                choose_tiling(matrices, self._in_group, card),
                tiles_in_part(matrices, card, self._top),
                split=self._tokens <= FEW_TOKENS,
                grouping=grouping,
            )
        return out[:pairs]


def sort_into_tiles(choices: torch.Tensor, groups: int, tile: int) -> Grouping:
    """Groups the places of `choices` by their values, in tiles of at most `tile`."""
    pairs = choices.numel()
    tiles = min(pairs, pairs // tile + groups)
    tables = choices.new_empty(tiles), choices.new_empty(tiles), choices.new_empty((tiles, tile))
    routing_kernels.sort_into_tiles[(groups,)](
        choices, *tables, pairs, tile, _PAIRS_SORTED_TOGETHER, num_warps=8, enable_fp_fusion=False
    )
    return Grouping(*tables)


def _multiply_slabs(
    x: torch.Tensor,
    matrices: PackedMatrix,
    biases: torch.Tensor | None,
    out: torch.Tensor,
    grouping: Grouping,
) -> None:
    """Dequantizes each tile's matrix for cuBLAS. What tiles lack goes to a spare last row."""
    groups, counts, members, sharers, places = grouping
    assert groups is not None
    assert counts is not None
    assert members is not None
    places = groups if places is None else places[groups]
    lanes = torch.arange(members.shape[1], device=x.device)
    live = (lanes < counts[:, None]) & (places >= 0)[:, None]
    sources, targets = (members // sharers).where(live, 0), members.where(live, len(out) - 1)
    places, inputs, row_bytes = places.clamp(min=0), x.shape[1], x[0].nbytes
    for first, last in gemm.slabs(len(groups), (matrices.outputs + len(lanes)) * row_bytes):
        tiles = slice(first, last)
        gathered = x[sources[tiles]]
        for start, stop in gemm.slabs(matrices.outputs, row_bytes, 256):
            rows = torch.arange(start, stop, dtype=torch.int32, device=x.device)
            slab = gemm.read_rows(matrices, rows, inputs, x.dtype, places[tiles])
            product = gathered @ slab.view(-1, len(rows), inputs).mT
            if biases is not None:
                product += biases[groups[tiles], None, start:stop]
            out[targets[tiles], start:stop] = product
