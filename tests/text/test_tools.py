import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from halfbyte.errors import RequestError
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.stops import Piece
from halfbyte.text.tokenizers.guidance import grammar_tokenizer
from halfbyte.text.tools.definitions import parse_tools
from halfbyte.text.tools.grammar import calls_grammar
from halfbyte.text.tools.parser import ToolParser, join_calls
from halfbyte.text.tools.syntax import ToolSyntax, ToolUse
from tests.support.matrix import sampled
from tests.support.scripts import babble, start, written
from tests.support.text import (
    CHATML,
    CLOCK,
    MISTRAL_V3,
    WEATHER,
    add_tokens,
    chat_ids,
    chat_text,
    codec_in,
    codec_of,
    copy_tokenizer,
    small_codec,
    tool_round,
    user,
    write_tekken,
)

LIST, ARGS, HERMES, GRANITE, PHI, LLAMA, JSON, *_ = ToolSyntax
TRICKY = '{"a": "}]\\" </tool_call> [TOOL_CALLS] 🦙\\\\", "b": [{"c": 1}]}'


def read(parser, pieces):
    parts = [part for piece in pieces for part in parser.push(Piece(piece))]
    parts += parser.push(Piece(""), last=True)
    content = "".join(part for part in parts if isinstance(part, str))
    return content, join_calls(part for part in parts if not isinstance(part, str))


def parser_for(syntax, parallel=True):
    """A parser for a vocabulary in which no marker is a token."""
    tools = [{"function": {"name": name}} for name in "fg"]
    return ToolParser(ToolUse(syntax, parse_tools(tools, None, parallel=parallel), {}))


def parse(syntax, pieces, parallel=True):
    content, calls = read(parser_for(syntax, parallel), pieces)
    return content, [(call.name, call.arguments) for call in calls]


BOTH = [("f", TRICKY), ("g", "{}")]
F, G = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name":"g","arguments":{},"id":"abcDEF123"}'


@pytest.mark.parametrize(
    ("syntax", "text", "content", "calls"),
    [
        (LIST, f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
        (LIST, f"Let me see. [TOOL_CALLS][{F}]\nDone", "Let me see.\nDone", BOTH[:1]),
        (LIST, f"[TOOL_CALLS]f[ARGS]{TRICKY}", "", BOTH[:1]),
        (ARGS, f"[TOOL_CALLS][{F},{G}]", "", BOTH),
        (ARGS, f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]abcDEF123[ARGS]{{}}", "", BOTH),
        (ARGS, '[TOOL_CALLS]f{"a": 1}', "", [("f", '{"a": 1}')]),
        (ARGS, '[TOOL_CALLS]f[ARGS]{"a": "cut sh', "", [("f", '{"a": "cut sh')]),
        (HERMES, f"Hm.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "Hm.", BOTH),
        (HERMES, f"<tool_call>{F}", "", BOTH[:1]),
        (HERMES, '<tool_call>{"arguments": {"a":1}, "name": "f"}', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\":1}"}', "", [("f", '{"a":1}')]),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", BOTH[1:]),
        (GRANITE, f"<|tool_call|>[{F}, {G}]", "", BOTH),
        (GRANITE, '<tool_call>[{"arguments": {}, "name": "g"}}]', "", BOTH[1:]),
        (PHI, f"<|tool_call|>[{F}]<|/tool_call|><|tool_call|>{G}<|/tool_call|>", "", BOTH),
        (LLAMA, f'<|python_tag|>{{"name": "f", "parameters": {TRICKY}}}; {G}', "", BOTH),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {}}\n', "", BOTH[1:]),
        (LLAMA, "<|python_tag|>print(1)", "print(1)", []),
        (JSON, f"{F}\n{G}", "", BOTH),
    ],
)
def test_calls_are_read_whole_or_streamed(syntax, text, content, calls):
    assert parse(syntax, [text]) == (content, calls)
    assert parse(syntax, list(text)) == (content, calls)


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (LIST, " A list [1] and [TOOL time \n"),
        (ARGS, "[TOOL_CALLS]no call\nat all"),
        (HERMES, "a <b> <tool_call> is a tag <tool_"),
        (HERMES, '<tool_call>{"name": 7, "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
        (LLAMA, '{"name": "Bob", "parameters": {}}'),
        (LLAMA, f"For example {F}"),
        (JSON, '{"name": "f'),
    ],
)
def test_what_is_no_call_stays_content(syntax, text):
    assert parse(syntax, [text]) == (text, [])
    assert parse(syntax, list(text)) == (text, [])


