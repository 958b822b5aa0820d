"""Windows beside global layers, and recurrent states: right under any load, and small."""

import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from halfbyte.backends.protocol import BLOCK_TOKENS
from halfbyte.engine.engine import Engine
from halfbyte.engine.messages import Beams, EngineRequest
from halfbyte.runtime.pools import Pool
from tests.engine.test_scheduler import random_request
from tests.support.drafters import Scripted, eager
from tests.support.matrix import sampled
from tests.support.pretend import (
    POISON,
    PretendRunner,
    continuation,
    finish,
    found_by,
    plain_search,
    tokens_of,
)


class HybridRunner(PretendRunner):
    """Checks at every token that its window and its state hold what its global layers do."""

    def __init__(self, blocks, seqs, budget, overlaps, window=None, window_blocks=0, slots=0):
        super().__init__(blocks, seqs, budget, None, overlaps)
        self.memory = replace(
            self.memory,
            window_pool=Pool(window_blocks, 1, window, budget, BLOCK_TOKENS) if window else None,
            state_pool=Pool(slots, 1) if slots else None,
        )
        self.recent = np.full((window_blocks, BLOCK_TOKENS), -1, np.int32)
        self.states = {}
        self.most_window_blocks = 0

    def forward(self, batch, rows):
        hidden, written = super().forward(batch, rows), {}
        for run, (start, stop) in enumerate(zip(batch.starts, batch.starts[1:], strict=False)):
            positions = batch.positions[start:stop]
            tokens = self.cache[batch.block_tables[0][run]].ravel()[: positions[-1] + 1]
            if pool := self.memory.window_pool:
                self._attend(batch.block_tables[1][run], positions, tokens, pool.window)
            if self.memory.state_pool:
                written |= self._recur(batch.state_slots[start:stop], positions, tokens.tolist())
        if self.memory.state_pool:
            assert written.keys().isdisjoint(batch.state_slots[:, 0].tolist())
            assert len(written) == (batch.state_slots[:, 1] >= 0).sum()
        self.states |= written
        return hidden

    def _attend(self, table, positions, tokens, window):
        first = max(0, positions[0] + 1 - window)
        assert table[first // BLOCK_TOKENS :].min() >= 0
        self.recent[table[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS] = tokens[positions]
        assert self.recent[table].ravel()[first : len(tokens)].tolist() == tokens[first:].tolist()
        self.most_window_blocks = max(self.most_window_blocks, (self.recent[:, 0] >= 0).sum())

    def _recur(self, slots, positions, tokens):
        read = slots[0, 0]
        assert (self.states[read] if read >= 0 else []) == tokens[: positions[0]]
        assert (slots[1:, 0] == -1).all()
        assert 0 <= slots[-1, 1] < self.memory.state_pool.blocks
        pairs = zip(slots[:, 1].tolist(), positions, strict=True)
        return {slot: tokens[: position + 1] for slot, position in pairs if slot >= 0}

    def copy_blocks(self, pool, sources, targets):
        cache = self.recent if pool else self.cache
        cache[list(targets)] = cache[list(sources)]

    def release(self, pool, blocks):
        (self.recent if pool else self.cache)[blocks] = -1

    def release_states(self, slots):
        for slot in slots:
            self.states.pop(slot, None)


KINDS = {"window": {"window": 40, "window_blocks": 200}, "state": {"slots": 40}}


def hybrid(blocks=256, seqs=8, budget=64, cached=128, overlaps=False, **pools):
    return Engine(HybridRunner(blocks, seqs, budget, overlaps, **pools), pytest.fail, cached)


def answer(engine, prompt, count=1):
    """Returns the output, which it checks, and how much of the prompt was read."""
    updates = finish(engine, EngineRequest(0, tuple(prompt), count))[0]
    assert tokens_of(updates) == continuation(prompt, count)
    return tokens_of(updates), len(prompt) - updates[0].prefill.cached_tokens


def text(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)


@pytest.mark.parametrize("seed", sampled(range(200), range(16)))
def test_random_traffic_gives_right_tokens_and_leaks_nothing(seed, caplog):
    rng = random.Random(seed)
    blocks, budget = rng.choice([5, 12, 100]), rng.choice([3, 31, 64, 512])
    seqs, pools = min(rng.choice([1, 3, 16]), budget), {}
    if seed % 3:
        pools |= {"window": rng.choice([1, 40]), "window_blocks": rng.choice([6, 7, 100])}
    if seed % 3 != 1:
        pools["slots"] = 2 * seqs + rng.choice([1, 3, 40])
    engine = hybrid(blocks, seqs, budget, rng.choice([0, 2, blocks]), seed % 2, **pools)
    if accuracy := rng.choice([None, 1, 0.6]):
        drafter = Scripted(lambda one: continuation(one.prompt, one.max_tokens), accuracy, POISON)
        engine.speculator = eager(drafter)
    stems = [tuple(text(150, number)) for number in range(3)]
    requests = [random_request(rng, number, stems, 150) for number in range(16)]
    arriving, updates, cancelled = requests[::-1], defaultdict(list), set()

    while arriving or engine.busy:
        while arriving and rng.random() < 0.2:
            engine.add(arriving.pop())
        if updates and rng.random() < 0.01:
            cancelled.add(victim := rng.choice(sorted(updates)))
            engine.cancel(victim)
        for update in engine.step():
            updates[update.id].append(update)
        engine.check()

    assert (engine._caches.held, caplog.text) == (0, "")
    for request in requests:
        got = tokens_of(updates[request.id])
        expected = continuation(request.prompt, request.max_tokens, None, request.stop_ids)
        assert got == (expected[: len(got)] if request.id in cancelled else expected)


def test_a_long_sequence_keeps_only_its_windows():
    engine = hybrid(**KINDS["window"])
    answer(engine, text(3000), 300)
    assert engine.runner.most_window_blocks <= 9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_next_turn_reads_little_more_than_its_new_tokens(kind, overlaps):
    engine, prompt = hybrid(overlaps=overlaps, **KINDS[kind]), text(1000)
    output, _ = answer(engine, prompt, 600)
    assert answer(engine, [*prompt, *output, *text(10)])[1] <= 10 + 256
    # The template has dropped the thought, with the tokens that opened it.
    assert answer(engine, [*prompt[:-5], *output[-20:], *text(10)])[1] <= 30 + 48


@pytest.mark.parametrize("pools", [{"window": 40, "window_blocks": 20}, {"slots": 8}], ids=KINDS)
@pytest.mark.parametrize("length", [490, 497])
def test_the_start_of_a_turn_stays_cached_through_an_agents_many_steps(pools, length):
    engine, first = hybrid(seqs=1, **pools), text(length)
    for steps in range(20):
        prompt = (*first, *text(100 * steps, 1))
        finish(engine, EngineRequest(0, prompt, 1, first_thought=length - 2))
    assert answer(engine, [*first[:-2], *text(10, 2)])[1] <= 10 + 48


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_start_is_read_twice_at_most_even_by_a_burst(kind):
    engine, shared = hybrid(**KINDS[kind]), text(500)
    requests = [EngineRequest(n, (*shared, *text(200, n + 1)), 2) for n in range(6)]
    updates = finish(engine, *requests)
    assert sorted(updates[n][0].prefill.cached_tokens for n in range(6)) == [0, 0] + [480] * 4


@pytest.mark.parametrize("kind", KINDS)
def test_choices_read_their_prompt_once(kind):
    engine, prompt = hybrid(**KINDS[kind]), tuple(text(500))
    updates = finish(engine, *(EngineRequest(n, prompt, 2, group=0) for n in range(4)))
    assert [updates[n][0].prefill.cached_tokens for n in range(4)] == [0, 480, 480, 480]


def test_a_long_output_keeps_one_snapshot():
    engine = hybrid(**KINDS["state"])
    answer(engine, text(100), 1100)
    assert engine._caches.states.pool.cached == 2  # the other is the prompt's


@pytest.mark.parametrize("overlaps", [False, True])
def test_beams_share_and_part_with_windows_and_states(overlaps, caplog):
    engine = hybrid(seqs=4, overlaps=overlaps, window=40, window_blocks=24, slots=9)
    beams = Beams(4, 2, length_exponent=1, length_offset=1)
    request = EngineRequest(0, tuple(text(60)), 50, beams=beams, min_tokens=50)
    assert found_by(finish(engine, request)[0]) == plain_search(request)
    assert (engine._caches.held, caplog.text) == (0, "")


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("period", [3, 4, 5])
def test_a_step_that_is_interrupted_runs_again_from_the_same_state(overlaps, period):
    class Interrupting:
        exits = 0

        def __enter__(self):
            pass

        def __exit__(self, *_):
            self.exits += 1
            if self.exits % period == 0:
                raise KeyboardInterrupt

    engine, prompt = hybrid(seqs=1, overlaps=overlaps, slots=3), text(200)
    engine.add(EngineRequest(0, tuple(prompt), 20))
    computing, updates = Interrupting(), []
    while engine.busy:
        try:
            updates += engine.step(computing)
        except KeyboardInterrupt:
            engine.check()
    assert tokens_of(updates) == continuation(prompt, 20)
