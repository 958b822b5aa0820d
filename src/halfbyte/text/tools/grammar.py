"""Lark grammars, for llguidance, of tool calls in the model's own syntax."""

import json
import re
from collections.abc import Collection
from typing import Any

from halfbyte.errors import RequestError
from halfbyte.json_schemas import require_finite
from halfbyte.text.tools.definitions import Tool
from halfbyte.text.tools.parser import ID_LENGTH
from halfbyte.text.tools.syntax import ARGS, CALL_ID, PYTHON_TAG, Body, ToolUse

# The spacing of `json.dumps`, which models are trained on. Free white space lets a weak one stall.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A call that the model chose to make keeps its own spacing, within bounds.
_GAP = r"(?:[ \t]{0,2}|\n[ \t]{0,40})"
_OWN_SPACING = {"whitespace_pattern": r"[ \t]{1,2}|\n[ \t]{0,40}"}
_COMPOSING = ("$ref", "allOf", "anyOf", "oneOf", "minProperties")
_ANY = "(?s:.*)"


def calls_grammar(use: ToolUse) -> str:
    """Returns the grammar of an answer that is nothing but calls."""
    opening = f"({' | '.join(_marker(use, text) for text in use.syntax.openings)})"
    if use.syntax.is_bare:
        tag = f"{opening}? " if PYTHON_TAG in use.tokens and not use.choice.forced else ""
        return _with_calls(use, f"start: {tag}calls")
    more = ""
    if use.choice.parallel and use.syntax.body is not Body.LIST:
        separator = _space(use, "\n") if use.syntax.body is Body.OBJECT else ""
        more = f"({separator} {opening} calls)*"
    return _with_calls(use, f"start: {opening} calls {more}")


def text_or_calls_grammar(use: ToolUse, stops: Collection[int]) -> str:
    """Returns the grammar of any answer in which the calls, if there are any, are valid.

    Text holds no special token, but may end with one of `stops`.
    """
    stop = " | ".join(f"<[{token}]>" for token in stops if token not in use.tokens.values())
    end = f"({stop})?" if stop else ""
    if use.syntax.is_bare:
        names = "|".join(_pattern(tool.name) for tool in use.choice.allowed)
        like_a_call = rf'\s*\{{{_ANY}"name"\s*:\s*"({names})"{_ANY}'
        tag = f"{_marker(use, PYTHON_TAG)}? " if PYTHON_TAG in use.tokens else ""
        text = f"TEXT: /{_ANY}/ & ~/{like_a_call}/"
        return _with_calls(use, f"start: {tag}(calls | TEXT) {end}", text)
    leads = {
        f"lead_{n}": f": TEXT? {_marker(use, opening)}"
        if opening in use.tokens
        else f"[lazy]: /{_ANY}/ {_literal(opening)}"
        for n, opening in enumerate(use.syntax.openings)
    }
    rules = [f"lead: {' | '.join(leads)}", *(name + rule for name, rule in leads.items())]
    start = "(lead calls)* TEXT?" if use.choice.parallel else "(lead calls | TEXT?)"
    return _with_calls(use, f"start: {start} {end}", *rules, "TEXT: /(?s:.+)/")


def _with_calls(use: ToolUse, *rules: str) -> str:
    """Adds the rule `calls`, which is what follows one opening marker."""
    newline, parallel = _space(use, "\n"), use.choice.parallel
    match use.syntax.body:
        case Body.LIST:
            more = f'("," {_space(use, " ")} call)*' if parallel else ""
            calls = f'{_space(use, " " * use.adds_space)} "[" call {more} "]"'
        case Body.OBJECT:
            calls = f"{newline} call {newline}"
        case Body.NAMED:
            calls = "call"
        case Body.BARE:
            calls = "call (/;?[ \\n]/ call)*" if parallel and not use.choice.forced else "call"
    calls += f" {_marker(use, use.syntax.closing)}"
    tools = list(enumerate(use.choice.allowed))
    call = " | ".join(_call(use, tool, f"arguments_{n}") for n, tool in tools)
    schemas = (f"arguments_{n}: %json {json.dumps(_arguments(use, tool))}" for n, tool in tools)
    return "\n".join([*rules, f"calls: {calls}", f"call: {call}", *schemas])


def _call(use: ToolUse, tool: Tool, arguments: str) -> str:
    if use.syntax.body is Body.NAMED:
        call_id = f"({_marker(use, CALL_ID)} /[a-zA-Z0-9]{{{ID_LENGTH}}}/)?"
        call_id = call_id if CALL_ID in use.tokens else ""
        return f"{_literal(tool.name)} {call_id} {_marker(use, ARGS)} {arguments}"
    if use.choice.forced:
        opening = f'{{"name": {_literal(tool.name)}, "{use.syntax.arguments_key}": '
        return f'{_literal(opening)} {arguments} "}}"'
    kind, name = rf'("type": ?"function",{_GAP})?', _pattern(tool.name)
    opening = rf' ?\{{{_GAP}{kind}"name": ?"{name}",{_GAP}"(arguments|parameters)": ?'
    return rf"/{opening}/ {arguments} /{_GAP}\}}/"


def _marker(use: ToolUse, text: str) -> str:
    return f"<[{use.tokens[text]}]>" if text in use.tokens else text and _literal(text)


def _space(use: ToolUse, usual: str) -> str:
    """Returns white space between the parts of calls: in a forced one, only the usual."""
    if use.choice.forced:
        return _literal(usual) if usual else ""
    return r"/[ \n]{1,2}/?"


def _arguments(use: ToolUse, tool: Tool) -> dict[str, Any]:
    if use.choice.forced:
        return _schema(tool) | {"x-guidance": _SPACING}
    schema = _schema(tool) if tool.strict else {"type": "object"}
    return schema | {"x-guidance": _OWN_SPACING}


def _schema(tool: Tool) -> dict[str, Any]:
    schema = {"type": "object", **tool.parameters}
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


def _pattern(text: str) -> str:
    return re.escape(text).replace("/", r"\/")
