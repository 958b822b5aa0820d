"""Drawing tokens on the card, by Triton and by PyTorch, against filters that sort in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from halfbyte.backends.cuda import draws as packing
from halfbyte.backends.sampling import Adjustments, Draw
from tests.support import matrix
from tests.support.cuda_layers import BOTH, open_layers, to_card

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN

LOGITS = 2 * np.random.default_rng(0).standard_normal(41, np.float32)
FILTERS = [
    Draw(1.5),
    Draw(1, top_k=7),
    Draw(0.8, top_p=0.9),
    Draw(1, top_p=1e-9),
    Draw(2, top_k=7, top_p=0.8, top_p_first=True),
    Draw(1, top_k=20, top_p=0.6, top_p_first=True),
    Draw(2, min_p=0.2),
    Draw(1, typical_p=0.5),
    Draw(1.3, top_k=30, top_p=0.95, min_p=0.03, typical_p=0.9),
]


@pytest.fixture(params=["triton", "plain"])
def sample(request, card):
    layers = open_layers(request.param, card)

    def sample(logits, *draws, dtype=torch.float32):
        rows = np.broadcast_to(logits, (len(draws), np.shape(logits)[-1]))
        sent = to_card(rows, card, dtype)
        sampled = layers.sample([(sent, draws)])
        drawn = sampled.result()
        assert sampled.tokens.tolist() == [max(one.token, 0) for one in drawn]
        assert torch.equal(sent.nan_to_num(), to_card(rows, card, dtype).nan_to_num())
        return drawn

    return sample


def softmax(x):
    weights = np.exp(x.astype(np.float64) - x.max())
    return weights / weights.sum()


def distribution(logits, draw):
    def only(ids):
        kept = np.zeros_like(p)
        kept[ids] = p[ids]
        return kept / kept.sum()

    def up_to(keys, mass):
        order = np.argsort(keys, kind="stable")
        return only(order[: np.searchsorted(np.cumsum(p[order]), mass) + 1]) if mass < 1 else p

    p = softmax(np.float64(logits) / draw.temperature)
    p = up_to(-p, draw.top_p if draw.top_p_first else 1)
    p = only(np.argsort(-p, kind="stable")[: draw.top_k or None])
    p = up_to(-p, 1 if draw.top_p_first else draw.top_p)
    p = only(p >= draw.min_p * p.max())
    surprise = -np.log(np.maximum(p, 1e-300))
    return up_to(np.abs(surprise - p @ surprise), draw.typical_p)


def adjust(token, repetition=1, bias=0):
    return Adjustments(np.int32([token]), np.float32([repetition]), np.float32([bias]))


@pytest.mark.slow
@pytest.mark.parametrize("logits", [LOGITS, LOGITS.round()], ids=["distinct", "tied"])
def test_filters_leave_the_right_distribution(sample, logits):
    draws = [draw._replace(logprobs=100, processed_logprobs=True) for draw in FILTERS]
    for draw, drawn in zip(draws, sample(logits, *draws), strict=True):
        expected, listed = distribution(logits, draw), dict(drawn.top)
        order = np.argsort(-expected, kind="stable")[: np.count_nonzero(expected)]
        assert list(listed) == order.tolist(), draw
        np.testing.assert_allclose(np.exp(list(listed.values())), expected[order], rtol=1e-4)
        assert drawn.logprob == listed[drawn.token]


@pytest.mark.parametrize("draw", [FILTERS[0], FILTERS[-1]], ids=["plain", "filtered"])
def test_draws_follow_the_distribution(card, draw):
    """The interpreter would take minutes; the next test ties the kernel to the plain version."""
    layers, count = open_layers("plain" if card.interpreted else "triton", card), 4000
    draws = [draw._replace(seed=i // 50, position=i % 50) for i in range(count)]
    sampled = layers.sample([(to_card(np.tile(LOGITS, (count, 1)), card, torch.float32), draws)])
    seen = np.bincount(sampled.tokens.cpu(), minlength=len(LOGITS))
    expected = count * distribution(LOGITS, draw)
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) <= 5 * np.sqrt(expected) + 1).all()


@pytest.mark.slow
def test_both_versions_draw_alike_from_a_vocabulary_of_several_tiles(card):
    random = np.random.default_rng(1)
    draws = [
        draw._replace(seed=2**64 - 1 - i, position=i, logprobs=2, processed_logprobs=i % 2 == 0)
        for i, draw in enumerate([*FILTERS, Draw(), Draw(3), Draw(3, id_limit=5000)])
    ]
    draws[-2] = draws[-2]._replace(allowed=random.integers(0, 2**32, 270, np.uint32))
    ids = random.permutation(9001)[:5000].astype(np.int32)
    changes = Adjustments(ids, *random.uniform(0.5, 2, (2, 5000)).astype(np.float32))
    draws[-1] = draws[-1]._replace(adjustments=changes)
    logits = to_card((8 * random.standard_normal((len(draws), 9001))).round() / 4, card)
    parts = [(logits[:8], draws[:8]), (logits[8:], draws[8:])]
    found, expected = (open_layers(k, card).sample(parts).result() for k in ("triton", "plain"))
    for one, other in zip(found, expected, strict=True):
        assert (one.token, one.rank) == (other.token, other.rank)
        assert one.logprob == pytest.approx(other.logprob, abs=1e-5)
        assert dict(one.top) == pytest.approx(dict(other.top), abs=1e-5)


@pytest.mark.parametrize(
    "draw",
    matrix.sampled(
        [*FILTERS, Draw(), Draw(3, top_k=256), Draw(3, top_k=257), Draw(1, top_p=0.5, min_p=0.3)],
        [FILTERS[0], FILTERS[4], Draw(3, top_k=257), Draw()],
    ),
)
def test_a_row_gives_the_same_bits_however_it_is_spread(card, monkeypatch, draw):
    from halfbyte.backends.cuda import sampling_kernel

    monkeypatch.setattr(sampling_kernel, "_TILE", 256)
    random = np.random.default_rng(2)
    logits = to_card((12 * random.standard_normal((1, 1100))).round() / 4, card, torch.float32)
    ids = random.permutation(1100)[:300].astype(np.int32)
    changes = Adjustments(ids, *random.uniform(0.5, 2, (2, 300)).astype(np.float32))
    draws = [draw._replace(seed=3, logprobs=9, processed_logprobs=True, adjustments=changes)]
    whole, uneven, expected = (
        open_layers(kind, replace(card, processors=processors))
        .sample([(logits, draws)])
        .result()[0]
        for kind, processors in [("triton", 1), ("triton", 4), ("plain", 1)]
    )
    assert whole == uneven
    assert (whole.token, whole.rank) == (expected.token, expected.rank)
    assert dict(whole.top) == pytest.approx(dict(expected.top), abs=1e-5)


def test_a_lone_row_has_a_program_for_each_tile_and_a_crowd_has_one_launch(card, monkeypatch):
    from halfbyte.backends.cuda import sampling_kernel

    class Launches(list):
        def __getitem__(self, grid):
            return lambda *_, **__: self.append(grid)

    def grids(rows, draw):
        monkeypatch.setattr(sampling_kernel, "draw", launches := Launches())
        logits = torch.empty((rows, 151_936), device=card.device)
        open_layers("triton", replace(card, processors=132)).sample([(logits, [draw] * rows)])
        return launches

    assert grids(1, Draw()) == [(1, 38), (1, 1)]
    assert grids(1, Draw(1, top_k=20)) == [(1, 38)] * 3 + [(1, 1)]
    assert grids(60, Draw(1, top_k=20)) == [(60, 1)]


def test_rows_beyond_the_scratch_memory_take_further_launches(card, monkeypatch):
    from halfbyte.backends.cuda import sampling_kernel

    monkeypatch.setattr(sampling_kernel, "_SCRATCH_WORDS", 2000)  # two rows
    logits = torch.eye(41, device=card.device)[[5, 9, 2, 7, 1]] * 99
    drawn = open_layers("triton", card).sample([(logits, [Draw(1)] * 5)]).result()
    assert [one.token for one in drawn] == [5, 9, 2, 7, 1]


def test_a_seed_gives_the_tokens_that_it_gave_in_the_first_release(sample):
    draws = [Draw(3, seed=s, position=p) for s in (0, 7, 2**64 - 1) for p in (0, 1, 2, 99999)]
    expected = [25, 27, 14, 38, 29, 25, 22, 25, 14, 30, 22, 39]
    assert [one.token for one in sample(LOGITS, *draws)] == expected


def test_what_a_sampler_keeps_between_steps_changes_no_result(card, monkeypatch):
    monkeypatch.setattr(packing, "_KEPT_SETTINGS", 3)
    random, layers, steps = np.random.default_rng(0), open_layers("plain", card), []
    choices = [*FILTERS, Draw(logprobs=2), Draw(1, position=5), Draw(adjustments=adjust(25, 9))]
    for _ in range(20):
        draws = [choices[i] for i in random.integers(len(choices), size=random.integers(1, 4))]
        for vocab in 41, 41, 30:
            parts = [(to_card(random.normal(size=(len(draws), vocab)), card, torch.float32), draws)]
            steps.append((parts, layers.sample(parts)))
    for parts, step in steps:
        assert step.result() == open_layers("plain", card).sample(parts).result()


def test_a_draw_does_not_depend_on_the_others(sample):
    draws = [Draw(2, seed=5, position=9, logprobs=1), Draw(logprobs=3), FILTERS[-1], Draw()]
    assert sample(LOGITS, *draws) == [sample(LOGITS, draw)[0] for draw in draws]


def test_log_probabilities_are_those_of_the_raw_logits(sample):
    expected, order = np.log(softmax(LOGITS)), np.argsort(-LOGITS)
    given, second = sample(
        LOGITS,
        Draw(0.3, top_k=2, given=int(order[9]), id_limit=0, logprobs=3, processed_logprobs=True),
        Draw(0.3, top_k=1, adjustments=adjust(order[0], bias=-np.inf), logprobs=0),
    )
    assert (given.token, given.rank) == (order[9], 10)
    assert given.logprob == pytest.approx(expected[order[9]], abs=1e-5)
    assert dict(given.top) == pytest.approx({i: expected[i] for i in order[:3]}, abs=1e-5)
    assert (second.token, second.rank, second.top) == (order[1], 2, ())
    assert second.logprob == pytest.approx(expected[order[1]], abs=1e-5)


@pytest.mark.parametrize("temperature", [0, 1e-300])
def test_adjustments_masks_and_limits_decide_the_best_token(sample, temperature):
    cases = [
        (3, {}),
        (1, {"id_limit": 3}),
        (1, {"adjustments": adjust(3, 2)}),
        (3, {"adjustments": adjust(3, 2, 1.5)}),
        (2, {"allowed": np.uint32([0b0101])}),
        (2, {"allowed": np.uint32([0b0101]), "adjustments": adjust(3, bias=np.inf)}),
        (4, {"allowed": np.uint32([0b110000]), "adjustments": adjust(5, 3)}),
        (0, {"adjustments": adjust(0, 1e-45, np.inf)}),
    ]
    drawn = sample([1, 3, 2, 4, -2, -1], *(Draw(temperature, **case) for _, case in cases))
    assert [one.token for one in drawn] == [token for token, _ in cases]


def test_greedy_takes_the_lowest_of_the_best(sample):
    logits = np.zeros(9000)
    logits[[4099, 8192, 4100]] = 1
    assert sample(logits, Draw())[0].token == 4099


@pytest.mark.parametrize(
    "draw", [Draw(), FILTERS[-1]._replace(logprobs=2)], ids=["greedy", "random"]
)
def test_rows_with_no_answer_fail_alone(sample, card, draw):
    logits = np.tile(LOGITS, (6, 1))
    logits[0, -1], logits[1, 0], logits[2, 5] = np.nan, np.inf, -np.inf
    nothing = draw._replace(allowed=np.uint32([0]))
    banned = draw._replace(id_limit=1, adjustments=adjust(0, bias=-np.inf))
    hidden = draw._replace(id_limit=9)
    drawn = sample(logits, hidden, draw, draw, nothing, banned, draw, dtype=card.dtype)
    assert all("not finite" in one.failure for one in drawn[:3])
    assert ("float16" in drawn[0].failure) == (card.dtype == torch.float16)
    assert all("allow no token" in one.failure for one in drawn[3:5])
    assert drawn[5:] == sample(LOGITS, draw, dtype=card.dtype)
    assert drawn[5].failure is None


@pytest.mark.parametrize("draw", [Draw(given=41), Draw(adjustments=adjust(-1))])
def test_ids_outside_the_vocabulary_never_reach_the_card(sample, draw):
    with pytest.raises(ValueError, match="out of range"):
        sample(LOGITS, draw)


@BOTH
def test_there_may_be_nothing_to_draw(kind, card):
    sampled = open_layers(kind, card).sample([])
    assert sampled.result() == sampled.tokens.tolist() == []
