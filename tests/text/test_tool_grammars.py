"""A custom tool's grammar holds for its input, however the model's syntax writes a string."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from halfbyte.errors import RequestError
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.tools.input_grammar import regex_as_lark
from tests.support.matrix import sampled
from tests.support.scripts import ForbiddenError, babble, start, written
from tests.support.syntaxes import CODER, GEMMA, OSS, TAGS, family_codec, tool
from tests.support.text import QWEN_TAGS, real_template, small_codec, user

PATCH = r"""
start: "BEGIN" LF edit+ "END" LF?  // like Codex's apply_patch
edit: "@ " /(.+)/ LF line* -> edit
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
NESTED = r"""
?start: value
value: "[" [value ("," value)*] "]"
     | "\"" /[^"]*/ "\""
     | NUMBER | "null"i
NUMBER: ("0".."9")~1..3
%import common (WS)
%ignore WS
"""
CASES = {  # a grammar, texts that fit it, and texts that do not
    "patch": (
        PATCH,
        ['BEGIN\n@ a "b"\n+\tc\\n é\n-\nEND', "BEGIN\n@ a\nEND\n"],
        ["BEGIN\nEND", "BEGIN\\n@ a\\nEND", "BEGIN\n@ a\nb\nEND"],
    ),
    "nested": (NESTED, ['[1, ["a\\\n", NULL],\n[]]', '""'], ["[1", "1234", '"a"b"']),
    "regex": (regex_as_lark(r"^(?i)n\s(?s:.)/\p{Lu}.$"), ['N\t\n/É"'], ["n \n/É\n", "nn/Aa"]),
}
HERMES = "Qwen3-0.6B"


def codec_for(family):
    if family in TAGS:
        return family_codec(family, special=True)
    return small_codec(real_template(family), ("<|im_start|>", "<|im_end|>", *QWEN_TAGS), True)


def offering(grammar, choice="auto"):
    tools = [tool(required=["input"], input={"type": "string"}), tool("other")]
    options = {"reasoning_effort": "none", "tool_grammars": {"f": grammar}}
    return Conversation([user("Hi")], tools, choice, **options)


def input_of(output):
    (call,) = output.calls
    return json.loads(call.arguments)["input"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", sampled([HERMES, CODER, GEMMA], [HERMES, CODER]))
def test_what_fits_can_be_written_and_nothing_else(family, case):
    (grammar, fitting, others), codec = CASES[case], codec_for(family)
    chat = offering(grammar)
    spell = codec.chat.encode(chat).tool_use.syntax.spell
    for text in fitting:
        assert input_of(written(codec, chat, spell([("f", {"input": text})]))) == text
    for text in others:
        with pytest.raises(ForbiddenError):
            written(codec, chat, spell([("f", {"input": text})]))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", sampled([HERMES, CODER, GEMMA, OSS], [HERMES]))
def test_a_random_model_writes_what_llguidance_accepts_under_the_callers_grammar(family, case):
    grammar, codec = CASES[case][0], codec_for(family)
    chat = offering(grammar, {"type": "function", "function": {"name": "f"}})
    for seed in range(3):
        text = input_of(written(codec, chat, babble(codec, chat, seed)))
        matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(grammar))
        assert matcher.consume_tokens(
            list(text.strip(" \t\f\r\n" * (case == "nested")).encode())
        ), text
        assert matcher.is_accepting(), text


@pytest.mark.parametrize(
    ("grammar", "named"),
    [
        ("start: other", "does not define 'other'"),
        ('start: "a" %json {}', "%json"),
        ("start: /[a/", "unclosed"),
        ("start: /(?=a)a/", "cannot be enforced"),
        ("%import python.NAME\nstart: NAME", "%import python"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(grammar, named):
    with pytest.raises(RequestError, match=named):
        start(codec_for(HERMES), offering(grammar))
