"""Paged attention, by Triton and by PyTorch, against the textbook formula in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from halfbyte.backends.cuda import attention_plan
from halfbyte.backends.cuda.attention_plan import AttentionPlan, plan_capacity, write_plan
from halfbyte.backends.cuda.cache import PagedCache
from halfbyte.backends.protocol import BLOCK_TOKENS, AttentionSpec, Batch, Heads
from tests.support import attention
from tests.support.cuda import card_here, typical_card
from tests.support.cuda_layers import BOTH, ROUNDING, open_layers, relative_error, to_card
from tests.support.matrix import exhaustive, slow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN

SMALL = Heads(2, 1, 32)


class Rig:
    """Sequences that share a cache, which starts full of NaN."""

    def __init__(self, kind, heads, lengths, precision="fast", int8=False, window=None):
        self.card, self.heads, self.window = card_here(precision), heads, window
        self.layers = open_layers(kind, self.card)
        random = np.random.default_rng(0)
        width = attention.row_width(heads)
        self.qkv = [to_card(random.standard_normal((n, width)), self.card) for n in lengths]
        blocks = -(-max(lengths) // BLOCK_TOKENS)
        self.tables = random.permutation(len(lengths) * blocks).reshape(-1, blocks).astype(np.int32)
        self.cache = PagedCache(2, heads, self.tables.size, self.card.dtype, int8, self.card.device)
        self.cache.blocks.fill_(127 if int8 else torch.nan)
        for floats in (self.cache.scales, self.cache.partial_sums, self.cache.partial_weights):
            if floats is not None:
                floats.fill_(torch.nan)

    def step(self, *runs, padding=0, layers=None, rotation=None, spans=None, **spec):
        """Runs are (sequence, start, stop): -> the rows of each, then those of the padding."""
        positions = np.concatenate([np.arange(a, b, dtype=np.int32) for _, a, b in runs])
        counts = [stop - start for _, start, stop in runs]
        tables = self.tables[[sequence for sequence, _, _ in runs]]
        for table, (_, start, stop) in zip(tables, runs, strict=True):
            table[: max(start - (self.window or stop) + 1, 0) // BLOCK_TOKENS] = -1
            table[-(-stop // BLOCK_TOKENS) :] = 2**30
        batch = Batch(positions, positions, np.cumsum([0, *counts], dtype=np.int32), (tables,))
        batch = replace(batch, spans=spans)
        tokens = len(positions) + padding
        words = np.full(plan_capacity(tokens, len(runs), positions.max() + 1), -7, np.int32)
        used = write_plan(words, batch, tokens)
        self.run_jobs, self.lone_jobs = words[1:3]
        padded = to_card(np.pad(positions, (0, padding)), self.card, torch.int32)
        plan = AttentionPlan(
            to_card(words[:used], self.card, torch.int32), len(runs), batch, padded
        )
        rows = [self.qkv[sequence][start:stop] for sequence, start, stop in runs]
        qkv = torch.cat([*rows, rows[0].new_full((padding, rows[0].shape[1]), torch.nan)])
        attend = (layers or self.layers).paged_attention
        spec = replace(AttentionSpec(self.heads, self.window, 0, 1), **spec)
        qkv = qkv[:, : attention.row_width(spec.heads)].contiguous()
        return attend(qkv, self.cache, spec, plan, rotation).split([*counts, padding])

    def recall(self, sequence, stop):
        """Caches a sequence's start, by the version that is quick without a GPU."""
        self.step((sequence, 0, stop), layers=open_layers("plain", self.card))

    def error(self, found, sequence, start):
        expected = reference(self.qkv[sequence], self.heads, self.window, start, start + len(found))
        return relative_error(found, expected)


def reference(qkv, heads, window, start, stop, **how):
    return attention.reference(qkv[:stop].double().cpu().numpy(), heads, window, start, **how)


def bound(rig):
    # A code is off by up to 1/254 of the largest element, which is about 3 of the typical one.
    return 2 * ROUNDING[rig.card.dtype] + (0.02 if rig.cache.scales is not None else 0)


