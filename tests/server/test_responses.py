"""/v1/responses, through the real `openai` client, whose types every reply is checked against."""

import json
import re

import openai
import pydantic
import pytest

from halfbyte.api.response_store import ResponseStore, Stored
from tests.support.agents import ARGUMENTS, CONTEXT, KEY, OTHER_KEY, THOUGHT, WEATHER, call, says
from tests.support.protocols import ANSWER, QUESTION, SCHEMA, chat, fits_schema

pytestmark = pytest.mark.slow
FUNCTION = {"type": "function", **WEATHER}
PATCH = {"type": "custom", "name": "patch"}


def connect(server):
    url = f"{server.url}/v1"
    return openai.OpenAI(
        base_url=url, api_key="sesame", max_retries=0, _strict_response_validation=True
    )


@pytest.fixture(scope="module")
def client(agents):
    with connect(agents) as client:
        yield client


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


@pytest.fixture(scope="module")
def ask(client):
    """Returns a whole response, having checked that a stream ends with the same."""

    def ask(script=None, input="Hi", **fields):
        fields |= {"model": "tiny", "input": input, "temperature": 0}
        fields["extra_body"] = says(script) if script else {}
        whole = client.responses.create(**fields)
        *events, last = client.responses.create(stream=True, **fields)
        assert [event.sequence_number for event in [*events, last]] == list(range(len(events) + 1))
        assert last.type == f"response.{whole.status}"
        assert without_ids(last.response) == without_ids(whole)
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == last.response.output
        return whole

    return ask


def test_a_question_gets_the_tokens_that_a_chat_gets(api):
    with connect(api) as client:
        create = {"model": "tiny", "input": QUESTION, "temperature": 0, "top_logprobs": 2}
        first, second = (client.responses.create(**create) for _ in range(2))
    as_chat = chat(api, logprobs=True, top_logprobs=2)
    assert (first.output_text, first.status) == (ANSWER, "completed")
    assert (first.usage.input_tokens, first.usage.output_tokens) == (
        as_chat["usage"]["prompt_tokens"],
        as_chat["usage"]["completion_tokens"],
    )
    scores = [score.model_dump() for score in second.output[0].content[0].logprobs]
    assert scores == as_chat["choices"][0]["logprobs"]["content"][:-1]


def test_a_stream_has_every_event_in_order(client):
    script = says(f"{THOUGHT}Let me see.\n{call()}")
    with client.responses.stream(
        model="tiny", input="Hi", tools=[FUNCTION], extra_body=script
    ) as stream:
        events = list(stream)
        thought, message, called = stream.get_final_response().output
    kinds = " ".join(event.type.removeprefix("response.") for event in events)
    part = "output_item.added content_part.added ({0}.delta )+{0}.done content_part.done "
    part += "output_item.done"
    assert re.fullmatch(
        f"created in_progress {part.format('reasoning_text')} {part.format('output_text')} "
        "output_item.added (function_call_arguments.delta )+function_call_arguments.done "
        "output_item.done completed",
        kinds,
    )
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == f"maybe rainLet me see.{ARGUMENTS}"
    assert (thought.content[0].text, message.content[0].text) == ("maybe rain", "Let me see.")
    assert (called.name, called.arguments) == ("get_weather", ARGUMENTS)
    usage = events[-1].response.usage
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens / 2


def test_a_stored_conversation_goes_on_as_a_resent_one_does(client, ask):
    question = {"role": "user", "content": "Weather?"}
    first = ask(THOUGHT + call(), [question], tools=[FUNCTION], instructions="Not carried over")
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Wet"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    fields = {"tools": [FUNCTION], "max_output_tokens": 8}
    resent = ask(None, [question, *first.output, result], **fields)
    referred = ask(None, [question, *references, result], **fields)
    untyped = [reference | {"type": None} for reference in references]
    assert ask(None, [question, *untyped, result], **fields).output_text == referred.output_text
    chained = ask(None, [result], previous_response_id=first.id, **fields)
    assert without_ids(resent) == without_ids(referred) == without_ids(chained)
    assert resent.usage.input_tokens == referred.usage.input_tokens == chained.usage.input_tokens
    assert chained.usage.input_tokens_details.cached_tokens >= chained.usage.input_tokens - 32

    assert client.responses.retrieve(first.id) == first
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        client.responses.retrieve(first.id, stream=True)
    with pytest.raises(openai.APIStatusError, match=r"no such route for POST.*/v1/messages"):
        client.responses.input_tokens.count(input="a")
    client.responses.delete(first.id)
    for gone in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match="256 MiB"):
            gone(first.id)
    with pytest.raises(openai.NotFoundError, match=references[0]["id"]):
        ask(None, [question, *references])
    later = ask(None, previous_response_id=chained.id, **fields)
    assert later.usage.input_tokens > chained.usage.input_tokens - 30  # all but the thought


