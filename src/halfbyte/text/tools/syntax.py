"""How each model family spells a tool call."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from halfbyte.text.tools.definitions import ToolChoice

TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
TOOL_TAGS = (TOOL_CALLS, CALL_ID, ARGS, OPEN_TAG, CLOSE_TAG, "<tool_response>", "</tool_response>")


class ToolSyntax(Enum):
    MISTRAL_LIST = "Mistral (JSON list)"
    """[TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]"""
    MISTRAL_ARGS = "Mistral"
    """[TOOL_CALLS]f[ARGS]{...} for each call, perhaps with [CALL_ID]id before [ARGS]"""
    HERMES = "Hermes"
    """<tool_call>{"name": "f", "arguments": {...}}</tool_call> for each call"""
    LLAMA = "Llama 3"
    """{"name": "f", "parameters": {...}} as the whole answer, perhaps after <|python_tag|>"""
    JSON = "plain JSON"
    """{"name": "f", "arguments": {...}} as the whole answer: for models with no syntax"""

    @property
    def markers(self) -> tuple[str, ...]:
        """The text that opens a call, then any other that may be a token of its own."""
        match self:
            case ToolSyntax.MISTRAL_LIST | ToolSyntax.MISTRAL_ARGS:
                return TOOL_CALLS, CALL_ID, ARGS
            case ToolSyntax.HERMES:
                return OPEN_TAG, CLOSE_TAG
            case ToolSyntax.LLAMA:
                return (PYTHON_TAG,)
            case ToolSyntax.JSON:
                return ()

    @property
    def is_bare(self) -> bool:
        """Whether a call is plain JSON, which needs no marker before it."""
        return self in (ToolSyntax.LLAMA, ToolSyntax.JSON)

    @property
    def is_mistral(self) -> bool:
        return self in (ToolSyntax.MISTRAL_LIST, ToolSyntax.MISTRAL_ARGS)

    @property
    def arguments_key(self) -> str:
        return "parameters" if self is ToolSyntax.LLAMA else "arguments"

    def spell(self, calls: Sequence[tuple[str, object]]) -> str:
        """Writes calls, each a name and its arguments, as the model would."""
        objects = [_json({"name": name, self.arguments_key: values}) for name, values in calls]
        match self:
            case ToolSyntax.MISTRAL_LIST:
                return f"{TOOL_CALLS}[{', '.join(objects)}]"
            case ToolSyntax.MISTRAL_ARGS:
                return "".join(f"{TOOL_CALLS}{name}{ARGS}{_json(values)}" for name, values in calls)
            case ToolSyntax.HERMES:
                return "\n".join(f"{OPEN_TAG}\n{call}\n{CLOSE_TAG}" for call in objects)
            case ToolSyntax.LLAMA | ToolSyntax.JSON:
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
    return None


def syntax_of_vocabulary(added: Container[str]) -> ToolSyntax:
    """Picks a syntax for a model whose template knows no tools: one it has tokens for, if any."""
    if TOOL_CALLS in added:
        return ToolSyntax.MISTRAL_ARGS if ARGS in added else ToolSyntax.MISTRAL_LIST
    if OPEN_TAG in added:
        return ToolSyntax.HERMES
    return ToolSyntax.LLAMA if PYTHON_TAG in added else ToolSyntax.JSON


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
