"""Other ways to write a tool's definition, for templates that fail on it or hide part of it."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from halfbyte.json_schemas import resolve
from halfbyte.text.tokenizers.base import GUARD

Definition = Mapping[str, Any]  # of a tool, in OpenAI's shape

_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_OF_OBJECTS: tuple[tuple[str, object], ...] = (("properties", {}), ("required", []))
_MAY_BE_NULL = ("default", "const")
_MOST_GROWTH = 8  # references multiply, so a short schema could spell out to any length


def spelled_out(tool: Definition, hidden: Iterable[str]) -> Definition:
    """Does without `$ref` and an optional value's `anyOf`, if the tool uses a `hidden` keyword."""
    root = tool["function"].get("parameters")
    text = json.dumps(root)
    if not any(f'"{keyword}": ' in text for keyword in hidden):
        return tool
    room = _MOST_GROWTH * len(text)

    def visit(given: Any, within: tuple[str, ...]) -> Any:
        nonlocal room
        if isinstance(given, list):
            return [visit(item, within) for item in given]
        if not isinstance(given, dict):
            return given
        own, reference = dict(given), given.get("$ref")
        if isinstance(reference, str) and isinstance(target := resolve(reference, root), dict):
            del own["$ref"]
            if reference in within or room < 0:
                return {"type": target.get("type", "object")} | own
            room -= len(json.dumps(target))
            return visit(target | own, (*within, reference))
        return {key: visit(value, within) for key, value in own.items()}

    parameters = {key: value for key, value in root.items() if key not in ("$defs", "definitions")}
    function = {**tool["function"], "parameters": visit(parameters, ())}
    return filled_in({**tool, "function": function})


def filled_in(tool: Definition) -> Definition:
    """Returns a tool's definition with every field that templates take for granted."""
    function = _present(tool["function"])
    parameters = _plain_schema({"type": "object", **function.get("parameters", {})})
    function = {**function, "description": function.get("description", "")}
    return {"type": "function", **tool, "function": {**function, "parameters": parameters}}


def defaults_as_text(tool: Definition) -> Definition:
    """Writes a choice's default as text, to which gpt-oss's template joins its own."""

    def change(schema: dict[str, Any]) -> dict[str, Any]:
        if isinstance(schema.get("default", ""), str) or not schema.keys() & {"enum", "oneOf"}:
            return schema
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}

    return _with_each_schema(tool, change)


def keyword_names_guarded(tool: Definition) -> Definition:
    """Keeps a template from taking a parameter's name for a keyword. The ids do not change."""

    def guarded(name: object) -> object:
        return f"{name}{GUARD}" if name in _KEYWORDS else name

    def change(schema: dict[str, Any]) -> dict[str, Any]:
        if isinstance(properties := schema.get("properties"), Mapping):
            schema["properties"] = {guarded(name): value for name, value in properties.items()}
        if isinstance(required := schema.get("required"), list):
            schema["required"] = list(map(guarded, required))
        return schema

    return _with_each_schema(tool, change)


def _with_each_schema(
    tool: Definition, change: Callable[[dict[str, Any]], dict[str, Any]]
) -> Definition:
    """Changes a tool's parameters, and the schemas of their properties and items."""

    def visit(given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        schema = dict(given)
        if isinstance(properties := schema.get("properties"), Mapping):
            schema["properties"] = {name: visit(value) for name, value in properties.items()}
        if "items" in schema:
            schema["items"] = visit(schema["items"])
        return change(schema)

    function = tool["function"]
    if "parameters" not in function:
        return tool
    return {**tool, "function": {**function, "parameters": visit(function["parameters"])}}


def _plain_schema(given: Any) -> Any:
    """Returns a schema in which each value has a description and, if it can, a single type."""
    if not isinstance(given, Mapping):
        return given
    schema = _present(given)
    match schema.get("anyOf"):
        case [Mapping() as one, {"type": "null"}] | [{"type": "null"}, Mapping() as one]:
            del schema["anyOf"]
            schema = {**one, **schema, "nullable": True}
    match schema.get("type"):
        case [kind, "null"] | ["null", kind]:
            schema |= {"type": kind, "nullable": True}
        case [kind]:
            schema["type"] = kind
    if schema.get("type") == "object":
        schema = {**schema, **{key: empty for key, empty in _OF_OBJECTS if key not in schema}}
    if isinstance(properties := schema.get("properties"), Mapping):
        schema["properties"] = {
            name: {"description": ""} | _plain_schema(value)
            if isinstance(value, Mapping)
            else value
            for name, value in properties.items()
        }
    if "items" in schema:
        schema["items"] = _plain_schema(schema["items"])
    return schema


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None or key in _MAY_BE_NULL}
