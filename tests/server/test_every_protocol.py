"""One conversation makes one prompt in every protocol, and the server's promises cover them all."""

import copy
import json
from types import SimpleNamespace

import pytest

from benchmarks import agent_session
from halfbyte.api.anthropic import MessagesTranslator, count_tokens
from halfbyte.api.llama_cpp import InfillTranslator
from halfbyte.api.openai.replies import ChatTranslator
from halfbyte.api.responses import ResponsesTranslator
from halfbyte.errors import EngineError, HalfbyteError, RequestError
from halfbyte.setting_names import GENERATION_SETTINGS
from tests.support.agents import ARGUMENTS, FIM, KEY, OTHER_KEY, WEATHER, prompt_ids, served
from tests.support.matrix import sampled
from tests.support.protocols import SCHEMA, ok
from tests.support.server import wait_until
from tests.support.syntaxes import QWEN, TAGS, family_codec
from tests.support.text import CHATML, assistant, small_codec, system, user


def text(words, kind="text"):
    return {"type": kind, "text": words}


CALL = {"name": "get_weather", "arguments": ARGUMENTS}
CHAT = {
    "tools": [{"type": "function", "function": WEATHER}],
    "messages": [
        system("Be brief."),
        user([text("Hi."), text("Weather?")]),
        assistant("Let me see.")
        | {"reasoning": "Ask.", "tool_calls": [{"id": id_, "function": CALL} for id_ in "ab"]},
        {"role": "tool", "tool_call_id": "a", "content": "Wet"},
        {"role": "tool", "tool_call_id": "b", "content": "Cold"},
        system("It is Friday."),
        user("And now?"),
    ],
}
RESPONSES = {
    "instructions": "Be brief.",
    "tools": [{"type": "function", **WEATHER, "strict": False}],
    "input": [
        user([text("Hi.", "input_text"), text("Weather?", "input_text")]),
        {"type": "reasoning", "summary": [], "content": [text("Ask.", "reasoning_text")]},
        {"type": "message", **assistant([text("Let me see.", "output_text")])},
        *({"type": "function_call", "call_id": id_, **CALL} for id_ in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "Wet"},
        {"type": "function_call_output", "call_id": "b", "output": [text("Cold", "input_text")]},
        {"role": "developer", "content": "It is Friday."},
        user("And now?"),
    ],
}
USE = {"type": "tool_use", "name": "get_weather", "input": json.loads(ARGUMENTS)}
MESSAGES = {
    "max_tokens": 1,
    "system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")],
    "tools": [
        {"name": "get_weather", "description": WEATHER["description"], "input_schema": SCHEMA}
    ],
    "messages": [
        user([text("Hi."), text("Weather?")]),
        assistant(
            [
                {"type": "thinking", "thinking": "Ask."},
                text("Let me see."),
                *(USE | {"id": id_} for id_ in "ab"),
            ]
        ),
        user(
            [
                {"type": "tool_result", "tool_use_id": "a", "content": "Wet"},
                {"type": "tool_result", "tool_use_id": "b", "content": [text("Cold")]},
            ]
        ),
        system("Shown only once.") | {"clear_at": "next_user_message"},
        system("It is Friday."),
        user("And now?"),
    ],
}
SHORT = {
    "/v1/responses": {"input": "Hello " * 40, "max_output_tokens": 1},
    "/v1/messages": {"messages": [user("Hello " * 40)], "max_tokens": 1},
    "/infill": {"input_prefix": "Hello " * 40, "input_suffix": "", "n_predict": 1},
}
TRANSLATORS = dict(
    zip(SHORT, (ResponsesTranslator, MessagesTranslator, InfillTranslator), strict=True)
)


@pytest.fixture(scope="module")
def model():
    return served(small_codec(CHATML, ("<|im_start|>", "<|im_end|>", *FIM)))


@pytest.mark.parametrize("family", sampled(list(TAGS), [QWEN]))
def test_a_conversation_has_one_prompt(family):
    model = served(family_codec(family))
    for length in (None, 5):  # the second ends with the results, so that the thought is shown
        expected = prompt_ids(ChatTranslator, model, CHAT | {"messages": CHAT["messages"][:length]})
        responses = RESPONSES | {"input": RESPONSES["input"][: length and 7]}
        messages = MESSAGES | {"messages": MESSAGES["messages"][: length and 3]}
        assert prompt_ids(ResponsesTranslator, model, responses) == expected
        assert prompt_ids(MessagesTranslator, model, messages) == expected
        assert count_tokens(model, messages) == {"input_tokens": len(expected)}


