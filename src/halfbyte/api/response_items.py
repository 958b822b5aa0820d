"""Reads the items and the tools of the Responses API as those of a chat."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from halfbyte.api.blocks import forced_hosted_tool, note_left_out
from halfbyte.api.bodies import JsonObject
from halfbyte.api.transcript import (
    Part,
    Transcript,
    function_call,
    image_part,
    objects,
    optional,
    refuse_type,
    required,
    text_part,
)
from halfbyte.errors import FieldError
from halfbyte.text.tools.input_grammar import INPUT, regex_as_lark

_ROLES = ("user", "assistant", "system", "developer")
_OF_ANY_ITEM = ("type", "id", "call_id", "status")


class OfferedTool(NamedTuple):
    """What the client calls a tool, which the model knows as a function with a plain name."""

    type: str  # "function", "custom" or "tool_search"
    name: str
    namespace: str | None


class ItemReader:
    """Fills a transcript.

    Attributes:
        offered: The tools, by the names of their functions.
        grammars: The Lark that the input of a custom tool must fit, by the same names.
    """

    def __init__(self, transcript: Transcript) -> None:
        self.offered: dict[str, OfferedTool] = {}
        self.grammars: dict[str, str] = {}
        self._transcript = transcript
        self._functions: dict[str, str] = {}  # by the tools' own names
        self._hosted: list[str] = []

    def add_item(self, where: str, item: JsonObject) -> None:
        transcript = self._transcript
        match kind := optional(where, item, "type", str) or "message":
            case "message":
                self._add_message(where, item)
            case "agent_message":  # from another of Codex's agents
                author = text_part(where, f"From {required(where, item, 'author', str)}:")
                transcript.add(where, "user", [author, *_parts(where, item, "content")])
            case "reasoning":
                if thought := _thought(where, item):
                    transcript.add_answer(where, thought=thought)
            case "function_call":
                self._add_call(where, item, required(where, item, "arguments", str))
            case "custom_tool_call":
                self._add_call(where, item, {INPUT: required(where, item, "input", str)})
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(where, item, _parts(where, item, "output"))
            case "additional_tools" if self.offered:
                if parts := self._add_later_tools(where, item):
                    transcript.add(where, "system", parts)
            case "additional_tools":
                self.add_tools(f"{where}.tools", item.get("tools"))
            case "tool_search_output":
                parts = self._add_later_tools(where, item) or [text_part(where, "No tool fits.")]
                self._add_result(where, item, parts)
            case _ if kind.endswith("_call"):
                self._add_other_call(where, item, kind.removesuffix("_call"))
            case _ if kind.endswith("_call_output"):
                self._add_result(where, item, _as_text(where, _details(item)))
            case _:
                refuse_type(where, kind, "send messages, reasoning, calls and their outputs")

    def add_tools(
        self, where: str, tools: object, namespace: str | None = None, *, deferred: bool = False
    ) -> list[str]:
        """Offers tools, and returns the names of their functions."""
        names = []
        for at, tool in objects(where, tools):
            kind = required(at, tool, "type", str)
            if kind == "namespace" and namespace is None:
                first, group = len(self._transcript.tools), required(at, tool, "name", str)
                names += self.add_tools(f"{at}.tools", tool.get("tools"), group, deferred=deferred)
                self._introduce(first, optional(at, tool, "description", str))
            elif kind in ("function", "custom") or _is_clients_search(tool):
                own_name = kind if kind == "tool_search" else required(at, tool, "name", str)
                names.append(name := _function_name(own_name, namespace))
                self.offered[name] = OfferedTool(kind, own_name, namespace)
                self._functions.setdefault(own_name, name)
                self.grammars.pop(name, None)
                self._add_tool(at, tool, name, deferred)
            else:
                self._hosted.append(kind)
        return names

    def tool_choice(self, choice: JsonObject | str) -> JsonObject | str:
        """Returns a chat's `tool_choice`, once all tools have been added."""
        if isinstance(choice, str):
            if choice == "required" and self._hosted and not self.offered:
                raise forced_hosted_tool(self._hosted[0])
        elif choice.get("type") == "allowed_tools":
            entries = list(objects("tool_choice.tools", choice.get("tools")))
            own = [self._chosen(at, entry) for at, entry in entries if _is_own(entry)]
            if entries and not own and choice.get("mode") == "required":
                self._chosen(*entries[0])
            choice = choice | {"tools": own}
        else:
            choice = self._chosen("tool_choice", choice)
        note_left_out(self._hosted)
        return choice

    def _add_later_tools(self, where: str, item: JsonObject) -> list[Part]:
        names = self.add_tools(f"{where}.tools", item.get("tools"), deferred=True)
        return [self._transcript.announce_tool(where, name) for name in names]

    def _chosen(self, where: str, entry: JsonObject) -> JsonObject:
        if not _is_own(entry):
            raise forced_hosted_tool(required(where, entry, "type", str))
        own_name = required(where, entry, "name", str)
        name = _function_name(own_name, optional(where, entry, "namespace", str))
        if name not in self.offered:
            name = self._functions.get(own_name, name)
        return {"type": "function", "function": {"name": name}}

    def _add_message(self, where: str, item: JsonObject) -> None:
        if (role := required(where, item, "role", str)) not in _ROLES:
            raise FieldError(f"{where}.role", f"should be one of {', '.join(_ROLES)}.")
        if role == "assistant":
            self._transcript.add_answer(where, _parts(where, item, "content"))
        else:
            self._transcript.add(where, role, _parts(where, item, "content"))

    def _add_call(self, where: str, item: JsonObject, arguments: object) -> None:
        namespace = optional(where, item, "namespace", str)
        name = _function_name(required(where, item, "name", str), namespace)
        call = function_call(required(where, item, "call_id", str), name, arguments)
        self._transcript.add_answer(where, calls=[call])

    def _add_other_call(self, where: str, item: JsonObject, name: str) -> None:
        """Shows an earlier call of a built-in tool. One that its vendor ran has no output item."""
        call_id = optional(where, item, "call_id", str)
        arguments = item.get("arguments") if name == "tool_search" else _details(item)
        self._transcript.add_answer(where, calls=[function_call(call_id, name, arguments)])
        if call_id is None:
            self._add_result(where, item, _as_text(where, {"status": item.get("status")}))

    def _add_result(self, where: str, item: JsonObject, parts: Iterable[Part]) -> None:
        call_id = optional(where, item, "call_id", str)
        self._transcript.add(where, "tool", parts, tool_call_id=call_id)

    def _add_tool(self, where: str, tool: JsonObject, name: str, deferred: bool) -> None:
        parameters = optional(where, tool, "parameters", dict)
        if tool["type"] == "custom":
            text = {"type": "string", "description": self._input_rule(where, tool, name)}
            parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        self._transcript.add_tool(
            where,
            name,
            deferred=deferred,
            description=optional(where, tool, "description", str),
            parameters=parameters,
            strict=optional(where, tool, "strict", bool) or None,
        )

    def _input_rule(self, where: str, tool: JsonObject, name: str) -> str:
        """Notes a custom tool's grammar, if it has one, and returns what the model is told."""
        format_ = optional(where, tool, "format", dict) or {"type": "text"}
        where += ".format"
        if format_.get("type") == "text":
            return "The tool's whole input, as free text."
        if format_.get("type") != "grammar":
            refuse_type(where, format_.get("type"), "use text or grammar")
        definition = required(where, format_, "definition", str)
        if (syntax := format_.get("syntax")) not in ("lark", "regex"):
            raise FieldError(f"{where}.syntax", "should be 'lark' or 'regex'.")
        self.grammars[name] = definition if syntax == "lark" else regex_as_lark(definition)
        return f"The tool's whole input, as text that fits this {syntax} grammar:\n{definition}"

    def _introduce(self, first: int, description: str | None) -> None:
        """Puts a namespace's description before that of its first tool."""
        for tool in self._transcript.tools[first : first + 1] if description else ():
            function = tool["function"]
            function["description"] = f"{description}\n\n{function.get('description', '')}".strip()


