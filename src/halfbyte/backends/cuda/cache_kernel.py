"""RoPE and the write to the cache, as one Triton kernel; `cache` describes what is stored."""

# mypy: ignore-errors
# ruff: noqa: N803, N806

import triton
import triton.language as tl

from halfbyte.backends import protocol
from halfbyte.backends.cuda import attention_plan, cache
from halfbyte.backends.cuda.rowwise_kernels import load_halves, store_halves

_BLOCK_TOKENS = tl.constexpr(protocol.BLOCK_TOKENS)
_HEADER = tl.constexpr(attention_plan.HEADER)
_LARGEST_CODE = tl.constexpr(float(cache.LARGEST_CODE))
_LEAST_SCALE = tl.constexpr(cache.LEAST_SCALE)


@triton.jit
def _spread(x, y, DIM: tl.constexpr):
    """`cache.spread` of heads in halves, as butterflies."""
    SIZE: tl.constexpr = DIM & -DIM
    x, y = x.to(tl.float32) * SIZE**-0.5, y.to(tl.float32) * SIZE**-0.5
    column = tl.broadcast_to(tl.arange(0, x.shape[1])[None, :], x.shape)
    for level in tl.static_range(8):
        if 2 << level < SIZE:
            sign = tl.where(column & (1 << level) == 0, 1.0, -1.0)
            x = tl.gather(x, column ^ (1 << level), 1) + sign * x
            y = tl.gather(y, column ^ (1 << level), 1) + sign * y
    return x + y, x - y


@triton.jit
def _store_queries(
    at, x, y, inside, positions, BETA: tl.constexpr, LENGTH: tl.constexpr, DIM: tl.constexpr
):
    """Given positions, scales them as `AttentionSpec.query_scaling` says."""
    if positions is not None:
        lengths = tl.load(positions + tl.program_id(0)) // LENGTH + 1
        gain = 1 + BETA * tl.log(lengths.to(tl.float32))
        x, y = x.to(tl.float32) * gain, y.to(tl.float32) * gain
    store_halves(at, x, y, inside, DIM)


@triton.jit
def _is_finite(x):
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def _quantize(x, y, DTYPE: tl.constexpr):
    x, y = x.to(tl.float32), y.to(tl.float32)
    scale = tl.max(tl.maximum(tl.abs(x), tl.abs(y)), 1) * (1 / _LARGEST_CODE)
    scale = tl.maximum(scale, _LEAST_SCALE).to(DTYPE).to(tl.float32)[:, None]
    x = tl.clamp(tl.floor(tl.div_rn(x, scale) + 0.5), -_LARGEST_CODE, _LARGEST_CODE)
    y = tl.clamp(tl.floor(tl.div_rn(y, scale) + 0.5), -_LARGEST_CODE, _LARGEST_CODE)
    return x.to(tl.int8), y.to(tl.int8), scale


