"""The tools of a request, and which of them the model may or must call."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from halfbyte.errors import RequestError

_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema; empty if the tool takes none
    definition: Mapping[str, Any]  # as the caller wrote it


@dataclass(frozen=True)
class ToolChoice:
    offered: tuple[Tool, ...] = ()
    """What the model is shown: nothing under `tool_choice: "none"`."""
    forced: tuple[Tool, ...] = ()
    """The answer must call one of these, if there are any."""
    parallel: bool = True


def parse_tools(tools: object, choice: object, *, parallel: bool) -> ToolChoice:
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools must be a list.")
    offered = tuple(_parse_tool(tool, f"tools[{n}]") for n, tool in enumerate(tools or ()))
    by_name = {tool.name: tool for tool in offered}
    if twice := next((tool.name for tool in offered if by_name[tool.name] is not tool), None):
        raise RequestError(f"tools has two functions named {twice!r}. Give each its own name.")
    match choice:
        case "none":
            return ToolChoice()
        case None | "auto":
            return ToolChoice(offered, (), parallel)
        case "required" | "any":
            if not offered:
                raise RequestError(f"tool_choice is {choice!r}, but tools is empty.")
            return ToolChoice(offered, offered, parallel)
        case {"function": {"name": str(name)}}:
            if name not in by_name:
                raise RequestError(
                    f"tool_choice names {reprlib.repr(name)}, which is not in tools."
                )
            return ToolChoice(offered, (by_name[name],), parallel=False)
    raise RequestError(
        'tool_choice must be "auto", "none", "required" or '
        '{"type": "function", "function": {"name": ...}}.'
    )


def _parse_tool(tool: object, where: str) -> Tool:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise RequestError(f'{where} must look like {{"type": "function", "function": {{...}}}}.')
    function = tool.get("function")
    if not isinstance(function, Mapping):
        raise RequestError(f"{where}.function must be an object with a name.")
    name, parameters = function.get("name"), function.get("parameters")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RequestError(f"{where}.function.name must be 1 to 128 letters, digits or _ . : / -")
    if not isinstance(parameters, Mapping | None):
        raise RequestError(f"{where}.function.parameters must be a JSON schema object.")
    return Tool(name, parameters or {}, tool)
