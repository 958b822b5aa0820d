"""What a real template writes for a call is read back as that call, and can be enforced."""

import json
import re
from functools import cache

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.checkpoint.containers.gguf import read_gguf
from halfbyte.checkpoint.containers.source import FileSource
from halfbyte.checkpoint.plan import TokenizerSource
from halfbyte.errors import RequestError
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.chat.probing import Template
from halfbyte.text.codec import read_codec
from halfbyte.text.stops import Piece
from halfbyte.text.tools.definitions import parse_tools
from halfbyte.text.tools.parser import ToolParser, join_calls
from halfbyte.text.tools.syntax import Layout, ToolSyntax, ToolUse
from tests.support.matrix import exhaustive, sampled
from tests.support.scripts import ForbiddenError, babble, calls_of, start, written
from tests.support.syntaxes import CODER, GEMMA, OSS, QWEN, TAGS, family_codec, tool
from tests.support.text import (
    CHATML,
    TEMPLATE_FILES,
    TEMPLATE_FOLDERS,
    assistant,
    by_transformers,
    chat_ids,
    real_template,
    small_codec,
    user,
)

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
# In the order of the alphabet, in which Gemma's template writes them.
VALUES = {
    "code": ' if a < b:\n\tprint("é\\n🦙", {c: [1]})\n',
    "count": -3,
    "digits": "007",
    "flag": True,
    "looks_like_json": '{"a": 1}',
    "nested": {"a": [1.5, "x,y", {"b": False}], "c": {}},
    "nothing": None,
    "word": "",
}
TYPED = {
    **dict.fromkeys(VALUES, TEXT),
    "count": WHOLE,
    "flag": {"type": "boolean"},
    "nested": {"type": "object"},
    "nothing": {"type": ["integer", "null"]},
}
ASK = [user("Hi")]
NAMED = {"bos_token": "", "eos_token": ""}


def offering(*tools, choice="auto", **options):
    return Conversation(ASK, list(tools), choice, reasoning_effort="none", **options)


