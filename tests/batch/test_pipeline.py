"""The window of lines that the engine is fed."""

import pytest

from halfbyte.batch import pipeline
from halfbyte.batch.journal import Journal
from halfbyte.engine.engine import Engine
from halfbyte.runtime.runner import Runner


def request(tokens):
    body = {"prompt": "a", "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return {"custom_id": f"{tokens}", "url": "/v1/completions", "body": body}


@pytest.mark.parametrize(
    ("limit", "value", "most"), [("WINDOW_LINES", 20, 19), ("WINDOW_CHARACTERS", 5000, 19)]
)
def test_a_slow_line_holds_only_a_window_of_answers(
    batch, tiny_checkpoint, monkeypatch, limit, value, most
):
    monkeypatch.setattr(pipeline, limit, value)
    finished, add = [], Journal.add
    monkeypatch.setattr(Journal, "add", lambda j, one: (finished.append(one.line), add(j, one)))
    ran = batch([request(150), *[request(1)] * 99], tiny_checkpoint, "--max-num-seqs", 4)
    assert 4 < finished.index(1) <= most
    assert [record["custom_id"] for record in ran.records] == ["150"] + ["1"] * 99


def test_the_engine_is_kept_full_from_a_short_queue(batch, tiny_checkpoint, monkeypatch):
    held, step = [], Engine.step

    def counting(engine, *arguments):
        stats = engine.stats()
        held.append(stats.running + stats.waiting)
        return step(engine, *arguments)

    monkeypatch.setattr(Engine, "step", counting)
    batch([request(1 + n % 5) for n in range(200)], tiny_checkpoint, "--max-num-seqs", 8)
    assert min(held[:-5]) >= 8
    assert max(held) <= 16


def test_a_line_that_the_model_cannot_compute_fails_alone(batch, tiny_checkpoint, monkeypatch):
    forward = Runner.forward

    def fussy(runner, tokens, *rest):
        if tokens.token_ids[0] == 400:
            raise MemoryError
        return forward(runner, tokens, *rest)

    monkeypatch.setattr(Runner, "forward", fussy)
    options = "--max-tokens", 2, "--seed", 1, "--temperature", 1, "--beam-size", 2
    ran = batch([{"prompt": [400]}, {"prompt": [5]}], tiny_checkpoint, *options)
    assert (ran.status, ["error" in record for record in ran.records]) == (3, [True, False])
