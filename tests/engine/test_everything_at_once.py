"""Beams, images, windows, running ahead and drafts, amid preemption, failures and Ctrl-C."""

import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import pytest

from halfbyte.engine import scheduler
from halfbyte.engine.drafts.draft_model import DraftModel
from halfbyte.engine.drafts.lookup import Lookup
from halfbyte.engine.messages import Beams, EngineRequest, Penalties
from halfbyte.errors import EngineError
from halfbyte.image import Image, PlacedImage
from tests.support.drafters import eager
from tests.support.matrix import sampled
from tests.support.pretend import (
    POISON,
    PretendRunner,
    continuation,
    embedded,
    found_by,
    make_engine,
    plain_search,
    tokens_of,
)


def random_request(rng, number, stem):
    request = EngineRequest(
        number, stem[: rng.choice([1, 31, 32, 33, 64, 100])], rng.choice([1, 2, 40])
    )
    if len(request.prompt) > 40 and rng.random() < 0.5:
        image = Image(key=rng.choice([b"a", b"b", b"c", b"broken"]), pixels=None)
        start = rng.choice([0, 1, 20])
        request = replace(request, images=(PlacedImage(image, tuple(range(start, start + 40))),))
    size = rng.randint(1, 3)
    search = {"beams": Beams(size, size, 1, 1, 1), "stop_ids": frozenset({0})}
    others = [
        search | {"min_tokens": rng.choice([0, 35])},
        {"stop_ids": frozenset(range(60))},
        {"stop_ids": frozenset(range(60))},
        {"penalties": Penalties(presence=1)},
        {"prompt": (*request.prompt, POISON)},
        {"prompt_logprobs": 0},
        {"prompt": request.prompt + stem + stem[:40]},
    ]
    return replace(request, group=rng.choice([None, number // 6]), **rng.choice([search, *others]))


class Interrupting:
    def __init__(self, rng):
        self._rng = rng

    def __enter__(self, *_):
        if self._rng.random() < 0.03:
            raise KeyboardInterrupt

    __exit__ = __enter__


@pytest.mark.parametrize("seed", sampled(range(120), range(12)))
def test_every_request_ends_as_it_would_alone(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(scheduler, "_PATIENCE_STEPS", rng.choice([1, 32]))
    window, budget = rng.choice([None, 1, 40]), rng.choice([5, 64, 512])
    blocks, seqs = rng.choice([9, 12, 100]), rng.choice([3, 16])
    engine = make_engine(blocks, seqs, budget, rng.choice([0, 2, blocks]), window, seed % 2)
    twin = PretendRunner(rng.choice([4, 100]), seqs, budget, window, overlaps=False)
    draft_model = DraftModel(twin, max_cached_blocks=2)
    if seed // 2 % 2:
        engine.speculator = eager(draft_model, Lookup(keeps_history=True))
    stem = tuple(rng.choices(range(POISON), k=100))
    requests = [random_request(rng, number, stem) for number in range(25)]
    arriving, live, cancelled, updates = requests[::-1], set(), set(), defaultdict(list)

    for _ in range(20_000):
        while arriving and rng.random() < 0.4:
            live.add(arriving[-1].id)
            engine.add(arriving.pop())
        if live and rng.random() < 0.02:
            cancelled.add(victim := rng.choice(sorted(live)))
            live.remove(victim)
            engine.cancel(victim)
        with suppress(KeyboardInterrupt):
            for update in engine.step(Interrupting(rng)):
                assert update.id in live
                updates[update.id].append(update)
                if update.finish:
                    live.remove(update.id)
        engine.check()
        if not (arriving or engine.busy):
            break

    assert not live
    assert engine.stats().blocks_used == 0
    draft_model._pool.check([])
    assert not any(engine.runner.images.values())
    for request in (each for each in requests if each.id not in cancelled):
        got, seen = updates[request.id], tuple(embedded(request))
        if POISON in seen or any(placed.image.key == b"broken" for placed in request.images):
            assert isinstance(got[-1].error, EngineError)
        elif request.beams:
            assert found_by(got) == plain_search(replace(request, prompt=seen), window)
        else:
            expected = continuation(seen, request.max_tokens, window, request.stop_ids)
            assert tokens_of(got) == expected
