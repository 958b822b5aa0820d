"""Every token is drawn with the rotary factors that its sequence's length calls for."""

import random
from dataclasses import replace

import pytest

from halfbyte.engine.engine import Engine
from halfbyte.engine.messages import Beams, EngineRequest
from tests.support.drafters import Scripted, eager
from tests.support.pretend import (
    POISON,
    VOCAB,
    PretendRunner,
    digest,
    finish,
    found_by,
    plain_search,
    tokens_of,
)

SHORT = 70


class TwoFactorRunner(PretendRunner):
    """Caches a token plus VOCAB if it was turned by the long factors."""

    def forward(self, batch, rows):
        hidden = super().forward(batch, rows)
        if batch.rotary_positions is not None:
            assert (batch.rotary_positions.sum(axis=1) == batch.positions).all()
            for table, start, stop in zip(
                batch.block_tables[0], batch.starts, batch.starts[1:], strict=False
            ):
                for position in filter(None, batch.rotary_positions[start:stop, 1]):
                    self.cache[table[position // 32], position % 32] += VOCAB
        return hidden


def make_engine(short_context, blocks=64, window=None, overlaps=False):
    runner = TwoFactorRunner(blocks, 8, 24, window, overlaps)
    runner.memory = replace(runner.memory, short_context=short_context)
    return Engine(runner, grammar_tokenizer=pytest.fail, max_cached_blocks=blocks)


def answer_of(request, window=None):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        added = VOCAB * (len(tokens) > SHORT)
        seen = [tokens[0], *(token + added for token in tokens[1:])]  # position 0 never turns
        tokens.append(digest(seen[-(window or 0) :]) % POISON)
    return tokens[len(request.prompt) :]


@pytest.mark.parametrize("mode", ["plain", "overlaps", "drafts"])
@pytest.mark.parametrize(("blocks", "window"), [(64, None), (6, None), (12, 20)])
def test_sequences_with_one_prefix_on_both_sides_of_the_limit(mode, blocks, window):
    text = tuple(random.Random(0).choices(range(POISON), k=100))
    lengths = [100, 65, SHORT, 40, SHORT + 1, SHORT - 1, 66]
    requests = [EngineRequest(n, text[:length], 12) for n, length in enumerate(lengths)]
    engine = make_engine(SHORT, blocks, window, overlaps=mode == "overlaps")
    if mode == "drafts":
        engine.speculator = eager(Scripted(lambda one: answer_of(one, window), 1, POISON))
    updates = finish(engine, *requests)
    for request in requests:
        assert tokens_of(updates[request.id]) == answer_of(request, window)
    assert engine.stats().blocks_used == 0


def test_a_search_that_outgrows_the_short_factors_starts_again_with_the_long():
    within = EngineRequest(0, (1, 2) * 30, SHORT - 59, beams=Beams(3, 2, 1, 1, 1))
    assert found_by(finish(make_engine(SHORT), within)[0]) == plain_search(within)
    beyond = replace(within, max_tokens=within.max_tokens + 1)
    found = found_by(finish(make_engine(SHORT), beyond)[0])
    assert found == found_by(finish(make_engine(1), beyond)[0]) != plain_search(beyond)
