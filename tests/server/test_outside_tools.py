"""Tools that we did not write, each in an environment of its own, against a real server."""

import json
from pathlib import Path

import pytest

from tests.support.environments import environment, run
from tests.support.protocols import ANSWER, PROMPT, QUESTION, chat
from tests.support.server import start_server

pytestmark = pytest.mark.slow
DRIVERS = Path(__file__).parent / "drivers"


def test_the_text_generation_client(api):
    python = environment("text-generation", "text-generation==0.7.0")
    got = json.loads(run(python, DRIVERS / "text_generation_client.py", api.url, PROMPT, QUESTION))
    details = got["whole"]["details"]
    assert got["whole"]["generated_text"] == got["stream"][-1]["generated_text"] == " " + ANSWER
    assert [event["token"] for event in got["stream"]] == details["tokens"]
    assert [event["top_tokens"] for event in got["stream"]] == details["top_tokens"]
    assert "".join(token["text"] for token in details["prefill"]).endswith(PROMPT.strip())
    assert len(got["best_of"]["details"]["best_of_sequences"]) == 1
    assert got["grammar"]["generated_text"].isdigit()
    assert got["chat"]["choices"][0]["message"]["content"] == ANSWER
    assert "".join(each["choices"][0]["delta"]["content"] for each in got["chat_stream"]) == ANSWER
    assert all("max_new_tokens is 600" in message for message in got["refusals"])


def test_lm_eval_scores_the_server_as_it_scores_transformers(tmp_path):
    python = environment("lm-eval", "lm-eval[api]==0.4.13", inherit=True)
    model, output = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "results.json"
    with start_server(model, "--precision", "exact") as server:
        run(python, DRIVERS / "lm_eval_scores.py", server.url, model, output, cwd=tmp_path)
        assert "POST /tokenize 200" in server.log  # it had no tokenizer of its own
    results = json.loads(output.read_text())
    served, reference = results["served"], results["transformers"]
    assert served["scores"] == reference["scores"]
    assert all(0 < score < 1 for score in reference["scores"])
    assert served["write"] == reference["write"]
    logprobs, greedy = zip(*served["choose"], strict=True)
    expected_logprobs, expected_greedy = zip(*reference["choose"], strict=True)
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    assert greedy == expected_greedy
    assert set(greedy) == {True, False}


def test_schemathesis_finds_no_server_error(trained_checkpoint, tmp_path):
    python = environment("schemathesis", "schemathesis>=4,<5")
    with start_server(trained_checkpoint, "--max-model-len", "64") as server:
        run(
            *(python.with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
            *("--checks", "not_a_server_error", "--phases", "examples,coverage,fuzzing"),
            *("--max-examples", 30, "--seed", 0, "--request-timeout", 120),
            *("--suppress-health-check", "all"),
            cwd=tmp_path,
        )
        for path in ("/v1/completions", "/v1/chat/completions", "/generate"):
            assert f"POST {path} 200" in server.log  # it got past validation
        assert "Traceback" not in server.log
        assert chat(server)["choices"][0]["message"]["content"] == ANSWER