def test_only_its_own_key_finds_a_response_and_only_if_it_was_stored(agents, ask):
    kept, unkept = (ask(max_output_tokens=1, store=store) for store in (True, False))
    for response, key in ((kept, OTHER_KEY), (unkept, KEY)):
        path, reference = f"/v1/responses/{response.id}", {"id": response.output[0].id}
        replies = [
            agents.get(path, key),
            agents.request("DELETE", path, None, key),
            agents.post("/v1/responses", {"input": "Hi", "previous_response_id": response.id}, key),
            agents.post("/v1/responses", {"input": [reference]}, key),
        ]
        assert [reply.status for reply in replies] == [404] * 4
    assert agents.get(f"/v1/responses/{kept.id}", KEY).status == 200


def test_stored_items_cannot_outgrow_the_limits_of_a_body(agents, ask):
    reference = {"id": ask("x" * 100).output[0].id}
    reply = agents.post("/v1/responses", {"input": [reference] * 90_000}, KEY)
    assert (reply.status, "stored items" in reply.text) == (400, True)


def test_a_full_store_drops_the_least_used_of_whoever_has_most():
    store, shared = ResponseStore(100_000), "s" * 40_000
    store.put("quiet", "first", Stored("{}", ("hello",), {}, False))
    for number in range(30):  # each with a copy of its own of the shared item
        store.put(
            "busy", f"{number}", Stored("r" * 4000, (shared[1:] + "s", f"{number}"), {}, False)
        )
        assert store.get("busy", "0")
    kept = [number for number in range(30) if store.get("busy", f"{number}")]
    assert kept == [0, *range(31 - len(kept), 30)]
    assert 5 < len(kept) < 15
    assert store.get("quiet", "first")


def test_an_answer_that_is_cut_short_is_incomplete(ask, client):
    response = ask(f"{THOUGHT}7", max_output_tokens=12)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.usage.output_tokens, response.output[-1].status) == (12, "incomplete")
    long = {"input": "x" * (CONTEXT - 100), "extra_body": {"ignore_eos": True}}
    usage = client.responses.create(model="tiny", max_output_tokens=32_000, **long).usage
    assert usage.total_tokens == CONTEXT


def test_text_format_and_forced_calls(ask, client):
    format_ = {"type": "json_schema", "name": "place", "schema": SCHEMA, "strict": True}
    quick = {"reasoning": {"effort": "none"}}
    assert fits_schema(ask(text={"format": format_, "verbosity": "low"}, **quick).output_text)

    class Verdict(pydantic.BaseModel):
        wet: bool

    parsed = client.responses.parse(model="tiny", input="Hi", text_format=Verdict, **quick)
    assert isinstance(parsed.output_parsed, Verdict)
    named = {"type": "function", "name": "get_weather"}
    allowed = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [named, {"type": "web_search"}],
    }
    for choice in (named, allowed):
        fields = {"tools": [PATCH, FUNCTION], "parallel_tool_calls": False, **quick}
        (called,) = ask(tool_choice=choice, **fields).output
        assert fits_schema(called.arguments)


def test_custom_tools_take_free_text_or_text_in_a_grammar(ask):
    text = 'a "b"\n\\c'
    (called,) = ask(call("patch", json.dumps({"input": text})), tools=[PATCH]).output
    assert (called.type, called.input) == ("custom_tool_call", text)
    format_ = {"type": "grammar", "syntax": "regex", "definition": r'^"[a-c]{3}"\n\\$'}
    forced = {"tools": [PATCH | {"format": format_}], "tool_choice": PATCH}
    (called,) = ask(reasoning={"effort": "none"}, **forced).output
    assert re.fullmatch(format_["definition"], called.input)


def test_a_call_names_its_namespace_and_a_search_offers_what_it_found(ask):
    group = {"type": "namespace", "name": "mcp__sky", "description": "Sky", "tools": [FUNCTION]}
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    (searched,) = ask(call("tool_search", '{"query": "sky"}'), tools=[search]).output
    assert (searched.type, searched.arguments) == ("tool_search_call", {"query": "sky"})
    found = {"type": "tool_search_output", "call_id": searched.call_id, "tools": [group]}
    items = [{"role": "user", "content": "Hi"}, searched, found]
    (called,) = ask(call("mcp__sky__get_weather"), items, tools=[search]).output
    assert (called.namespace, called.name) == ("mcp__sky", "get_weather")


def test_a_hosted_tool_is_left_out_unless_it_is_forced(ask, agents):
    search = {"type": "web_search"}
    plain, hosted = (ask(max_output_tokens=1, tools=tools) for tools in ([], [search]))
    assert plain.usage.input_tokens == hosted.usage.input_tokens
    assert "Hosted tools are left out of a request: web_search." in agents.log
    for choice in (
        search,
        "required",
        {"type": "allowed_tools", "mode": "required", "tools": [search]},
    ):
        with pytest.raises(openai.BadRequestError, match="forces 'web_search'"):
            ask(tools=[search], tool_choice=choice)
