"""All that a line of JSON Lines asks for is obeyed, or the line fails and names it."""

import json
import re
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletionMessageFunctionToolCall
from PIL import Image

from halfbyte import LLM, Sampling
from halfbyte.batch.journal import Journal
from halfbyte.batch.values import BatchError
from tests.support import corpus
from tests.support.batch import THINKS, THOUGHT
from tests.support.text import system, user

QUESTION = [user("What is the capital of France?")]


def texts(ran):
    return [record.get("generated_text", record.get("error")) for record in ran.records]


def test_a_lines_settings_mean_what_sampling_means_and_outrank_the_flags(batch, tiny_checkpoint):
    asked = [
        ({}, {}),
        ({"max_tokens": 3}, {"max_tokens": 3}),
        ({"max_new_tokens": 4, "temperature": None}, {"max_tokens": 4}),
        ({"max_tokens": 0}, {"max_tokens": 0}),
        ({"temperature": 1.5, "seed": 7}, {"temperature": 1.5, "seed": 7}),
        ({"repeat_penalty": 2}, {"repetition_penalty": 2}),
        ({"stop": ["e", "a"]}, {"stop": ["e", "a"]}),
        ({"regex": "[0-9]{3}"}, {"regex": "[0-9]{3}"}),
        ({"guided_choice": ["yes", "no"]}, {"choice": ["yes", "no"]}),
        ({"logit_bias": {"70": 50}}, {"logit_bias": {70: 50}}),
    ]
    flags = {"max_tokens": 20, "temperature": 0}
    with LLM(tiny_checkpoint, threads=1) as llm:
        expected = llm.generate(["a"] * len(asked), [Sampling(**flags | ours) for _, ours in asked])
    lines = [{"prompt": "a", **own} for own, _ in asked]
    ran = batch(lines, tiny_checkpoint, "--max-tokens", 20, "--temperature", 0)
    assert texts(ran) == [each.text for each in expected]
    assert len(set(texts(ran))) == len(asked)


def test_a_setting_does_not_bring_the_servers_default_length(batch, tiny_checkpoint):
    lines = [{"prompt": "a", "temperature": 0}, {"prompt": "a"}]
    first, second = texts(batch(lines, tiny_checkpoint, "--max-model-len", 40))
    assert first == second


def test_a_chat_gets_its_format_and_its_tools(batch, trained_checkpoint):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "now", "parameters": schema}}]
    format_ = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [[1, 2]]}}}
    lines = [
        {"messages": QUESTION, "response_format": format_},
        {"prompt": "Hi", "tools": tools, "tool_choice": tools[0]},
    ]
    template = "{{ tools | tojson }}<tool_call>{% for m in messages %}{{ m.content }}{% endfor %}"
    options = trained_checkpoint, "--chat", "--chat-template", template, "--max-tokens", 200
    ran = batch(lines, *options)
    formatted, called = ran.records
    assert json.loads(formatted["generated_text"]) == [1, 2]
    call = ChatCompletionMessageFunctionToolCall.model_validate(called["tool_calls"][0])
    assert (call.function.name, called["finish_reason"]) == ("now", "tool_calls")
    assert batch(None, *options).output == ran.output


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        (
            [],
            {"num_beams": 4, "mirostat": 2, "n": 3, "logprobs": 2, "max_tokens": "many"}
            | {"tools": [{}], "system": "Be brief.", "images": ["a.png"]}
            | {"parameters": {"max_new_tokens": 2}, "videos": ["a.mp4"]},
        ),
        (["--beam-size", 2], {"stop": "a", "temperature": 1, "regex": "a"}),
    ],
)
def test_what_cannot_be_obeyed_is_named_unless_it_is_data(batch, tiny_checkpoint, flags, refused):
    lines = [{"prompt": "a", name: value} for name, value in refused.items()]
    lines.append({"prompt": "a", "max_tokens": 2, "n": 1, "priority": "high", "model": "other"})
    options = tiny_checkpoint, "--max-tokens", 1, *flags
    *failed, answered = batch(lines, *options).records
    assert "error" not in answered
    for name, record in zip(refused, failed, strict=True):
        assert re.match(rf'"?{name}\b.*--ignore-fields', record["error"]["message"])
    assert batch(None, *options, "--ignore-fields", ",".join(refused)).status == 0


