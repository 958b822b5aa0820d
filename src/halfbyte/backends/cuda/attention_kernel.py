"""Paged attention in Triton: one kernel, in one configuration, for prompts and lone tokens alike.

A tile's rows are (token, query head) pairs that share a key head, so keys are read once for the
whole group. A lone token fills few of the rows, but waits for memory and not for the tensor cores.
A latent's tile is read once, and serves as keys and as values.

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
_LEADING = tl.constexpr(attention_plan.LEADING)
_SHARED_END = tl.constexpr(attention_plan.SHARED_END)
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
    return tl.maximum(span - _SHORT_SPANS, 0) * (_LONG_SPAN - _SHORT_SPAN) + span * _SHORT_SPAN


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
def _score_keys(q, blocks, scales, place, read, DIM: tl.constexpr, SCALE: tl.constexpr):
    """A tile's scores and values."""
    column = tl.arange(0, q.shape[1])[None, :]
    at, inside = blocks + place[:, None] * DIM + column, read[:, None] & (column < DIM)
    k = tl.load(at, inside, 0.0).to(q.dtype)
    v = tl.load(at + _BLOCK_TOKENS * DIM, inside, 0.0).to(q.dtype)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (_LOG2_E * SCALE)
    if scales is not None:
        scores *= tl.load(scales + place, read, 0.0)[None, :]
        v *= tl.load(scales + place + _BLOCK_TOKENS, read, 0.0).to(q.dtype)[:, None]
    return scores, v


@triton.jit
def _load_part(at, real, scales, COUNT: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr):
    """`COUNT` elements from each address that is real, times its scale if they have any."""
    column = tl.arange(0, WIDTH)[None, :]
    x = tl.load(at[:, None] + column, real[:, None] & (column < COUNT), 0.0).to(DTYPE)
    if scales is not None:
        x *= tl.load(scales, real, 0.0).to(DTYPE)[:, None]
    return x


@triton.jit
def _score_latents(
    q,
    q_rotary,
    blocks,
    scales,
    block,
    slot,
    read,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    SCALE: tl.constexpr,
):
    """A tile's scores and values, from one block."""
    at = blocks + block * _BLOCK_TOKENS * DIM + slot * DIM
    own = None if scales is None else scales + block * 2 * _BLOCK_TOKENS + slot
    latents = _load_part(at, read, own, LATENT, q.shape[1], q.dtype)
    own = None if scales is None else own + _BLOCK_TOKENS
    rotary = _load_part(at + LATENT, read, own, DIM - LATENT, q_rotary.shape[1], q.dtype)
    scores = tl.dot(q, tl.trans(latents), input_precision="ieee")
    scores = tl.dot(q_rotary, tl.trans(rotary), scores, input_precision="ieee")
    return scores * (_LOG2_E * SCALE), latents


