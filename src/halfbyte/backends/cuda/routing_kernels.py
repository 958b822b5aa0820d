"""The Triton kernels around a grouped product: they choose experts, sort by them, and add up."""

# mypy: ignore-errors
# ruff: noqa: N803

import triton
import triton.language as tl


@triton.jit
def route(
    logits,
    choices,
    weights,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Writes a token's experts, the likeliest first, and their weights.

    Whatever the logits, the experts exist and differ. NaN is chosen, so that it reaches the output.
    """
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    logit = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    key = tl.where(logit == logit, logit, float("inf"))
    rank = tl.full((WIDTH,), TOP, tl.int32)
    for place in range(TOP):
        best = tl.max(tl.where(rank == TOP, key, -float("inf")))
        chosen = tl.min(tl.where((rank == TOP) & (key == best), expert, WIDTH))
        rank = tl.where(expert == chosen, place, rank)
    share = tl.exp(logit - tl.max(key))
    total = tl.sum(tl.where(rank < TOP, share, 0.0) if RENORMALIZE else share)
    tl.store(choices + token * TOP + rank, expert, rank < TOP)
    tl.store(weights + token * TOP + rank, share / total * SCALE, rank < TOP)


@triton.jit(do_not_specialize=["pairs"])
def sort_into_tiles(
    choices, groups, counts, members, pairs, TILE: tl.constexpr, BLOCK: tl.constexpr
):
    """Fills a `Grouping`. Each group has a program, which needs nothing from the others."""
    group, lane = tl.program_id(0), tl.arange(0, BLOCK)
    earlier, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        choice = tl.load(choices + start + lane, start + lane < pairs, group + 1)
        earlier += (choice < group).to(tl.int32)
        own += (choice == group).to(tl.int32)
    before, count = tl.sum(earlier), tl.sum(own)

    first, stop = _first_tile(before, group, TILE), _first_tile(before + count, group + 1, TILE)
    for start in range(first, stop, BLOCK):
        tile = start + lane
        tl.store(groups + tile, group, tile < stop)
        tl.store(counts + tile, count - (tile - first) * TILE, tile < stop)

    written = first * TILE
    for start in range(0, pairs, BLOCK):
        mine = tl.load(choices + start + lane, start + lane < pairs, -1) == group
        tl.store(members + written + tl.cumsum(mine.to(tl.int32)) - 1, start + lane, mine)
        written += tl.sum(mine.to(tl.int32))


@triton.jit
def _first_tile(pairs, groups, TILE: tl.constexpr):
    """Tiles enough for so many pairs, however they are spread over so many groups."""
    return tl.minimum(pairs, pairs // TILE + groups)


@triton.jit
def add_chosen(x, weights, out, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, TOP: tl.constexpr):
    """out[t] = the sum of weights[t, k] * x[t, k], in the order of k."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for place in tl.static_range(TOP):
        pair = token * TOP + place
        values = tl.load(x + pair * HIDDEN + column, column < HIDDEN, 0.0)
        total += tl.load(weights + pair) * values.to(tl.float32)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
