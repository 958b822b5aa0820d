"""What a request takes of the server's memory is in proportion to what it sends."""

import json
import re
from pathlib import Path

import pytest

from halfbyte import LLM
from halfbyte.api.json_text import Encoded, json_pieces
from halfbyte.api.openai.replies import CompletionTranslator
from halfbyte.api.protocol import ServedModel
from halfbyte.llm import request_path
from halfbyte.options import Limits
from tests.support.matrix import exhaustive, slow
from tests.support.protocols import MESSAGES, complete, ok

TEXT = "the quick brown fox " * 100_000
SCORED = {"echo": True, "logprobs": 20, "max_tokens": 1, "seed": 0, "temperature": 1}
PROMPT = [5 + index % 400 for index in range(500)]


def post_and_measure(server, path, body):
    """Returns the reply, and the MiB by which the server's peak memory passed its usual."""
    process = Path("/proc", str(server.process.pid))

    def kibibytes(name):
        return int(re.search(rf"{name}:\s+(\d+)", (process / "status").read_text())[1])

    (process / "clear_refs").write_text("5")  # resets the peak
    before = kibibytes("VmRSS")
    reply = server.post(path, body)
    return reply, (kibibytes("VmHWM") - before) / 1024


def after_a_call(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "a", "content": "done"}
    return [*MESSAGES, {"role": "assistant", "tool_calls": [call]}, result]


def test_many_choices_share_their_prompt_s_scores(api):
    body = {"prompt": PROMPT, "n": 24, "prompt_logprobs": 20, **SCORED}
    reply, mebibytes = post_and_measure(api, "/v1/completions", body)
    assert (reply.status, reply.body.count(b'"prompt_logprobs"')) == (200, 24)
    assert mebibytes < 30
    short = body | {"prompt": PROMPT[:40], "n": 3}
    (alone,) = complete(api, **short | {"n": 1, "seed": 2})["choices"]
    assert complete(api, **short)["choices"][2] == alone | {"index": 2}


def test_a_streamed_echo_waits_for_the_choice_that_has_the_scores(trained_checkpoint):
    with LLM(trained_checkpoint, threads=1) as llm:
        frontend, local = request_path(llm)
        model = ServedModel(frontend, Limits(), ("tiny",), "tiny")
        body = {"prompt": PROMPT[:9], "n": 2, "stream": True, **SCORED}
        translator = CompletionTranslator(model, body)
        first, second = sorted(local.run([translator.prepare()]))
    assert translator.stream(second) == ""
    chunks = [json.loads(line[5:]) for line in translator.stream(first).split("\n\n") if line]
    scores = [chunk["choices"][0]["logprobs"]["token_logprobs"][1:9] for chunk in chunks]
    assert scores[0] == scores[1]
    assert None not in scores[1]


def test_too_many_scores_are_refused_before_any_is_computed(api):
    reply = api.post("/v1/completions", {"prompt": [PROMPT] * 800, **SCORED})
    assert reply.status == 400
    assert "8400000 log-probabilities" in reply.text


def test_a_long_text_is_cut_where_its_tokens_are(api):
    text = TEXT[:70_000]
    reply = complete(api, text, truncate_prompt_tokens=50, max_tokens=1, return_token_ids=True)
    located = ok(api.post("/tokenize", {"inputs": text}))
    assert "".join(token["text"] for token in located) == text
    assert reply["choices"][0]["prompt_token_ids"] == [token["id"] for token in located[-50:]]


CUT = {"truncate_prompt_tokens": 20, "max_tokens": 1}
CALLED = after_a_call(json.dumps({"text": TEXT}))


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/chat/completions", {"messages": CALLED}, 400),
        slow("/v1/completions", {"prompt": TEXT, **CUT}, 200),
        exhaustive("/v1/completions", {"prompt": "a" * len(TEXT), **CUT}, 200),
        exhaustive("/v1/chat/completions", {"messages": CALLED, **CUT}, 200),
        exhaustive("/generate", {"inputs": TEXT, "parameters": {"truncate": 500}}, 200),
        exhaustive("/tokenize", {"prompt": TEXT, "return_token_strs": True}, 200),
        exhaustive("/tokenize", {"inputs": TEXT}, 200),
        exhaustive("/chat_tokenize", {"messages": CALLED}, 200),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_two_megabytes_of_text_take_under_a_hundred(api, path, body, status):
    reply, mebibytes = post_and_measure(api, path, body)
    assert reply.status == status
    assert mebibytes < 100


@pytest.mark.parametrize("calls", [1, 100])
def test_tiny_values_in_earlier_calls_arguments_are_refused_unparsed(api, calls):
    messages = after_a_call(f"[{'[],' * (4_000_000 // calls)}[]]") * calls
    reply, mebibytes = post_and_measure(api, "/v1/chat/completions", {"messages": messages, **CUT})
    assert (reply.status, "arguments has more than 300,000" in reply.text) == (400, True)
    assert mebibytes < 100


@pytest.mark.slow
def test_a_million_ids_are_decoded_in_under_a_hundred_megabytes(api):
    reply, mebibytes = post_and_measure(api, "/detokenize", {"tokens": [300] * 1_190_000})
    assert reply.status == 200
    assert mebibytes < 100


@pytest.mark.parametrize("count", [0, 1, 3, 4, 30_000])
def test_pieces_join_to_the_value_s_json(count):
    plain = {"a": [{"é": [index, None]} for index in range(count)], "b": [[], {}, "x", [1]]}
    lazy = {"a": iter(plain["a"]), "b": [iter([]), {}, Encoded.of("x"), iter([Encoded.of(1)])]}
    pieces = list(json_pieces(lazy))
    assert "".join(pieces) == json.dumps(plain, separators=(",", ":"))
    assert max(map(len, pieces)) < 300_000
