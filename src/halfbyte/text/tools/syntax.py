"""How each model family spells a tool call."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from halfbyte.text.tools.definitions import ToolChoice

TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
BARRED_OPEN_TAG, BARRED_CLOSE_TAG = "<|tool_call|>", "<|/tool_call|>"
PYTHON_TAG = "<|python_tag|>"
TOOL_TAGS = (TOOL_CALLS, CALL_ID, ARGS, OPEN_TAG, CLOSE_TAG, "<tool_response>", "</tool_response>")


class Body(Enum):
    """What follows the marker that opens calls."""

    LIST = auto()  # [{"name": "f", "arguments": {...}}, ...]
    OBJECT = auto()  # {"name": "f", "arguments": {...}}, on a line of its own
    NAMED = auto()  # f[ARGS]{...}, perhaps with [CALL_ID]id before [ARGS]
    BARE = auto()  # such objects as the whole answer, which needs no marker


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

    def __init__(
        self, title: str, body: Body, opening: str = "", closing: str = "", variant: str = ""
    ) -> None:
        self.title, self.body, self.opening, self.closing = title, body, opening, closing
        self.openings = tuple(filter(None, (opening, variant)))

    @property
    def markers(self) -> tuple[str, ...]:
        """The text that opens a call, then any other that may be a token of its own."""
        others = (CALL_ID, ARGS) if self.is_mistral else (self.closing,)
        return (*self.openings, *filter(None, others))

    @property
    def is_bare(self) -> bool:
        return self.body is Body.BARE

    @property
    def is_mistral(self) -> bool:
        return self.opening == TOOL_CALLS

    @property
    def arguments_key(self) -> str:
        return "parameters" if self is ToolSyntax.LLAMA else "arguments"

    def spell(self, calls: Sequence[tuple[str, object]]) -> str:
        """Writes calls, each a name and its arguments, as the model would."""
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


@dataclass(frozen=True)
class ToolUse:
    """What the parser and the grammar must know about one request's tools."""

    syntax: ToolSyntax
    choice: ToolChoice
    tokens: Mapping[str, int]  # the ids of those of the syntax's markers that are tokens
    adds_space: bool = False  # whether the tokenizer puts a space before the text after a token


def syntax_of_template(template: str) -> ToolSyntax | None:
    """Returns the syntax in which a chat template writes calls, if it is one of ours."""
    if TOOL_CALLS in template:
        return ToolSyntax.MISTRAL_ARGS if ARGS in template else ToolSyntax.MISTRAL_LIST
    # Some templates put XML, not JSON, between the same tags.
    if OPEN_TAG in template and "<function=" not in template and "<arg_key>" not in template:
        return ToolSyntax.HERMES
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return ToolSyntax.LLAMA
    if "<|start_of_role|>" in template and BARRED_OPEN_TAG in template:
        return ToolSyntax.GRANITE
    return ToolSyntax.PHI if "<|/tool|>" in template else None


def syntax_of_vocabulary(added: Container[str]) -> ToolSyntax:
    """Picks a syntax for a model whose template knows no tools: one it has tokens for, if any."""
    if TOOL_CALLS in added:
        return ToolSyntax.MISTRAL_ARGS if ARGS in added else ToolSyntax.MISTRAL_LIST
    if OPEN_TAG in added:
        return ToolSyntax.HERMES
    if BARRED_OPEN_TAG in added:
        return ToolSyntax.PHI if BARRED_CLOSE_TAG in added else ToolSyntax.GRANITE
    return ToolSyntax.LLAMA if PYTHON_TAG in added else ToolSyntax.JSON


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
