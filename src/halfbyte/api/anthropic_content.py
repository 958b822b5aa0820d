"""Reads the content blocks and the tools of the Messages API as those of a chat."""

import json
from collections.abc import Iterator

from halfbyte.api.blocks import forced_hosted_tool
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

# Claude Code's first system block changes with each request, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


class BlockReader:
    """Fills a transcript.

    Attributes:
        hosted: The types of the tools that were left out, by their names.
    """

    def __init__(self, transcript: Transcript) -> None:
        self.hosted: dict[str, str] = {}
        self._transcript = transcript
        self._withdrawn = set[str]()

    def add_tools(self, tools: list[JsonObject]) -> None:
        # With a hosted search left out, nothing could ever load a deferred tool.
        can_defer = not any(str(tool.get("type")).startswith("tool_search") for tool in tools)
        for where, tool in objects("tools", tools):
            deferred = bool(optional(where, tool, "defer_loading", bool))
            self._add_tool(where, tool, deferred=deferred and can_defer)

    def add_system(self, system: object) -> None:
        parts = []
        for where, part in self._parts("system", system):
            if (text := part.get("text", "")).startswith(_BILLING_HEADER):
                where, part = text_part(where, text.partition("\n")[2].lstrip("\n"))
            if part.get("text") != "":
                parts.append((where, part))
        if parts:
            self._transcript.add("system", "system", parts)

    def add_message(self, where: str, role: str, content: object) -> None:
        parts: list[Part] = []
        thoughts, calls = [], []
        for at, block in objects(f"{where}.content", content):
            match role, block.get("type"):
                case "assistant", "thinking":
                    thoughts.append(required(at, block, "thinking", str))
                case "assistant", "redacted_thinking":  # only the model that wrote it can read it
                    pass
                case "assistant", "tool_use":
                    call_id, name = required(at, block, "id", str), required(at, block, "name", str)
                    calls.append(function_call(call_id, name, required(at, block, "input", dict)))
                case "user", "tool_result":  # results must come straight after their calls
                    call_id = required(at, block, "tool_use_id", str)
                    self._transcript.add(at, "tool", self._result(at, block), tool_call_id=call_id)
                case _:
                    parts += self._parts_of_block(at, block)
        if role == "assistant":
            self._transcript.add_answer(where, parts, "\n".join(thoughts), calls)
        elif parts:
            self._transcript.add(where, role, parts)
        elif role == "user" and not content:
            raise FieldError(f"{where}.content", "is required, and must hold a block.")

    def open_last_answer(self) -> bool:
        """Says whether the last message is an answer to go on with. An empty one is removed."""
        messages = self._transcript.messages
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or last["tool_calls"]:
            return False
        if last["reasoning"] or any(part.get("text") != "" for part in last["content"]):
            return True
        messages.pop()
        return False

    def tool_choice(self, kind: str, name: str | None) -> JsonObject | str:
        """Returns a chat's `tool_choice`, once all messages have been added."""
        names = [tool["function"]["name"] for tool in self._transcript.tools]
        if kind == "tool":
            if name is None:
                raise FieldError("tool_choice.name", "is required.")
            if name in self.hosted and name not in names:
                raise forced_hosted_tool(self.hosted[name])
            return {"type": "function", "function": {"name": name}}
        if kind == "any" and self.hosted and not names:
            raise forced_hosted_tool(min(self.hosted.values()))
        mode = "required" if kind == "any" else kind
        if kind == "none" or not self._withdrawn:
            return mode
        left = [{"name": each} for each in names if each not in self._withdrawn]
        return {"type": "allowed_tools", "mode": mode, "tools": left}

    def _add_tool(self, where: str, tool: JsonObject, *, deferred: bool) -> str | None:
        """Offers a tool and returns its name, unless it is a hosted one."""
        kind = optional(where, tool, "type", str) or "custom"
        if kind != "custom":
            self.hosted[optional(where, tool, "name", str) or kind] = kind
            return None
        description = optional(where, tool, "description", str)
        if examples := optional(where, tool, "input_examples", list):
            shown = json.dumps(examples, ensure_ascii=False)
            description = f"{description or ''}\nExamples of its input: {shown}".lstrip()
        self._transcript.add_tool(
            where,
            name := required(where, tool, "name", str),
            deferred=deferred,
            description=description,
            parameters=required(where, tool, "input_schema", dict),
            strict=optional(where, tool, "strict", bool) or None,
        )
        return name

    def _result(self, where: str, block: JsonObject) -> Iterator[Part]:
        if optional(where, block, "is_error", bool):
            yield text_part(where, "Error:")
        if (content := block.get("content")) is not None:
            yield from self._parts(f"{where}.content", content)

    def _parts(self, where: str, content: object) -> Iterator[Part]:
        for at, block in objects(where, content):
            yield from self._parts_of_block(at, block)

    def _parts_of_block(self, where: str, block: JsonObject) -> Iterator[Part]:
        match block.get("type"):
            case "text":
                yield text_part(where, required(where, block, "text", str))
            case "image":
                source = required(where, block, "source", dict)
                yield image_part(where, _image_url(f"{where}.source", source))
            case "document":
                yield from _labels(where, block, "title", "context")
                yield from self._document(f"{where}.source", required(where, block, "source", dict))
            case "search_result":
                yield from _labels(where, block, "title", "source")
                yield from self._parts(f"{where}.content", block.get("content"))
            case "tool_reference":
                yield from self._announce(where, required(where, block, "tool_name", str))
            case "tool_addition":
                at, tool = f"{where}.tool", required(where, block, "tool", dict)
                if definition := optional(at, tool, "definition", dict):
                    name = self._add_tool(f"{at}.definition", definition, deferred=True)
                    yield from self._announce(at, name) if name else ()
                else:
                    yield from self._announce(at, required(at, tool, "name", str))
            case "tool_removal":
                name = required(f"{where}.tool", required(where, block, "tool", dict), "name", str)
                self._withdrawn.add(name)
                yield text_part(where, f"You can no longer call the tool {name}.")
            case kind:
                refuse_type(where, kind, "here a block can be text, an image or a document of text")

    def _announce(self, where: str, name: str) -> Iterator[Part]:
        self._withdrawn.discard(name)
        if name not in self.hosted:
            yield self._transcript.announce_tool(where, name)

    def _document(self, where: str, source: JsonObject) -> Iterator[Part]:
        if source.get("type") == "text":
            yield text_part(where, required(where, source, "data", str))
        elif source.get("type") == "content":
            yield from self._parts(f"{where}.content", source.get("content"))
        else:
            refuse_type(where, source.get("type"), "a document such as a PDF must be sent as text")


def _labels(where: str, block: JsonObject, *names: str) -> Iterator[Part]:
    for name in names:
        if label := optional(where, block, name, str):
            yield text_part(where, f"{name.title()}: {label}")


def _image_url(where: str, source: JsonObject) -> str:
    if source.get("type") == "url":
        return required(where, source, "url", str)
    if source.get("type") != "base64":
        refuse_type(where, source.get("type"), "send the image as base64 or by its url")
    media_type = required(where, source, "media_type", str)
    return f"data:{media_type};base64,{required(where, source, 'data', str)}"