def test_a_lines_system_text_is_in_the_prompt(batch, tiny_checkpoint):
    chat = [system("Bees"), user("Hi")]
    lines = [
        {"messages": chat},
        {"prompt": "Hi", "system": "Bees"},
        {"messages": chat[1:], "system_prompt": "Bees"},
        {"messages": chat, "system": "Bees"},
        {"prompt": "Hi", "system": ""},
    ]
    options = "--chat", "--system", "Wasps", "--max-tokens", 2, "--with-score"
    *same, other = (each["score"] for each in batch(lines, tiny_checkpoint, *options).records)
    assert set(same) == {same[0]} != {other}
    raw = batch([{"prompt": "Hi"}], tiny_checkpoint, "--system", "Wasps", output="raw")
    assert "add --chat" in raw.records[0]["error"]["message"]


def test_a_lines_images_are_in_the_prompt(batch):
    Image.linear_gradient("L").resize((56, 28)).save("a.png")
    url = Path("a.png").absolute().as_uri()
    text, place = {"type": "text", "text": "Hi"}, {"type": "image", "text": None}
    turns = [user("Hi"), {"role": "assistant", "content": "Hello"}, user("And?")]
    lines = [
        {"messages": [user([{"type": "image_url", "image_url": {"url": url}}, text])]},
        {"messages": [user("Hi")], "images": [url]},
        {"messages": [user([place, text])], "images": [{"path": url, "bytes": None}]},
        {"messages": [user("<image>Hi")], "images": [url]},
        {"prompt": "Hi", "image": url},
        {"prompt": "Hi", "images": []},
        {"messages": turns, "images": [url]},
        {"messages": [user([place, text])], "images": [url, url]},
    ]
    options = "--chat", "--max-tokens", 2, "--with-score", "--allowed-local-media-path", "."
    records = batch(lines, corpus.case("mistral3-vision-w4a16").path, *options).records
    *same, blind = (record["score"] for record in records[:-2])
    assert set(same) == {same[0]} != {blind}
    assert all("places for them" in record["error"]["message"] for record in records[-2:])


def test_a_chats_thought_is_kept_apart_from_its_answer(batch, tiny_checkpoint):
    lines = [{"messages": QUESTION, "choice": [THOUGHT]}, {"prompt": "a", "choice": [THOUGHT]}]
    options = tiny_checkpoint, "--chat-template", THINKS
    chat, text = batch(lines, *options).records
    assert (chat["reasoning"], chat["generated_text"]) == ("maybe 5", "7")
    assert (text.get("reasoning"), text["generated_text"]) == (None, THOUGHT)
    assert texts(batch(None, *options, "--reasoning-parser", "none")) == [THOUGHT] * 2


@pytest.fixture
def stopped(batch, monkeypatch):
    """Like `batch`, but the resume file stays and the output goes."""

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Journal, "remove", lambda _: None)
            ran = batch(*arguments)
        Path("out.txt").unlink()
        return ran

    return run


@pytest.mark.parametrize(
    "flags",
    [
        ("--ignore-fields", "n"),
        ("--reasoning-parser", "none"),
        ("--default-chat-template-kwargs", '{"a": 1}'),
        ("--hf-overrides", '{"rope_theta": 5}'),
    ],
)
def test_a_stopped_job_is_not_finished_with_other_options(batch, stopped, tiny_checkpoint, flags):
    stopped([{"prompt": "a"}], tiny_checkpoint, "--max-tokens", 1)
    with pytest.raises(BatchError, match=flags[0][2:].replace("-", "_") + " was"):
        batch(None, tiny_checkpoint, "--max-tokens", 1, *flags)


def test_answers_that_the_first_release_gave_without_their_settings_are_redone(
    batch, stopped, tiny_checkpoint
):
    lines = [{"prompt": "a", "max_tokens": 1}, {"prompt": "a"}, {"prompt": "a", "n": 7}]
    options = tiny_checkpoint, "--max-tokens", 5
    expected = batch(lines, *options, "--ignore-fields", "n", output="expected").output
    assert stopped(None, *options, "--ignore-fields", "n,max_tokens").output != expected
    saved = Path("out.txt.halfbyte-resume")
    saved.write_text(re.sub(r'"(ignore_fields|files)": (\[.*?\]|"\w+"), ', "", saved.read_text()))
    for done in (2, 3):
        ran = stopped(None, *options)
        assert (ran.output, f"Resuming: {done} of 3" in ran.log) == (expected, True)