@BOTH
@pytest.mark.parametrize(
    ("heads", "precision", "int8", "window"),
    [
        (Heads(4, 2, 32), "fast", False, None),
        slow(Heads(3, 1, 80), "exact", False, 45),
        slow(Heads(2, 1, 96), "fast", True, 200),
        exhaustive(Heads(8, 2, 128), "fast", False, 100),
        exhaustive(Heads(9, 9, 64), "fast", False, 1),
        exhaustive(Heads(7, 1, 100), "exact", True, None),
        slow(Heads(2, 2, 6), "fast", True, 300),
        exhaustive(Heads(4, 1, 160), "fast", False, None),
        exhaustive(Heads(2, 1, 256), "fast", True, None),
        exhaustive(Heads(24, 1, 32), "exact", False, 33),
        slow(Heads(1, 1, 544), "fast", False, None),
        slow(Heads(3, 1, 512), "fast", False, 100),
        exhaustive(Heads(16, 1, 512), "exact", True, 100),
        exhaustive(Heads(1, 1, 288), "fast", True, None),
        exhaustive(Heads(3, 1, 46, 36), "exact", False, 300),
        slow(Heads(2, 1, 48, 32), "fast", True, None),
        exhaustive(Heads(32, 1, 320, 256), "fast", False, None),
        exhaustive(Heads(20, 1, 320, 256), "exact", True, 200),
    ],
    ids=str,
)
def test_a_mixed_batch_is_right(kind, heads, precision, int8, window):
    rig = Rig(kind, heads, [5, 601, 260, 41], precision, int8, window)
    runs = [(0, 0, 5), (1, 600, 601), (2, 250, 260), (3, 40, 41)]
    for sequence, start, _ in runs[1:]:
        rig.recall(sequence, start)
    *found, padding = rig.step(*runs, padding=2)
    assert rig.lone_jobs == 3 + 1
    for rows, (sequence, start, _) in zip(found, runs, strict=True):
        assert rig.error(rows, sequence, start) < bound(rig)
    assert not padding.any()
    assert not rig.cache.arrivals.any()


@pytest.mark.parametrize(
    ("kind", "window"),
    [("plain", 20), slow("triton", 20), exhaustive("plain", None), exhaustive("triton", None)],
)
def test_an_images_tokens_see_each_other_within_the_window(kind, window):
    """One image is longer than a job. Another is in a short run, which is split at 768."""
    rig = Rig(kind, SMALL, [76, 772, 9], window=window)
    runs, images = [(0, 0, 76), (1, 764, 772), (2, 8, 9)], [[(2, 70), (71, 76)], [(765, 771)], []]
    for sequence, start, _ in runs[1:]:
        rig.recall(sequence, start)
    found = rig.step(*runs, spans=np.int32([(2, 70), (71, 76), (77, 83)]), both_ways=True)
    for rows, (sequence, start, stop), own in zip(found, runs, images, strict=False):
        expected = reference(rig.qkv[sequence], SMALL, window, start, stop, images=own)
        assert relative_error(rows, expected) < bound(rig)
    assert not rig.cache.arrivals.any()


