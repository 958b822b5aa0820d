"""How each model family spells a tool call."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from string import Template

from halfbyte.text.tools.definitions import ToolChoice

TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
BARRED_OPEN_TAG, BARRED_CLOSE_TAG = "<|tool_call|>", "<|/tool_call|>"
PYTHON_TAG = "<|python_tag|>"
FENCE = "```"
TOOL_TAGS = (TOOL_CALLS, CALL_ID, ARGS, OPEN_TAG, CLOSE_TAG, "<tool_response>", "</tool_response>")

FIELD = re.compile(r"(\$[a-z_]+)")
BARE_KEY = r"[\w$@#./-]+( [\w$@#./-]+)*"  # a key that needs no quotes in Gemma's notation
CDATA, END_CDATA = "<![CDATA[", "]]>"
# What may be a token of its own.
_MARKER = re.compile(r"｜DSML｜|<[^<>$\s｜]+>|\[[A-Z_]+\]|<(?:function|param)(?= )")

Call = tuple[str, object]  # a name, and JSON data or the text of arguments that were cut short


class Body(Enum):
    """What follows the marker that opens calls, where a `Layout` can't say it."""

    LIST = auto()  # [{"name": "f", "arguments": {...}}, ...]
    OBJECT = auto()  # {"name": "f", "arguments": {...}}, on a line of its own
    NAMED = auto()  # f[ARGS]{...}, perhaps with [CALL_ID]id before [ARGS]
    BARE = auto()  # such objects as the whole answer, which needs no marker
    MESSAGE = auto()  # a message of its own that is addressed to the function, as in Harmony


@dataclass(frozen=True)
class Layout:
    """The text of a call, from which it is recognised, read, written and enforced.

    A line break stands for any white space or none, except next to `$value`. The arguments are a
    JSON object, unless `argument` or `quote` is given.
    """

    call: str
    """Has `$name`, `$arguments` and perhaps `$id`."""
    argument: str = ""
    """Has `$key`, `$value` and perhaps `$is_string`. A string is bare and other values are JSON."""
    quote: str = ""
    """Goes around strings, in which nothing is escaped, in an object whose keys are bare."""
    separator: str = "\n"
    grouped: bool = False
    """All calls share one opening and one closing marker."""
    cdata: bool = False
    """A value may be wrapped in XML's CDATA."""

    @property
    def head(self) -> str:
        return self.call.partition("$arguments")[0]

    @property
    def tail(self) -> str:
        return self.call.partition("$arguments")[2]

    @property
    def before_key(self) -> str:
        return self.argument.partition("$key")[0]

    @property
    def before_value(self) -> str:
        return self.argument.partition("$key")[2].partition("$value")[0]

    @property
    def after_value(self) -> str:
        return self.argument.partition("$value")[2].rstrip()

    def spell(self, number: int, name: str, arguments: object) -> str:
        if self.argument and isinstance(arguments, dict):
            written = "".join(self._tagged(key, value) for key, value in arguments.items())
        elif self.quote and isinstance(arguments, dict):
            written = self._quoted(arguments)
        else:
            written = _bare(arguments)
        return Template(self.call).substitute(id=number, name=name, arguments=written)

    def _tagged(self, key: str, value: object) -> str:
        is_string = _json(isinstance(value, str))
        return Template(self.argument).substitute(key=key, value=_bare(value), is_string=is_string)

    def _quoted(self, value: object) -> str:
        match value:
            case str():
                return self.quote + value + self.quote
            case list():
                return f"[{','.join(map(self._quoted, value))}]"
            case dict():
                return f"{{{','.join(f'{k}:{self._quoted(v)}' for k, v in value.items())}}}"
        return _json(value)


