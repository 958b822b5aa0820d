"""/v1/messages, through the real `anthropic` client, whose types every reply is checked against."""

import json

import anthropic
import pytest

from tests.support.agents import ARGUMENTS, CONTEXT, KEY, THOUGHT, call, says
from tests.support.protocols import ANSWER, MESSAGES, SCHEMA, chat, fits_schema
from tests.support.text import assistant, user

pytestmark = pytest.mark.slow
TOOL = {"name": "get_weather", "input_schema": SCHEMA}
NO_THOUGHT = {"thinking": {"type": "disabled"}}


def connect(server, key="sesame"):
    return anthropic.Anthropic(
        base_url=server.url,
        api_key=key,
        max_retries=0,
        timeout=120,
        _strict_response_validation=True,
    )


@pytest.fixture(scope="module")
def client(agents):
    with connect(agents) as client:
        yield client


def asked(client, script=None, messages=MESSAGES, max_tokens=400, **fields):
    """Returns a whole reply, having checked that a stream adds up to the same."""
    fields |= {"model": "tiny", "messages": messages, "max_tokens": max_tokens}
    fields["extra_body"] = {"temperature": 0, **(says(script) if script else {})}
    whole = client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    for one, other in zip(whole.content, streamed.content, strict=True):
        assert one.model_dump(exclude={"id"}).items() <= other.model_dump().items()
    assert (streamed.stop_reason, streamed.stop_sequence) == (
        whole.stop_reason,
        whole.stop_sequence,
    )
    assert prompt_tokens(streamed) == prompt_tokens(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_a_question_gets_the_tokens_that_a_chat_gets(api):
    with connect(api) as client:
        whole = asked(client, max_tokens=32_000)
        counted = client.messages.count_tokens(model="tiny", messages=MESSAGES)
        stopped = asked(client, stop_sequences=["France"])
        cut = asked(client, max_tokens=2)
        rest = asked(client, messages=[*MESSAGES, assistant("The capital of")])
        unfilled = asked(client, messages=[*MESSAGES, assistant("")])
    usage = chat(api)["usage"]
    assert (whole.content[0].text, whole.stop_reason) == (ANSWER, "end_turn")
    assert prompt_tokens(whole) == counted.input_tokens == usage["prompt_tokens"]
    assert whole.usage.output_tokens == usage["completion_tokens"]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "France")
    assert stopped.content[0].text == "The capital of "
    assert (cut.content[0].text, cut.stop_reason) == ("The capital", "max_tokens")
    assert (rest.content[0].text, unfilled.content[0].text) == (" France is Paris.", ANSWER)


def test_thought_text_and_calls_are_blocks_that_are_taken_back(client):
    first = asked(client, f"{THOUGHT}Let me see.\n{call()}\n{call()}", tools=[TOOL])
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (
        "maybe rain",
        "Let me see.",
        "tool_use",
    )
    assert [each.input for each in calls] == [json.loads(ARGUMENTS)] * 2
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "Wet"} for each in calls]
    messages = [*MESSAGES, assistant(first.content), user(results)]
    second = asked(client, None, messages, max_tokens=1, tools=[TOOL])
    assert second.usage.cache_read_input_tokens > prompt_tokens(first) - 32


def test_a_call_always_has_an_object_for_its_input(client):
    def input_of(arguments, **fields):
        return asked(client, call(arguments=arguments), tools=[TOOL], **fields).content[0].input

    assert input_of('{"a": "x\ny"}') == {"a": "x\ny"}
    assert input_of('{"a": NaN}') == {"INVALID_JSON": '{"a": NaN}'}
    assert input_of('{"a": 1, "path": "/' + "x/" * 200 + '"}', max_tokens=100) == {"a": 1}


def test_tool_choice_and_output_format(client):
    for choice in ({"type": "any"}, {"type": "tool", "name": "get_weather"}):
        one = choice | {"disable_parallel_tool_use": True}
        (called,) = asked(client, tools=[TOOL], tool_choice=one, **NO_THOUGHT).content
        assert fits_schema(json.dumps(called.input))
    assert (
        asked(client, call(), tools=[TOOL], tool_choice={"type": "none"}).stop_reason == "end_turn"
    )
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    assert fits_schema(asked(client, output_config=config, **NO_THOUGHT).content[0].text)
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert asked(client, "Hi", tools=[search]).content[0].text == "Hi"
    with pytest.raises(anthropic.BadRequestError, match="forces 'web_search_20250305'"):
        asked(client, tools=[search, TOOL], tool_choice={"type": "tool", "name": "web_search"})


def test_claude_codes_requests_share_their_prefix(client):
    def send(stamp, *more):
        header = f"x-anthropic-billing-header: cc_version=2.1.101.e51; cch={stamp};"
        system = [
            {"type": "text", "text": header},
            {"type": "text", "text": "Be brief. " * 30, "cache_control": {"type": "ephemeral"}},
        ]
        with client.beta.messages.stream(
            model="tiny",
            system=system,
            messages=[*MESSAGES, {"role": "system", "content": "It is Friday."}, *more],
            max_tokens=32_000,
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "someone"},
            extra_body=says(f"{THOUGHT}Yes"),
        ) as stream:
            return stream.get_final_message()

    first, second = send("a5145"), send("0ffee", assistant("Yes"), user("Why?"))
    assert second.usage.cache_read_input_tokens > prompt_tokens(first) - 32 > 100


def test_the_context_ends_an_answer_and_refuses_a_prompt_in_words_that_clients_know(client):
    fields = {"model": "tiny", "max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    reply = client.messages.create(messages=[user("x" * (CONTEXT - 100))], **fields)
    assert reply.stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(messages=[user("x" * CONTEXT)], **fields)
    counted = client.messages.count_tokens(model="tiny", messages=[user("x" * CONTEXT)])
    assert counted.input_tokens > CONTEXT


def test_a_stream_that_waits_for_its_first_token_gets_pings(agents):
    (engine,) = (
        child for child in agents.children() if "halfbyte.server.engine_worker" in child.cmdline()
    )
    body = {"messages": MESSAGES, "max_tokens": 1, "stream": True}
    engine.suspend()
    try:
        reply = agents.send("POST", "/v1/messages", body, KEY).getresponse()
        waiting = [reply.readline() for _ in range(6)]
    finally:
        engine.resume()
    assert waiting[::3] == [b"event: message_start\n", b"event: ping\n"]
    assert reply.read().endswith(b'event: message_stop\ndata: {"type":"message_stop"}\n\n')


def test_a_wrong_key_and_a_wrong_model(agents, client):
    with (
        connect(agents, "guess") as stranger,
        pytest.raises(anthropic.AuthenticationError) as error,
    ):
        asked(stranger)
    assert error.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError, match="this server has"):
        client.messages.count_tokens(model="claude", messages=MESSAGES)
