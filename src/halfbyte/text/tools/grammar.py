"""The Lark grammar, for llguidance, that makes an answer a tool call in the model's own syntax."""

import json
from typing import Any

from halfbyte.errors import RequestError
from halfbyte.json_schemas import require_finite
from halfbyte.text.tokenizers.base import Tokenizer
from halfbyte.text.tools.definitions import Tool, ToolChoice
from halfbyte.text.tools.parser import ID_LENGTH
from halfbyte.text.tools.syntax import ARGS, CALL_ID, CLOSE_TAG, OPEN_TAG, TOOL_CALLS, ToolSyntax

# The spacing of `json.dumps`, which models are trained on. Free white space lets a weak one stall.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMPOSING = ("$ref", "allOf", "anyOf", "oneOf", "minProperties")


def forcing_grammar(syntax: ToolSyntax, tool_choice: ToolChoice, tokenizer: Tokenizer) -> str:
    def marker(text: str) -> str:
        token = tokenizer.added.get(text)
        return f"<[{token}]>" if token in tokenizer.special_ids else _literal(text)

    def call(tool: Tool, arguments: str) -> str:
        if syntax is ToolSyntax.MISTRAL_ARGS:
            call_id = f"({marker(CALL_ID)} /[a-zA-Z0-9]{{{ID_LENGTH}}}/)?"
            call_id = call_id if CALL_ID in tokenizer.added else ""
            return f"{_literal(tool.name)} {call_id} {marker(ARGS)} {arguments}"
        opening = f'{{"name": {_literal(tool.name)}, "{syntax.arguments_key}": '
        return f'{_literal(opening)} {arguments} "}}"'

    def several(item: str, separator: str = "") -> str:
        return f"{item} ({separator} {item})*" if tool_choice.parallel else item

    match syntax:
        case ToolSyntax.MISTRAL_LIST:
            opening = _literal(" [" if tokenizer.adds_space else "[")
            start = f'{marker(TOOL_CALLS)} {opening} {several("call", _literal(", "))} "]"'
        case ToolSyntax.MISTRAL_ARGS:
            start = several(f"{marker(TOOL_CALLS)} call")
        case ToolSyntax.HERMES:
            newline = _literal("\n")
            tagged = f"{marker(OPEN_TAG)} {newline} call {newline} {marker(CLOSE_TAG)}"
            start = several(tagged, newline)
        case ToolSyntax.LLAMA | ToolSyntax.JSON:
            start = "call"
    tools = list(enumerate(tool_choice.forced))
    calls = " | ".join(call(tool, f"arguments_{n}") for n, tool in tools)
    schemas = (f"arguments_{n}: %json {json.dumps(_schema(tool))}" for n, tool in tools)
    return "\n".join([f"start: {start}", f"call: {calls}", *schemas])


def _schema(tool: Tool) -> dict[str, Any]:
    schema = {"type": "object", **tool.parameters, "x-guidance": _SPACING}
    if schema["type"] != "object":
        raise RequestError(f'The parameters of the tool {tool.name!r} must have the type "object".')
    # JSON Schema allows keys that it doesn't list, but a function has no use for invented ones.
    properties, required = schema.get("properties"), schema.get("required", [])
    lists_all = (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )
    if not tool.parameters or (lists_all and schema.keys().isdisjoint(_COMPOSING)):
        schema.setdefault("additionalProperties", False)
    require_finite(schema, f"The schema of the tool {tool.name!r}")
    return schema


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