_FUNCTION = "\n<function=$name>\n$arguments</function>\n"
_QWEN = Layout(_FUNCTION, "<parameter=$key>\n$value\n</parameter>\n")
_SEED = Layout(_FUNCTION, "<parameter=$key>$value</parameter>\n")
_GEMMA = Layout("call:$name$arguments", quote='<|"|>', separator="")
_GLM = Layout("$name\n$arguments", "<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n")
_MINICPM = Layout(' name="$name">\n$arguments', '<param name="$key">$value</param>\n', cdata=True)
_HORIZON = Layout(
    "\n<ifm|tool_call>$name\n$arguments</ifm|tool_call>\n",
    "<ifm|arg_key>$key</ifm|arg_key>\n<ifm|arg_value>$value</ifm|arg_value>\n",
    separator="",
    grouped=True,
)
_MINIMAX_1 = Layout('\n{"name": "$name", "arguments": $arguments}\n', separator="", grouped=True)
_MINIMAX_2 = Layout(
    '\n<invoke name="$name">\n$arguments</invoke>\n',
    '<parameter name="$key">$value</parameter>\n',
    separator="",
    grouped=True,
)
_DSML = Layout(
    '\n<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
    '<｜DSML｜parameter name="$key" string="$is_string">$value</｜DSML｜parameter>\n',
    separator="",
    grouped=True,
)
_KIMI = Layout(
    "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    separator="",
    grouped=True,
)
_COHERE = Layout(
    '\n{"tool_call_id": "$id", "tool_name": "$name", "parameters": $arguments}\n',
    separator=",",
    grouped=True,
)
_APERTUS = Layout('{"$name": $arguments}', separator=", ", grouped=True)
_FUNCTIONARY = Layout("$name>$arguments", separator="")


class ToolSyntax(Enum):
    """A name for people, a body, the markers before and after it, and any second opening."""

    MISTRAL_LIST = "Mistral (JSON list)", Body.LIST, TOOL_CALLS
    MISTRAL_ARGS = "Mistral", Body.NAMED, TOOL_CALLS
    HERMES = "Hermes", Body.OBJECT, OPEN_TAG, CLOSE_TAG
    # Its template asks for the barred tag, but Granite 3.1 writes the other, in letters.
    GRANITE = "Granite 3", Body.LIST, BARRED_OPEN_TAG, "", OPEN_TAG
    PHI = "Phi-4-mini", Body.LIST, BARRED_OPEN_TAG, BARRED_CLOSE_TAG
    LLAMA = "Llama 3", Body.BARE, PYTHON_TAG
    JSON = "plain JSON", Body.BARE  # for models with no syntax
    HARMONY = "Harmony", Body.MESSAGE, "<|start|>"
    QWEN = "Qwen XML", _QWEN, OPEN_TAG, CLOSE_TAG
    GEMMA = "Gemma 4", _GEMMA, "<|tool_call>", "<tool_call|>"
    SEED = "Seed-OSS", _SEED, "<seed:tool_call>", "</seed:tool_call>"
    GLM = "GLM", _GLM, OPEN_TAG, CLOSE_TAG
    MINICPM = "MiniCPM5", _MINICPM, "<function", "</function>"
    HORIZON = "K2 Horizon", _HORIZON, "<ifm|tool_calls>", "</ifm|tool_calls>"
    MINIMAX_1 = "MiniMax-M1", _MINIMAX_1, "<tool_calls>", "</tool_calls>"
    MINIMAX_2 = "MiniMax-M2", _MINIMAX_2, "<minimax:tool_call>", "</minimax:tool_call>"
    DEEPSEEK_3 = "DeepSeek-V3.2", _DSML, "<｜DSML｜function_calls>", "</｜DSML｜function_calls>"
    DEEPSEEK_4 = "DeepSeek-V4", _DSML, "<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"
    KIMI = "Kimi K2", _KIMI, "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    COHERE = "Command", _COHERE, "<|START_ACTION|>[", "]<|END_ACTION|>"
    APERTUS = "Apertus", _APERTUS, "<|tools_prefix|>[", "]<|tools_suffix|>"
    FUNCTIONARY = "Functionary 3.1", _FUNCTIONARY, "<function=", "</function>"
    NEMOTRON = "Nemotron Nano 2", Body.LIST, "<TOOLCALL>", "</TOOLCALL>"
    APRIEL = "Apriel", Body.LIST, "<tool_calls>", "</tool_calls>"
    GIGACHAT = "GigaChat 3.1", Body.OBJECT, "<|function_call|>"

    def __init__(
        self,
        title: str,
        body: Body | Layout,
        opening: str = "",
        closing: str = "",
        variant: str = "",
    ) -> None:
        self.title, self.body, self.opening, self.closing = title, body, opening, closing
        self.openings = tuple(filter(None, (opening, variant)))

    @property
    def markers(self) -> list[str]:
        """The parts of its text that a vocabulary may have as tokens."""
        texts = [*self.openings, self.closing, *(CALL_ID, ARGS) * self.is_mistral]
        if isinstance(layout := self.body, Layout):
            texts += [layout.call, layout.argument, layout.quote]
        return _MARKER.findall(" ".join(texts))

    @property
    def is_bare(self) -> bool:
        return self.body is Body.BARE

    @property
    def is_mistral(self) -> bool:
        return self.opening == TOOL_CALLS

    @property
    def arguments_key(self) -> str:
        return "parameters" if self is ToolSyntax.LLAMA else "arguments"

    def spell(self, calls: Sequence[Call]) -> str:
        """Writes calls as the model would, or as near as the text of one message allows."""
        objects = [_json({"name": name, self.arguments_key: values}) for name, values in calls]
        match self.body:
            case Body.LIST:
                return f"{self.opening}[{', '.join(objects)}]{self.closing}"
            case Body.NAMED:
                return "".join(f"{self.opening}{name}{ARGS}{_json(given)}" for name, given in calls)
            case Body.OBJECT:
                return "\n".join(f"{self.opening}\n{call}\n{self.closing}" for call in objects)
            case Body.BARE:
                return "\n".join(objects)
            case Body.MESSAGE:
                return "\n".join(f"to=functions.{name} {_json(given)}" for name, given in calls)
            case Layout(separator=between, grouped=grouped) as layout:
                between = between if grouped else self.closing + between + self.opening
                spelled = (layout.spell(number, *call) for number, call in enumerate(calls))
                return self.opening + between.join(spelled) + self.closing


