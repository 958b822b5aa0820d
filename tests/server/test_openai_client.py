"""The real `openai` client against our server."""

import re
from functools import partial
from importlib import resources
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.openai_client import chat_client, client_at
from tests.support.protocols import ANSWER, MESSAGES, PROMPT, TOOLS, fits_schema
from tests.support.server import start_server
from tests.support.text import add_tokens, edit_json
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of completions
GREEDY = {"model": "tiny", "temperature": 0}


@pytest.fixture(scope="module")
def client(api):
    with client_at(api.url) as client:
        yield client


def valid(reply):
    """The client builds its objects without checking them; this holds them to its own types."""
    return type(reply).model_validate(reply.to_dict())


@pytest.mark.slow
def test_a_real_model_quantized_on_load_streams_a_sensible_answer():
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    with start_server(model, "--quantize", "int4") as server, client_at(server.url) as client:
        stream = client.chat.completions.create(
            model=model, messages=MESSAGES, temperature=0, max_tokens=60, stream=True
        )
        choices = [valid(chunk).choices[0] for chunk in stream]
    assert len(choices) > 3
    assert "capital of France is Paris" in "".join(each.delta.content for each in choices)
    assert choices[-1].finish_reason == "stop"


def test_models_are_listed_under_each_name(client):
    cards = [valid(card) for card in client.models.list()]
    assert [(card.id, card.max_model_len) for card in cards] == [("tiny", 512), ("alias", 512)]
    assert client.models.retrieve("alias") == cards[1]


def test_chat(client):
    reply = valid(client.chat.completions.create(messages=MESSAGES, **GREEDY))
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_the_clients_own_accumulator_rebuilds_a_streamed_chat(client):
    request = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, "n": 2, **GREEDY}
    whole = valid(client.chat.completions.create(**request))
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as parts:
        rebuilt = parts.get_final_completion()
    for ours, theirs in zip(whole.choices, rebuilt.choices, strict=True):
        assert (theirs.message.role, theirs.message.content) == ("assistant", ANSWER)
        assert [each.logprob for each in theirs.logprobs.content] == [
            each.logprob for each in ours.logprobs.content
        ]
    assert rebuilt.usage.completion_tokens == whole.usage.completion_tokens


def test_completions(client):
    request = {"prompt": PROMPT, "max_tokens": 50, **GREEDY}
    (choice,) = valid(client.completions.create(**request, logprobs=2)).choices
    assert (choice.text, choice.finish_reason) == (" " + ANSWER, "stop")
    stream = client.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == choice.text


def test_a_pydantic_model_as_the_response_format(client):
    class Place(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]

    class Trip(pydantic.BaseModel):
        to: Place
        booked: bool

    reply = client.chat.completions.parse(messages=MESSAGES, response_format=Trip, **GREEDY)
    assert isinstance(reply.choices[0].message.parsed, Trip)


def test_errors_become_the_clients_exceptions(client):
    with pytest.raises(openai.NotFoundError, match=r"'gpt-4' does not exist here.*'tiny'"):
        client.chat.completions.create(model="gpt-4", messages=MESSAGES)
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(prompt=PROMPT, suffix="end", **GREEDY)
    assert caught.value.param == "suffix"


def ask_both_ways(client, **fields):
    """Gives (message, finish reason), having checked that a stream gives the same."""

    def summary(choice):
        calls = [
            (each.function.name, each.function.arguments)
            for each in choice.message.tool_calls or []
        ]
        return choice.message.content or None, calls, choice.finish_reason

    # The tools' description alone would overflow the trained model's context.
    extra = {"truncate_prompt_tokens": 100} | fields.pop("extra_body", {})
    request = {"messages": MESSAGES, "tools": TOOLS, "extra_body": extra, **GREEDY, **fields}
    (whole,) = valid(client.chat.completions.create(**request)).choices
    with client.chat.completions.stream(**request) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices
    assert summary(streamed) == summary(whole)
    for call in (whole.message.tool_calls or []) + (streamed.message.tool_calls or []):
        assert re.fullmatch(r"[A-Za-z0-9]{9}", call.id)
    return whole.message, whole.finish_reason


@pytest.fixture
def ask(client):
    return partial(ask_both_ways, client)


def test_a_required_call_is_forced_on_a_model_that_knows_no_tools(ask):
    message, reason = ask(tool_choice="required", parallel_tool_calls=False)
    (call,) = message.tool_calls
    assert (message.content, reason) == (None, "tool_calls")
    assert call.function.name in ("get_weather", "get_time")
    assert fits_schema(call.function.arguments)


