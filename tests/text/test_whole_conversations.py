"""All that a conversation holds is in the prompt, or a refusal names the message that is not."""

import json
import re

import pytest

from halfbyte.errors import RequestError
from tests.support.text import (
    CHATML,
    MISTRAL_DATA,
    MISTRAL_V3,
    TEMPLATE_FILES,
    assistant,
    chat_text,
    codec_of,
    real_template,
    small_codec,
    system,
    user,
    write_tekken,
)


def calling(text, *arguments):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "find", "arguments": one}}
        for n, one in enumerate(arguments)
    ]
    return {"role": "assistant", "content": text, "tool_calls": calls}


def result(text, number=0):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": text}


def tool(**properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": "find", "parameters": parameters}}


# Each word that ends in X must reach the model.
ASK, NEXT, RULES = user("AskX"), user("NextX"), system("RulesX")
CITY, FIND = '{"city": "CityX"}', [tool(city={"type": "string", "description": "ToolX"})]
ROUND = [calling(None, CITY), result("FoundX")]
CHATS = {
    "result last": ([RULES, ASK, *ROUND], FIND),
    "no tools offered": ([ASK, *ROUND], None),
    "user after result": ([ASK, *ROUND, NEXT], FIND),
    "text beside a call": ([ASK, calling("WaitX", CITY), ROUND[1], assistant("SoX"), NEXT], FIND),
    "two calls": ([ASK, calling("", CITY, '{"b": "MoreX"}'), ROUND[1], result("AlsoX", 1)], FIND),
    "text after a call": ([ASK, ROUND[0], assistant("WaitX"), ROUND[1]], FIND),
    "call cut short": ([ASK, calling(None, CITY[:-2]), ROUND[1]], FIND),
    "empty answer": ([ASK, assistant(""), NEXT], None),
    "only a thought": ([ASK, assistant(None) | {"reasoning_content": "Hm"}, NEXT], None),
    "greeting first": ([RULES, assistant("HelloX"), ASK], None),
    "two systems": ([RULES, system("MoreX"), ASK], None),
    "system between": ([RULES, ASK, assistant("SoX"), system("MoreX"), NEXT], None),
    "system last": ([ASK, RULES], None),
    "only a system": ([RULES], FIND),
    "type list": ([ASK], [tool(CityX={"type": ["string", "null"]})]),
    "no type": ([ASK], [tool(CityX={"anyOf": [{"type": "string"}, {"enum": [1]}]})]),
    "no parameters": ([ASK], [{"type": "function", "function": {"name": "FindX"}}]),
}


def assert_all_is_shown(codec):
    for name, (messages, tools) in CHATS.items():
        choice = "required" if tools else None  # which works whatever the syntax of calls
        text = chat_text(codec, messages, tools=tools, tool_choice=choice)
        words = re.findall(r"\w+X\b", json.dumps([messages, tools]))
        assert [word for word in words if word not in text] == [], name


@pytest.mark.parametrize("file", TEMPLATE_FILES, ids=lambda file: file.stem)
def test_real_templates_show_all_of_every_conversation(file):
    assert_all_is_shown(small_codec(file.read_text()))


@pytest.mark.parametrize("version", [2, 3, 7, 13])
def test_mistrals_formats_show_all_of_every_conversation(tmp_path, version):
    files = {2: MISTRAL_DATA / "mistral_instruct_tokenizer_240216.model.v2", 3: MISTRAL_V3}
    assert_all_is_shown(codec_of(files.get(version) or write_tekken(tmp_path, version)))


TOOLS = "{{ tools | tojson if tools }}<tool_call>"
CALLS = "{% for c in m.tool_calls %}CALL{{ c.function | tojson }}{% endfor %}"
TURNS = "{% for m in messages %}({{ m.role }}){{ m.content }}" + CALLS + "{% endfor %}"
LOOKUP = (
    "<tool_call>{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    "{% for key, p in t.function.parameters.properties.items() %}"
    "{{ key + ': ' + {'string': 'str'}[p.type] + p.description }}{% endfor %}{% endfor %}"
)
FLAWED = {
    "never reads calls": TOOLS + TURNS.replace(CALLS, ""),
    "loops over tools": "<tool_call>{% for t in tools %}{{ t | tojson }}{% endfor %}" + TURNS,
    "looks types up": LOOKUP + TURNS,
    "joins arguments": TOOLS + TURNS.replace("c.function | tojson", "'' + c.function.arguments"),
    "wants no content": TOOLS + TURNS.replace("m.tool_calls", "m.tool_calls if m.content is none"),
    "wants parts": TURNS.replace("m.content", "m.content | map(attribute='text') | join"),
    "drops results": TOOLS + TURNS.replace("messages", "messages if m.role != 'tool'"),
}


@pytest.mark.parametrize("flaw", FLAWED)
def test_a_templates_flaw_is_worked_around(flaw):
    assert_all_is_shown(small_codec(FLAWED[flaw]))


@pytest.mark.parametrize(
    ("template", "chat", "kept"),
    [
        (FLAWED["never reads calls"], "result last", "</tool_call>(tool)FoundX"),
        (FLAWED["loops over tools"], "no tools offered", "CALL"),
        (FLAWED["looks types up"], "type list", "findCityX: str"),
        (FLAWED["joins arguments"], "result last", f"CALL{CITY}"),
        (real_template("Mistral-Nemo-Instruct-2407"), "result last", "[INST]RulesX\n\nAskX"),
        (
            real_template("Mistral-Nemo-Instruct-2407"),
            "text beside a call",
            '[/INST]WaitX[TOOL_CALLS][{"name": "find"',
        ),
        (
            real_template("Mistral-Small-3.2-24B-Instruct-2506"),
            "text beside a call",
            "[/INST]WaitX[TOOL_CALLS]find[CALL_ID]",
        ),
    ],
    ids=range(7),
)
def test_no_more_is_rewritten_than_must_be(template, chat, kept):
    messages, tools = CHATS[chat]
    text = chat_text(small_codec(template), messages, tools=tools)
    assert kept in text
    assert "Tool result" not in text


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ messages[-1].content }}", r"leaves out messages\[0\] \(user\)"),
        (CHATML.replace("messages", "messages if m.role == 'user'"), r"out messages\[1\] \(assi"),
        (
            CHATML + "\n{{ messages[0].a.b }}",
            r"messages\[0\] \(user\): its template fails at line 5",
        ),
        (CHATML + "{{ 'a' + date }}", "needs the variable 'date'. Set it in chat_template_kwargs"),
    ],
    ids=range(4),
)
def test_what_cannot_be_shown_is_refused_by_name(template, complaint):
    with pytest.raises(RequestError, match=complaint):
        chat_text(small_codec(template), [user("a"), assistant("b"), user("a")])


@pytest.mark.parametrize(
    "fields",
    [
        calling(None, '{"a": "NoX \\ud83d"}'),
        {"content": None, "refusal": "NoX"},
        {"content": None, "function_call": {"name": "find", "arguments": '{"a": "NoX"}'}},
        {"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "NoX"}]},
    ],
)
def test_other_forms_of_an_answer_are_shown(fields):
    assert "NoX" in chat_text(small_codec(CHATML), [ASK, assistant("") | fields, NEXT])


def test_a_template_may_drop_a_thought_that_was_cut_short():
    codec = small_codec(CHATML.replace("m.content", "m.content.split('<think>')[0]"))
    assert "NextX" in chat_text(codec, [ASK, assistant("<think>Hm"), NEXT])
