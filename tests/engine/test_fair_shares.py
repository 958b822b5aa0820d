"""However much one request asks for, a newcomer gets its place, its blocks and its tokens."""

import tracemalloc
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.engine.messages import Beams, EngineRequest
from halfbyte.frontend.request import Request
from halfbyte.image import Image, PlacedImage
from halfbyte.llm import request_path
from halfbyte.runtime.memory import IMAGES_IN_USE
from tests.support.pretend import (
    ENCODING_STEPS,
    continuation,
    embedded,
    finish,
    found_by,
    make_engine,
    plain_search,
    tokens_of,
)

NEWCOMER = EngineRequest(1000, (7, 8, 9), 2)


def crowd(count, prompt=lambda number: (number,) * 40, max_tokens=100, **fields):
    return [EngineRequest(n, prompt(n), max_tokens, group=0, **fields) for n in range(count)]


def steps_of(engine, before, newcomer=NEWCOMER, head_start=10):
    """Counts the steps that a newcomer takes, and then checks everyone's answer."""
    updates = defaultdict(list)

    def step():
        for update in engine.step():
            updates[update.id].append(update)
        engine.check()

    for request in before:
        engine.add(request)
    for _ in range(head_start):
        step()
    engine.add(newcomer)
    steps = 0
    while not any(update.finish for update in updates[newcomer.id]):
        step()
        steps += 1
    while engine.busy:
        step()
    for request in (*before, newcomer):
        if request.beams:
            assert found_by(updates[request.id]) == plain_search(request)
        else:
            expected = continuation(embedded(request), request.max_tokens)
            assert tokens_of(updates[request.id]) == expected
    return steps


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("room", [{"seqs": 4}, {"blocks": 10}], ids=str)
@pytest.mark.parametrize("prompt", [lambda _: (1,) * 40, lambda n: (n,) * 40], ids=["n", "prompts"])
def test_a_newcomer_takes_a_place_from_a_request_that_has_many(room, prompt, overlaps):
    engine = make_engine(**room, overlaps=overlaps)
    assert steps_of(engine, crowd(12, prompt, 60)) <= 2 + 2 * overlaps


def test_a_newcomer_gets_the_only_place_when_it_next_frees():
    assert steps_of(make_engine(seqs=1), crowd(8, max_tokens=20)) == 10 + 2


def test_a_newcomer_takes_the_places_of_one_of_many_searches():
    searches = crowd(6, max_tokens=30, beams=Beams(2, 1, 1, 1, 1), min_tokens=30)
    assert steps_of(make_engine(seqs=4), searches) == 2


def test_a_long_prompt_takes_as_many_blocks_as_it_needs():
    long = replace(NEWCOMER, prompt=(5,) * 400)
    assert steps_of(make_engine(blocks=20, budget=512), crowd(8), long) == 2


def test_nobody_is_preempted_for_a_newcomer_that_still_would_not_fit():
    engine = make_engine(blocks=20)
    steps_of(engine, crowd(3, max_tokens=20), replace(NEWCOMER, prompt=(5,) * 630))
    assert engine.stats().preemptions == 0


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    "large",
    [EngineRequest(1, (2,) * 600, 5), EngineRequest(1, (2,), 5, beams=Beams(8, 1, 1, 1, 1))],
    ids=["needs every block", "needs every place"],
)
def test_a_newcomer_overtakes_a_request_that_must_wait_long_and_costs_it_nothing(large, overlaps):
    def engine():
        return make_engine(blocks=20, seqs=8, budget=1024, overlaps=overlaps)

    first, endless = EngineRequest(0, (1,), 100), EngineRequest(2, (3,), 300)
    assert steps_of(engine(), [first, large], head_start=40) == 2 + overlaps

    def waits(*behind):
        running, steps = engine(), 0
        for request in (first, large, *behind):
            running.add(request)
        while large.id not in [update.id for update in running.step()]:
            steps += 1
        finish(running)
        return steps

    assert waits(endless) <= waits() + overlaps


def test_when_blocks_run_out_the_largest_request_gives_way():
    patient = replace(NEWCOMER, max_tokens=120)
    assert steps_of(make_engine(blocks=16), crowd(6, max_tokens=150), patient) == 120


