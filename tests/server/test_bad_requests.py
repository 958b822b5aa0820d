"""A bad request gets a JSON 4xx that names its fault, cheaply, and harms nothing."""

import json
from functools import reduce

import psutil
import pytest

from tests.support.protocols import ANSWER, MESSAGES, TOOLS, VOCABULARY, chat

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    CHAT: {"messages": MESSAGES, "max_tokens": 2},
}
HUGE = 10**40
NAN, SURROGATE = float("nan"), "\ud83d"
DEEP = reduce(lambda inner, _: {"type": "array", "items": inner}, range(200), {})
ENDLESS = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
LOOP = {"$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}

BAD_BODIES = {
    "empty": b"",
    "cut short": b'{"prompt": "Hi',
    "trailing text": b"{} x",
    "form": b"prompt=Hi",
    "array": b"[]",
    "null": b"null",
    "no fields": b"{}",
    "not UTF-8": b'{"prompt": "\xff", "inputs": "\xff"}',
    "UTF-16": '{"prompt": "Hi", "inputs": "Hi"}'.encode("utf-16"),
    "NaN": b'{"prompt": "Hi", "inputs": "Hi", "x": NaN}',
    "lone surrogate": b'{"prompt": "\\ud800", "inputs": "\\ud800"}',
    "lone surrogate in a key": b'{"prompt": "Hi", "inputs": "Hi", "\\udc00": 1}',
    "integer of 100,000 digits": b'{"prompt": "Hi", "inputs": "Hi", "n": ' + b"9" * 100_000 + b"}",
    "deep": b"[" * 100_000 + b"]" * 100_000,
}
BAD_FOR_BOTH = {
    "model": [1, ["tiny"]],
    "n": [0, -1, 129, HUGE, 1.5, "2", True],
    "best_of": [2],
    "stream": ["yes", 1],
    "stream_options": [5],
    "temperature": [-1, 2.1, "hot", [], 10**400],
    "top_p": [-0.1, 1.5],
    "top_k": [-2, 0.5, HUGE],
    "min_p": [-0.1, 2],
    "repetition_penalty": [0, 1e300],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "seed": [HUGE, 2**64, "1"],
    "max_tokens": [-1, HUGE, "many", 1.5],
    "max_completion_tokens": [-1],
    "min_tokens": [-1, 3],
    "stop": [5, [5], [""], ["x"] * 65, {"a": 1}],
    "stop_token_ids": [[-1], [VOCABULARY], [HUGE], ["2"]],
    "allowed_token_ids": [[], [VOCABULARY]],
    "bad_words": [[""], ["x"] * 2000, ["x" * 257]],
    "logit_bias": [{"x": 1}, {"-1": 1}, {"512": 1}, {"9" * 5000: 1}, {"5": "x"}, [1.0]],
    "logprobs": [-1, 21, "x"],
    "prompt_logprobs": [-1, 21],
    "truncate_prompt_tokens": [0, -2],
    "cache_salt": ["", 5],
    "response_format": [
        "json",
        {},
        {"type": "yaml"},
        {"type": "json_schema"},
        {"type": "regex"},
        {"type": "regex", "value": "a" * 300_000},
    ],
    "structured_outputs": [{}, {"json": 5}],
    "guided_choice": ["ab", [1]],
    "use_beam_search": [True],
    "logits_processors": [["x.y"]],
    "guided_whitespace_pattern": [" "],
}
BAD_FOR_COMPLETIONS = {
    "prompt": [
        None,
        5,
        {},
        [1, "a"],
        [True],
        [1.5],
        [None],
        [-1],
        [VOCABULARY],
        [HUGE],
        [[]],
        [[[1]]],
        [[1], [VOCABULARY]],
        ["x"] * 1025,
        [None] * 500_000,
        [5] * 1_000_000,
        "word " * 2_000_000,
    ],
    "suffix": ["end"],
    "prompt_embeds": ["AAAA"],
}
BAD_FOR_CHAT = {
    "messages": [
        None,
        "Hi",
        [],
        ["Hi"],
        [{}],
        [{"role": "wizard", "content": "Hi"}],
        [{"role": ["user"], "content": "Hi"}],
        [{"role": "user"}],
        [{"role": "user", "content": 5}],
        [{"role": "user", "content": [{"type": "text"}]}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
        [*MESSAGES, {"role": "assistant", "tool_calls": [{"function": 5}]}],
    ],
    "tools": ["x", [{}], [{"type": "function", "function": {"name": 5}}], TOOLS * 2000],
    "tool_choice": [5, "required", "unknown", {"type": "function"}],
    "top_logprobs": [1, -1, 21],
    "chat_template": ["{{ 1 }}"],
    "chat_template_kwargs": [[1]],
    "documents": ["x", [{"text": "This template has no place for it."}]],
    "functions": [[{"name": "f"}]],
    "modalities": [["audio"]],
    "reasoning_effort": [3],
}
BAD_FOR_TGI = {
    "temperature": [0, -1, "hot", 1e300],
    "top_p": [-0.1, 1.0],
    "typical_p": [1.0],
    "top_k": [0, HUGE],
    "repetition_penalty": [0],
    "frequency_penalty": [2.5],
    "max_new_tokens": [0, 600, HUGE],
    "seed": [-2, 2**64],
    "best_of": [0, 2, 9],
    "top_n_tokens": [-1, 21],
    "truncate": [0],
    "stop": ["x", [""], ["x"] * 65],
    "grammar": [{}, {"type": "yaml", "value": ""}, {"type": "json"}],
    "watermark": [True],
    "adapter_id": ["other"],
}
BAD_SCHEMAS = {
    "deep": DEEP,
    "deep in a string": json.dumps(DEEP),
    "very deep in a string": '{"items":' * 20_000 + "{}" + "}" * 20_000,
    "itself": {"$ref": "#"},
    "a loop": LOOP,
    "no finite value": ENDLESS,
    "dangling": {"$ref": "#/$defs/none"},
    "another document": {"$ref": "other.json"},
    "unknown type": {"type": "thing"},
    "empty range": {"type": "integer", "minimum": 2, "maximum": 1},
    "bad pattern": {"type": "string", "pattern": "("},
    "not JSON": "{",
    "NaN in a string": '{"const": NaN}',
    "surrogate in a string": '{"const": "\\ud800"}',
    "minutes to compile": {
        "allOf": [{"type": "string", "pattern": f".*{number}.*x"} for number in range(300)]
    },
    "large": {"enum": list(range(100_000))},
}


def cases(path, table):
    return [
        pytest.param(path, name, value, id=f"{path} {name} {index}")
        for name, values in table.items()
        for index, value in enumerate(values)
    ]


@pytest.fixture(scope="module")
def refusal(api):
    """Posts a body and gives the error's message. Work is counted in processor time, not waited."""
    processes = [psutil.Process(api.process.pid), *api.children()]

    def spent():
        return sum(process.cpu_times().user for process in processes)

    def post(path, body):
        before = spent()
        reply = api.post(path, body)
        assert spent() - before < 2
        assert 400 <= reply.status < 500, reply.text[:500]
        assert reply.headers.get_content_type() == "application/json"
        assert len(reply.body) < 1000
        error = reply.json()["error"]
        if isinstance(error, str):
            assert reply.json()["error_type"] == "validation"
            return error
        overflow = error["message"].startswith("The prompt is too long: it has ")
        assert error["code"] == ("context_length_exceeded" if overflow else reply.status)
        return error["message"]

    yield post
    assert chat(api)["choices"][0]["message"]["content"] == ANSWER
    assert "Traceback" not in api.log


@pytest.mark.parametrize("body", BAD_BODIES.values(), ids=BAD_BODIES)
def test_bodies_that_are_no_request(refusal, body):
    for path in (
        *GOOD,
        *("/", "/generate", "/generate_stream", "/invocations"),
        *("/tokenize", "/detokenize", "/chat_tokenize"),
    ):
        assert refusal(path, body)


@pytest.mark.parametrize(
    ("path", "name", "value"),
    cases(COMPLETIONS, BAD_FOR_BOTH | BAD_FOR_COMPLETIONS)
    + cases(CHAT, BAD_FOR_BOTH | BAD_FOR_CHAT),
)
def test_a_bad_field_is_named(refusal, path, name, value):
    assert name in refusal(path, GOOD[path] | {name: value})


@pytest.mark.parametrize(("path", "name", "value"), cases("/generate", BAD_FOR_TGI))
def test_a_bad_tgi_parameter_is_named(refusal, path, name, value):
    assert name in refusal(path, {"inputs": "Hi", "parameters": {name: value}})


def as_a_format(schema):
    return CHAT, GOOD[CHAT] | {"guided_json": schema, "stream": True}


def as_a_forced_tool(schema):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    return CHAT, GOOD[CHAT] | {
        "tools": tools,
        "tool_choice": "required",
        "truncate_prompt_tokens": 9,
    }


def as_a_tgi_grammar(schema):
    return "/generate", {
        "inputs": "Hi",
        "parameters": {"grammar": {"type": "json", "value": schema}},
    }


@pytest.mark.parametrize(
    ("send", "name"),
    [
        pytest.param(send, name, marks=pytest.mark.exhaustive if (row + column) % 3 else ())
        for row, name in enumerate(BAD_SCHEMAS)
        for column, send in enumerate((as_a_format, as_a_forced_tool, as_a_tgi_grammar))
    ],
)
def test_bad_schemas(refusal, send, name):
    assert refusal(*send(BAD_SCHEMAS[name]))


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": NAN},
        {"temperature": float("inf")},
        {"stop": [SURROGATE]},
        {"guided_regex": "("},
        {"guided_regex": "(?<=a)b"},
        {"guided_regex": "(" * 50_000 + ")" * 50_000},
        {"guided_grammar": "start: missing"},
        {"guided_grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000},
        {"guided_grammar": "root ::= " + "(" * 50_000},
        {"guided_choice": []},
        {"guided_choice": ["a"], "guided_regex": "a"},
        {"structured_outputs": {"choice": ["a"], "regex": "a"}},
        {"guided_choice": ["a"], "allowed_token_ids": [5]},
        {"response_format": {"type": "regex", "value": {}}},
        {"prompt": ["x"] * 1000, "n": 100},
        {"prompt_logprobs": 1, "stream": True},
    ],
    ids=lambda fields: str(fields)[:50].encode("ascii", "replace").decode(),
)
def test_other_bad_completions(refusal, fields):
    assert refusal(COMPLETIONS, GOOD[COMPLETIONS] | fields)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, b'{"prompt": "Hi", "logit_bias": {"5": 1e999}}'),
        (CHAT, {"messages": MESSAGES, "logit_bias": dict.fromkeys(range(200_000), "x")}),
        (CHAT, {"messages": [{"role": "x" * 100_000, "content": "Hi"}]}),
        (CHAT, {"messages": [{"role": "user", "content": "word " * 2_000_000}]}),
        (CHAT, {"messages": MESSAGES * 100_000}),
        ("/generate", {"inputs": "word " * 2_000_000}),
        ("/generate", {"inputs": "x" * 50_000_000}),
        ("/generate", {"inputs": ""}),
        ("/generate", {"inputs": ["Hi"]}),
        ("/generate", {"inputs": "Hi", "parameters": []}),
        ("/generate", {"inputs": "Hi", "parameters": {"best_of": 2, "top_k": 5, "seed": 1}}),
        ("/tokenize", {"prompt": "Hi", "messages": MESSAGES}),
        ("/tokenize", {"prompt": "Hi", "model": "other"}),
        ("/detokenize", {"tokens": [-1]}),
        ("/detokenize", {"tokens": [VOCABULARY]}),
        ("/detokenize", {"tokens": [HUGE]}),
        ("/v1/moderations", {"input": "Hi"}),
        ("/v1/models", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_bad_requests(refusal, path, body):
    assert refusal(path, body)


def test_biases_are_counted_before_they_are_read(refusal):
    biases = dict.fromkeys(range(200_001), 1.0)
    assert "200001 entries" in refusal(CHAT, GOOD[CHAT] | {"logit_bias": biases})


@pytest.mark.parametrize("fields", [{"guided_regex": "a"}, {"ignore_eos": True}])
def test_what_a_forced_call_would_override_is_refused(refusal, fields):
    forced = {"tools": TOOLS, "tool_choice": "required", "truncate_prompt_tokens": 9}
    assert "tool_choice" in refusal(CHAT, GOOD[CHAT] | forced | fields)


@pytest.mark.parametrize(
    "parameters",
    [{"temperature": 0}, {"decoder_input_details": True}, {"best_of": 2, "do_sample": True}],
)
def test_a_tgi_stream_is_refused_in_its_only_event(api, parameters):
    reply = api.post("/generate_stream", {"inputs": "Hi", "parameters": parameters})
    (event,) = reply.events()
    assert (reply.status, event["error_type"]) == (200, "validation")
    assert next(iter(parameters)) in event["error"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/tokenize", {"inputs": 5}, 422),
        ("/tokenize", {"prompt": 5}, 400),
        ("/invocations", {"inputs": 5}, 422),
        ("/invocations", {"messages": 5}, 400),
    ],
)
def test_a_shared_route_refuses_in_the_protocol_that_was_spoken(api, path, body, status):
    reply = api.post(path, body)
    assert reply.status == status
    assert isinstance(reply.json()["error"], str if "inputs" in body else dict)
