"""The scheduler, over a pretend model."""

import math
import pickle
import random
from collections import defaultdict

import pytest

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.backends.sampling import Drawn
from halfbyte.engine.messages import EngineRequest, PromptScores
from halfbyte.errors import EngineError, RequestError
from tests.support.drafters import Scripted, eager
from tests.support.matrix import sampled
from tests.support.pretend import (
    POISON,
    VOCAB,
    continuation,
    digest,
    finish,
    make_engine,
    tokens_of,
)


def random_request(rng, number, stems, context):
    prompt = rng.choice(stems)[: rng.randint(1, context - 1)]
    if rng.random() < 0.5:
        prompt = (*prompt[:-1], rng.randrange(POISON))
    return EngineRequest(
        number,
        prompt,
        max_tokens=rng.randint(0, min(90, context - len(prompt))),
        prompt_logprobs=rng.choice([None, None, None, 0]),
        stop_ids=frozenset(range(rng.choice([0, 30]))),
        cache_salt=rng.choice([None, None, "a"]),
    )


@pytest.mark.parametrize("seed", sampled(range(120), [*range(16), 98, 118]))
def test_random_traffic_gives_right_tokens_and_leaks_nothing(seed):
    rng = random.Random(seed)
    blocks, seqs = rng.choice([2, 5, 8, 12, 100]), rng.choice([1, 3, 16])
    budget = rng.choice([3, 31, 64, 512])
    cached, window = rng.choice([0, 2, blocks]), rng.choice([None, None, 1, 40])
    engine = make_engine(blocks, seqs, budget, cached, window, overlaps=seed % 2)
    context = engine.runner.memory.longest_context(150)
    stems = [tuple(rng.choices(range(POISON), k=context)) for _ in range(3)]
    requests = [random_request(rng, number, stems, context) for number in range(25)]
    if accuracy := [None, 1, 0.6, 1e-9][seed // 2 % 4]:

        def answer(one):
            return continuation(one.prompt, one.max_tokens, window)

        engine.speculator = eager(Scripted(answer, accuracy, POISON))
    arriving, live, updates = requests[::-1], set(), defaultdict(list)
    cancelled, oldest, stalled = set(), None, 0

    while arriving or engine.busy:
        while arriving and rng.random() < 0.2:
            live.add(arriving[-1].id)
            engine.add(arriving.pop())
        if live and rng.random() < 0.01:
            cancelled.add(victim := rng.choice(sorted(live)))
            live.remove(victim)
            engine.cancel(victim)
        stalled = stalled + 1 if live and min(live) == oldest else 0
        oldest = min(live, default=None)
        for update in engine.step():
            assert update.id in live
            updates[update.id].append(update)
            stalled *= update.id != oldest
            if update.finish:
                live.remove(update.id)
        engine.check()
        assert stalled <= context, "the oldest request must advance in every step"

    assert not live
    assert engine.stats().blocks_used == 0
    assert all(sum(runs) <= budget and len(runs) <= seqs for runs in engine.runner.batches)
    for request in requests:
        got, expected = (
            updates[request.id],
            continuation(request.prompt, request.max_tokens, window, request.stop_ids),
        )
        if request.id in cancelled:
            assert tokens_of(got) == expected[: len(got)]
            continue
        assert tokens_of(got) == expected
        assert [bool(update.prefill) for update in got] == [True] + [False] * (len(got) - 1)
        if request.prompt_logprobs is not None:
            assert [(score.token, score.logprob) for score in got[0].prefill.scores] == [
                (token, digest(request.prompt[:end][-(window or 0) :]))
                for end, token in enumerate(request.prompt)
                if end
            ]


def test_preempted_requests_finish_in_order_of_arrival():
    engine = make_engine(blocks=6)
    requests = [EngineRequest(number, (number,), 150) for number in range(3)]
    for request in requests:
        engine.add(request)
    finished = []
    while engine.busy:
        finished += [update.id for update in engine.step() if update.finish]
    assert finished == [0, 1, 2]
    assert engine.stats().preemptions >= 2


def test_a_large_request_is_not_starved_by_a_flood_of_small_ones():
    engine = make_engine(blocks=8)
    engine.add(EngineRequest(0, (1,), 20))
    engine.add(EngineRequest(1, (2,) * 250, 1))
    finished = []
    for number in range(2, 40):
        engine.add(EngineRequest(number, (3,), 20))
        finished += [update.id for update in engine.step() if update.finish]
    assert finished[:2] == [0, 1]


def test_streams_and_short_prompts_go_on_during_a_long_prompt():
    engine = make_engine(budget=32)
    engine.add(EngineRequest(0, (1,), 100))
    engine.add(EngineRequest(1, (2,) * 1500, 1))
    engine.step()
    engine.add(EngineRequest(2, (3,) * 10, 100))
    for _ in range(40):
        assert [update.id for update in engine.step()] == [0, 2]
        assert sum(engine.runner.batches[-1]) == 32


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_prefix_is_computed_once_even_when_requests_arrive_together(overlaps):
    engine = make_engine(budget=512, overlaps=overlaps)
    updates = finish(engine, *(EngineRequest(number, tuple(range(100)), 1) for number in range(4)))
    assert [updates[number][0].prefill.cached_tokens for number in range(4)] == [0, 96, 96, 96]
    assert engine.stats().prefix_hits == 3 * 96


def test_only_equal_salts_and_equal_histories_share_blocks():
    engine = make_engine()

    def cached(prompt, salt=None):
        return finish(engine, EngineRequest(0, prompt, 1, cache_salt=salt))[0][
            0
        ].prefill.cached_tokens

    a, b, c = ((token,) * BLOCK_TOKENS for token in (1, 2, 3))
    assert [cached((*a, *b, 9), salt) for salt in (None, "", "x", "x", None)] == [0, 0, 0, 64, 64]
    assert cached((*c, 9)) == 0
    assert cached((*c, *b, 9)) == 32


def test_memory_follows_the_load_and_idle_prefixes_keep_to_their_cap():
    engine = make_engine(blocks=1000, seqs=100, budget=512, cached=10)
    for number in range(200):
        finish(engine, EngineRequest(number, (number,) * 70, 1))
    assert len(engine.runner.resident) <= 10 + 3

    finish(engine, *(EngineRequest(number, (number,) * 150, 40) for number in range(100)))
    assert engine.stats().blocks_cached == 10
    assert len(engine.runner.resident) <= 10 + 64


def test_a_request_that_breaks_the_model_fails_alone():
    prompts = [(1, 2), (POISON,), (3,) * 40]
    updates = finish(
        make_engine(), *(EngineRequest(i, prompt, 5) for i, prompt in enumerate(prompts))
    )
    (failure,) = pickle.loads(pickle.dumps(updates[1]))
    assert isinstance(failure.error, EngineError)
    assert "poisoned" in str(failure.error)
    assert [tokens_of(updates[i]) for i in (0, 2)] == [continuation(prompts[i], 5) for i in (0, 2)]


@pytest.mark.parametrize(("prompt", "max_tokens"), [((), 1), ((VOCAB,), 1), ((-1,), 1), ((1,), 64)])
def test_a_request_that_cannot_run_is_refused_rather_than_queued(prompt, max_tokens):
    (update,) = finish(make_engine(blocks=2), EngineRequest(0, prompt, max_tokens))[0]
    assert isinstance(update.error, RequestError)


def test_the_books_notice_a_leak():
    engine = make_engine()
    engine._caches.pool.allocate()
    with pytest.raises(EngineError, match="don't add up"):
        engine.check()


def test_a_sliding_window_takes_any_length_in_a_few_blocks():
    engine = make_engine(blocks=5, budget=64, window=64)
    assert engine.runner.memory.blocks_for(10_000) == 5
    prompt = tuple(random.Random(0).choices(range(POISON), k=3000))
    updates = finish(engine, EngineRequest(0, prompt, 100))
    assert tokens_of(updates[0]) == continuation(prompt, 100, 64)
    assert engine.stats().preemptions == 0


def test_with_a_window_a_conversation_needs_only_its_end_cached():
    engine = make_engine(cached=4, window=64)
    prompt = tuple(random.Random(0).choices(range(POISON), k=1000))
    finish(engine, EngineRequest(0, prompt, 1))
    updates = finish(engine, EngineRequest(0, (*prompt, 5, 6), 3))[0]
    assert updates[0].prefill.cached_tokens == 992
    assert tokens_of(updates) == continuation((*prompt, 5, 6), 3, 64)


def test_with_a_window_a_prompt_waits_for_room_rather_than_being_read_over_and_over():
    engine = make_engine(blocks=16, budget=32, cached=0, window=320)
    requests = EngineRequest(0, (1,) * 330, 200), EngineRequest(1, (2,) * 300, 1)
    updates = finish(engine, *requests)
    assert tokens_of(updates[1]) == continuation(requests[1].prompt, 1, 320)
    assert sum(map(sum, engine.runner.batches)) == 330 + 199 + 300


def test_packed_scores_come_out_as_they_went_in():
    scores = [Drawn(7, -0.1, 2, ((3, -0.05), (7, -0.1))), Drawn(1, -math.inf, 9), Drawn(0, 0.0, 1)]
    packed = PromptScores()
    packed.extend(scores[:1])
    packed.extend(scores[1:])
    assert list(pickle.loads(pickle.dumps(packed))) == scores


def test_the_figures_describe_each_step_and_each_prompt():
    engine = make_engine(budget=64)
    engine.add(EngineRequest(0, (1,) * 100, 3))
    engine.add(EngineRequest(1, (2,), 5))
    steps, updates = [], []
    while engine.busy:
        updates += engine.step()
        steps.append((engine.stats().last_step, engine.stats().reserved_tokens))
    assert [(*step[:3], reserved) for step, reserved in steps] == [
        (True, 2, 64, 109),
        (True, 2, 38, 109),
        (False, 2, 2, 109),
        (False, 2, 2, 6),
        (False, 1, 1, 0),
    ]
    assert all(0 < step.forward_seconds < step.seconds for step, _ in steps)
    (prefill,) = (update.prefill for update in updates if update.prefill and update.id == 0)
    assert prefill.seconds > steps[0][0].forward_seconds + steps[1][0].forward_seconds