@triton.jit
def store(
    qkv,
    rotation,
    plan,
    blocks,
    scales,
    out,
    positions,
    BETA: tl.constexpr,
    LENGTH: tl.constexpr,
    QUERY: tl.constexpr,
    KV: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
):
    """A token's first programs ready its queries in place, and the rest fill the cache.

    Attention has no job for padding, so its rows of `out` are zeroed here.
    """
    QUERY_PROGRAMS: tl.constexpr = (QUERY + HEADS - 1) // HEADS
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * (QUERY + 2 * KV) * DIM
    slot = tl.zeros([HEADS, 1], tl.int32) + tl.load(plan + _HEADER + token)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, HALF)[None, :]

    if tl.program_id(1) < QUERY_PROGRAMS:
        query, inside = row + head * DIM + column, (head < QUERY) & (column < DIM // 2)
        q0, q1 = load_halves(query, inside, rotation, DIM, HALF)
        if scales is not None:
            q0, q1 = _spread(q0, q1, DIM)
        _store_queries(query, q0, q1, inside, positions, BETA, LENGTH, DIM)
        store_halves(
            out + (token * QUERY + head) * DIM + column, 0.0, 0.0, inside & (slot < 0), DIM
        )
    else:
        head -= QUERY_PROGRAMS * HEADS
        key, inside = row + (QUERY + head) * DIM + column, (head < KV) & (column < DIM // 2)
        k0, k1 = load_halves(key, inside, rotation, DIM, HALF)
        v0, v1 = load_halves(key + KV * DIM, inside, None, DIM, HALF)
        if scales is not None:
            k0, k1 = _spread(k0, k1, DIM)
        finite = _is_finite(k0) & _is_finite(k1) & _is_finite(v0) & _is_finite(v1)
        sound = tl.min(finite.to(tl.int32), 1)[:, None] == 1
        v0, v1 = tl.where(sound, v0, 0.0), tl.where(sound, v1, 0.0)

        place = ((slot // _BLOCK_TOKENS).to(tl.int64) * KV + head) * 2 * _BLOCK_TOKENS
        place += slot % _BLOCK_TOKENS
        if scales is None:
            k0 = tl.where(sound, k0.to(tl.float32), float("nan"))
        else:
            k0, k1, key_scale = _quantize(k0, k1, qkv.dtype.element_ty)
            v0, v1, value_scale = _quantize(v0, v1, qkv.dtype.element_ty)
            stored = (slot >= 0) & (head < KV)
            tl.store(scales + place, tl.where(sound, key_scale, float("nan")), stored)
            tl.store(scales + place + _BLOCK_TOKENS, value_scale, stored)
        target = blocks + place * DIM + column
        store_halves(target, k0, k1, inside & (slot >= 0), DIM)
        store_halves(target + _BLOCK_TOKENS * DIM, v0, v1, inside & (slot >= 0), DIM)


@triton.jit
def _ready_part(
    part, head, real, rotation, SPREAD: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr
):
    """One part of some heads, rotated and spread as needed, with its addresses and their mask."""
    column = tl.arange(0, HALF)[None, :]
    at, inside = part + head * DIM + column, real & (column < DIM // 2)
    x, y = load_halves(at, inside, rotation, DIM, HALF)
    if SPREAD:
        x, y = _spread(x, y, DIM)
    return x, y, at, inside


@triton.jit
def store_latent(
    qkv,
    rotation,
    plan,
    blocks,
    scales,
    out,
    positions,
    BETA: tl.constexpr,
    LENGTH: tl.constexpr,
    QUERY: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROTARY_HALF: tl.constexpr,
):
    """As `store`, for heads with a latent. A token's last program has the key."""
    INT8: tl.constexpr = scales is not None
    token = tl.program_id(0).to(tl.int64)
    latents = qkv + token * (QUERY + 1) * (LATENT + ROTARY)
    slot = tl.zeros([HEADS, 1], tl.int64) + tl.load(plan + _HEADER + token)
    is_key = tl.program_id(1) * HEADS >= QUERY
    head = tl.minimum(tl.program_id(1) * HEADS, QUERY) + tl.arange(0, HEADS)[:, None]
    real = head < QUERY + is_key.to(tl.int32)
    c0, c1, c_at, c_inside = _ready_part(latents, head, real, None, INT8, LATENT, HALF)
    r0, r1, r_at, r_inside = _ready_part(
        latents + (QUERY + 1) * LATENT, head, real, rotation, INT8, ROTARY, ROTARY_HALF
    )

    if is_key:
        finite = tl.min((_is_finite(c0) & _is_finite(c1)).to(tl.int32), 1)
        sound = (finite & tl.min((_is_finite(r0) & _is_finite(r1)).to(tl.int32), 1))[:, None] == 1
        v0, v1 = tl.where(sound, c0, 0.0), tl.where(sound, c1, 0.0)
        if scales is None:
            k0, k1 = tl.where(sound, r0.to(tl.float32), float("nan")), r1
        else:
            v0, v1, latent_scale = _quantize(v0, v1, qkv.dtype.element_ty)
            k0, k1, rotary_scale = _quantize(r0, r1, qkv.dtype.element_ty)
            own = scales + slot + slot // _BLOCK_TOKENS * _BLOCK_TOKENS
            rotary_scale = tl.where(sound, rotary_scale, float("nan"))
            tl.store(own, latent_scale, real & (slot >= 0))
            tl.store(own + _BLOCK_TOKENS, rotary_scale, real & (slot >= 0))
        key = blocks + slot * (LATENT + ROTARY)
        store_halves(key + tl.arange(0, HALF)[None, :], v0, v1, c_inside & (slot >= 0), LATENT)
        key += LATENT
        store_halves(
            key + tl.arange(0, ROTARY_HALF)[None, :], k0, k1, r_inside & (slot >= 0), ROTARY
        )
    else:
        _store_queries(c_at, c0, c1, c_inside, positions, BETA, LENGTH, LATENT)
        _store_queries(r_at, r0, r1, r_inside, positions, BETA, LENGTH, ROTARY)
        padding = out + (token * QUERY + head) * LATENT + tl.arange(0, HALF)[None, :]
        store_halves(padding, 0.0, 0.0, c_inside & (slot < 0), LATENT)


@triton.jit
def spread_heads(
    x, COUNT: tl.constexpr, DIM: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr
):
    """`cache.spread` in place. It is its own inverse, so it restores a mean of spread latents."""
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    row = x + tl.program_id(0).to(tl.int64) * COUNT * DIM
    first, second, at, inside = _ready_part(row, head, head < COUNT, None, True, DIM, HALF)
    store_halves(at, first, second, inside, DIM)
