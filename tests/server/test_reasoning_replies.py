"""Chats keep a thought apart from the answer, and everything else gives the whole text."""

import pytest

from halfbyte import LLM, EndpointHandler, Sampling
from tests.support.openai_client import chat_client
from tests.support.protocols import MESSAGES, SCHEMA, fits_schema
from tests.support.text import edit_json, real_template
from tests.support.tiny import write_tiny

# A grammar that spells a thought is for the whole output, so it stands in for a model that thinks.
WHOLE = "<think>\nmaybe 5\n</think>\n\n7"
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("thinker"))
    edit_json(folder / "tokenizer_config.json", chat_template=real_template("Qwen3-0.6B"))
    return folder


@pytest.fixture(scope="module")
def ask(folder):
    """Returns a reply's message, having checked that a stream adds up to the same."""

    def ask(script, messages=MESSAGES, **fields):
        request = {"model": "tiny", "messages": messages, "seed": 0, "max_tokens": 200}
        request["extra_body"] = {"choice": script and [script], **fields}
        message = client.chat.completions.create(**request).choices[0].message
        with client.chat.completions.stream(**request) as stream:
            (streamed,) = stream.until_done().current_completion_snapshot.choices
        for name in ("content", "reasoning", "reasoning_content"):
            assert (getattr(streamed.message, name, None) or None) == getattr(message, name, None)
        return message

    with chat_client(folder) as client:
        yield ask


def test_a_chat_reply_has_the_thought_under_both_names_and_is_taken_back(ask):
    message = ask(WHOLE)
    assert (message.content, message.reasoning, message.reasoning_content) == (
        "7",
        *["maybe 5"] * 2,
    )
    assert ask(WHOLE, [*MESSAGES, message, *MESSAGES]).content == "7"
    assert ask(WHOLE, include_reasoning=False).to_dict() == {"role": "assistant", "content": "7"}
    assert ask(WHOLE, reasoning_format="none").to_dict() == {"role": "assistant", "content": WHOLE}


def test_a_call_after_a_thought_leaves_no_content(ask):
    message = ask(f"<think>so</think>\n{CALL}", tools=TOOLS)
    assert (message.content, message.reasoning, len(message.tool_calls)) == (None, "so", 1)


def test_a_format_governs_the_answer_when_the_effort_is_none(ask):
    assert fits_schema(ask(None, json_schema=SCHEMA, reasoning_effort="none").content)


def test_python_has_the_thought_the_answer_and_the_whole_text(folder):
    sampling = Sampling(choice=[WHOLE])
    with LLM(folder, threads=1) as llm:
        chat, plain = llm.generate([MESSAGES, "Hi"], sampling)
        assert "".join(llm.stream(MESSAGES, sampling)) == WHOLE
    assert (chat.reasoning, chat.content, chat.text) == ("maybe 5", "7", WHOLE)
    assert (plain.reasoning, plain.content, plain.text) == (None, WHOLE, WHOLE)
    with LLM(folder, threads=1, reasoning_parser="none") as llm:
        assert llm.chat(MESSAGES, sampling).content == WHOLE


def test_the_handler_s_answer_is_a_message_like_a_chat_s(folder):
    handler = EndpointHandler(folder, threads=1)
    parameters = {"grammar": {"type": "regex", "value": WHOLE}}
    with handler.llm:
        (reply,) = handler({"inputs": MESSAGES, "parameters": parameters})
    answer = reply["generated_text"][-1]
    assert (answer["reasoning"], answer["content"]) == ("maybe 5", "7")
