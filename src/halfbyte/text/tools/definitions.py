"""The tools of a request, and which of them the model may or must call."""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from halfbyte.errors import RequestError

_NAME = re.compile(r"[\w.:/-]{1,128}")
_CHOICES = (
    'tool_choice must be "auto", "none", "required", of the type "allowed_tools", or '
    '{"type": "function", "function": {"name": ...}}.'
)


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema; empty if the tool takes none
    definition: Mapping[str, Any]  # as the caller wrote it
    strict: bool = False  # the arguments must fit the schema, even if the call is not forced
    grammar: str | None = None  # the Lark that its one argument, a text, must fit


@dataclass(frozen=True)
class ToolChoice:
    offered: tuple[Tool, ...] = ()
    """What the model is shown: nothing under `tool_choice: "none"`."""
    allowed: tuple[Tool, ...] = ()
    """Those that it may call, deferred ones included."""
    forced: bool = False
    """The answer must be a call."""
    parallel: bool = True


def parse_tools(
    tools: object,
    choice: object,
    *,
    parallel: bool,
    grammars: Mapping[str, str] | None = None,
    deferred: Collection[str] = (),
) -> ToolChoice:
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools must be a list.")
    offered = tuple(_parse_tool(tool, f"tools[{n}]") for n, tool in enumerate(tools or ()))
    if grammars:
        offered = tuple(
            replace(tool, strict=True, grammar=grammars[tool.name])
            if tool.name in grammars
            else tool
            for tool in offered
        )
    by_name = {tool.name: tool for tool in offered}
    if twice := next((tool.name for tool in offered if by_name[tool.name] is not tool), None):
        raise RequestError(f"tools has two functions named {twice!r}. Give each its own name.")

    def named(entry: object) -> Tool:
        match entry:
            case {"function": {"name": str(name)}} | {"name": str(name)} if name in by_name:
                return by_name[name]
            case {"function": {"name": name}} | {"name": name}:
                raise RequestError(
                    f"tool_choice names {reprlib.repr(name)}, which is not in tools."
                )
        raise RequestError(_CHOICES)

    match choice:
        case "none":
            return ToolChoice()
        case None | "auto":
            allowed, forced = offered, False
        case "required" | "any":
            allowed, forced = offered, True
        case {"type": "allowed_tools", "allowed_tools": limit} | (
            {"type": "allowed_tools"} as limit
        ):
            mode, entries = _parse_limit(limit)
            allowed = tuple({tool.name: tool for tool in map(named, entries)}.values())
            forced = mode == "required"
        case _:
            allowed, forced, parallel = (named(choice),), True, False
    if forced and not allowed:
        raise RequestError("tool_choice requires a call, but its list of tools is empty.")
    shown = tuple(tool for tool in offered if tool.name not in deferred)
    return ToolChoice(shown or offered, allowed, forced, parallel)


def _parse_limit(limit: object) -> tuple[str, list[object]]:
    match limit:
        case {"mode": "auto" | "required" as mode, "tools": list(entries)}:
            return mode, entries
    raise RequestError(
        'allowed_tools must look like {"mode": "auto" or "required", "tools": [...]}.'
    )


def _parse_tool(tool: object, where: str) -> Tool:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise RequestError(f'{where} must look like {{"type": "function", "function": {{...}}}}.')
    function = tool.get("function")
    if not isinstance(function, Mapping):
        raise RequestError(f"{where}.function must be an object with a name.")
    if "arguments" in function and function.get("parameters") is None:  # TGI's name for them
        function = {**function, "parameters": function["arguments"]}
        del function["arguments"]
        tool = {**tool, "function": function}
    name, parameters = function.get("name"), function.get("parameters")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RequestError(f"{where}.function.name must be 1 to 128 letters, digits or _ . : / -")
    if not isinstance(parameters, Mapping | None):
        raise RequestError(f"{where}.function.parameters must be a JSON schema object.")
    strict = function.get("strict", tool.get("strict"))
    if not isinstance(strict, bool | None):
        raise RequestError(f"{where}.function.strict must be true or false.")
    return Tool(name, parameters or {}, tool, bool(strict))
