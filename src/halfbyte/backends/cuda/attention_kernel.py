"""Paged attention in Triton: one kernel, in one configuration, for prompts and lone tokens alike.

A tile's rows are (token, query head) pairs that share a key head, so keys are read once for the
whole group. A lone token fills few of the rows, but waits for memory and not for the tensor cores.

A row's bits depend on its own sequence alone. Tiles of keys and spans start at fixed positions,
and a tile of which a row sees nothing leaves it unchanged. Scores are in base 2 and their peaks
are whole numbers, so bringing two sums to one peak is exact, wherever it is done.
"""

# mypy: ignore-errors
# ruff: noqa: N803, N806

import triton
import triton.language as tl

from halfbyte.backends import protocol
from halfbyte.backends.cuda import attention_plan

_BLOCK_TOKENS = tl.constexpr(protocol.BLOCK_TOKENS)
_HEADER = tl.constexpr(attention_plan.HEADER)
_FIELDS = tl.constexpr(attention_plan.FIELDS)
_ROW = tl.constexpr(attention_plan.ROW)
_COUNT = tl.constexpr(attention_plan.COUNT)
_POSITION = tl.constexpr(attention_plan.POSITION)
_TABLE = tl.constexpr(attention_plan.TABLE)
_SPAN = tl.constexpr(attention_plan.SPAN)
_PARTIALS = tl.constexpr(attention_plan.PARTIALS)
_JOB_TOKENS = tl.constexpr(attention_plan.JOB_TOKENS)
_SHORT_SPAN = tl.constexpr(attention_plan.SHORT_SPAN)
_LONG_SPAN = tl.constexpr(attention_plan.LONG_SPAN)
_SHORT_SPANS = tl.constexpr(attention_plan.SHORT_SPANS)

_NO_PEAK = tl.constexpr(-(2.0**120))  # finite, so that it may be subtracted from itself
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _span_of(position):
    beyond = tl.maximum(position - _SHORT_SPANS * _SHORT_SPAN, 0)
    return (position - beyond) // _SHORT_SPAN + beyond // _LONG_SPAN


@triton.jit
def _span_start(span):
    return span * _SHORT_SPAN + tl.maximum(span - _SHORT_SPANS, 0) * (_LONG_SPAN - _SHORT_SPAN)


