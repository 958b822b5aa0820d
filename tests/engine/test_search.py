"""Beam search against searches that use no cache: a plain one, and an exhaustive one."""

import itertools
import random
from array import array
from dataclasses import replace

import numpy as np
import pytest

from halfbyte import LLM
from halfbyte.backends.sampling import Draw
from halfbyte.engine.messages import Beams, EngineRequest, Penalties
from halfbyte.engine.rules import banned_ids
from halfbyte.errors import RequestError
from tests.support.matrix import sampled
from tests.support.pretend import (
    continuation,
    finish,
    found_by,
    make_engine,
    plain_search,
    tokens_of,
)

STOP = frozenset({0})


@pytest.mark.parametrize("seed", sampled(range(16), range(4)))
def test_searches_among_other_requests_in_a_small_cache(seed):
    rng = random.Random(seed)
    window = rng.choice([None, None, 20])
    engine = make_engine(
        blocks=rng.choice([14, 20, 200]),
        seqs=rng.choice([4, 7, 32]),
        budget=rng.choice([8, 64]),
        cached=rng.choice([0, 14]),
        window=window,
        overlaps=seed % 2,
    )
    requests = []
    for number in range(8):
        prompt = tuple(rng.choices(range(1, 6), k=rng.choice([1, 31, 32, 33, 64])))
        size = rng.randint(1, 4)
        search = EngineRequest(number, prompt, 45, stop_ids=STOP, min_tokens=rng.choice([0, 5, 40]))
        search = replace(search, beams=Beams(size, rng.randint(1, size), 1, 1, 1))
        requests.append(search if rng.random() < 0.6 else EngineRequest(number, prompt, 250))
    updates = finish(engine, *requests)
    for request in requests:
        if request.beams:
            assert found_by(updates[request.id]) == plain_search(request, window)
        else:
            assert tokens_of(updates[request.id]) == continuation(request.prompt, 250, window)
    assert max(map(len, engine.runner.batches)) <= engine.capacity.max_num_seqs
    assert engine.stats().blocks_used == 0


def test_a_preempted_search_starts_again_and_ends_the_same():
    engine = make_engine(blocks=9)
    search = EngineRequest(
        1, (3,) * 30, 60, stop_ids=STOP, min_tokens=60, beams=Beams(3, 2, 1, 1, 1)
    )
    updates = finish(engine, EngineRequest(0, (1,) * 150, 130), search)
    assert engine.stats().preemptions
    assert found_by(updates[1]) == plain_search(search)


def test_beams_share_blocks_and_compute_each_token_once():
    engine = make_engine(blocks=14, cached=0, budget=512)
    search = EngineRequest(0, (3,) * 325, 20, stop_ids=STOP, min_tokens=20, beams=Beams(4))
    finish(engine, search)
    assert engine.runner.batches == [[325]] + [[1] * 4] * 19
    assert engine.runner.copied


def test_a_cancelled_search_frees_every_beam():
    engine = make_engine()
    engine.add(EngineRequest(0, (3,) * 40, 20, beams=Beams(4)))
    for _ in range(5):
        engine.step()
    engine.cancel(0)
    engine.check()
    assert (engine.stats().running, engine.stats().blocks_used) == (0, 0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"beams": Beams(9)}, "--max-num-seqs"),
        ({"beams": Beams(8), "max_tokens": 500}, "cache"),
        ({"beams": Beams(2, best=3)}, "no more outputs than beams"),
        ({"beams": Beams(2), "penalties": Penalties(presence=1)}, "penalties"),
    ],
)
def test_a_search_that_cannot_work_is_refused(fields, cause):
    (update,) = finish(make_engine(), replace(EngineRequest(0, (1,), 5), **fields))[0]
    assert isinstance(update.error, RequestError)
    assert cause in str(update.error)


@pytest.mark.parametrize(
    ("size", "output", "repeatable", "banned"),
    [
        (1, [4, 5], (), [4, 5]),
        (2, [4, 5, 4, 6, 4], (), [5, 6]),
        (2, [4, 5, 4, 6, 4], (6,), [5]),
        (3, [4, 5, 6, 4, 5], (), [6]),
        (2, [4, 5, 4], (4,), []),
        (3, [4], (), []),
        (3, [4, 4, 4], (), [4]),
        (2, [9], (), []),  # the prompt's runs may repeat
    ],
)
def test_which_ids_would_repeat_a_run(size, output, repeatable, banned):
    request = EngineRequest(
        0, (9, 8), 9, no_repeat_ngram=size, repeatable_ids=frozenset(repeatable)
    )
    assert sorted(banned_ids(request, array("i", [9, 8, *output]))) == banned


def test_a_wide_enough_search_of_a_real_model_is_exhaustive(tiny_checkpoint):
    ids, length, prompt = 4, 4, tuple(range(5, 35))  # the outputs cross into another block
    beams = Beams(
        ids**length, best=ids**length, length_exponent=0.7, length_offset=6, length_unit=6
    )
    with LLM(tiny_checkpoint, precision="exact", threads=1, max_num_seqs=beams.size) as llm:
        request = EngineRequest(0, prompt, length, Draw(id_limit=ids), stop_ids=STOP, beams=beams)
        found = dict(found_by(finish(llm._local.engine, request)[0]))

        expected = {}
        for count in range(1, length + 1):
            for output in itertools.product(range(ids), repeat=count):
                if 0 in output[:-1] or (output[-1] and count < length):
                    continue
                logits = llm.logits(prompt + output)[len(prompt) - 1 : -1].astype(np.float64)
                logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
                expected[output] = logprobs[range(count), output].sum() / (1 + count / 6) ** 0.7
    assert found == pytest.approx(expected, abs=1e-4)
    assert list(found.values()) == sorted(found.values(), reverse=True)
