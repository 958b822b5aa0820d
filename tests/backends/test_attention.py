"""Paged attention against the textbook formula in float64."""

import numpy as np
import pytest

from halfbyte.backends.protocol import BLOCK_TOKENS, AttentionSpec, Batch, Heads

TOKENS = 300
TABLE = np.random.default_rng(0).permutation(-(-TOKENS // BLOCK_TOKENS)).astype(np.int32)


def random_qkv(heads):
    width = (heads.query + 2 * heads.kv) * heads.dim
    return np.random.default_rng(1).standard_normal((TOKENS, width), np.float32)


def reference(qkv, heads, window, causal=True):
    split = qkv.astype(np.float64).reshape(TOKENS, -1, heads.dim).transpose(1, 0, 2)
    q, k, v = np.split(split, [heads.query, heads.query + heads.kv])
    k, v = (np.repeat(x, heads.query // heads.kv, axis=0) for x in (k, v))
    age = np.arange(TOKENS)[:, None] - np.arange(TOKENS)
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(heads.dim)
    scores[:, (causal & (age < 0)) | (age >= (window or TOKENS))] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(TOKENS, -1)


def attend(ops, heads, qkv, window=None, cuts=(), cache=None):
    cache = cache or ops.allocate_cache(2, heads, len(TABLE))
    parts, spec = [], AttentionSpec(heads, window, group=0, layer=1)
    for run in np.split(np.arange(TOKENS, dtype=np.int32), cuts):
        batch = Batch(run, run, np.array([0, len(run)], np.int32), (TABLE[None],))
        parts.append(ops.paged_attention(qkv[run], spec, None, cache, batch))
    return np.concatenate(parts)


@pytest.mark.parametrize(
    "heads", [Heads(8, 2, 128), Heads(7, 1, 100), Heads(2, 2, 6), Heads(1, 1, 288)]
)
@pytest.mark.parametrize("window", [None, 1, 45, 200])
@pytest.mark.parametrize(("precision", "bound"), [("exact", 1e-5), ("fast", 3e-4)])
def test_attention_is_right_however_it_is_cut(backend_for, heads, window, precision, bound):
    ops, qkv = backend_for(precision), random_qkv(heads)
    whole = attend(ops, heads, qkv, window)
    np.testing.assert_allclose(whole, reference(qkv, heads, window), atol=bound)

    ops = backend_for(precision, threads=4)
    used = ops.allocate_cache(2, heads, len(TABLE))
    attend(ops, heads, np.full_like(qkv, np.nan), cache=used)  # an earlier owner must not matter
    cuts = [1, 2, 31, 33, 127, 128, 129, 299]
    assert np.array_equal(attend(ops, heads, qkv, window, cuts, used), whole)


def test_values_beyond_float16_survive_the_16_bit_cache(backend_for):
    ops, heads = backend_for(), Heads(2, 1, 32)
    qkv = random_qkv(heads)
    qkv[:, -heads.dim :] *= 1e7
    found = attend(ops, heads, qkv)
    np.testing.assert_allclose(found / 1e7, reference(qkv, heads, None) / 1e7, atol=3e-4)


@pytest.mark.parametrize("column", [64, 96], ids=["key", "value"])
@pytest.mark.parametrize(
    ("precision", "cache_type"), [("exact", "auto"), ("fast", "auto"), ("fast", "int8")]
)
def test_nan_spoils_just_the_tokens_that_see_it(backend_for, column, precision, cache_type):
    ops, heads = backend_for(precision, cache_type=cache_type), Heads(2, 1, 32)
    qkv = random_qkv(heads)
    qkv[5, column] = np.nan
    found = attend(ops, heads, qkv)
    assert np.isfinite(found[:5]).all()
    assert np.isnan(found[5:]).all()


def test_a_block_outside_the_cache_is_refused(backend_for):
    ops, heads = backend_for(), Heads(2, 1, 32)
    with pytest.raises(ValueError, match="out of range"):
        attend(ops, heads, random_qkv(heads), cache=ops.allocate_cache(2, heads, len(TABLE) - 1))


@pytest.mark.parametrize("heads", [Heads(8, 2, 128), Heads(3, 1, 80), Heads(2, 2, 6)])
def test_the_8_bit_cache_is_close_and_keeps_its_bits_however_it_is_cut(backend_for, heads):
    ops, qkv = backend_for(cache_type="int8"), random_qkv(heads)
    whole = attend(ops, heads, qkv, 200)
    expected = reference(qkv, heads, 200)
    assert np.linalg.norm(whole - expected) < 0.012 * np.linalg.norm(expected)
    cut = attend(ops, heads, qkv, 200, [1, 31, 33, 129, 299])
    assert np.array_equal(cut, whole)


def test_one_large_element_of_every_key_does_not_use_up_8_bits(backend_for):
    ops, heads = backend_for(cache_type="int8"), Heads(2, 1, 128)
    qkv = random_qkv(heads)
    qkv[:, 2 * 128 + 7] += 50  # rounded as it is, the error would be 0.11
    found = attend(ops, heads, qkv)
    expected = reference(qkv, heads, None)
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_the_8_bit_cache_takes_half_the_memory(backend_for):
    small, usual = (
        backend_for(cache_type=cache_type).cache_block_bytes(40, Heads(32, 8, 128))
        for cache_type in ("int8", "auto")
    )
    assert small / usual == pytest.approx(0.5, abs=0.01)


def test_a_copied_block_serves_and_blocks_before_the_window_are_not_read(backend_for):
    ops, heads = backend_for(), Heads(2, 1, 32)
    qkv, cache = random_qkv(heads), ops.allocate_cache(2, heads, len(TABLE) + 1)
    whole = attend(ops, heads, qkv, window=45, cache=cache)
    table = TABLE.copy()
    cache.copy([table[-2]], [len(TABLE)])
    cache.release([table[-2]])
    table[-2], table[: (TOKENS - 45) // BLOCK_TOKENS] = len(TABLE), -1
    last = np.int32([TOKENS - 1])
    batch = Batch(last, last, np.int32([0, 1]), (table[None],))
    spec = AttentionSpec(heads, 45, group=0, layer=1)
    assert np.array_equal(ops.paged_attention(qkv[last], spec, None, cache, batch), whole[last])


@pytest.mark.parametrize("heads", [Heads(4, 4, 64), Heads(6, 2, 10)])
@pytest.mark.parametrize(("precision", "bound"), [("exact", 1e-5), ("fast", 3e-4)])
def test_full_attention_sees_later_tokens_and_is_never_8_bit(backend_for, heads, precision, bound):
    qkv = random_qkv(heads)
    found = backend_for(precision, 2, "int8").full_attention(qkv, heads)
    np.testing.assert_allclose(found, reference(qkv, heads, None, causal=False), atol=bound)
