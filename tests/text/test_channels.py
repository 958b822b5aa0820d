"""Gemma 4's and gpt-oss's channels become reasoning, content and calls, and are taken back."""

from typing import Literal

import pytest
from pydantic import BaseModel

from halfbyte.text.chat.conversation import Conversation
from tests.support.scripts import ForbiddenError, babble, calls_of, written
from tests.support.syntaxes import GEMMA, OSS, QWEN, family_codec, tool
from tests.support.text import (
    CLOCK,
    WEATHER,
    assistant,
    by_transformers,
    chat_ids,
    chat_text,
    real_template,
    small_codec,
    system,
    user,
)

ASK = [user("Hi")]
NUMBER = {"type": "integer"}
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
FINAL = "<|channel|>final<|message|>"
PARIS = '{"city": "Paris"}'
CALL = f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{PARIS}"
CALLED = [("get_weather", PARIS)]
STRICT = WEATHER | {"function": WEATHER["function"] | {"strict": True}}


def parts(output):
    return output.reasoning, output.content, calls_of(output)


def shown(name, messages, **options):
    """A prompt, without the spaces that the small tokenizer puts after tokens."""
    return chat_text(family_codec(name), messages, **options).replace("> ", ">")


@pytest.mark.parametrize(
    ("name", "ends"),
    [(GEMMA, {"<turn|>", "<|tool_response>"}), (OSS, {"<|return|>", "<|call|>"})],
)
def test_a_turn_ends_with_its_answer_or_its_calls(name, ends):
    codec = family_codec(name)
    assert set(map(codec.tokenizer.token_text, codec.stop_ids)) == {"</s>", *ends}


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        (GEMMA, None, {}),
        (GEMMA, "none", {}),
        (GEMMA, "low", {"enable_thinking": True}),
        (OSS, None, {}),
        (OSS, "minimal", {"reasoning_effort": "low"}),
        (OSS, "max", {"reasoning_effort": "high"}),
    ],
)
def test_a_prompt_is_transformers_at_the_nearest_effort(name, effort, variables):
    codec, messages = family_codec(name), [system("Be brief."), *ASK, assistant("Hello"), *ASK]
    text = by_transformers(real_template(name), messages, tools=[WEATHER], **variables)
    ids = chat_ids(codec, messages, tools=[WEATHER], reasoning_effort=effort)
    assert ids == codec.tokenizer.encode(text)


@pytest.mark.parametrize(
    ("script", "reasoning", "content"),
    [
        ("<|channel>thought\nthought\n<channel|>7", "thought", "7"),
        ("<|channel>thought\n<channel|>7", None, "7"),
        ("<|channel>thought<channel|>7", None, "7"),
        ("<|channel>though not<channel|>7", "though not", "7"),
        (
            "<|channel>thought\n<|tool_call>call:get_time{}<tool_call|><channel|>7",
            "call:get_time{}",
            "7",
        ),
        ("7", None, "7"),
    ],
    ids=range(6),
)
def test_gemmas_thought_comes_without_its_channels_name(script, reasoning, content):
    chat = Conversation(ASK, [CLOCK], reasoning_effort="high")
    assert parts(written(family_codec(GEMMA), chat, script)) == (reasoning, content, [])


DRAFTS = {
    QWEN: ("Hm.\n<tool_call>\n<function=get_time>\n</function>\n</tool_call>\n", "</think>"),
    GEMMA: ("<|channel>thought\nHm.<|tool_call>call:get_time{}<tool_call|>", "<channel|>"),
}


@pytest.mark.parametrize("name", DRAFTS)
def test_calls_that_end_a_turn_close_its_thought_and_others_are_drafts(name):
    codec, chat = family_codec(name), Conversation(ASK, [CLOCK], reasoning_effort="high")
    script, closing = DRAFTS[name]
    assert parts(written(codec, chat, script)) == ("Hm.", "", [("get_time", "{}")])
    for rest, ends in (("", False), ("No.", True), (closing, True)):
        output = written(codec, chat, script + rest, ends=ends)
        assert (output.content, output.calls) == ("", [])
        assert "get_time" in output.reasoning


