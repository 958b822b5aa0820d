"""Triton kernels in which a program has one token. Arithmetic is float32, rounded once."""

# mypy: ignore-errors
# ruff: noqa: N803

import triton
import triton.language as tl


@triton.jit
def inverse_rms(sum_of_squares, eps, COUNT: tl.constexpr):
    # If the sum overflowed, scaling by 0 would hide it.
    finite = sum_of_squares < float("inf")
    return tl.where(finite, tl.rsqrt(sum_of_squares * (1.0 / COUNT) + eps), float("nan"))


@triton.jit
def add_rms_norm(x, residual, weight, out, stream, eps, HIDDEN: tl.constexpr, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0).to(tl.int64) * HIDDEN + column, column < HIDDEN
    gains = tl.load(weight + column, inside)
    total = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0)
    tl.store(out + at, total * inverse_rms(tl.sum(total * total), eps, HIDDEN) * gains, inside)
    if stream is not None:
        tl.store(stream + at, total, inside)


@triton.jit
def softcap(x, COUNT: tl.constexpr, WIDTH: tl.constexpr, LIMIT: tl.constexpr):
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    x += tl.program_id(0).to(tl.int64) * COUNT + column
    values = tl.load(x, column < COUNT, 0.0)
    decay = tl.exp(tl.abs(values) * (-2 / LIMIT))
    size = tl.where(tl.abs(values) < float("inf"), LIMIT * (1 - decay) / (1 + decay), float("nan"))
    tl.store(x, tl.where(values < 0, -size, size), column < COUNT)


@triton.jit
def activate(
    x,
    out,
    INNER: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
    ERF: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = column < INNER
    x += row * (2 * INNER if GATED else INNER) + column
    gate = tl.load(x, inside, 0.0).to(tl.float32)
    gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike a minimum, it keeps NaN
    steep = gate * (SLOPE + CUBIC * gate * gate)
    result = gate * 0.5 * (1 + tl.erf(gate * 0.5**0.5)) if ERF else gate / (1 + tl.exp(-steep))
    if GATED:
        up = tl.load(x + INNER, inside, 0.0).to(tl.float32)
        result *= tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + SHIFT
    tl.store(out + row * INNER + column, result, inside)


@triton.jit
def sigmoid_gate(x, gate, HIDDEN: tl.constexpr, GATES: tl.constexpr, WIDTH: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    x += row * HIDDEN + column
    values = tl.load(x, column < HIDDEN, 0.0).to(tl.float32)
    gates = (
        tl.load(gate + row) if GATES == 1 else tl.load(gate + row * GATES + column, column < HIDDEN)
    )
    tl.store(x, values / (1 + tl.exp(-gates.to(tl.float32))), column < HIDDEN)


@triton.jit
def norm_heads(
    qkv,
    query_weight,
    key_weight,
    eps,
    QUERY: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at = qkv + (tl.program_id(0).to(tl.int64) * (QUERY + 2 * KV) + head) * DIM + column
    inside = (head < COUNT) & (column < DIM)
    x = tl.load(at, inside, 0.0).to(tl.float32)
    query_gains = tl.load(query_weight + column, column < DIM)
    gains = tl.where(head < QUERY, query_gains, tl.load(key_weight + column, column < DIM))
    if COUNT > QUERY + KV:
        gains = tl.where(head < QUERY + KV, gains, 1.0)
    tl.store(at, x * inverse_rms(tl.sum(x * x, 1), eps, DIM)[:, None] * gains, inside)


@triton.jit
def load_halves(at, inside, rotation, DIM: tl.constexpr, HALF: tl.constexpr):
    """Both halves of some heads, turned if there is a rotation, in the type they came in."""
    x, y = tl.load(at, inside, 0.0), tl.load(at + DIM // 2, inside, 0.0)
    if rotation is not None:
        column = tl.arange(0, HALF)[None, :]
        turn = rotation + tl.program_id(0).to(tl.int64) * DIM + column
        cos = tl.load(turn, column < DIM // 2, 0.0)
        sin = tl.load(turn + DIM // 2, column < DIM // 2, 0.0)
        a, b = x.to(tl.float32), y.to(tl.float32)
        x, y = (a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)
    return x, y


@triton.jit
def store_halves(at, x, y, inside, DIM: tl.constexpr):
    tl.store(at, x, inside)
    tl.store(at + DIM // 2, y, inside)


@triton.jit
def rope(
    qkv,
    rotation,
    QUERY: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
):
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, HALF)[None, :]
    at = qkv + (tl.program_id(0).to(tl.int64) * (QUERY + 2 * KV) + head) * DIM + column
    inside = (head < QUERY + KV) & (column < DIM // 2)
    x, y = load_halves(at, inside, rotation, DIM, HALF)
    store_halves(at, x, y, inside, DIM)
