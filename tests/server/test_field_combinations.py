"""Fields that are each valid, at their extremes, never combine into a server error."""

import random

import pytest

from tests.support.protocols import MESSAGES, SCHEMA, TOOLS

TINY, LARGE = 5e-324, 1e38
SHARED = {
    "n": [2],
    "echo": [True],
    "temperature": [0, TINY, 2],
    "top_k": [-1, 1, 2**40],
    "top_p": [TINY, 1],
    "min_p": [TINY, 1],
    "typical_p": [TINY, 0.5],
    "repetition_penalty": [1e-6, 1e6],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "logit_bias": [{"2": 1e308}, {"0": 100, "511": -1e308}],
    "allowed_token_ids": [[2], [1, 230], [300, 300]],
    "bad_words": [["The", "</s>", " "]],
    "seed": [-(2**63), 2**64 - 1],
    "max_tokens": [0, 1, 12],
    "min_tokens": [1, 4],
    "stop": [" ", ["e", "\ufffd", "\0"]],
    "stop_token_ids": [[0, 1, 2, 300]],
    "ignore_eos": [True],
    "include_stop_str_in_output": [True],
    "skip_special_tokens": [False],
    "truncate_prompt_tokens": [1, 2**70],
    "prompt_logprobs": [0, 20],
    "return_token_ids": [True],
    "structured_outputs": [{"json": SCHEMA}, {"regex": ""}, {"choice": ["🙂"]}],
}
COMPLETION = {"prompt": ["", [2], [[1, 243], [0]], "</s>\0"], "logprobs": [0, 20]}
CHAT = {
    "messages": [
        [{"role": role, "content": text}] for role in ("user", "system") for text in ("", ["a"])
    ]
    + [[*MESSAGES, {"role": "assistant", "content": text}] for text in (None, "", ["The"])],
    "logprobs": [True],
    "tools": [TOOLS[:1]],
    "tool_choice": ["none", "auto"],
    "continue_final_message": [True],
    "add_generation_prompt": [False],
}
TGI = {
    **{name: SHARED[name] for name in ("repetition_penalty", "frequency_penalty", "typical_p")},
    "temperature": [TINY, LARGE],
    "top_k": [1, 2**40],
    "top_p": [TINY],
    "seed": [2**64 - 1],
    "best_of": [2],
    "stop": [[" "]],
    "truncate": [1, 2**70],
    "details": [True],
    "decoder_input_details": [True],
    "top_n_tokens": [20],
    "grammar": [{"type": "regex", "value": ""}, {"type": "json", "value": SCHEMA}],
}


def some(rng, table):
    return {name: rng.choice(table[name]) for name in rng.sample(sorted(table), rng.randint(2, 7))}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v1/completions",
            lambda rng: {"prompt": "Hi", "max_tokens": 6} | some(rng, SHARED | COMPLETION),
        ),
        (
            "/v1/chat/completions",
            lambda rng: {"messages": MESSAGES, "max_tokens": 6} | some(rng, SHARED | CHAT),
        ),
        ("/", lambda rng: {"inputs": "Hi", "parameters": {"max_new_tokens": 6} | some(rng, TGI)}),
    ],
    ids=["completions", "chat", "tgi"],
)
@pytest.mark.parametrize("tries", [20, pytest.param(150, marks=pytest.mark.exhaustive)])
def test_any_combination_is_answered_or_refused(api, path, body, tries):
    rng, answered = random.Random(0), 0
    for _ in range(tries):
        request = body(rng) | {"stream": rng.random() < 0.5}
        reply = api.post(path, request)
        assert reply.status in (200, 400, 422), (request, reply.text)
        failures = [event for event in reply.events() if "error" in event]
        for event in failures:
            assert event.get("error_type") == "validation" or event["error"]["code"] == 400, request
        answered += reply.status == 200 and not failures
    assert answered > tries / 2
    assert "Traceback" not in api.log