@triton.jit
def _power_of_two(exponent):
    """Exactly, for whole numbers up to 0."""
    return ((tl.maximum(exponent, -127.0).to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _join(peak, weight, total, other_peak, other_weight, other_total):
    higher = tl.maximum(peak, other_peak)
    own, other = _power_of_two(peak - higher), _power_of_two(other_peak - higher)
    total = total * own[:, None] + other_total * other[:, None]
    return higher, weight * own + other_weight * other, total


@triton.jit
def _nothing(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    peak = tl.full([ROWS], _NO_PEAK, tl.float32)
    return peak, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def _look_up(table, start, low, high, KEYS: tl.constexpr):
    """The blocks of a tile's halves, which are the same unless it is two blocks long."""
    tl.static_assert(KEYS <= 2 * _BLOCK_TOKENS)
    one = tl.load(table + tl.minimum(tl.maximum(start, low), high - 1) // _BLOCK_TOKENS)
    return one, tl.load(table + tl.minimum(start + KEYS - 1, high - 1) // _BLOCK_TOKENS)


@triton.jit
def _sum_span(
    q,
    positions,
    window,
    low,
    high,
    table,
    blocks,
    scales,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Each row's peak, weight and weighted values over the keys it sees from `low` to `high`."""
    peak, weight, total = _nothing(q.shape[0], q.shape[1])
    offset, column = tl.arange(0, KEYS), tl.arange(0, q.shape[1])[None, :]
    # Blocks are looked up a tile ahead, or Triton would spend its stages on that.
    first = low // KEYS * KEYS
    one, other = _look_up(table, first, low, high, KEYS)
    for start in range(first, high, KEYS):
        key = start + offset
        # The rest of a block is another request's, or was never written.
        read = (key >= low) & (key < high)
        place = (one.to(tl.int64) * KV + tl.program_id(0)) * 2 * _BLOCK_TOKENS
        if KEYS > _BLOCK_TOKENS:
            beyond = ((other - one).to(tl.int64) * KV * 2 - 1) * _BLOCK_TOKENS
            place += tl.where(offset < _BLOCK_TOKENS, 0, beyond)
        place += offset if KEYS >= _BLOCK_TOKENS else key % _BLOCK_TOKENS
        one, other = _look_up(table, start + KEYS, low, high, KEYS)
        at, inside = blocks + place[:, None] * DIM + column, read[:, None] & (column < DIM)
        k = tl.load(at, inside, 0.0).to(q.dtype)
        v = tl.load(at + _BLOCK_TOKENS * DIM, inside, 0.0).to(q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (_LOG2_E * SCALE)
        if scales is not None:
            scores *= tl.load(scales + place, read, 0.0)[None, :]
            v *= tl.load(scales + place + _BLOCK_TOKENS, read, 0.0).to(q.dtype)[:, None]
        age = (positions[:, None] - key[None, :]).to(tl.uint32)  # the future wraps around
        scores = tl.where(age < window.to(tl.uint32), scores, float("-inf"))

        higher = tl.maximum(peak, tl.ceil(tl.max(scores, 1)))
        fade, shares = _power_of_two(peak - higher), tl.exp2(scores - higher[:, None])
        weight = weight * fade + tl.sum(shares, 1)
        total = tl.dot(shares.to(q.dtype), v, total * fade[:, None], input_precision="ieee")
        peak = higher
    return peak, weight, total


@triton.jit
def _join_partials(
    out,
    sums,
    weights,
    sinks,
    first,
    last,
    QUERY: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
):
    member, column = tl.arange(0, GROUP_ROWS), tl.arange(0, WIDTH)[None, :]
    head = tl.program_id(0) * (QUERY // KV) + member
    AT_ONCE: tl.constexpr = 8 if GROUP_ROWS * WIDTH <= 1024 else 1  # loads in flight together
    peak, weight, total = _nothing(GROUP_ROWS, WIDTH)
    for some in range(first, last + 1, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            at = (some + offset) * QUERY + head
            live = member < tl.where(some + offset <= last, QUERY // KV, 0)
            inside = live[:, None] & (column < DIM)
            # Other processors wrote these, so this one's own cache may be stale.
            peak, weight, total = _join(
                peak,
                weight,
                total,
                tl.load(weights + 2 * at, live, _NO_PEAK, cache_modifier=".cg"),
                tl.load(weights + 2 * at + 1, live, 0.0, cache_modifier=".cg"),
                tl.load(sums + at[:, None] * DIM + column, inside, 0.0, cache_modifier=".cg"),
            )
    inside = (member < QUERY // KV)[:, None] & (column < DIM)
    tl.store(
        out + head[:, None] * DIM + column, _mean(peak, weight, total, sinks, head, QUERY), inside
    )


@triton.jit
def _mean(peak, weight, total, sinks, head, QUERY: tl.constexpr):
    if sinks is not None:
        weight += tl.exp2(tl.load(sinks + head, head < QUERY, 0.0) * _LOG2_E - peak)
    return total * (1 / weight)[:, None]


@triton.jit
def _rows(job, first_pair, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """In a [tokens, HEADS]: where the job starts, each row from there, and which rows are real."""
    pair = first_pair + tl.arange(0, ROWS)
    start = tl.load(job + _ROW).to(tl.int64) * HEADS + tl.program_id(0) * GROUP
    return start, pair // GROUP * HEADS + pair % GROUP, pair < tl.load(job + _COUNT) * GROUP


@triton.jit(do_not_specialize=["tokens", "window"])
def attend(
    qkv,
    plan,
    blocks,
    scales,
    partial_sums,
    partial_weights,
    arrivals,
    sinks,
    out,
    tokens,
    window,
    QUERY: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The grid is (key heads, any number): programs take turns at the plan's tiles."""
    GROUP: tl.constexpr = QUERY // KV
    TILES: tl.constexpr = _JOB_TOKENS * GROUP // ROWS  # of a job with several tokens
    chunks, lone = tl.load(plan), tl.load(plan + 1)
    for tile in tl.range(
        tl.program_id(1), chunks * TILES + lone, tl.num_programs(1), disable_licm=True
    ):
        in_chunk = tile < chunks * TILES
        index = tl.where(in_chunk, tile // TILES, tile - chunks * (TILES - 1))
        job = plan + _HEADER + tokens + index * _FIELDS
        count, position = tl.load(job + _COUNT), tl.load(job + _POSITION)
        table, own_span = plan + tl.load(job + _TABLE), tl.load(job + _SPAN)

        first_pair = tl.where(in_chunk, tile - index * TILES, 0) * ROWS
        low = tl.maximum(position + first_pair // GROUP - window + 1, 0)
        high = position + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, count)
        first, last = _span_of(low), _span_of(high - 1)
        split = own_span >= 0
        if (first_pair < count * GROUP) & (~split | (own_span >= first)):
            column = tl.arange(0, WIDTH)[None, :]
            start, row, real = _rows(job, first_pair, ROW_HEADS, GROUP, ROWS)
            inside = real[:, None] & (column < DIM)
            q = tl.load(qkv + start * DIM + (row[:, None] * DIM + column), inside, 0.0)
            positions = position + (first_pair + tl.arange(0, ROWS)) // GROUP

            peak, weight, total = _nothing(ROWS, WIDTH)
            for span in range(tl.maximum(own_span, first), tl.where(split, own_span, last) + 1):
                since = tl.maximum(_span_start(span), low)
                until = tl.minimum(_span_start(span + 1), high)
                span_peak, span_weight, span_total = _sum_span(
                    q, positions, window, since, until, table, blocks, scales, KV, DIM, KEYS, SCALE
                )
                peak, weight, total = _join(peak, weight, total, span_peak, span_weight, span_total)

            # The job is read again, since no register is free to hold it meanwhile.
            if split:
                partials, member = tl.load(job + _PARTIALS), tl.arange(0, ROWS)
                at = (partials + own_span) * QUERY + tl.program_id(0) * GROUP + member
                tl.store(partial_weights + 2 * at, peak, member < GROUP)
                tl.store(partial_weights + 2 * at + 1, weight, member < GROUP)
                inside = (member < GROUP)[:, None] & (column < DIM)
                tl.store(partial_sums + at[:, None] * DIM + column, total, inside)
                # Nobody waits: whichever span arrives last joins them all, in their order.
                tl.debug_barrier()
                arrived = arrivals + partials * KV + tl.program_id(0)
                if tl.atomic_add(arrived, 1, sem="acq_rel", scope="gpu") == last - first:
                    tl.store(arrived, 0)
                    _join_partials(
                        out + tl.load(job + _ROW).to(tl.int64) * QUERY * DIM,
                        partial_sums,
                        partial_weights,
                        sinks,
                        partials + first,
                        partials + last,
                        QUERY,
                        KV,
                        DIM,
                        WIDTH,
                        GROUP_ROWS,
                    )
            else:
                start, row, real = _rows(job, first_pair, QUERY, GROUP, ROWS)
                inside = real[:, None] & (column < DIM)
                mean = _mean(peak, weight, total, sinks, (start + row) % QUERY, QUERY)
                tl.store(out + start * DIM + (row[:, None] * DIM + column), mean, inside)