@triton.jit
def _sum_span(
    q,
    q_rotary,
    positions,
    window,
    shared_end,
    low,
    high,
    table,
    blocks,
    scales,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Each row's peak, weight and weighted values over the keys it sees from `low` to `high`."""
    peak, weight, total = _nothing(q.shape[0], q.shape[1])
    offset = tl.arange(0, KEYS)
    # Blocks are looked up a tile ahead, or Triton would spend its stages on that.
    first = low // KEYS * KEYS
    one, other = _look_up(table, first, low, high, KEYS)
    for start in range(first, high, KEYS):
        key = start + offset
        # The rest of a block is another request's, or was never written.
        read = (key >= low) & (key < high)
        block, slot = one.to(tl.int64), offset if KEYS >= _BLOCK_TOKENS else key % _BLOCK_TOKENS
        place = (block * KV + tl.program_id(0)) * 2 * _BLOCK_TOKENS
        if KEYS > _BLOCK_TOKENS:
            tl.static_assert(not LATENT)
            beyond = ((other - one).to(tl.int64) * KV * 2 - 1) * _BLOCK_TOKENS
            place += tl.where(offset < _BLOCK_TOKENS, 0, beyond)
        one, other = _look_up(table, start + KEYS, low, high, KEYS)
        if LATENT:
            scores, v = _score_latents(
                q, q_rotary, blocks, scales, block, slot, read, DIM, LATENT, SCALE
            )
        else:
            scores, v = _score_keys(q, blocks, scales, place + slot, read, DIM, SCALE)
        age = positions[:, None] - key[None, :]
        if shared_end is not None:
            age = tl.where(key[None, :] < shared_end, tl.maximum(age, 0), age)
        age = age.to(tl.uint32)  # the future wraps around
        scores = tl.where(age < window.to(tl.uint32), scores, float("-inf"))

        higher = tl.maximum(peak, tl.ceil(tl.max(scores, 1)))
        fade, shares = _power_of_two(peak - higher), tl.exp2(scores - higher[:, None])
        weight = weight * fade + tl.sum(shares, 1)
        total = tl.dot(shares.to(q.dtype), v, total * fade[:, None], input_precision="ieee")
        peak = higher
    return peak, weight, total


@triton.jit
def _rows(job, first_pair, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """In a [the job's tokens, HEADS]: each row, and which rows are real."""
    pair = first_pair + tl.arange(0, ROWS)
    row = pair // GROUP * HEADS + pair % GROUP + tl.program_id(0) * GROUP
    return row, pair < tl.load(job + _COUNT) * GROUP


@triton.jit
def _store_mean(
    out, job, row, real, peak, weight, total, sinks, QUERY: tl.constexpr, VALUE: tl.constexpr
):
    if sinks is not None:
        weight += tl.exp2(tl.load(sinks + row % QUERY) * _LOG2_E - peak)
    column = tl.arange(0, total.shape[1])[None, :]
    at = out + tl.load(job + _ROW).to(tl.int64) * QUERY * VALUE + (row[:, None] * VALUE + column)
    tl.store(at, total * (1 / weight)[:, None], real[:, None] & (column < VALUE))


@triton.jit
def _join_partials(
    out,
    job,
    first_pair,
    sums,
    weights,
    sinks,
    first,
    last,
    QUERY: tl.constexpr,
    KV: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Joins a tile's partial sums from `first` to `last`, and stores the result."""
    row, real = _rows(job, first_pair, QUERY, QUERY // KV, ROWS)
    partials, count = tl.load(job + _PARTIALS), tl.load(job + _COUNT)
    column = tl.arange(0, WIDTH)[None, :]
    AT_ONCE: tl.constexpr = 8 if ROWS * WIDTH <= 1024 else 1  # loads in flight together
    peak, weight, total = _nothing(ROWS, WIDTH)
    for some in range(first, last + 1, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):
            at = (partials + (some + offset) * count) * QUERY + row
            live = real & (tl.zeros_like(row) + some + offset <= last)
            inside = live[:, None] & (column < VALUE)
            # Other processors wrote these, so this one's own cache may be stale.
            peak, weight, total = _join(
                peak,
                weight,
                total,
                tl.load(weights + 2 * at, live, _NO_PEAK, cache_modifier=".cg"),
                tl.load(weights + 2 * at + 1, live, 0.0, cache_modifier=".cg"),
                tl.load(sums + at[:, None] * VALUE + column, inside, 0.0, cache_modifier=".cg"),
            )
    _store_mean(out, job, row, real, peak, weight, total, sinks, QUERY, VALUE)


@triton.jit
def _locate(plan, tile, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """A tile's job and first pair, and how many tiles there are. A kind's jobs all have as many."""
    index, first_pair, before, jobs_before = 0, 0, 0, 0
    for kind in tl.static_range(3):
        longest = _JOB_TOKENS if kind == 0 else tl.load(plan + 3) if kind == 1 else 1
        jobs, each = tl.load(plan + kind), (longest * GROUP - 1) // ROWS + 1
        index = tl.where(tile >= before, jobs_before + (tile - before) // each, index)
        first_pair = tl.where(tile >= before, (tile - before) % each * ROWS, first_pair)
        before, jobs_before = before + jobs * each, jobs_before + jobs
    return index, first_pair, before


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
    LATENT: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY_WIDTH: tl.constexpr,
    LONE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BOTH_WAYS: tl.constexpr,
):
    """The grid is (key heads, any number): programs take turns at the plan's tiles."""
    GROUP: tl.constexpr = QUERY // KV
    VALUE: tl.constexpr = LATENT if LATENT else DIM
    _, _, tiles = _locate(plan, 0, GROUP, ROWS)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), disable_licm=True):
        index, first_pair, _ = _locate(plan, tile, GROUP, ROWS)
        job = plan + _HEADER + tokens + index * _FIELDS
        count, position = tl.load(job + _COUNT), tl.load(job + _POSITION)
        table, own_span = plan + tl.load(job + _TABLE), tl.load(job + _SPAN)

        low = tl.maximum(position + first_pair // GROUP - window + 1, 0)
        high = position + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, count)
        shared_end = None
        if BOTH_WAYS:
            shared_end = tl.load(job + _SHARED_END)
            high = tl.maximum(high, shared_end)
        first, last = _span_of(low), _span_of(high - 1)
        split, leading = own_span >= 0, tl.load(job + _LEADING)
        needed = (own_span >= first) & (own_span <= tl.maximum(last, leading))
        if (first_pair < count * GROUP) & (~split | needed):
            pair = first_pair + tl.arange(0, ROWS)
            token, head = pair // GROUP, tl.program_id(0) * GROUP + pair % GROUP
            start, real = qkv + tl.load(job + _ROW).to(tl.int64) * ROW_WIDTH, token < count
            DTYPE: tl.constexpr = qkv.dtype.element_ty
            at = start + (token * ROW_WIDTH + head * VALUE)
            q, q_rotary = _load_part(at, real, None, VALUE, WIDTH, DTYPE), None
            if LATENT:
                at = start + (token * ROW_WIDTH + (QUERY + 1) * LATENT + head * (DIM - LATENT))
                q_rotary = _load_part(at, real, None, DIM - LATENT, ROTARY_WIDTH, DTYPE)

            peak, weight, total = _nothing(ROWS, WIDTH)
            for span in range(
                tl.where(own_span > leading, own_span, first),
                tl.where(split, tl.minimum(own_span, last), last) + 1,
            ):
                span_peak, span_weight, span_total = _sum_span(
                    q,
                    q_rotary,
                    position + token,
                    window,
                    shared_end,
                    tl.maximum(_span_start(span), low),
                    tl.minimum(_span_start(span + 1), high),
                    table,
                    blocks,
                    scales,
                    KV,
                    DIM,
                    LATENT,
                    KEYS,
                    SCALE,
                )
                peak, weight, total = _join(peak, weight, total, span_peak, span_weight, span_total)

            # The job is read again, since no register is free to hold it meanwhile.
            row, real = _rows(job, first_pair, QUERY, GROUP, ROWS)
            if split:
                partials, count = tl.load(job + _PARTIALS), tl.load(job + _COUNT)
                leading, column = tl.load(job + _LEADING), tl.arange(0, WIDTH)[None, :]
                place = (partials + (own_span - leading) * count) * QUERY + row
                tl.store(partial_weights + 2 * place, peak, real)
                tl.store(partial_weights + 2 * place + 1, weight, real)
                inside = real[:, None] & (column < VALUE)
                tl.store(partial_sums + place[:, None] * VALUE + column, total, inside)
                # Nobody waits: whichever span arrives last joins them all, in their order.
                tl.debug_barrier()
                arrived = arrivals + partials * QUERY + first_pair * KV + tl.program_id(0)
                first, last = tl.maximum(first - leading, 0), tl.maximum(last - leading, 0)
                if tl.atomic_add(arrived, 1, sem="acq_rel", scope="gpu") == last - first:
                    tl.store(arrived, 0)
                    sums = out, job, first_pair, partial_sums, partial_weights, sinks, first, last
                    if LONE_ROWS < ROWS and count == 1:  # fewer rows, so more spans at once
                        _join_partials(*sums, QUERY, KV, VALUE, WIDTH, LONE_ROWS)
                    else:
                        _join_partials(*sums, QUERY, KV, VALUE, WIDTH, ROWS)
            else:
                _store_mean(out, job, row, real, peak, weight, total, sinks, QUERY, VALUE)