@pytest.mark.parametrize("name", ["get_weather", "get_time"])
def test_a_named_tool_is_called_and_its_result_accepted(ask, name):
    message, _ = ask(
        tool_choice={"type": "function", "function": {"name": name}},
        response_format={"type": "json_object"},
    )
    (call,) = message.tool_calls
    assert call.function.name == name
    result = {"role": "tool", "tool_call_id": call.id, "content": "18"}
    answer, _ = ask(messages=[*MESSAGES, message, result], max_tokens=4)
    assert answer.content


def test_a_call_that_opens_with_a_control_token(tmp_path):
    folder = write_tiny(tmp_path, "mistral", vocab_size=32768)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    source = resources.files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3"
    (folder / "tokenizer.model.v3").write_bytes(source.read_bytes())
    request = {"model": "tgi", "tools": TOOLS, "temperature": 0, "parallel_tool_calls": False}
    with chat_client(folder) as client:
        create = partial(client.chat.completions.create, **request, tool_choice="required")
        (choice,) = create(messages=MESSAGES, logprobs=True).choices
        (call,) = choice.message.tool_calls
        assert choice.logprobs.content[0].token == "[TOOL_CALLS]"
        assert fits_schema(call.function.arguments)
        deltas = [chunk.choices[0].delta for chunk in create(messages=MESSAGES, stream=True)]
        pieces = [piece.function.arguments for delta in deltas for piece in delta.tool_calls or []]
        assert len(pieces) > 2
        assert "".join(pieces) == call.function.arguments
        assert not any(delta.content for delta in deltas)
        call.id = "call_from-another-server"
        result = {"role": "tool", "tool_call_id": call.id, "content": "18"}
        assert create(messages=[*MESSAGES, choice.message, result]).choices[0].message.tool_calls


@pytest.mark.parametrize(
    ("hint", "markers", "grammar"),
    [
        (
            "<tool_call>",
            ["<tool_call>", "</tool_call>"],
            r'start: <tool_call> "\n{\"name\": \"get_time\", \"arguments\": {}}\n" <[513]>',
        ),
        (
            '<|start_header_id|>"parameters"',
            ["<|python_tag|>"],
            r'start: <|python_tag|> "{\"name\": \"get_time\", \"parameters\": {}}"',
        ),
    ],
    ids=["Hermes", "Llama 3"],
)
def test_calls_in_the_syntax_of_the_models_template(tmp_path, hint, markers, grammar):
    """The grammar stands in for a model that makes a call of its own accord."""
    folder = write_tiny(tmp_path, vocab_size=544)
    add_tokens(folder, *markers)
    template = hint + "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with chat_client(folder) as client:
        request = {"parallel_tool_calls": False}
        unprompted, reason = ask_both_ways(
            client, **request, extra_body={"guided_grammar": grammar}
        )
        forced, _ = ask_both_ways(client, **request, tool_choice="required")
    (call,) = unprompted.tool_calls
    assert (call.function.name, call.function.arguments, reason) == ("get_time", "{}", "tool_calls")
    assert (unprompted.content, forced.content) == (None, None)
    assert fits_schema(forced.tool_calls[0].function.arguments)


CALLS = "\n".join(
    f'{{"name": "{name}", "arguments": {{"city": "東京"}}}}' for name in ("get_time", "get_weather")
)


def test_calls_that_the_model_writes_are_found_with_no_flag(ask):
    message, reason = ask(extra_body={"guided_choice": [CALLS]})
    assert [call.function.name for call in message.tool_calls] == ["get_time", "get_weather"]
    assert {call.function.arguments for call in message.tool_calls} == {'{"city": "東京"}'}
    assert reason == "tool_calls"


def test_tool_choice_none_leaves_a_call_as_content(ask):
    message, reason = ask(tool_choice="none", extra_body={"guided_choice": [CALLS]})
    assert (message.content, message.tool_calls, reason) == (CALLS, None, "stop")


@pytest.mark.parametrize("max_tokens", [3, 40])
def test_a_call_that_is_cut_short_ends_with_length(ask, max_tokens):
    message, reason = ask(max_tokens=max_tokens, extra_body={"guided_choice": [CALLS]})
    assert message.content or message.tool_calls
    assert reason == "length"