def test_gemmas_format_applies_after_its_thought():
    chat, script = Conversation(ASK, reasoning_effort="high"), "<|channel>thought\nHm.<channel|>7"
    assert parts(written(family_codec(GEMMA), chat, script, json_schema=NUMBER)) == ("Hm.", "7", [])


def test_gemma_is_shown_a_parameter_that_is_named_like_a_keyword():
    text = shown(GEMMA, ASK, tools=[tool(required=["type"], type=NUMBER, description=NUMBER)])
    listed = 'description:{type:<|"|>INTEGER<|"|>},type:{type:<|"|>INTEGER<|"|>}'
    assert f'properties:{{{listed}}},required:[<|"|>type<|"|>]' in text


@pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "letters"])
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{THOUGHT}{FINAL} 7 < 8\n", ("Hm.", " 7 < 8\n", [])),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL}7", ("Hm.\n\nHm.", "Wait.\n\n7", [])),
        (f"{THOUGHT}{PREAMBLE}{CALL}", ("Hm.", "Wait.", CALLED)),
        (
            f" to=functions.get_weather<|channel|>analysis json<|message|>{PARIS}",
            (None, "", CALLED),
        ),
    ],
    ids=range(4),
)
def test_harmonys_channels_are_told_apart(script, expected, tokens):
    codec = family_codec(OSS) if tokens else small_codec(real_template(OSS))
    for offered in (WEATHER, STRICT):
        assert parts(written(codec, Conversation(ASK, [offered]), script)) == expected


@pytest.mark.parametrize(
    ("script", "reasoning", "content"),
    [
        ("Plain words", None, "Plain words"),
        ("<|channel|>final Words with no marker", None, "final Words with no marker"),
        (f"{THOUGHT}<|channel|>fin", "Hm.", ""),
        (f"<|channel|>commentary to=assistant{THOUGHT}{FINAL}7", "Hm.", "7"),
        (f"{FINAL}«{NEXT}{CALL}»", None, NEXT + CALL),
        ("<|channel|>analysis to=python code<|message|>1 + 1", None, "to=python 1 + 1"),
    ],
    ids=range(6),
)
def test_no_text_is_lost_when_harmony_is_not_kept_to(script, reasoning, content):
    output = written(family_codec(OSS), Conversation(ASK, [WEATHER]), script)
    assert parts(output) == (reasoning, content, [])


def test_harmonys_whole_text_can_be_had():
    script, whole = f"{THOUGHT}{FINAL}7", {"skip_special_tokens": False}
    assert written(family_codec(OSS), Conversation(ASK), script, **whole).text == script
    unparsed = family_codec(OSS, reasoning_parser="none")
    assert parts(written(unparsed, Conversation(ASK), script, **whole)) == (None, script, [])


def test_a_format_holds_for_the_final_channel():
    codec, chat = family_codec(OSS), Conversation(ASK, [WEATHER])
    for final in (FINAL, "<|channel|>final <|constrain|>json<|message|>"):
        output = written(codec, chat, f"{THOUGHT}{final}7", json_schema=NUMBER)
        assert parts(output) == ("Hm.", "7", [])
    assert parts(written(codec, chat, THOUGHT + CALL, json_schema=NUMBER)) == ("Hm.", "", CALLED)
    for script in (f"{THOUGHT}{FINAL}x", f"{PREAMBLE}{FINAL}7", "7"):
        with pytest.raises(ForbiddenError):
            written(codec, chat, script, json_schema=NUMBER)


def test_even_a_random_model_calls_in_harmony_when_forced():
    codec, chat = family_codec(OSS), Conversation(ASK, [WEATHER, CLOCK], {"name": "get_time"})
    for seed in range(4):
        output = written(codec, chat, babble(codec, chat, seed))
        assert (output.content, calls_of(output)) == ("", [("get_time", "{}")])