def as_template_writes(template, *calls):
    """What a model must write after its turn's opening, by transformers' rendering of the calls."""
    listed = [
        {"id": f"{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    messages = [user("ASKED"), assistant("") | {"tool_calls": listed, "reasoning_content": ""}]
    text = by_transformers(template, messages, tools=[tool()], add_generation_prompt=False)
    text, syntax = text.partition("ASKED")[2], Template(template, NAMED).syntax
    if syntax is ToolSyntax.HARMONY:
        return text[text.index(" to=") : text.index("<|call|>")]
    return text[text.index(syntax.opening) : text.rindex(syntax.closing) + len(syntax.closing)]


def read_back(output):
    return [(name, json.loads(arguments)) for name, arguments in calls_of(output)]


@pytest.mark.parametrize("choice", ["auto", "strict", "required"])
@pytest.mark.parametrize(
    ("name", "special"),
    [
        (QWEN, None),
        (GEMMA, None),
        (OSS, None),
        exhaustive(CODER, None),
        exhaustive(GEMMA, False),
        exhaustive(OSS, False),
    ],
)
def test_calls_are_read_as_the_template_writes_them(name, special, choice):
    calls = [("f.x", VALUES), ("f", {})][: 1 if name == OSS else 2]
    tools = tool(), tool("f.x", choice == "strict", **TYPED)
    script = as_template_writes(real_template(name), *calls)
    script = script.replace("nothing:None", "nothing:null")  # which is what the model writes
    chat = offering(*tools, choice=choice.replace("strict", "auto"))
    output = written(family_codec(name, special), chat, script)
    assert (output.content, read_back(output)) == ("", calls)


@pytest.mark.exhaustive
@pytest.mark.parametrize("tokens", [True, False], ids=["tokens", "letters"])
@pytest.mark.parametrize("file", TEMPLATE_FILES, ids=lambda file: file.stem)
def test_every_layout_fits_the_templates_that_it_is_found_in(file, tokens):
    syntax = Template(source := file.read_text(), NAMED).syntax
    if not (syntax and isinstance(syntax.body, Layout)) or "ids.append" in source:
        pytest.skip("its calls have no layout, or transformers' sandbox refuses them")
    codec = small_codec(source, tuple(syntax.markers) * tokens, True)
    calls = [("f", {"a": "1\n<b>]", "b": 2, "c": [1, 2]}), ("g", {})]
    tools = tool("f", True, a=TEXT, b=WHOLE, c={"type": "array"}), tool("g")
    script = as_template_writes(source, *calls)
    for choice in ("auto", "required"):
        assert read_back(written(codec, offering(*tools, choice=choice), script)) == calls
        with pytest.raises(ForbiddenError):
            written(codec, offering(*tools, choice=choice), script.replace("2", "x", 1))


@cache
def real_vocabulary(name):
    stem = {QWEN: "qwen35", GEMMA: "gemma-4"}[name]
    if not (path := TEMPLATE_FOLDERS[-1].parent / f"ggml-vocab-{stem}.gguf").exists():
        pytest.skip("HALFBYTE_TEMPLATES does not name llama.cpp's models/templates")
    metadata = read_gguf(FileSource(path)).metadata
    return read_codec(TokenizerSource({}, gguf=metadata), real_template(name))


@pytest.mark.exhaustive
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", [QWEN, GEMMA])
def test_calls_are_read_in_the_real_vocabularies(name, choice):
    codec, calls = real_vocabulary(name), [("f", {**VALUES, "nothing": 1})] * 2
    script = as_template_writes(real_template(name), *calls)
    output = written(codec, offering(tool("f", True, **TYPED), choice=choice), script)
    assert (output.content, read_back(output)) == ("", calls)


def xml(**values):
    lines = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function=f>\n{lines}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "null", "null"),
        (TEXT, "<parameter>x</parameter> y", "<parameter>x</parameter> y"),
        (TEXT, "<function>\n</function>\nz", "<function>\n</function>\nz"),
        (WHOLE, "many", "many"),
        (WHOLE, "12345678901234567890", 12345678901234567890),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "false", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"anyOf": [TEXT, {"type": "null"}]}, "None", None),
        ({"anyOf": [TEXT, {"type": "null"}]}, "5", "5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/properties/b"}, "true", "true"),
        ({}, "[1]", [1]),
        ({}, '"quoted"', '"quoted"'),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"anyOf": 7}, "a", "a"),
    ],
    ids=range(17),
)
def test_an_xml_value_gets_its_type_from_the_schema(schema, text, value):
    output = written(family_codec(CODER), offering(tool(a=schema, b=TEXT)), xml(a=text))
    assert read_back(output) == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("name", "script"),
    [
        (CODER, xml(a="x", b=1).replace("</parameter>\n", "")),
        (CODER, xml(a="x", b=1).replace("\n", "")),
        (CODER, xml(a="x", b=1).replace("</function>\n", "")),
        (CODER, xml(a="x", b=1).removeprefix("<tool_call>\n")),
        (GEMMA, '<|tool_call>call:f{"a": "x", <|"|>b<|"|>: 1,}<tool_call|>'),
        (GEMMA, "<|tool_call>call:f{a:x,b:1<tool_call|>"),
    ],
    ids=range(6),
)
def test_a_models_usual_slips_are_read(name, script):
    output = written(family_codec(name), offering(tool(a=TEXT, b=WHOLE)), f"Wait.\n\n{script}")
    assert (output.content, read_back(output)) == ("Wait.", [("f", {"a": "x", "b": 1})])


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_with_no_syntax_may_put_its_calls_in_code_blocks(strict):
    codec, chat = small_codec(CHATML), offering(tool("f", strict, a=WHOLE))
    block = '```json\n{\n  "name": "f",\n  "arguments": {"a": 1}\n}\n```'
    output = written(codec, chat, f"{block}\n{block}")
    assert (output.content, read_back(output)) == ("", [("f", {"a": 1})] * 2)
    for text in (block.replace('"f"', '"g"'), f"Like this:\n{block}", "```python\nf(1)\n```"):
        output = written(codec, chat, text)
        assert (output.content, output.calls) == (text, [])
    if strict:
        with pytest.raises(ForbiddenError):
            written(codec, chat, block.replace("1", "true"))


def test_a_strict_tool_is_not_called_behind_its_grammars_back():
    script = xml(a="x").removeprefix("<tool_call>\n")
    output = written(family_codec(CODER), offering(tool("f", True, a=WHOLE)), script)
    assert (output.content, output.calls) == (script, [])


@pytest.mark.parametrize("name", [QWEN, GEMMA, OSS])
def test_a_string_is_streamed_and_a_call_cut_short_is_no_valid_json(name):
    script = as_template_writes(real_template(name), ("f", {"a": "one two"})).partition(" two")[0]
    output = written(family_codec(name), offering(tool(a=TEXT)), script, ends=False)
    assert calls_of(output) == [("f", '{"a": "one')]
    assert sum(getattr(event, "arguments", "") != "" for event in output.events) > 1


@pytest.mark.parametrize("name", [QWEN, GEMMA, OSS])
def test_a_call_needs_its_real_marker_and_an_offered_name(name):
    codec, script = family_codec(name), as_template_writes(real_template(name), ("erase", {}))
    quoted = written(codec, offering(tool("erase")), f"«{script}»")
    assert (quoted.content, quoted.calls) == (script.strip(), [])
    unknown = written(codec, offering(tool("era"), tool("erase_all")), script)
    assert unknown.calls == []
    assert "erase" in unknown.content