@pytest.mark.parametrize(
    ("precision", "int8", "window"),
    [("fast", False, None), exhaustive("exact", False, 300), exhaustive("fast", True, 40)],
)
@pytest.mark.parametrize("heads", [Heads(3, 1, 32), Heads(3, 1, 48, 32)], ids=str)
@pytest.mark.slow
@pytest.mark.usefixtures("products_in_one_order")
def test_bits_do_not_depend_on_the_batch_or_the_chunks(heads, precision, int8, window):
    rig = Rig("triton", heads, [780, 9], precision, int8, window)
    rig.recall(0, 760)
    whole = rig.step((0, 760, 780))[0]
    parts = [
        rig.step((0, 760, 761))[0],
        rig.step((1, 0, 9), (0, 761, 767))[1],
        rig.step((0, 767, 768), padding=3)[0],
        rig.step((0, 768, 769), (1, 8, 9))[0],
        rig.step((0, 769, 780))[0],
    ]
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "partials", "jobs"),
    [(None, 64, 4), (300, 63, 3), exhaustive(None, 16, 1), exhaustive(9, 48, 3)],
)
@pytest.mark.usefixtures("products_in_one_order")
def test_a_short_run_is_split_and_has_its_tokens_own_bits(window, partials, jobs, monkeypatch):
    """It ends in another span than it starts in, and has several tiles."""
    rig, scaling = Rig("triton", Heads(10, 2, 16), [771], window=window), (0.3, 760)
    rig.recall(0, 754)
    whole = rig.step((0, 754, 771), query_scaling=scaling)[0][1:]
    assert rig.run_jobs == 0
    expected = reference(rig.qkv[0], rig.heads, window, 755, 771, query_scaling=scaling)
    assert relative_error(whole, expected) < 2 * bound(rig)  # the queries are rounded again
    assert torch.equal(rig.step((0, 770, 771), query_scaling=scaling)[0], whole[-1:])
    monkeypatch.setattr(attention_plan, "MOST_PARTIALS", partials)
    assert torch.equal(rig.step((0, 755, 771), query_scaling=scaling)[0], whole)
    assert rig.run_jobs == jobs
    assert not rig.cache.arrivals.any()


@BOTH
@pytest.mark.parametrize("int8", [False, True])
def test_a_latents_rotary_part_turns_and_its_queries_grow_with_position(kind, int8):
    heads, scaling = Heads(9, 1, 40, 24), (0.5, 2)
    rig = Rig(kind, heads, [5], "exact", int8)
    angles = np.arange(5)[:, None, None] * np.linspace(0.1, 1, 8)
    rotation = to_card(np.hstack([np.cos(angles), np.sin(angles)]), rig.card)
    found = rig.step((0, 0, 5), rotation=rotation, query_scaling=scaling)[0]
    rotary = rig.qkv[0][:, 10 * 24 :].view(5, 10, 2, 8)
    turned = (rotary[:, :, 0] + 1j * rotary[:, :, 1]).cpu().numpy() * np.exp(1j * angles)
    rotary[:] = to_card(np.stack([turned.real, turned.imag], axis=2), rig.card)
    expected = reference(rig.qkv[0], heads, None, 0, 5, query_scaling=scaling)
    assert relative_error(found, expected) < bound(rig)


@pytest.mark.slow
@BOTH
def test_a_prompt_of_several_jobs_is_right(kind):
    length = 130 if kind == "triton" else 1100
    rig = Rig(kind, Heads(3, 1, 32), [length], window=length - 20)
    assert rig.error(rig.step((0, 0, length))[0], 0, 0) < bound(rig)


@pytest.mark.slow
@pytest.mark.parametrize("window", [exhaustive(None), 1500])
def test_long_spans_are_right_split_or_not(window, monkeypatch):
    rig = Rig("triton", SMALL, [10_250], "exact", window=window)
    rig.qkv[0][:, : SMALL.query * SMALL.dim] *= 4  # so that the spans' peaks differ
    rig.recall(0, 10_249)
    split = rig.step((0, 10_249, 10_250))[0]
    assert rig.lone_jobs == 32 + 3
    assert rig.error(split, 0, 10_249) < bound(rig)
    monkeypatch.setattr(attention_plan, "MOST_PARTIALS", 2)
    assert torch.equal(rig.step((0, 10_249, 10_250))[0], split)
    assert rig.lone_jobs == 2


