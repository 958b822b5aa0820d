"""OpenAI's batch format, against the types of their client."""

import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion

from halfbyte.errors import SettingError

CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


def request(body, url="/v1/chat/completions", **more):
    return {"custom_id": "mine", "method": "POST", "url": url, "body": body} | more


def test_replies_have_the_shapes_that_the_client_expects(batch, trained_checkpoint):
    text = {"prompt": ["The old lighthouse", "Bees"], "n": 2, "max_tokens": 3, "seed": 1}
    lines = [
        request(CHAT | {"model": "gpt-4o-mini", "temperature": 0, "logprobs": True}),
        "",
        request(text, "/v1/completions", custom_id="other"),
    ]
    ran = batch(lines, trained_checkpoint)
    assert (ran.status, len(ran.lines)) == (0, 2)
    assert [(r["custom_id"], r["error"], r["response"]["status_code"]) for r in ran.records] == [
        ("mine", None, 200),
        ("other", None, 200),
    ]
    assert len({record["id"] for record in ran.records}) == 2
    chat = ChatCompletion.model_validate(ran.records[0]["response"]["body"])
    assert chat.choices[0].message.content == "The capital of France is Paris."
    assert len(chat.choices[0].logprobs.content) == chat.usage.completion_tokens
    completion = Completion.model_validate(ran.records[1]["response"]["body"])
    assert (len(completion.choices), completion.usage.completion_tokens) == (4, 12)


def test_the_output_depends_on_neither_the_cache_nor_chance(batch, trained_checkpoint):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "now", "parameters": schema}}]
    template = "{{ tools | tojson }}<tool_call>{% for m in messages %}{{ m.content }}{% endfor %}"
    lines = [request(CHAT | {"tools": tools, "tool_choice": tools[0], "max_tokens": 200})]
    lines += [request({"prompt": "word " * 40}, "/v1/completions")] * 2
    options = trained_checkpoint, "--seed", 5, "--chat-template", template
    ran = batch(lines, *options)
    reply = ChatCompletion.model_validate(ran.records[0]["response"]["body"])
    assert reply.choices[0].message.tool_calls[0].function.name == "now"
    assert ran.output == batch(lines, *options, "--max-num-seqs", 1).output


def test_flags_fill_in_what_a_request_leaves_out(batch, tiny_checkpoint):
    lines = [request(CHAT | {"max_tokens": None}), request(CHAT | {"max_completion_tokens": 4})]
    lines.append(request(CHAT | {"n_predict": 3}))
    ran = batch(lines, tiny_checkpoint, "--max-tokens", 2, "--temperature", 0, "--stop", "zzz")
    usages = [record["response"]["body"]["usage"] for record in ran.records]
    assert [usage["completion_tokens"] for usage in usages] == [2, 4, 3]


def test_other_providers_urls_are_understood(batch, tiny_checkpoint):
    urls = ["/chat/completions", "https://host/v1/chat/completions/?api-version=1", None]
    lines = [*(request(CHAT, url) for url in urls), request({"prompt": "a"}, "/completions")]
    ran = batch(lines, tiny_checkpoint, "--max-tokens", 1)
    kinds = [record["response"]["body"]["object"] for record in ran.records]
    assert kinds == ["chat.completion"] * 3 + ["text_completion"]


def test_bad_requests_get_error_objects(batch, tiny_checkpoint):
    bad = [
        ("{broken", "invalid_json_line", None, None),
        (request(CHAT, "/v1/moderations"), "invalid_url", "url", None),
        (request(CHAT, []), "invalid_url", "url", None),
        (request(CHAT, method="GET"), "invalid_request", "method", None),
        (request(CHAT, custom_id=None), "invalid_request", "custom_id", None),
        (request(CHAT, max_tokens=5), "invalid_request", "max_tokens", None),
        (request(None), "invalid_request", "body", None),
        (request(CHAT | {"temperature": 9}), "invalid_request", "temperature", 400),
        (request(CHAT | {"stream": True}), "invalid_request", None, 400),
        (request(CHAT | {"stop": "\ud800"}), "invalid_request", None, 400),
        (request(CHAT | {"guided_regex": "("}), "invalid_request", None, 400),
    ]
    lines = [line for line, *_ in bad] + [request(CHAT)]
    ran = batch(lines, tiny_checkpoint, "--max-tokens", 1, src="in.jsonl")
    assert (ran.status, ran.records[-1]["error"]) == (3, None)
    for number, (record, (_, *expected)) in enumerate(zip(ran.records[:-1], bad, strict=True), 1):
        error = BatchError.model_validate(record["error"])
        status = record["response"] and record["response"]["status_code"]
        assert [error.line, error.code, error.param, status] == [number, *expected]


def test_flags_that_no_request_can_follow_are_refused(batch, tiny_checkpoint):
    with pytest.raises(SettingError, match="beam_size and with_score cannot be applied"):
        batch([request(CHAT)], tiny_checkpoint, "--beam-size", 2, "--with-score")
