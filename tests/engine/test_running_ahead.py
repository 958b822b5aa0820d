"""A step is launched before the last one's tokens are known, and nobody can tell."""

from dataclasses import replace

import numpy as np
import pytest

from halfbyte.backends.sampling import Finished
from halfbyte.engine.messages import EngineRequest, Penalties
from halfbyte.errors import EngineError
from tests.support.pretend import POISON, continuation, finish, make_engine, tokens_of

REQUESTS = [EngineRequest(number, (number,) * (20 + number), 50) for number in range(3)]


def assert_right(updates, requests=REQUESTS):
    for request in requests:
        assert tokens_of(updates[request.id]) == continuation(request.prompt, request.max_tokens)


def test_every_decoding_step_runs_ahead_and_none_is_wasted():
    engine = make_engine(budget=128, overlaps=True)
    assert_right(finish(engine, *REQUESTS))
    assert engine.runner.stand_ins == 3 * 49
    assert len(engine.runner.batches) == 50


@pytest.mark.parametrize(
    "fields",
    [
        {"penalties": Penalties(1.1, 1, 1, 1)},
        {"banned": (tuple(continuation(REQUESTS[0].prompt, 9)[-2:]),)},
        {"no_repeat_ngram": 1},
        {"prompt_logprobs": 0},
    ],
)
def test_a_draw_that_depends_on_the_output_holds_up_no_forward_pass(fields):
    def run(overlaps):
        engine = make_engine(budget=128, overlaps=overlaps)
        assert_right(finish(engine, replace(REQUESTS[0], **fields), *REQUESTS[1:]))
        return engine.runner

    ahead, in_turn = run(overlaps=True), run(overlaps=False)
    assert (ahead.stand_ins, len(ahead.batches)) == (3 * 49, 50)
    assert any(draw.adjustments for draw in ahead.draws) or "prompt_logprobs" in fields
    np.testing.assert_equal(ahead.draws, in_turn.draws)


def test_the_forward_pass_is_launched_before_the_last_tokens_are_waited_for(monkeypatch):
    engine, calls = make_engine(overlaps=True), []

    def note(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or method(*given))

    for owner, name in (engine.runner, "forward"), (engine.runner, "draw"), (Finished, "result"):
        note(owner, name)
    finish(engine, EngineRequest(0, (4,), 3, penalties=Penalties(1.1)))
    assert calls == ["forward", "draw", *["forward", "result", "draw"] * 2, "result"]


def test_blocks_filled_while_running_ahead_serve_the_next_turn():
    engine = make_engine(overlaps=True)
    history = (*REQUESTS[0].prompt, *tokens_of(finish(engine, REQUESTS[0])[0]))
    next_turn = EngineRequest(0, history, 5)
    updates = finish(engine, next_turn)
    assert_right(updates, [next_turn])
    assert updates[0][0].prefill.cached_tokens == 64


def test_a_launch_that_fails_costs_the_others_nothing():
    engine, early = make_engine(overlaps=True), []
    engine.add(REQUESTS[0])
    for _ in range(5):
        early += engine.step()
    updates = finish(engine, EngineRequest(9, (POISON,), 1))
    assert "poisoned" in str(updates[9][0].error)
    assert_right({0: early + updates[0]}, REQUESTS[:1])


def test_a_step_that_fails_on_the_device_ends_its_requests_and_publishes_nothing(monkeypatch):
    class Lost:
        def result(self):
            raise RuntimeError("the device fell off")

    engine, request = make_engine(overlaps=True), EngineRequest(0, (4,) * 100, 9)
    with monkeypatch.context() as patch:
        patch.setattr(engine.runner, "draw", lambda *_: Lost())
        (failure,) = finish(engine, request)[0]
    assert isinstance(failure.error, EngineError)
    assert_right(finish(engine, request), [request])


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("period", [3, 4, 5])
def test_interrupts_lose_nothing(overlaps, period):
    class Interrupting:
        exits = 0

        def __enter__(self):
            pass

        def __exit__(self, *_):
            self.exits += 1
            if self.exits % period == 0:
                raise KeyboardInterrupt

    computing = Interrupting()
    engine, updates = make_engine(overlaps=overlaps), {request.id: [] for request in REQUESTS}
    for request in REQUESTS:
        engine.add(request)
    while engine.busy:
        try:
            for update in engine.step(computing):
                updates[update.id].append(update)
        except KeyboardInterrupt:
            engine.check()
    assert_right(updates)


def test_a_launch_that_fails_on_a_token_past_a_stop_costs_its_neighbour_nothing(monkeypatch):
    engine, launches = make_engine(overlaps=True), []
    forward = engine.runner.forward

    def second_fails(*arguments):
        launches.append(arguments)
        if len(launches) == 2:
            raise FloatingPointError
        return forward(*arguments)

    monkeypatch.setattr(engine.runner, "forward", second_fails)
    stops_at_once = replace(REQUESTS[1], stop_ids=frozenset(range(POISON)))
    assert_right(finish(engine, REQUESTS[0], stops_at_once), REQUESTS[:1])


def test_blocks_are_published_and_freed_only_when_their_step_has_ended():
    engine = make_engine(budget=128, window=32, overlaps=True)
    engine.add(EngineRequest(0, (4,) * 100, 9))
    engine.step()
    assert (engine.stats().blocks_used, engine.stats().blocks_cached) == (4, 0)
    engine.step()
    assert (engine.stats().blocks_used, engine.stats().blocks_cached) == (2, 2)


def test_a_window_in_the_smallest_cache_waits_for_its_commits_and_is_never_preempted():
    engine = make_engine(blocks=5, budget=64, window=64, overlaps=True)
    prompt = tuple(range(900))
    assert tokens_of(finish(engine, EngineRequest(0, prompt, 100))[0]) == continuation(
        prompt, 100, 64
    )
    assert engine.stats().preemptions == 0
