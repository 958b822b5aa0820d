"""Lark grammars, for llguidance, of tool calls in the model's own syntax."""

import json
from collections.abc import Collection
from typing import Any

from halfbyte.errors import RequestError
from halfbyte.json_schemas import require_finite
from halfbyte.text.lark import ANY, Lark, either, literal, pattern
from halfbyte.text.tools.argument_grammar import SPACING, ArgumentGrammar
from halfbyte.text.tools.definitions import Tool, ToolChoice
from halfbyte.text.tools.input_grammar import INPUT, add_input
from halfbyte.text.tools.parser import ID_LENGTH
from halfbyte.text.tools.schemas import Alternatives
from halfbyte.text.tools.syntax import (
    ARGS,
    CALL_ID,
    FENCE,
    FIELD,
    PYTHON_TAG,
    Body,
    Layout,
    ToolSyntax,
    ToolUse,
)

# A call that the model chose to make keeps its own spacing, within bounds.
_GAP = r"(?:[ \t]{0,2}|\n[ \t]{0,40})"
_OWN_SPACING = {"whitespace_pattern": r"[ \t]{1,2}|\n[ \t]{0,40}"}
_COMPOSING = ("$ref", "allOf", "anyOf", "oneOf", "minProperties")


def calls_grammar(use: ToolUse) -> str:
    """Returns the grammar of an answer that is nothing but calls."""
    lark, body = Lark(use.tokens), use.syntax.body
    calls, opening = _calls(lark, use), either(map(lark.text, use.syntax.openings))
    if use.syntax.is_bare:
        tag = f"{opening}? " if PYTHON_TAG in use.tokens and not use.choice.forced else ""
        return lark.source(tag + calls)
    if isinstance(body, Layout):
        repeats, separator = not body.grouped, lark.spaced(body.separator)
    else:
        repeats, separator = body is not Body.LIST, _space(use, "\n") * (body is Body.OBJECT)
    more = f"({separator} {opening} {calls})*" if repeats and use.choice.parallel else ""
    return lark.source(f"{opening} {calls} {more}")


def text_or_calls_grammar(use: ToolUse, stops: Collection[int]) -> str:
    """Returns the grammar of any answer in which the calls, if there are any, are valid.

    Text holds no special token, but may end with one of `stops`.
    """
    lark = Lark(use.tokens)
    calls = _calls(lark, use)
    stop = " | ".join(f"<[{token}]>" for token in stops if token not in use.tokens.values())
    end = f"({stop})?" if stop else ""
    if use.syntax.is_bare:
        names = "|".join(pattern(tool.name) for tool in use.choice.allowed)
        like_a_call = rf'\s*({FENCE}\w*\s*)?\{{{ANY}"name"\s*:\s*"({names})"{ANY}'
        tag = f"{lark.text(PYTHON_TAG)}? " if PYTHON_TAG in use.tokens else ""
        text = lark.define("TEXT", f"/{ANY}/ & ~/{like_a_call}/")
        return lark.source(f"{tag}({calls} | {text}) {end}")
    text = lark.define("TEXT", "/(?s:.+)/")
    lead = either(_lead(lark, use, opening) for opening in use.syntax.openings)
    start = f"({lead} {calls})* {text}?" if use.choice.parallel else f"({lead} {calls} | {text}?)"
    return lark.source(f"{start} {end}")


def json_arguments(lark: Lark, choice: ToolChoice, tool: Tool) -> str:
    """Returns the rule for a tool's arguments as a JSON object."""
    if tool.grammar is not None:
        text = add_input(lark, tool.name, tool.grammar, in_json=True).name
        gap, space = ("", " ") if choice.forced else (_GAP, " ?")
        return lark.rule(rf'/\{{{gap}"{INPUT}":{space}"/ {text} /"{gap}\}}/')
    spacing = SPACING if choice.forced else _OWN_SPACING
    return lark.rule(f"%json {json.dumps(_schema(choice, tool) | {'x-guidance': spacing})}")


