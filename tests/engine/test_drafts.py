"""Drafts come from the right places, are as long as pays, and cost nobody anything but time."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest

from halfbyte.engine.blocks import BlockPool
from halfbyte.engine.drafts.costs import StepCosts
from halfbyte.engine.drafts.draft_model import DraftModel
from halfbyte.engine.drafts.drafter import Offer
from halfbyte.engine.drafts.lookup import Lookup
from halfbyte.engine.drafts.speculator import Speculator
from halfbyte.engine.messages import EngineRequest
from halfbyte.engine.sequence import Sequence
from tests.support.drafters import FixedCosts, Scripted, eager
from tests.support.pretend import (
    POISON,
    PretendRunner,
    continuation,
    finish,
    make_engine,
    tokens_of,
)

REQUEST = EngineRequest(0, (1, 2, 3), 100)
ANSWER = continuation(REQUEST.prompt, 100)


def answer_of(request):
    return continuation(request.prompt, request.max_tokens)


def run(speculator, *requests, **options):
    engine = make_engine(**options)
    engine.speculator = speculator
    updates = finish(engine, *requests)
    for request in requests:
        assert tokens_of(updates[request.id]) == answer_of(request)
    assert engine.stats().blocks_used == 0
    return engine


def looked_up(prompt, output, prediction=()):
    """Returns the draft of four tokens after an output that came a token at a time."""
    lookup = Lookup(keeps_history=False)
    sequence = Sequence(EngineRequest(0, tuple(prompt), 99, prediction=tuple(prediction)))
    for token in output:
        sequence.tokens.append(token)
        offer = lookup.offer(sequence)
    return offer and lookup.write({sequence: 4}, nullcontext())[sequence]


@pytest.mark.parametrize(
    ("prompt", "output", "draft"),
    [
        ([1, 2, 3], [4], None),
        ([1, 2, 3, 4, 5, 6, 9, 2, 7, 7, 7, 1], [2], [3, 4, 5, 6]),  # the longest, not the latest
        ([1, 5, 5, 5, 5, 1, 6, 6, 6, 6], [1], [6, 6, 6, 6]),  # of equals, the latest
        ([7, 8], [7], [8, 7, 8, 7]),  # a loop goes on
        ([0xD800, 0xDC00, 0, 70_000, 5], [0xD800], [0xDC00, 0, 70_000, 5]),  # no ids are special
        # After an edit, a copy resumes where it broke off.
        ([*range(10, 30)], [*range(10, 20), 99], [21, 22, 23, 24]),
        ([*range(10, 30), 21, 50, 51, 52, 53], [*range(10, 20), 99, 21], [22, 23, 24, 25]),
    ],
)
def test_lookup_continues_the_longest_match(prompt, output, draft):
    assert looked_up(prompt, output) == draft


def test_a_prediction_is_followed_from_its_start_and_found_again_after_a_difference():
    assert looked_up([1], [10], range(10, 30)) == [11, 12, 13, 14]
    assert looked_up([1], [10, 11, 99, 98, 14], range(10, 30)) == [15, 16, 17, 18]
    assert looked_up([1], [10, 11], range(10, 13)) == [12]
    assert looked_up([1], [10, 11], range(10, 12)) is None


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_right_prediction_takes_few_steps_and_its_blocks_serve_the_next_turn(overlaps):
    request = replace(REQUEST, prediction=tuple(ANSWER))
    engine = run(eager(Lookup(keeps_history=False)), request, overlaps=overlaps)
    stats = engine.stats()
    assert stats.steps <= 10
    assert sum(stats.accepted) == stats.drafted == 100 - stats.steps
    next_turn = EngineRequest(1, (*REQUEST.prompt, *ANSWER), 1)
    assert finish(engine, next_turn)[1][0].prefill.cached_tokens == 96


@pytest.mark.parametrize(
    ("salt", "keeps_history", "shared"),
    [("a", True, True), ("b", True, False), ("a", False, False)],
)
def test_recent_outputs_serve_only_requests_with_their_salt(salt, keeps_history, shared):
    engine = run(eager(Lookup(keeps_history=keeps_history)), replace(REQUEST, cache_salt="a"))
    updates = finish(engine, replace(REQUEST, cache_salt=salt))[0]
    assert tokens_of(updates) == ANSWER
    accepted = sum(update.accepted for update in updates)
    assert accepted > 80 if shared else accepted == 0


def test_matches_that_keep_failing_stop_being_drafted():
    rng = random.Random(0)
    misleading = [token for right in ANSWER for token in (right, rng.randrange(POISON))]
    request = replace(REQUEST, prediction=tuple(misleading))
    engine = run(Speculator([Lookup(keeps_history=False)], FixedCosts(8)), request)
    assert engine.stats().drafted > 0
    assert engine.runner.batches[40:] == [[1]] * 60


@pytest.mark.parametrize(("streams", "drafts"), [(1, True), (8, True), (24, False), (40, False)])
def test_a_batch_that_fills_the_processor_gets_no_drafts(streams, drafts):
    requests = [EngineRequest(number, (number,), 8) for number in range(streams)]
    speculator = Speculator([Scripted(answer_of, 1, POISON)], FixedCosts(free_tokens=2))
    engine = run(speculator, *requests, blocks=128, seqs=64, budget=512)
    assert bool(engine.stats().drafted) == drafts


@pytest.mark.parametrize(
    "milliseconds", [lambda n: max(40, 10 * n), lambda n: 40 * n**0.1, lambda n: 40 * n**0.8]
)
def test_costs_are_learnt_while_the_machine_s_speed_drifts(milliseconds):
    costs, rng = StepCosts(8), random.Random(0)
    for step in range(400):
        tokens, drift = rng.choice([1, 2, 4, 8, 16]), 1.5 if step // 50 % 2 else 1
        costs.observe(1, tokens, milliseconds(tokens) * drift * rng.uniform(0.95, 1.05))
    for tokens in 2, 4, 8, 16:
        expected = milliseconds(tokens) / milliseconds(1)
        assert costs.ratios(1, 15)[tokens - 2] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("seconds", "writes"), [(0.0, True), (0.5, False)])
def test_the_likelier_drafter_is_passed_over_if_it_is_too_slow(seconds, writes):
    class Sure(Scripted):
        def offer(self, sequence):
            return Offer([1.0] * 16, seconds)

    class Timed(FixedCosts):
        def seconds(self, tokens):
            return 1.0

    asked = []
    sure = Sure(lambda request: asked.append(request) or ANSWER, 1, POISON)
    request = replace(REQUEST, prediction=tuple(ANSWER))
    engine = run(Speculator([sure, Lookup(keeps_history=False)], Timed(8)), request)
    assert (bool(asked), engine.stats().steps < 20) == (writes, True)


def test_a_draft_that_breaks_a_step_costs_no_request_its_answer():
    drafter = Scripted(lambda _: [POISON] * 100, 1, POISON)
    run(eager(drafter), REQUEST, EngineRequest(1, (4,), 20))


def test_a_drafter_that_fails_is_dropped(caplog):
    run(eager(Scripted(lambda _: 1 / 0, 1, POISON)), REQUEST)
    assert caplog.text.count("A drafter failed") == 1


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("blocks", [64, 5])
def test_a_draft_model_that_equals_the_model_is_always_right(overlaps, blocks):
    twin = PretendRunner(blocks, 8, 16, None, overlaps)
    requests = [EngineRequest(number, (number,) * 50, 80) for number in range(3)]
    stats = run(eager(DraftModel(twin, 8)), *requests, overlaps=overlaps).stats()
    assert sum(stats.accepted) == stats.drafted > 40
    assert max(map(sum, twin.batches)) <= 16


def test_a_draft_model_recovers_from_its_mistakes_and_reads_a_prefix_once():
    class Erring(PretendRunner):
        def _draw(self, table, position, draw):
            drawn = super()._draw(table, position, draw)
            return drawn._replace(token=(drawn.token + (position % 5 == 0)) % POISON)

    twin = Erring(64, 8, 64, None, False)
    engine = run(eager(DraftModel(twin, 8)), REQUEST)
    assert sum(engine.stats().accepted) >= 70
    twin.batches.clear()
    finish(engine, EngineRequest(1, (*REQUEST.prompt, *ANSWER), 5))
    assert twin.batches[0] == [104 - 96]


def test_ctrl_c_can_end_a_draft_model_s_step_but_not_its_book_keeping(monkeypatch):
    class Computing:
        inside = False

        def __enter__(self, *_):
            self.inside = not self.inside

        __exit__ = __enter__

    def spy(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: seen.add((name, context.inside)) or method(*a))

    seen, context, twin = set(), Computing(), PretendRunner(64, 8, 64, None, False)
    engine = make_engine()
    engine.speculator = eager(DraftModel(twin, 8))
    spy(twin, "forward"), spy(BlockPool, "allocate"), spy(BlockPool, "publish")
    engine.add(EngineRequest(0, (7,) * 40, 40))
    while engine.busy:
        engine.step(context)
    assert seen == {("forward", True), ("allocate", False), ("publish", False)}


def test_one_stalled_step_does_not_make_a_draft_model_look_slow_for_long(monkeypatch):
    class Stalling(PretendRunner):
        def forward(self, batch, rows):
            clock[0] += 0.001 if self.batches else 60
            return super().forward(batch, rows)

    clock, short = [0.0], replace(REQUEST, prompt=(1,))
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    drafter, sequence = DraftModel(Stalling(64, 8, 64, None, False), 8), Sequence(short)
    drafter.offer(sequence)
    drafter.write({sequence: 2}, nullcontext())
    assert drafter.offer(sequence).seconds < 0.003