def test_without_effort_harmonys_thought_is_closed_in_the_prompt():
    closed, codec = f"assistant<|channel|>analysis<|message|>{NEXT}", family_codec(OSS)
    for off in ({"reasoning_effort": "none"}, {"template_kwargs": {"enable_thinking": False}}):
        assert shown(OSS, ASK, **off).endswith(closed + FINAL)
        output = written(codec, Conversation(ASK, **off), "7", json_schema=NUMBER)
        assert parts(output) == (None, "7", [])
    text = shown(OSS, ASK, tools=[WEATHER], reasoning_effort="none")
    assert text.endswith(closed)
    assert "Reasoning: low" in text


def test_a_final_message_is_continued_in_its_channel():
    chat = Conversation([*ASK, assistant("It is")], continue_final_message=True)
    assert parts(written(family_codec(OSS), chat, " to=7")) == (None, " to=7", [])


@pytest.mark.parametrize("name", [GEMMA, OSS])
def test_what_a_schema_says_behind_references_is_shown(name):
    class Place(BaseModel):
        unit: Literal["celsius", "kelvin"] | None = None
        near: list["Place"] = []

    class Trip(BaseModel):
        goal: Place | None

    function = {"name": "f", "description": "", "parameters": Trip.model_json_schema()}
    text = shown(name, ASK, tools=[{"type": "function", "function": function}])
    assert (text.count("kelvin"), text.count("near")) == (1, 1)


def test_references_that_multiply_do_not_fill_the_prompt():
    pairs = ({key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"} for n in range(40))
    levels = {f"{n}": {"type": "object", "properties": pair} for n, pair in enumerate(pairs)}
    function = {"name": "f", "parameters": {"$ref": "#/$defs/0", "$defs": levels}}
    assert len(shown(GEMMA, ASK, tools=[{"function": function}])) < 10 * len(str(function))


def test_gpt_oss_is_shown_a_choice_whose_default_is_no_string():
    unit = {"anyOf": [{"type": "string", "enum": ["C", "F"]}, {"type": "null"}], "default": None}
    text = shown(OSS, ASK, tools=[tool(unit=unit, days=NUMBER | {"enum": [1, 7], "default": 1})])
    assert "days?: number, // default: 1" in text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            OSS,
            f"{THOUGHT}{PREAMBLE} to=functions.get_weather<|channel|>commentary json<|message|>"
            f"{PARIS}<|call|><|start|>functions.get_weather to=assistant<|channel|>commentary"
            f'<|message|>"Sunny"{NEXT} to=functions.get_time<|channel|>commentary json<|message|>'
            "{}<|call|><|start|>functions.get_time to=assistant<|channel|>commentary"
            f'<|message|>"Noon"{NEXT}',
        ),
        (
            GEMMA,
            '<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:get_weather{city:<|"|>Paris'
            '<|"|>}<tool_call|><|tool_call>call:get_time{}<tool_call|><|tool_response>response:'
            'get_time{value:<|"|>Noon<|"|>}<tool_response|><|tool_response>response:get_weather'
            '{value:<|"|>Sunny<|"|>}<tool_response|>',
        ),
        (
            QWEN,
            "<think>\nHm.\n</think>\n\nWait.\n\n<tool_call>\n<function=get_weather>\n"
            "<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n"
            "<function=get_time>\n</function>\n</tool_call><|im_end|>\n<|im_start|>user\n"
            "<tool_response>\nNoon\n</tool_response>\n<tool_response>\nSunny\n</tool_response>"
            "<|im_end|>\n<|im_start|>assistant\n<think>\n",
        ),
    ],
    ids=[OSS, GEMMA, QWEN],
)
def test_a_thought_a_preamble_and_calls_are_shown_again_as_the_model_wrote_them(name, expected):
    functions = {"name": "get_weather", "arguments": PARIS}, {"name": "get_time", "arguments": "{}"}
    calls = [{"id": f"{n}", "function": function} for n, function in enumerate(functions)]
    results = [
        {"role": "tool", "tool_call_id": call_id, "content": text}
        for call_id, text in (("1", "Noon"), ("0", "Sunny"))
    ]
    answer = assistant("Wait.") | {"reasoning_content": "Hm.", "tool_calls": calls}
    assert shown(name, [*ASK, answer, *results], tools=[WEATHER, CLOCK]).endswith(expected)