@pytest.mark.parametrize("special", sampled([True, False], [False]))
@pytest.mark.parametrize("name", [QWEN, GEMMA, OSS])
def test_markers_from_users_and_tools_stay_letters(name, special):
    def markers(text):
        function = {"name": "f", "arguments": json.dumps({"a": text})}
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
        result = {"role": "tool", "tool_call_id": "1", "content": text}
        messages = [user(text), call | {"reasoning_content": text}, result]
        tools = [tool(a=TEXT | {"description": text})]
        return [i for i in chat_ids(family_codec(name, special), messages, tools=tools) if i >= 512]

    assert markers("x".join(TAGS[name])) == markers("x")


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": WHOLE}}
CAT = {"type": "object", "properties": {"kind": {"const": "cat"}}, "required": ["kind"]}
DEMANDING = {
    "type": "object",
    "$defs": {"node": NODE | {"additionalProperties": False}, "size": {"enum": ["S", "M/L", 3]}},
    "properties": {
        "text": TEXT,
        "code": {"type": "string", "pattern": r"^[a-c]\d/$"},
        "short": {"type": "string", "minLength": 2, "maxLength": 3},
        "day": {"type": "string", "format": "date"},
        "size": {"allOf": [{"$ref": "#/$defs/size"}], "description": "A size"},
        "count": {"anyOf": [WHOLE | {"minimum": 3, "maximum": 12}, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
        "pair": {"type": "array", "prefixItems": [{"const": [1, "a"]}, WHOLE], "items": False},
        "chain": {"$ref": "#/$defs/node"},
        "pet": {"oneOf": [CAT | {"additionalProperties": False}, {"type": "null"}]},
        "odd key": {"type": "boolean"},
        "never": False,
    },
    "required": ["code", "size", "flags"],
}


@pytest.mark.parametrize("seed", sampled(range(40), [20]))
@pytest.mark.parametrize("name", [CODER, GEMMA])
def test_even_a_random_model_fits_the_schema_when_forced(name, seed):
    function = {"name": "f", "parameters": DEMANDING}
    codec, chat = family_codec(name), offering({"function": function}, choice={"name": "f"})
    output = written(codec, chat, babble(codec, chat, seed))
    ((_, arguments),) = read_back(output)
    jsonschema.validate(arguments, DEMANDING, format_checker=jsonschema.FormatChecker())
    assert output.content == ""


@pytest.mark.parametrize("name", [QWEN, GEMMA, OSS])
def test_a_strict_tool_is_held_to_its_schema_and_others_are_not(name):
    codec, template = family_codec(name), real_template(name)
    record = {"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE}  # as Zod's
    chat = offering(tool("f", True, ["a"], a=WHOLE, c=record), tool("g", a=WHOLE))
    free = ("g", {"a": "x", "b": [{"c": 1}]})
    assert read_back(written(codec, chat, as_template_writes(template, free))) == [free]
    for arguments in ({"a": "x"}, {}, {"a": 1, "b": 2}):
        with pytest.raises(ForbiddenError):
            written(codec, chat, as_template_writes(template, ("f", arguments)))


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ({"type": "array", "uniqueItems": True}, "uses uniqueItems"),
        ({"oneOf": [WHOLE, {"type": "number"}]}, "two schemas of a oneOf"),
        ({"type": "string", "format": "colour"}, "'colour' is unknown"),
        ({"$ref": "#/nowhere"}, "has no '#/nowhere'"),
        ({"type": "array", "minItems": "x"}, "not a valid JSON schema"),
        ({"allOf": [{"anyOf": [{}, {}]}] * 20}, "too many alternatives"),
    ],
    ids=range(6),
)
def test_what_a_grammar_cannot_enforce_is_refused(schema, complaint):
    with pytest.raises(RequestError, match=re.escape(complaint)):
        start(family_codec(GEMMA), offering(tool(a=schema), choice="required"))


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(st.sampled_from([s for s in ToolSyntax if isinstance(s.body, Layout)]), st.data())
def test_a_damaged_call_is_read_alike_however_it_is_cut(syntax, data):
    def parse(pieces):
        parser = ToolParser(ToolUse(syntax, parse_tools([tool(a=TEXT)], None, parallel=True), {}))
        parts = [part for piece in pieces for part in parser.push(Piece(piece))]
        parts += parser.push(Piece(""), last=True)
        calls = join_calls(part for part in parts if not isinstance(part, str))
        return "".join(p for p in parts if isinstance(p, str)), [call.arguments for call in calls]

    text = syntax.spell([("f", {"a": "x", "b": [1, {"c": None}]})] * 2)
    cut, resumed = (data.draw(st.integers(0, len(text))) for _ in range(2))
    damaged = text[:cut] + text[resumed:]
    assert parse([damaged]) == parse(damaged)