def test_all_that_a_conversation_holds_reaches_the_model(model):
    def shown(translator, body):
        return model.frontend.tokenizer.decode(prompt_ids(translator, model, body))

    document = {"type": "document", "title": "M1", "source": {"type": "text", "data": "M2"}}
    found = {"type": "search_result", "title": "M3", "source": "M4", "content": [text("M5")]}
    failed = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [found]}
    messages = [user([document]), assistant([USE | {"id": "a"}]), user([text("M6"), failed])]
    tools = [{"name": "f", "input_schema": {}, "input_examples": [{"a": "M7"}]}]
    header = "x-anthropic-billing-header: cch=1;\nM8"
    prompt = shown(
        MessagesTranslator,
        {"max_tokens": 1, "messages": messages, "tools": tools, "system": header},
    )
    assert all(f"M{n}" in prompt for n in range(1, 9))
    assert ("Error:" in prompt, "billing" in prompt) == (True, False)

    custom = {
        "type": "custom",
        "name": "M1",
        "format": {"type": "grammar", "syntax": "regex", "definition": "M2"},
    }
    group = {"type": "namespace", "name": "M3", "description": "M4", "tools": [custom]}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [group]},
        {"type": "agent_message", "author": "M5", "content": [text("M6", "input_text")]},
        {"type": "web_search_call", "status": "completed", "action": {"query": "M7"}},
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["M8"]}},
        {"type": "function_call_output", "call_id": "a", "output": "M9"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "M10"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "M11"},
    ]
    prompt = shown(ResponsesTranslator, {"input": items})
    assert all(f"M{n}" in prompt for n in range(1, 12))


def test_a_tool_that_is_loaded_later_can_be_called_and_leaves_the_prefix_as_it_was(model):
    def prepared(translator, body):
        choice = translator(model, body).prepare().choices[0]
        names = [tool.name for tool in choice._prompt.tool_use.choice.allowed]
        return model.frontend.tokenizer.decode(choice.prompt_ids), names

    late = {"name": "late", "description": "M1"}
    messages = MESSAGES | {"messages": [user("Hi")]}
    responses = RESPONSES | {"input": [user("Hi")]}
    tools = [late | {"input_schema": {}, "defer_loading": True}, *MESSAGES["tools"]]
    reference = {"type": "tool_reference", "tool_name": "late"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [reference] * 2}
    addition = {"type": "tool_addition", "tool": {"definition": tools[0]}}
    found = {"call_id": "a", "tools": [late | {"type": "function"}]}
    for translator, before, after in (
        (
            MessagesTranslator,
            messages,
            {
                "tools": tools,
                "messages": [user("Hi"), assistant([USE | {"id": "a"}]), user([result])],
            },
        ),
        (
            MessagesTranslator,
            messages,
            {"messages": [user("Hi"), assistant("So"), system([addition])]},
        ),
        *(
            (
                ResponsesTranslator,
                responses,
                {"input": [user("Hi"), assistant("So"), found | {"type": kind}]},
            )
            for kind in ("tool_search_output", "additional_tools")
        ),
    ):
        prompt, names = prepared(translator, before | after)
        assert prompt.startswith(prepared(translator, before)[0])
        assert (prompt.count("M1"), sorted(names)) == (1, ["get_weather", "late"])
    removal = {"type": "tool_removal", "tool": {"name": "late"}}
    gone = {"messages": [user("Hi"), system([addition, removal])]}
    assert prepared(MessagesTranslator, messages | gone)[1] == ["get_weather"]


IMAGE = {"type": "image", "source": {"type": "url", "url": "data:image/png;base64,"}}
PDF = {"type": "document", "source": {"type": "base64", "data": ""}}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("/v1/responses", {"input": []}, "input is required"),
        ("/v1/responses", {"input": [user([{"type": "input_file"}])]}, r"input\[0\].content\[0\]"),
        ("/v1/responses", {"input": [{"type": "compaction"}]}, "'compaction'"),
        (
            "/v1/responses",
            {"tools": [{"type": "mcp"}, {"type": "function", "name": "a b"}]},
            r"tools\[1\].name",
        ),
        ("/v1/responses", {"metadata": {"a": "b" * 300_000}}, "metadata has 300009 bytes"),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/responses", {"conversation": "conv_1"}, "conversation"),
        ("/v1/responses", {"max_output_tokens": -1}, "max_output_tokens"),
        ("/v1/responses", {"n": 2}, "n should be 1"),
        ("/v1/messages", {"max_tokens": None}, "max_tokens is required"),
        (
            "/v1/messages",
            {"system": "A", "messages": [user([IMAGE])]},
            r"messages\[0\].content\[0\]",
        ),
        ("/v1/messages", {"messages": [user([PDF])]}, "PDF"),
        (
            "/v1/messages",
            {
                "messages": [user("Hi"), {"role": "assistant", "content": "{"}],
                "output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
            },
            "prefilled",
        ),
        ("/v1/messages", {"thread": {"type": "continue"}}, "thread"),
        ("/infill", {"input_suffix": None}, "input_suffix is required"),
        ("/infill", {"samplers": ["xtc"]}, "samplers"),
    ],
)
def test_a_refusal_names_the_place_as_the_client_knows_it(model, path, fields, named):
    with pytest.raises(RequestError, match=named):
        prompt_ids(TRANSLATORS[path], model, SHORT[path] | fields)