@dataclass(frozen=True)
class ToolUse:
    """What the parser and the grammar must know about one request's tools."""

    syntax: ToolSyntax
    choice: ToolChoice
    tokens: Mapping[str, int]  # the ids of those of the syntax's markers that are tokens
    adds_space: bool = False  # whether the tokenizer puts a space before the text after a token


def syntax_of_rendering(rendered: str, call: Call) -> ToolSyntax | None:
    """Returns the syntax with a marker in which a prompt holds the call, white space aside."""
    dense = "".join(rendered.split())
    marked = (one for one in ToolSyntax if one.body not in (Body.BARE, Body.MESSAGE))
    found = [one for one in marked if "".join(one.spell([call]).split()) in dense]
    return max(found, key=lambda one: len(one.closing), default=None)  # Phi's holds Granite's


def syntax_of_template(template: str) -> ToolSyntax | None:
    """Returns the syntax of JSON calls that a chat template's source names, if it names one."""
    if TOOL_CALLS in template:
        return ToolSyntax.MISTRAL_ARGS if ARGS in template else ToolSyntax.MISTRAL_LIST
    # Some templates put XML, not JSON, between the same tags.
    if OPEN_TAG in template and not re.search("<function=|<arg_key>|<invoke ", template):
        return ToolSyntax.HERMES
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return ToolSyntax.LLAMA
    if "<|start_of_role|>" in template and BARRED_OPEN_TAG in template:
        return ToolSyntax.GRANITE
    if ToolSyntax.KIMI.opening in template:  # some fail in the sandbox when they write a call
        return ToolSyntax.KIMI
    return ToolSyntax.PHI if "<|/tool|>" in template else None


def syntax_of_vocabulary(added: Container[str]) -> ToolSyntax:
    """Picks a syntax for a model whose template knows no tools: one it has tokens for, if any."""
    if TOOL_CALLS in added:
        return ToolSyntax.MISTRAL_ARGS if ARGS in added else ToolSyntax.MISTRAL_LIST
    if OPEN_TAG in added:
        return ToolSyntax.HERMES
    if ToolSyntax.GEMMA.opening in added:
        return ToolSyntax.GEMMA
    if BARRED_OPEN_TAG in added:
        return ToolSyntax.PHI if BARRED_CLOSE_TAG in added else ToolSyntax.GRANITE
    return ToolSyntax.LLAMA if PYTHON_TAG in added else ToolSyntax.JSON


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _bare(value: object) -> str:
    return value if isinstance(value, str) else _json(value)