@BOTH
@pytest.mark.parametrize("int8", [False, True])
def test_only_the_batchs_own_slots_are_written(kind, int8):
    rig = Rig(kind, SMALL, [34], int8=int8)
    rig.cache.blocks.zero_()
    rig.step((0, 30, 34), padding=3)
    written = rig.cache.blocks.ne(0).any(-1).flatten(2, 3).any(2).nonzero().tolist()
    assert sorted(written) == sorted([1, rig.tables[0, p // 32], p % 32] for p in range(30, 34))


@BOTH
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("column", "value"), [(64, -np.inf), (96, np.inf), (127, np.nan)])
def test_an_overflow_spoils_just_the_tokens_that_see_it(kind, int8, column, value):
    rig = Rig(kind, SMALL, [7], int8=int8, window=3)
    rig.qkv[0][:, [0, 32]] = 1  # the infinite key then scores minus infinity, as masked ones do
    rig.qkv[0][2, column] = value
    found = rig.step((0, 0, 7))[0]
    assert found[2:5].isnan().all()
    assert found[[0, 1, 5, 6]].isfinite().all()


@BOTH
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("column", [16, 63], ids=["latent", "rotary"])
def test_an_overflow_in_a_latent_spoils_just_the_tokens_that_see_it(kind, int8, column):
    rig = Rig(kind, Heads(1, 1, 32, 16), [7], int8=int8, window=3)
    rig.qkv[0][2, column] = -np.inf
    found, padding = rig.step((0, 0, 7), padding=1)
    assert found[2:5].isnan().all()
    assert found[[0, 1, 5, 6]].isfinite().all()
    assert not padding.any()


@BOTH
def test_a_few_huge_key_elements_do_not_use_up_the_8_bits(kind):
    rig = Rig(kind, Heads(1, 1, 128), [40], int8=True)
    rig.qkv[0][:, 128 + 5] = 100  # rounding as it is would leave the others steps of 0.8
    rig.recall(0, 38)
    assert rig.error(rig.step((0, 38, 40))[0], 0, 38) < 0.05


@BOTH
@pytest.mark.parametrize("int8", [False, True])
def test_rope_on_the_way_to_the_cache_gives_the_same_bits(kind, int8):
    rig = Rig(kind, Heads(9, 1, 48), [4], int8=int8)
    frequencies = torch.linspace(0.1, 1, 24, device=rig.card.device)
    positions = torch.arange(4, dtype=torch.int32, device=rig.card.device)
    rotation = rig.layers.rotation(frequencies, 1.2, positions)
    fused = rig.step((0, 0, 4), rotation=rotation)[0]
    rig.qkv[0] = rig.layers.rope(rig.qkv[0], rig.heads, rotation)
    assert torch.equal(rig.step((0, 0, 4))[0], fused)


@BOTH
def test_a_layer_without_keys_has_its_own_scale_and_sinks_whole_or_split(kind):
    rig, sinks = Rig(kind, Heads(4, 2, 32), [602]), np.array([-3.0, 5, 8, 12])
    rig.recall(0, 602)
    own = {"heads": Heads(4, 0, 32), "scale": 0.3, "sinks": to_card(sinks, rig.card, torch.float32)}
    whole, split = rig.step((0, 510, 512), **own)[0], rig.step((0, 601, 602), **own)[0]
    assert rig.lone_jobs > 1
    expected = reference(rig.qkv[0], rig.heads, None, 510, 602, scale=0.3, sinks=sinks)
    assert relative_error(torch.cat([whole, split]), expected[[0, 1, -1]]) < bound(rig)


@pytest.mark.parametrize("int8", [False, True])
def test_copied_blocks_serve_another_sequence(int8):
    rig = Rig("plain", SMALL, [41, 41], int8=int8)
    rig.qkv[1] = rig.qkv[0]
    rig.recall(0, 40)
    rig.cache.copy(*rig.tables.tolist())
    one, other, _ = rig.step((0, 40, 41), (1, 40, 41))
    assert torch.equal(one, other)


@pytest.mark.slow
def test_blocks_beyond_32_bit_offsets_are_reached():
    rig = Rig("triton", SMALL, [40], int8=True)
    blocks = 2**31 // (2 * BLOCK_TOKENS * SMALL.dim) + 2  # the system maps only what is touched
    rig.cache = PagedCache(2, SMALL, blocks, rig.card.dtype, True, rig.card.device)
    rig.tables = np.int32([[blocks - 1, 0]])
    assert rig.error(rig.step((0, 0, 40))[0], 0, 0) < bound(rig)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "int8"), [exhaustive(80, False), (90, False), exhaustive(90, True)]
)
def test_other_cards_tilings_are_right(capability, int8):
    rig = Rig("triton", Heads(4, 1, 128), [601, 290], int8=int8, window=250)
    if not rig.card.interpreted:
        pytest.skip("a GPU runs its own")
    card = replace(typical_card(capability), device=rig.card.device, dtype=rig.card.dtype)
    rig.layers = open_layers("triton", replace(card, processors=1))
    rig.recall(0, 600)
    rig.recall(1, 280)
    lone, chunk, _ = rig.step((0, 600, 601), (1, 280, 290))
    assert rig.error(lone, 0, 600) < bound(rig)
    assert rig.error(chunk, 1, 280) < bound(rig)


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_bfloat16_holds_values_beyond_float16(int8, monkeypatch):
    from tests.support.bfloat16 import lend_bfloat16

    rig = Rig("triton", SMALL, [521])
    if rig.card.interpreted:
        lend_bfloat16(monkeypatch)
    rig.card = replace(rig.card, dtype=torch.bfloat16)
    rig.layers = open_layers("triton", rig.card)
    rig.cache = PagedCache(2, SMALL, rig.tables.size, torch.bfloat16, int8, rig.card.device)
    rig.qkv[0] = rig.qkv[0].bfloat16()
    rig.qkv[0][:, -SMALL.dim :] *= 1e7
    assert rig.error(rig.step((0, 0, 3))[0], 0, 0) < bound(rig)
    rig.recall(0, 520)
    assert rig.error(rig.step((0, 520, 521))[0], 0, 520) < bound(rig)


