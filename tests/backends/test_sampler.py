"""Drawing tokens, against filters that sort."""

import numpy as np
import pytest

from halfbyte.backends.sampling import Adjustments, Draw

LOGITS = 2 * np.random.default_rng(0).standard_normal(101, np.float32)


def draw(ops, logits=LOGITS, **settings):
    return ops.sample([(logits[None], [Draw(**settings)])]).result()[0]


def softmax(x):
    weights = np.exp(x.astype(np.float64) - x.max())
    return weights / weights.sum()


def expected_distribution(
    temperature, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0, top_p_first=False
):
    def only(ids):
        kept = np.zeros_like(p)
        kept[ids] = p[ids]
        return kept / kept.sum()

    def up_to(order, mass):
        return only(order[: np.searchsorted(np.cumsum(p[order]), mass) + 1])

    p = softmax(LOGITS / temperature)
    p = up_to(np.argsort(-p), top_p if top_p_first else 1)
    p = only(np.argsort(-p)[: top_k or None])
    p = up_to(np.argsort(-p), 1 if top_p_first else top_p)
    p = only(p >= min_p * p.max())
    surprise = -np.log(np.maximum(p, 1e-300))
    return up_to(np.argsort(np.abs(surprise - p @ surprise)), typical_p)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.5},
        {"temperature": 1, "top_k": 7},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 1, "top_p": 1e-9},
        {"temperature": 2, "top_k": 7, "top_p": 0.8, "top_p_first": True},
        {"temperature": 1, "top_k": 40, "top_p": 0.6, "top_p_first": True},
        {"temperature": 2, "min_p": 0.2},
        {"temperature": 1, "typical_p": 0.5},
        {"temperature": 1.3, "top_k": 40, "top_p": 0.95, "min_p": 0.03, "typical_p": 0.9},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(backend_for, settings):
    ops, expected, count = backend_for(), expected_distribution(**settings), 4000
    listed = dict(draw(ops, **settings, logprobs=len(LOGITS), processed_logprobs=True).top)
    assert sorted(listed) == np.flatnonzero(expected).tolist()
    np.testing.assert_allclose(np.exp(list(listed.values())), expected[list(listed)], rtol=1e-4)

    draws = [Draw(**settings, seed=i // 50, position=i % 50) for i in range(count)]
    tokens = [drawn.token for drawn in ops.sample([(np.tile(LOGITS, (count, 1)), draws)]).result()]
    seen = np.bincount(tokens, minlength=len(LOGITS))
    assert not seen[expected == 0].any()
    assert (np.abs(seen - count * expected) <= 5 * np.sqrt(count * expected) + 1).all()


def test_log_probabilities_are_those_of_the_raw_logits(backend_for):
    expected, order = np.log(softmax(LOGITS)), np.argsort(-LOGITS)
    drawn = draw(backend_for(), temperature=0.3, top_k=2, given=int(order[9]), logprobs=3)
    assert (drawn.token, drawn.rank) == (order[9], 10)
    assert drawn.logprob == pytest.approx(expected[order[9]], abs=1e-5)
    assert dict(drawn.top) == pytest.approx({i: expected[i] for i in order[:3]}, abs=1e-5)


@pytest.mark.parametrize("temperature", [0, 1e-300])
def test_adjustments_masks_and_limits_decide_the_best_token(backend_for, temperature):
    def best(**settings):
        return draw(backend_for(), logits, temperature=temperature, **settings).token

    def adjust(repetition, bias):
        return Adjustments(np.int32([3]), np.float32([repetition]), np.float32([bias]))

    logits = np.float32([1, 3, 2, 4])
    assert best() == 3
    assert best(id_limit=3) == best(adjustments=adjust(2, 0)) == 1
    assert best(adjustments=adjust(2, 1.5)) == 3
    assert best(allowed=np.uint32([0b0101])) == 2


@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_rows_with_no_answer_fail_alone(backend_for, infinity):
    logits = np.tile(LOGITS, (4, 1))
    logits[0, -1], logits[1, 0] = np.nan, infinity
    drawn = (
        backend_for()
        .sample([(logits, [Draw(), Draw(), Draw(allowed=np.uint32([0])), Draw()])])
        .result()
    )
    assert "not finite" in drawn[0].failure
    assert "not finite" in drawn[1].failure
    assert "allow no token" in drawn[2].failure
    assert (drawn[3].token, drawn[3].failure) == (LOGITS.argmax(), None)