WORDS = ["[TOOL_CALLS]", "[ARGS]", "<tool_call>", "</tool_call>", "<|python_tag|>", '"name"', F, G]
WORDS += ["<|tool_call|>", "<|/tool_call|>"]


@settings(derandomize=True, max_examples=150, database=None, deadline=None)
@given(
    st.sampled_from(list(ToolSyntax)[:7]), st.lists(st.sampled_from([*WORDS, *'{}[]":,;\\ \nf<']))
)
def test_the_result_never_depends_on_how_text_is_cut(syntax, pieces):
    text = "".join(pieces)
    assert parse(syntax, pieces) == parse(syntax, [text]) == parse(syntax, list(text))


def test_content_and_arguments_are_streamed_as_they_come():
    parser = parser_for(HERMES)
    assert parser.push(Piece("Hello <tool")) == ["Hello"]
    (opening,) = parser.push(Piece('_call>{"name": "f", "arguments": {"a'))
    (more,) = parser.push(Piece('": 1'))
    assert (opening.name, opening.arguments, more.name, more.arguments) == (
        "f",
        '{"a',
        None,
        '": 1',
    )
    assert re.fullmatch("[a-zA-Z0-9]{9}", opening.id)


def test_without_parallel_calls_only_the_first_is_kept():
    assert parse(LIST, [f"[TOOL_CALLS][{F}, {G}]"], parallel=False) == ("", BOTH[:1])


SHOWS_TOOLS = "{{ tools | tojson }}{{ messages[0].content }}"
TEMPLATES = {
    "hermes": ("<tool_call>" + SHOWS_TOOLS, ["<tool_call>", "</tool_call>"], False),
    "hermes-special": ("<tool_call>" + SHOWS_TOOLS, ["<tool_call>", "</tool_call>"], True),
    "llama": ('<|start_header_id|>"parameters"' + SHOWS_TOOLS, ["<|python_tag|>"], True),
    "mistral-spelled": ("[TOOL_CALLS]" + SHOWS_TOOLS, [], True),
}
SYNTAXES = {
    "hermes": HERMES,
    "hermes-special": HERMES,
    "llama": LLAMA,
    "mistral-spelled": LIST,
    "mistral-3": LIST,
    "mistral-7": LIST,
    "mistral-11": ARGS,
    "mistral-13": ARGS,
    "no-tools": JSON,
}


SAMPLE = SYNTAXES.keys() - {"mistral-3", "mistral-13"}  # 7 and 11 write the same