@pytest.mark.parametrize("path", SHORT)
def test_no_setting_goes_unread(model, path):
    for name, setting in GENERATION_SETTINGS.items():
        with pytest.raises(RequestError, match="|".join(setting.names)):
            prompt_ids(TRANSLATORS[path], model, SHORT[path] | {name: [[{"nonsense": 1}]]})


def changed(value, junk):
    """Yields copies of JSON data in each of which one value is `junk`."""
    yield junk
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        for inner in changed(value[key], junk):
            other = copy.copy(value)
            other[key] = inner
            yield other


@pytest.mark.parametrize("junk", sampled([None, 1, "", [], [1], {}, {"type": []}], [[1]]))
@pytest.mark.slow
def test_a_wrong_value_anywhere_is_answered_or_refused(model, junk):
    refused = 0
    for translator, body in ((ResponsesTranslator, RESPONSES), (MessagesTranslator, MESSAGES)):
        for data in list(changed(body, junk))[1:]:
            try:
                prompt_ids(translator, model, data)
            except HalfbyteError:
                refused += 1
    assert refused > 10


@pytest.mark.parametrize(
    ("path", "last"),
    [("/v1/responses", "response.failed"), ("/v1/messages", "error"), ("/infill", None)],
)
def test_a_stream_that_fails_ends_with_its_protocols_error(model, path, last):
    translator = TRANSLATORS[path](model, SHORT[path] | {"stream": True})
    translator.prepare()
    event = json.loads(translator.end_stream(EngineError("It died.")).rpartition("data: ")[2])
    assert event.get("type") == last
    assert event.get("response", event)["error"]["message"] == "It died."


@pytest.mark.parametrize(
    ("path", "kinds"),
    [
        ("/v1/responses", ["AuthenticationError", "BadRequestError", "BadRequestError"]),
        ("/v1/messages", ["authentication_error", "invalid_request_error", "request_too_large"]),
        ("/infill", ["authentication_error", "invalid_request_error", "invalid_request_error"]),
    ],
)
@pytest.mark.slow
def test_keys_limits_metrics_and_hang_ups(agents, path, kinds):
    body = SHORT[path] | {"cache_salt": path}
    refusals = [
        agents.post(path, body),
        agents.post(path, b"{", KEY),
        agents.post(path, b" " * (16 * 2**20 + 1), KEY),
    ]
    assert [reply.status for reply in refusals] == [401, 400, 413]
    assert [reply.json()["error"]["type"] for reply in refusals] == kinds

    def hits(key):
        before = agents.metric("vllm:prefix_cache_hits_total", KEY)
        ok(agents.post(path, body, key))
        return agents.metric("vllm:prefix_cache_hits_total", KEY) > before

    assert [hits(KEY), hits(KEY), hits(OTHER_KEY)] == [False, True, False]
    assert agents.scrape(KEY)("http_requests_total", handler=path, status="2xx") >= 3

    endless = {name: 4000 if value == 1 else value for name, value in body.items()}
    headers = KEY | {"x-request-id": (name := path.replace("/", "."))}
    connection = agents.send("POST", path, endless | {"stream": True, "ignore_eos": True}, headers)
    with connection.getresponse() as reply:
        reply.readline()
    connection.close()
    wait_until(lambda: f"id={name}" in agents.log, "the request's line")
    assert f"cancelled id={name}" in agents.log


@pytest.mark.parametrize("protocol", agent_session.PROTOCOLS)
@pytest.mark.slow
def test_an_agents_step_reads_its_new_tokens_and_at_most_a_block(agents, protocol):
    keyed = SimpleNamespace(post=lambda path, body: agents.post(path, body, KEY))
    steps = [agent_session.Step(f"{n}", "f", {"path": "a"}, "Done. " * 9) for n in range(3)]
    rows = agent_session.replay(
        keyed, agent_session.Session("Be brief.", {"f": ""}, steps), protocol
    )
    assert rows[0][0] == rows[0][1] > 100
    assert agent_session.most_reread(rows) <= agent_session.BLOCK


def test_an_unknown_route_lists_the_apis(api):
    for path in ("/api/chat", "/v1/audio/speech", "/v1/messages/batches"):
        reply = api.post(path, {})
        assert reply.status == 404
        assert all(
            f"POST {route}" in reply.text for route in (*SHORT, "/v1/chat/completions", "/generate")
        )
    assert reply.json()["error"]["type"] == "not_found_error"
