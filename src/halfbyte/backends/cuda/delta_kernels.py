"""A gated delta net layer as three Triton kernels; see `DeltaRule`, and states.py for a slot.

Only the middle one takes a sequence's tokens in turn. Its one loop serves prompts and lone tokens,
so no bit depends on where a step begins. Runs are found from the slots and positions on the card,
so a graph serves any batch.
"""

# mypy: ignore-errors
# ruff: noqa: N803, N806

import triton
import triton.language as tl

from halfbyte.backends.cuda.rowwise_kernels import inverse_rms


@triton.jit
def _if(condition, mask):
    """condition & mask, which Triton's interpreter gives the wrong type."""
    return (condition.to(tl.int32) * mask.to(tl.int32)) != 0


@triton.jit
def _silu(x):
    return x / (1 + tl.exp(-x))


@triton.jit
def _softplus(x):
    # Below 0.01, adding 1 would round most of it away; and a large rate multiplies the result.
    e = tl.exp(-tl.abs(x))
    small = e * (1 - e * (0.5 - e * (1 / 3)))
    return tl.where(x > 0, x, 0.0) + tl.where(e < 0.01, small, tl.log(1 + e))


@triton.jit
def convolve(
    qkvz,
    ba,
    weights,
    log_decay,
    time_bias,
    states,
    slots,
    positions,
    qkv,
    gates,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A program gives one token's head of `qkv`, and for a value head its beta and its decay."""
    KEYS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = KEYS + HEADS * VALUE_DIM
    MATRICES: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    SLOT: tl.constexpr = MATRICES + (TAPS - 1) * CHANNELS
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head = part - 2 * KEY_HEADS
    dim = tl.where(head < 0, KEY_DIM, VALUE_DIM)
    first = tl.where(head < 0, part * KEY_DIM, KEYS + head * VALUE_DIM)
    column = tl.arange(0, WIDTH)
    inside, tails = column < dim, states + MATRICES + first + column
    target = tl.load(slots + 2 * row + 1).to(tl.int64)

    # Back through the run, and from its first token on through the tail in that token's slot.
    total, source, beyond = tl.zeros((WIDTH,), tl.float32), row * 0 - 1, row * 0
    for age in tl.static_range(TAPS):
        in_run = beyond == 0
        at = qkvz + (row - age) * (CHANNELS + HEADS * VALUE_DIM) + first + column
        x = tl.load(at, _if(in_run, inside), 0.0).to(tl.float32)
        kept = tails + source * SLOT + (TAPS - 1 - beyond) * CHANNELS
        x = tl.where(in_run, x, tl.load(kept, _if(source >= 0, inside), 0.0))
        total += x * tl.load(weights + first * TAPS + (TAPS - 1 - age) * dim + column, inside, 0.0)
        if age < TAPS - 1:
            tl.store(
                tails + target * SLOT + (TAPS - 2 - age) * CHANNELS, x, _if(target >= 0, inside)
            )
            source = tl.where(in_run, tl.load(slots + 2 * (row - age), in_run, -1), source)
            position = tl.load(positions + row - age, in_run, 0)
            beyond += ((source >= 0) | (position == 0)).to(tl.int64)

    y = _silu(total)
    if head < 0:
        length = tl.where(part < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        y *= length * inverse_rms(tl.sum(y * y), 1e-6, 1)
    else:
        b = row * 2 * HEADS + head
        time = _softplus(tl.load(ba + b + HEADS) + tl.load(time_bias + head))
        tl.store(gates + b, 1 / (1 + tl.exp(-tl.load(ba + b))))
        tl.store(gates + b + HEADS, tl.exp(tl.load(log_decay + head) * time))
    tl.store(qkv + row * CHANNELS + first + column, y, inside)


@triton.jit(do_not_specialize=["tokens"])
def recur(
    qkv,
    gates,
    states,
    slots,
    positions,
    out,
    tokens,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    STARTS: tl.constexpr,
):
    """A program keeps a strip of a head's matrix in registers through a run.

    It takes the runs that begin at every STARTS-th token, so a prompt launches few idle programs.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM + (TAPS - 1) * CHANNELS
    head = tl.program_id(1)
    i = tl.arange(0, ROWS)[:, None]
    j = tl.program_id(0) * STRIP + tl.arange(0, STRIP)[None, :]
    in_key, in_value = i < KEY_DIM, j < VALUE_DIM
    strip = states + (head * KEY_DIM + i) * VALUE_DIM + j
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + i
    values = qkv + 2 * KEYS + head * VALUE_DIM + j

    first = tl.program_id(2).to(tl.int64)
    while first < tokens:
        source = tl.load(slots + 2 * first).to(tl.int64)
        if (source >= 0) | (tl.load(positions + first) == 0):
            state = tl.load(strip + source * SLOT, _if(source >= 0, in_key & in_value), 0.0)
            inputs = _inputs(
                queries, values, gates + head, slots, first, in_key, in_value, KEYS, CHANNELS, HEADS
            )
            # Triton 3.7 and earlier cannot carry these tensors through a `while`.
            for row in range(first, _end_of_run(slots, positions, first, tokens)):
                q, k, v, beta, decay, target = inputs
                # The next token's inputs arrive while this one is computed.
                after = tl.minimum(row + 1, tokens - 1)
                inputs = _inputs(
                    queries,
                    values,
                    gates + head,
                    slots,
                    after,
                    in_key,
                    in_value,
                    KEYS,
                    CHANNELS,
                    HEADS,
                )

                state *= decay
                state += k * ((v - tl.sum(state * k, 0, keep_dims=True)) * beta)
                read = tl.sum(state * q, 0, keep_dims=True)
                tl.store(out + (row * HEADS + head) * VALUE_DIM + j, read, in_value)
                if target >= 0:
                    tl.store(strip + target.to(tl.int64) * SLOT, state, in_key & in_value)
        first += STARTS


@triton.jit
def _end_of_run(slots, positions, first, tokens):
    LANES: tl.constexpr = 32
    lane = tl.arange(0, LANES)
    end, goes_on = first + 1, first >= 0
    while goes_on:
        row = end + lane
        inside = row < tokens
        same = (tl.load(slots + 2 * row, inside, 0) < 0) & (tl.load(positions + row, inside, 0) > 0)
        count = tl.min(tl.where(same, LANES, lane))
        end, goes_on = end + count, count == LANES
    return end


@triton.jit
def _inputs(
    queries,
    values,
    gates,
    slots,
    row,
    in_key,
    in_value,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
):
    return (
        tl.load(queries + row * CHANNELS, in_key, 0.0),
        tl.load(queries + row * CHANNELS + KEYS, in_key, 0.0),
        tl.load(values + row * CHANNELS, in_value, 0.0),
        tl.load(gates + row * 2 * HEADS),
        tl.load(gates + row * 2 * HEADS + HEADS),
        tl.load(slots + 2 * row + 1),
    )


@triton.jit
def gated_norm(
    x,
    qkvz,
    weight,
    out,
    eps,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    at, inside = tl.program_id(1) * DIM + column, column < DIM
    y = tl.load(x + row * HEADS * DIM + at, inside, 0.0)
    z = tl.load(qkvz + row * (CHANNELS + HEADS * DIM) + CHANNELS + at, inside, 0.0).to(tl.float32)
    y *= inverse_rms(tl.sum(y * y), eps, DIM) * tl.load(weight + column, inside, 0.0)
    tl.store(out + row * HEADS * DIM + at, y * _silu(z), inside)
