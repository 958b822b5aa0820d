"""Paged attention against the textbook formula in float64."""

from dataclasses import replace

import numpy as np
import pytest

from halfbyte.backends.protocol import BLOCK_TOKENS, AttentionSpec, Batch, Heads
from tests.support.attention import reference, row_width

TOKENS = 300
TABLE = np.random.default_rng(0).permutation(-(-TOKENS // BLOCK_TOKENS)).astype(np.int32)


def random_qkv(heads):
    return np.random.default_rng(1).standard_normal((TOKENS, row_width(heads)), np.float32)


def attend(ops, heads, qkv, window=None, cuts=(), cache=None):
    cache = cache or ops.allocate_cache(2, heads, len(TABLE))
    parts, spec = [], AttentionSpec(heads, window, group=0, layer=1)
    for run in np.split(np.arange(TOKENS, dtype=np.int32), cuts):
        batch = Batch(run, run, np.array([0, len(run)], np.int32), (TABLE[None],))
        parts.append(ops.paged_attention(qkv[run], spec, None, cache, batch))
    return np.concatenate(parts)


@pytest.mark.parametrize(
    "heads",
    [Heads(8, 2, 128), Heads(7, 1, 100), Heads(2, 2, 6), Heads(1, 1, 288), Heads(5, 1, 46, 36)],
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


@pytest.mark.parametrize("window", [None, 5, 150])
def test_an_images_tokens_see_each_other_within_the_window(backend_for, window):
    heads, images = Heads(4, 2, 24), np.int32([(0, 3), (3, 9), (40, 170), (250, 300)])
    ops, qkv = backend_for("exact", threads=3), random_qkv(heads)

    def results(cuts, both_ways=True):
        cache = ops.allocate_cache(1, heads, len(TABLE))
        spec = AttentionSpec(heads, window, 0, 0, both_ways=both_ways)
        for run in np.split(np.arange(TOKENS, dtype=np.int32), cuts):
            spans = images[np.isin(images[:, 0], run)] - run[0]
            batch = Batch(run, run, np.int32([0, len(run)]), (TABLE[None],), spans=spans)
            yield from ops.paged_attention(qkv[run], spec, None, cache, batch)

    whole = [*results([])]
    np.testing.assert_allclose(whole, reference(qkv, heads, window, images=images), atol=1e-5)
    assert np.array_equal([*results([3, 20, 40, 170, 249])], whole)
    assert np.array_equal([*results([], both_ways=False)], attend(ops, heads, qkv, window))


def test_values_beyond_float16_survive_the_16_bit_cache(backend_for):
    ops, heads = backend_for(), Heads(2, 1, 32)
    qkv = random_qkv(heads)
    qkv[:, -heads.dim :] *= 1e7
    found = attend(ops, heads, qkv)
    np.testing.assert_allclose(found / 1e7, reference(qkv, heads, None) / 1e7, atol=3e-4)


@pytest.mark.parametrize(
    ("latent", "column"),
    [(0, 64), (0, 96), (16, 32), (16, 80)],
    ids=["key", "value", "latent", "rotary"],
)
@pytest.mark.parametrize(
    ("precision", "cache_type"), [("exact", "auto"), ("fast", "auto"), ("fast", "int8")]
)
def test_nan_spoils_just_the_tokens_that_see_it(backend_for, latent, column, precision, cache_type):
    ops, heads = backend_for(precision, cache_type=cache_type), Heads(2, 1, 32, latent)
    qkv = random_qkv(heads)
    qkv[5, column] = np.nan
    found = attend(ops, heads, qkv)
    assert np.isfinite(found[:5]).all()
    assert np.isnan(found[5:]).all()


def test_a_block_outside_the_cache_is_refused(backend_for):
    ops, heads = backend_for(), Heads(2, 1, 32)
    with pytest.raises(ValueError, match="out of range"):
        attend(ops, heads, random_qkv(heads), cache=ops.allocate_cache(2, heads, len(TABLE) - 1))


@pytest.mark.parametrize(
    "heads", [Heads(8, 2, 128), Heads(3, 1, 80), Heads(2, 2, 6), Heads(3, 1, 80, 64)]
)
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


def test_a_latent_is_stored_once(backend_for):
    ops = backend_for()
    assert ops.cache_block_bytes(36, Heads(32, 1, 320, 256)) == 36 * BLOCK_TOKENS * (2 * 320 + 8)


def test_large_elements_of_a_latent_or_its_rotary_part_do_not_use_up_8_bits(backend_for):
    ops, heads = backend_for(cache_type="int8"), Heads(1, 1, 160, 128)
    qkv = random_qkv(heads)
    qkv[:, 128 + 7] += 50
    qkv[:, -32:] *= 1000
    qkv[:, -64:-32] /= 1000
    found, expected = attend(ops, heads, qkv), reference(qkv, heads, None)
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(np.delete(expected, 7, axis=1))


@pytest.mark.parametrize(
    ("heads", "length", "window"),
    [
        (Heads(8, 2, 32), 700, None),
        (Heads(32, 1, 320, 256), 600, None),
        (Heads(2, 1, 544, 512), 600, 300),
        (Heads(3, 1, 12, 8), 17_000, None),  # where segments have lengthened
    ],
)
def test_a_short_run_gets_its_tokens_own_bits_on_any_threads(backend_for, heads, length, window):
    qkv = np.random.default_rng(1).standard_normal((length, row_width(heads)), np.float32)
    table = np.arange(-(-length // BLOCK_TOKENS), dtype=np.int32)
    spec = AttentionSpec(heads, window, 0, 0, query_scaling=(0.3, length - 5))
    cache = backend_for("exact").allocate_cache(1, heads, len(table))

    def step(start, stop, threads, spec=spec):
        run = np.arange(start, stop, dtype=np.int32)
        batch = Batch(run, run, np.int32([0, len(run)]), (table[None],))
        return backend_for("exact", threads).paged_attention(qkv[run], spec, None, cache, batch)

    start = length - 16
    step(0, start, 1, replace(spec, window=1))
    lone = np.concatenate([step(at, at + 1, 1) for at in range(start, length)])
    expected = reference(qkv, heads, window, start, query_scaling=spec.query_scaling)
    np.testing.assert_allclose(lone, expected, atol=1e-5)
    for threads, count in (1, 16), (2, 16), (5, 16), (5, 3), (5, 1):
        assert np.array_equal(step(length - count, length, threads), lone[-count:])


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
    np.testing.assert_allclose(
        found, reference(qkv, heads, None, images=[(0, len(qkv))]), atol=bound
    )