@pytest.fixture(scope="module", params=sampled(SYNTAXES, SAMPLE))
def model(request, tmp_path_factory):
    """A codec, and the syntax that it should be found to use."""
    kind, folder = request.param, tmp_path_factory.mktemp("model")
    if kind in TEMPLATES:
        template, tokens, special = TEMPLATES[kind]
        add_tokens(copy_tokenizer(folder), *tokens, special=special)
        codec = codec_in(folder, template)
    elif kind == "no-tools":
        codec = small_codec(CHATML)
    else:
        version = int(kind.removeprefix("mistral-"))
        codec = codec_of(MISTRAL_V3 if version == 3 else write_tekken(folder, version))
    return codec, SYNTAXES[kind]


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"get_weather", "get_time"}),
        ({"type": "function", "function": {"name": "get_weather"}}, {"get_weather"}),
    ],
    ids=["required", "named"],
)
def test_even_a_random_model_makes_a_valid_call_when_forced(model, choice, names):
    codec, syntax = model
    prompt = codec.chat.encode(Conversation([user("Hi")], [WEATHER, CLOCK], choice))
    assert prompt.tool_use.syntax is syntax
    called = set()
    for seed in range(12 if choice == "required" else 3):
        output = written(codec, prompt, babble(codec, prompt, seed))
        calls = output.calls
        assert output.content == ""
        assert len(calls) >= 1 if choice == "required" else len(calls) == 1
        for call in calls:
            called.add(call.name)
            schema = (
                WEATHER["function"]["parameters"] if call.name == "get_weather" else {"const": {}}
            )
            jsonschema.validate(json.loads(call.arguments), schema)
    assert called == names


@pytest.mark.parametrize("version", [11, 13])
def test_the_grammar_takes_calls_as_mistral_common_writes_them(tmp_path, version):
    codec = codec_of(write_tekken(tmp_path, version))
    prompt = codec.chat.encode(Conversation([user("Hi")], [WEATHER], "required"))
    whole = chat_ids(codec, [user("Hi"), *tool_round("abcDEF123")])
    answer = whole[whole.index(codec.tokenizer.added["[TOOL_CALLS]"]) : whole.index(2)]
    matcher = LLMatcher(
        grammar_tokenizer(codec.tokenizer, 3100, [2]), calls_grammar(prompt.tool_use)
    )
    assert matcher.consume_tokens(answer)
    assert matcher.is_accepting()


def test_tools_are_described_to_a_model_whose_template_knows_none():
    messages = [user("Weather?"), *tool_round("call_1")]
    text = chat_text(small_codec(CHATML), messages, tools=[WEATHER])
    offer, _, call, result, _ = text.split("<|im_start|>")[1:]
    assert offer.startswith("system")
    assert json.dumps(WEATHER["function"], ensure_ascii=False) in offer
    assert call.startswith('assistant\n{"name": "get_weather", "arguments": {"city": "Paris"}}')
    assert result.startswith("user\nTool result: Sunny")


def test_tool_choice_none_offers_nothing(model):
    codec, _ = model
    prompt = codec.chat.encode(Conversation([user("Hi")], [WEATHER], "none"))
    assert (prompt.token_ids, prompt.tool_use) == (chat_ids(codec, [user("Hi")]), None)


def test_a_mistral_template_gets_ids_of_nine_characters():
    template = (
        "{# [TOOL_CALLS] #}{{ tools or '' }}{% for m in messages %}{{ m.content }} "
        "{% for call in m.tool_calls %}{{ call.function }} {{ call.id }} {% endfor %}"
        "{{ m.tool_call_id }}{% endfor %}"
    )
    text = chat_text(small_codec(template), [user("a"), *tool_round("call_1")])
    assert re.search(r" ([a-zA-Z0-9]{9}) Sunny \1$", text)


def test_calls_in_an_unknown_syntax_can_be_forced_but_not_left_to_the_model():
    codec = small_codec("<tool_call><function=" + SHOWS_TOOLS)
    assert start(codec, Conversation([user("Hi")], [WEATHER], "required")).engine_request.grammar
    with pytest.raises(RequestError, match="syntax that halfbyte can't read"):
        chat_ids(codec, [user("Hi")], tools=[WEATHER])


@pytest.mark.parametrize(
    ("parameters", "complaint"), [({"type": "array"}, '"object"'), ({"$ref": "#"}, "tool 'f'")]
)
def test_parameters_that_no_call_could_have_are_refused(parameters, complaint):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    with pytest.raises(RequestError, match=complaint):
        start(codec_of(MISTRAL_V3), Conversation([user("Hi")], [tool], "required"))
