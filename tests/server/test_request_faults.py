"""Requests that have made other servers crash or answer wrongly."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.protocols import (
    ANSWER,
    CONTEXT,
    EOS,
    MESSAGES,
    PROMPT,
    chat,
    complete,
    generate,
    ok,
)
from tests.support.server import start_server
from tests.support.tiny import tiny_config, tiny_tensors, write_checkpoint

LONG = "word " * 400


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", {"prompt": LONG}, 400),
        ("/v1/completions", {"prompt": LONG, "stream": True}, 400),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": LONG}]}, 400),
        ("/generate", {"inputs": LONG}, 422),
    ],
)
def test_a_prompt_past_the_context_is_refused_with_both_counts(api, path, body, status):
    counted = ok(api.post("/tokenize", body))
    count = len(counted) if "inputs" in body else counted["count"]
    reply = api.post(path, body)
    assert reply.status == status
    assert {str(count), str(CONTEXT)} <= set(re.findall(r"\d+", reply.text))


def test_the_context_can_be_filled_exactly(api):
    prompt = [5] * (CONTEXT - 2)
    assert complete(api, prompt, max_tokens=2, ignore_eos=True)["usage"]["total_tokens"] == CONTEXT
    assert api.post("/v1/completions", {"prompt": prompt, "max_tokens": 3}).status == 400


def test_a_greedy_request_is_the_same_alone_and_among_others(api):
    def ask(salt):
        fields = {"logprobs": 5, "max_tokens": 30, "ignore_eos": True, "cache_salt": salt}
        return complete(api, "The sea", **fields)["choices"]

    alone = ask("alone")
    with ThreadPoolExecutor(12) as pool:
        others = [
            pool.submit(complete, api, "x " * size, temperature=1, max_tokens=90, ignore_eos=True)
            for size in range(5, 125, 15)
        ]
        assert list(pool.map(ask, "abcd")) == [alone] * 4
        assert all(other.result()["usage"]["completion_tokens"] == 90 for other in others)


@pytest.mark.parametrize("body", [{"prompt": "", "add_special_tokens": False}, {"prompt": []}])
def test_an_empty_prompt_is_refused(api, body):
    reply = api.post("/v1/completions", body)
    assert reply.status == 400
    assert "prompt is empty" in reply.json()["error"]["message"]


def test_a_stop_token_that_comes_first_gives_an_empty_answer(api):
    (choice,) = chat(api, logit_bias={str(EOS): 100})["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")
    _, last = chat(api, logit_bias={str(EOS): 100}, stream=True)
    (choice,) = last["choices"]
    assert (choice["delta"]["content"], choice["finish_reason"]) == ("", "stop")
    reply = generate(api, inputs=f"{PROMPT} {ANSWER}", details=True)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == ("", "eos_token")


@pytest.mark.parametrize("letter", ["a", " ", "東"])
def test_ten_thousand_of_one_letter(api, letter):
    text = "x" + letter * 10_000
    tokens = ok(api.post("/tokenize", {"prompt": text, "add_special_tokens": False}))["tokens"]
    assert ok(api.post("/detokenize", {"tokens": tokens}))["prompt"] == text
    assert complete(api, text, truncate_prompt_tokens=8)["usage"]["prompt_tokens"] == 8


def test_logits_that_are_not_finite_fail_one_request_and_large_activations_do_not(tmp_path):
    config = tiny_config()
    tensors = tiny_tensors(config)
    embedding = tensors["model.embed_tokens.weight"]
    embedding[7] *= 1e7  # far past float16
    embedding[:, 0], embedding[9, 0] = 0, 1e3
    # Only token 9 uses the first dimension, and the head makes that overflow float32.
    for name, weight in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
    tensors["lm_head.weight"][:, 0] = np.float32(3e38)
    folder = write_checkpoint(tmp_path, config, tensors)
    with start_server(folder, "--precision", "exact") as server:
        for stream in (False, True):
            reply = server.post("/v1/completions", {"prompt": [1, 9], "stream": stream})
            (error,) = reply.events() if stream else [reply.json()]
            assert reply.status == (200 if stream else 500)
            assert "finite" in error["error"]["message"]
        (choice,) = complete(server, [1, 7], max_tokens=1, logprobs=0)["choices"]
        assert -7 < choice["logprobs"]["token_logprobs"][0] < 0
        assert chat(server, MESSAGES, max_tokens=1)["usage"]["completion_tokens"] == 1