def test_two_large_requests_end_up_with_like_shares():
    engine = make_engine(blocks=200, seqs=16)
    for request in crowd(32, lambda n: (n,)):
        engine.add(request)
    engine.step()
    for number in range(100, 132):
        engine.add(EngineRequest(number, (number,), 100, group=100))
    assert 5 <= sum(update.id >= 100 for update in engine.step()) <= 8


@pytest.mark.parametrize(
    "before",
    [
        crowd(1, lambda _: (1,) * 3000, 1),
        [EngineRequest(number, (number,) * 1500, 1) for number in range(3)],
        crowd(3, lambda _: (1,) * 3000, 1),
        crowd(30, lambda number: (number,) * 150, 1),
        crowd(60, lambda number: (number,) * 60, 1),
    ],
    ids=["one long prompt", "several", "choices that wait for it", "many prompts", "short ones"],
)
def test_a_prompt_gets_about_half_of_each_step_beside_others(before):
    engine, newcomer = make_engine(blocks=300, budget=64), replace(NEWCOMER, prompt=(99,) * 320)
    assert steps_of(engine, before, newcomer) <= 320 // 32 + 4


def test_a_long_prompt_is_not_starved_by_short_ones():
    engine = make_engine(blocks=300, seqs=64, budget=64)
    engine.add(EngineRequest(0, (1,) * 320, 1))
    ended = []
    for number in range(1, 11):
        engine.add(EngineRequest(number, (number + 1,) * 64, 1))
        ended += [update.id for update in engine.step()]
    assert 0 in ended


def test_choices_that_wait_hold_their_prompt_once():
    engine, prompt = make_engine(blocks=1000, seqs=2, budget=512), (1,) * 20_000
    requests = crowd(128, lambda _: prompt, max_tokens=1)
    tracemalloc.start()
    for request in requests:
        engine.add(request)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 8 * 4 * len(prompt)


def test_one_prompt_under_two_salts_shares_nothing_although_they_come_together():
    prompt, salts = (1,) * 100, ["a", "b", "b"]
    requests = [EngineRequest(n, prompt, 40, cache_salt=salt) for n, salt in enumerate(salts)]
    updates = finish(make_engine(), *requests)
    assert [updates[number][0].prefill.cached_tokens for number in range(3)] == [0, 0, 96]
    assert all(tokens_of(own) == continuation(prompt, 40) for own in updates.values())


def showing(keys, number, text=1):
    images = tuple(
        PlacedImage(Image(key, np.zeros(0)), (text + index,)) for index, key in enumerate(keys)
    )
    return EngineRequest(number, (number,) * (text + len(keys) + 1), 1, images=images)


def test_an_image_waits_for_only_one_of_another_requests_many():
    album = showing([bytes([index]) for index in range(20)], 0)
    assert steps_of(make_engine(), [album], showing([b"new"], 1)) <= 2 * ENCODING_STEPS + 1


def test_images_are_not_encoded_far_ahead_of_their_prompts():
    engine = make_engine(blocks=300, seqs=16, budget=16)
    for number in range(12):
        engine.add(showing([bytes([number])], number, text=500))
    for _ in range(30):
        engine.step()
    assert len(engine.runner.images) == IMAGES_IN_USE
    assert len(finish(engine)) == 12


@pytest.mark.parametrize(("prompts", "choices"), [(["a"], 16), (list("abcdefghijklmnop"), 1)])
def test_the_choices_and_prompts_of_a_request_are_one_group(tiny_checkpoint, prompts, choices):
    with LLM(tiny_checkpoint, threads=1, max_num_seqs=4) as llm:
        frontend, local = request_path(llm)
        short = Sampling(max_tokens=2, ignore_eos=True, logprobs=0)
        alone = llm.generate("z", short)
        large = frontend.prepare(
            Request(prompts, Sampling(max_tokens=50, ignore_eos=True), choices)
        )
        local.dispatcher.start(large, lambda _: None)
        local.step()
        before = local.engine.stats().steps
        assert llm.generate("z", short) == alone
        assert local.engine.stats().steps - before == 2
