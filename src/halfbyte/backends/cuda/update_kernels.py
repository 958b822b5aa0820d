"""The Triton kernels that apply adapters' updates, with their launch. Nothing here synchronizes.

Tokens are sorted into tiles of one adapter each, as they are for experts. A tile's sums depend on
the product's width and its own adapter's rank alone, so no other adapter changes a token's bits.
"""

# mypy: ignore-errors
import torch
import triton
import triton.language as tl

from halfbyte.backends.cuda import turing
from halfbyte.backends.cuda import updates as layout
from halfbyte.backends.cuda.budget import TILE_RANKS
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.gemm import Grouping, well_aligned
from halfbyte.backends.cuda.grouped import sort_into_tiles
from halfbyte.backends.cuda.updates import PackedUpdates, TokenAdapters

TOKENS, SPLIT_INPUTS = tl.constexpr(16), tl.constexpr(1024)
RANKS, INPUTS = tl.constexpr(TILE_RANKS), tl.constexpr(layout.TILE_INPUTS)
OUTPUTS, WORDS = tl.constexpr(layout.TILE_OUTPUTS), tl.constexpr(layout.DESCRIPTOR_WORDS)
A, B, BIAS, GAIN, RANK, FIRST_OUTPUT, OUTPUT_COUNT, SCALE = map(tl.constexpr, range(WORDS.value))


def add_updates(
    y: torch.Tensor, x: torch.Tensor, updates: PackedUpdates, rows: TokenAdapters | None, card: Card
) -> torch.Tensor:
    """See `Backend.add_updates`."""
    x, y, (tokens, inputs) = well_aligned(x), well_aligned(y), x.shape
    if rows and rows.tiles is None:  # group 0 is the padding's
        rows.tiles = sort_into_tiles(rows.numbers + 1, rows.count + 1, TOKENS.value)
    grouping = rows.tiles if rows else Grouping()
    tiles = len(grouping.groups) if rows else -(-tokens // TOKENS.value)
    parts, splits = updates.descriptors.shape[1], -(-inputs // SPLIT_INPUTS.value)
    sums = x.new_empty((parts, splits, tokens, updates.most_ranks), dtype=torch.float32)
    shared = sums, updates.descriptors, grouping, tokens, splits, updates.most_ranks
    options = {"enable_fp_fusion": False, **(turing.OPTIONS if card.turing else {})}
    rank_tiles = updates.most_ranks // RANKS.value
    warps = 2 if card.tensor_cores else 8  # without them, a thread holds whole rows of its operands
    shrink[tiles, splits * rank_tiles, parts](x, inputs, *shared, num_warps=warps, **options)
    expand[tiles, -(-updates.most_outputs // OUTPUTS.value), parts](
        y, y.shape[1], x, *shared, num_warps=4, num_stages=1, maxnreg=255, **options
    )
    return y


@triton.jit(do_not_specialize=["tokens", "splits"])
def shrink(x, inputs, sums, descriptors, grouping, tokens, splits, most_ranks):
    """sums[part, split] = x @ a.T over some inputs. The grid is (tiles, splits * ranks, parts)."""
    adapter, token, live = _tile(grouping, tokens)
    if adapter < 0:
        return
    part = descriptors + (adapter * tl.num_programs(2) + tl.program_id(2)) * WORDS
    split, first_rank = tl.program_id(1) % splits, tl.program_id(1) // splits * RANKS
    if first_rank >= tl.load(part + RANK):
        return
    rank = first_rank + tl.arange(0, RANKS)
    a = _array(part + A, x.dtype.element_ty) + rank[None, :] * (tl.cdiv(inputs, INPUTS) * INPUTS)
    x += token[:, None] * inputs
    total = tl.zeros((TOKENS, RANKS), tl.float32)
    for start in range(
        split * SPLIT_INPUTS, tl.minimum((split + 1) * SPLIT_INPUTS, inputs), INPUTS
    ):
        column = tl.multiple_of(start, INPUTS) + tl.arange(0, INPUTS)
        values = tl.load(x + column[None, :], live[:, None] & (column < inputs)[None, :], 0.0)
        total = tl.dot(values, tl.load(a + column[:, None]), total, input_precision="ieee")
    sums += ((tl.program_id(2) * splits + split) * tokens + token[:, None]) * most_ranks
    tl.store(sums + rank[None, :], total, live[:, None])


@triton.jit(do_not_specialize=["tokens", "splits"])
def expand(y, outputs, x, sums, descriptors, grouping, tokens, splits, most_ranks):
    """Updates `y` from `shrink`'s sums, in `x`'s type. The grid is (tiles, outputs, parts)."""
    adapter, token, live = _tile(grouping, tokens)
    if adapter < 0:
        return
    part = descriptors + (adapter * tl.num_programs(2) + tl.program_id(2)) * WORDS
    count = tl.load(part + OUTPUT_COUNT).to(tl.int32)
    if tl.program_id(1) * OUTPUTS >= count:
        return
    ranks = tl.load(part + RANK).to(tl.int32) // RANKS * RANKS
    scale = tl.load(part + SCALE).to(tl.int32).to(tl.float32, bitcast=True)
    output, rank = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), tl.arange(0, RANKS)
    b = _array(part + B, x.dtype.element_ty) + output[None, :] * ranks + rank[:, None]
    sums += (tl.program_id(2) * splits * tokens + token[:, None]) * most_ranks + rank[None, :]
    total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for tile in range(ranks // RANKS):
        shrunk = tl.zeros((TOKENS, RANKS), tl.float32)
        for split in range(splits):
            shrunk += tl.load(sums + split * tokens * most_ranks + tile * RANKS, live[:, None], 0.0)
        weights = tl.load(b + tile * RANKS)
        total = tl.dot((shrunk * scale).to(weights.dtype), weights, total, input_precision="ieee")

    y += token[:, None] * outputs + tl.load(part + FIRST_OUTPUT) + output[None, :]
    wanted = live[:, None] & (output < count)[None, :]
    result = tl.load(y, wanted, 0.0).to(tl.float32)
    if tl.load(part + GAIN) != 0:
        result *= tl.load(_array(part + GAIN, tl.float32) + output)[None, :]
    if tl.load(part + BIAS) != 0:
        result += tl.load(_array(part + BIAS, tl.float32) + output)[None, :]
    tl.store(y, (result + total).to(y.dtype.element_ty), wanted)


@triton.jit
def _tile(grouping, tokens):
    """Returns the program's adapter, or -1 for no work, with its tokens and which of them exist."""
    tile, lane = tl.program_id(0), tl.arange(0, TOKENS)
    if grouping.groups is None:
        adapter, token = tile * 0, tile * TOKENS + lane
        live = token < tokens
    else:
        count = tl.load(grouping.counts + tile)
        adapter = tl.where(count > 0, tl.load(grouping.groups + tile) - 1, -1)
        live = lane < count
        token = tl.load(grouping.members + tile * TOKENS + lane, live, 0)
    return adapter, token.to(tl.int64), live


@triton.jit
def _array(word, kind: tl.constexpr):
    return tl.multiple_of(tl.load(word).to(tl.pointer_type(kind)), 16)