def _function_name(name: str, namespace: str | None) -> str:
    return name if namespace in (None, "", "functions") else f"{namespace.rstrip('_')}__{name}"


def _is_own(entry: JsonObject) -> bool:
    return entry.get("type") in ("function", "custom")


def _is_clients_search(tool: JsonObject) -> bool:
    return tool["type"] == "tool_search" and tool.get("execution") == "client"


def _details(item: JsonObject) -> JsonObject:
    return {name: value for name, value in item.items() if name not in _OF_ANY_ITEM}


def _as_text(where: str, result: JsonObject) -> list[Part]:
    return [text_part(where, json.dumps(result, ensure_ascii=False))]


def _thought(where: str, item: JsonObject) -> str:
    """Returns the text of a thought, or else its summary. Only its vendor can read the rest."""
    name = "content" if item.get("content") else "summary"
    parts = objects(f"{where}.{name}", item.get(name) or [])
    return "\n".join(required(at, part, "text", str) for at, part in parts)


def _parts(where: str, item: JsonObject, name: str) -> Iterator[Part]:
    for at, part in objects(f"{where}.{name}", item.get(name)):
        match part.get("type"):
            case "input_text" | "output_text" | "text":
                yield text_part(at, required(at, part, "text", str))
            case "refusal":
                yield text_part(at, required(at, part, "refusal", str))
            case "input_image" if part.get("file_id"):
                raise FieldError(f"{at}.file_id", "names no file here; send an image_url instead.")
            case "input_image":
                yield image_part(at, required(at, part, "image_url", str))
            case kind:
                refuse_type(at, kind, "send input_text or input_image")