@pytest.mark.parametrize(("sequences", "count"), [(0, 1), (1, 1), (300, 1), (1, 16), (18, 16)])
def test_a_plan_fits_its_capacity_and_its_partial_sums(sequences, count):
    positions = np.tile(np.arange(131_072 - count, 131_072, dtype=np.int32), sequences)
    starts = np.arange(sequences + 1, dtype=np.int32) * count
    tables = np.zeros((sequences, 4096), np.int32)
    words = np.zeros(plan_capacity(300, sequences, 131_072), np.int32)
    assert write_plan(words, Batch(positions, positions, starts, (tables,)), 300) <= len(words)
    jobs = words[attention_plan.HEADER + 300 :][: words[:3].sum() * attention_plan.FIELDS]
    jobs = jobs.reshape(-1, attention_plan.FIELDS)
    assert sorted(set(jobs[:, attention_plan.ROW])) == starts[:-1].tolist()
    split = jobs[jobs[:, attention_plan.SPAN] >= 0]
    assert sequences != 1 or len(split) == 32 + 120
    apart = split[:, attention_plan.SPAN] - split[:, attention_plan.LEADING]
    places = split[:, attention_plan.PARTIALS] + apart * count
    assert sorted(places) == list(range(0, len(places) * count, count))
    assert len(places) * count <= attention_plan.MOST_PARTIALS


@pytest.mark.parametrize("heads", [Heads(2, 2, 64), Heads(4, 2, 20)], ids=str)
def test_full_attention_sees_every_token(card, heads):
    width = (heads.query + 2 * heads.kv) * heads.dim
    qkv = to_card(np.random.default_rng(0).standard_normal((1100, width)), card)
    layers = open_layers("plain", card)
    found = layers.full_attention(qkv, heads)
    for row in (0, 1023, 1024, 1099):
        last = reference(qkv.roll(-row - 1, 0), heads, None, 1099, 1100)
        assert relative_error(found[row : row + 1], last) < 2 * ROUNDING[card.dtype]
    qkv[:, : heads.query * heads.dim] = 1
    qkv[7, heads.query * heads.dim] = -torch.inf
    assert layers.full_attention(qkv, heads)[:, 0].isnan().all()