def _lead(lark: Lark, use: ToolUse, opening: str) -> str:
    """Returns the expression for any text and the marker that opens calls after it."""
    if opening.startswith(tuple(use.tokens)):
        return f"TEXT? {lark.text(opening)}"
    if any(token in opening for token in use.tokens):
        return lark.until(opening)
    name = lark.new_name()
    lark.define(f"{name}[lazy]", f"/{ANY}/ {literal(opening)}")
    return name


def _calls(lark: Lark, use: ToolUse) -> str:
    """Returns the rule for what follows one opening marker."""
    newline, parallel = _space(use, "\n"), use.choice.parallel
    call = lark.rule(either(_call(lark, use, tool) for tool in use.choice.allowed))
    match use.syntax.body:
        case Body.LIST:
            more = f'("," {_space(use, " ")} {call})*' if parallel else ""
            calls = f'{_space(use, " " * use.adds_space)} "[" {call} {more} "]"'
        case Body.OBJECT:
            calls = f"{newline} {call} {newline}" if use.syntax.closing else call
        case Body.BARE if parallel and not use.choice.forced:
            calls = f"{call} (/;?[ \\n]/ {call})*"
        case Layout(grouped=True, separator=separator) if parallel:
            calls = f"{call} ({lark.spaced(separator)} {call})*"
        case _:
            calls = call
    return lark.rule(f"{calls} {lark.text(use.syntax.closing)}")


def _call(lark: Lark, use: ToolUse, tool: Tool) -> str:
    if isinstance(use.syntax.body, Layout):
        return _laid_out_call(lark, use, use.syntax.body, tool)
    arguments = json_arguments(lark, use.choice, tool)
    if use.syntax.body is Body.NAMED:
        call_id = f"({lark.text(CALL_ID)} /[a-zA-Z0-9]{{{ID_LENGTH}}}/)?"
        call_id = call_id if CALL_ID in use.tokens else ""
        return f"{literal(tool.name)} {call_id} {lark.text(ARGS)} {arguments}"
    if use.choice.forced:
        opening = f'{{"name": {literal(tool.name)}, "{use.syntax.arguments_key}": '
        return f'{literal(opening)} {arguments} "}}"'
    kind, name = rf'("type": ?"function",{_GAP})?', pattern(tool.name)
    opening = rf' ?\{{{_GAP}{kind}"name": ?"{name}",{_GAP}"(arguments|parameters)": ?'
    closing = rf"{_GAP}\}}"
    if use.syntax is ToolSyntax.JSON:
        opening, closing = rf"({FENCE}(json)?\n)?{opening}", rf"{closing}(\n{FENCE})?"
    return f"/{opening}/ {arguments} /{closing}/"


def _laid_out_call(lark: Lark, use: ToolUse, layout: Layout, tool: Tool) -> str:
    if layout.argument or layout.quote:
        schemas = Alternatives(tool.name, _schema(use.choice, tool))
        source = tool.grammar
        text = None if source is None else add_input(lark, tool.name, source, in_json=False)
        arguments = ArgumentGrammar(lark, layout, use.syntax.closing, schemas, text).expression()
    else:
        arguments = json_arguments(lark, use.choice, tool)
    fields = {"$name": literal(tool.name), "$id": "/[0-9]{1,4}/", "$arguments": arguments}
    return " ".join(fields.get(part) or lark.spaced(part) for part in FIELD.split(layout.call))


def _space(use: ToolUse, usual: str) -> str:
    """Returns white space between the parts of calls: in a forced one, only the usual."""
    if use.choice.forced:
        return literal(usual) if usual else ""
    return r"/[ \n]{1,2}/?"


def _schema(choice: ToolChoice, tool: Tool) -> dict[str, Any]:
    if not (choice.forced or tool.strict):
        return {"type": "object"}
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
    return dict(json.loads(json.dumps(schema), object_hook=_without_idle_keywords))


def _without_idle_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    """Zod says of every record that its keys are strings, with a keyword that llguidance lacks."""
    if schema.get("type") == "object" and schema.get("propertyNames") == {"type": "string"}:
        del schema["propertyNames"]
    return schema
