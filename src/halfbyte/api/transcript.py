"""Collects another protocol's conversation in the shapes of a chat, and remembers its origins."""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from halfbyte.api.bodies import JsonObject
from halfbyte.errors import FieldError, RequestError

T = TypeVar("T")
Part = tuple[str, JsonObject]
"""A part of a chat's message, after the place in the request from which it came."""

_KINDS = {str: "a string", list: "a list", dict: "a JSON object", bool: "true or false"}
_PLACE = re.compile(r"\b((?:messages|tools)\[\d+\])(\.content\[\d+\]|\.function)?")


class Transcript:
    """Messages and tools for `ConversationBody`. `where` is always a place in the request."""

    def __init__(self) -> None:
        self.messages: list[JsonObject] = []
        self.tools: list[JsonObject] = []
        self.deferred = set[str]()  # the names of the tools that only a message describes
        self._announced: dict[str, JsonObject] = {}
        self._places: dict[str, int] = {}  # of the tools, by name
        self._origins: dict[str, str] = {}

    def add(self, where: str, role: str, parts: Iterable[Part] = (), **fields: object) -> None:
        place = f"messages[{len(self.messages)}]"
        self._origins[place] = where
        content: list[JsonObject] = []
        for origin, part in parts:
            if part["type"] != "text":
                self._origins[f"{place}.content[{len(content)}]"] = origin
            content.append(part)
        self.messages.append({"role": role, "content": content or "", **fields})

    def add_answer(
        self,
        where: str,
        parts: Iterable[Part] = (),
        thought: str = "",
        calls: Iterable[JsonObject] = (),
    ) -> None:
        """Adds to the assistant's turn. Only words after a finished answer begin another."""
        parts, last = list(parts), self.messages[-1] if self.messages else {}
        is_finished = last.get("content") and not last.get("tool_calls")
        if last.get("role") != "assistant" or (is_finished and (parts or thought)):
            self.add(where, "assistant", tool_calls=[], reasoning=[])
        turn = self.messages[-1]
        if parts:
            turn["content"] = turn["content"] or []
            turn["content"] += [part for _, part in parts]
        turn["reasoning"] += [thought] if thought else ()
        turn["tool_calls"] += calls

    def chat_messages(self) -> list[JsonObject]:
        """Returns the messages, with each turn's thoughts joined."""
        return [
            each | {"reasoning": "\n".join(each["reasoning"]) or None}
            if "reasoning" in each
            else each
            for each in self.messages
        ]

    def add_tool(self, where: str, name: str, *, deferred: bool = False, **fields: object) -> None:
        """Offers a function. A `deferred` one may replace an earlier one of its name."""
        given = {key: value for key, value in fields.items() if value is not None}
        tool = {"type": "function", "function": {"name": name, **given}}
        if deferred and name in self._places:
            self.tools[self._places[name]] = tool
        else:
            self._places[name] = len(self.tools)
            self.tools.append(tool)
            self.deferred.update([name] * deferred)
        self._origins[f"tools[{self._places[name]}]"] = where

    def announce_tool(self, where: str, name: str) -> Part:
        """Returns the text that describes a tool in the middle of a conversation."""
        if name not in self._places:
            return text_part(where, f"The tool {name} was found, but is no longer offered.")
        function = self.tools[self._places[name]]["function"]
        # Once in full: a thousand short references must not become a thousand long schemas.
        known = self._announced.get(name) is function
        self._announced[name] = function
        shown = name if known else json.dumps(function, ensure_ascii=False)
        return text_part(where, f"You can now call this tool: {shown}")

    @contextmanager
    def naming_origins(self) -> Iterator[None]:
        """Makes a refusal of a chat's message or tool name the place that the client knows."""
        try:
            yield
        except RequestError as error:
            if not isinstance(error, FieldError):
                error.args = (_PLACE.sub(self._origin, str(error)),)
            raise

    def _origin(self, place: re.Match[str]) -> str:
        return self._origins.get(place[0]) or self._origins.get(place[1], place[0])


def text_part(where: str, text: str) -> Part:
    return where, {"type": "text", "text": text}


def image_part(where: str, url: str) -> Part:
    return where, {"type": "image_url", "image_url": {"url": url}}


def function_call(call_id: str | None, name: str, arguments: object) -> JsonObject:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def optional(where: str, fields: Mapping[str, Any], name: str, kind: type[T]) -> T | None:
    """Returns a field of the object at `where`, if it is there. It must be of this kind."""
    value = fields.get(name)
    if value is None or isinstance(value, kind):
        return value
    raise FieldError(f"{where}.{name}", f"should be {_KINDS[kind]}.")


def required(where: str, fields: Mapping[str, Any], name: str, kind: type[T]) -> T:
    if (value := optional(where, fields, name, kind)) is None:
        raise FieldError(f"{where}.{name}", "is required.")
    return value


def objects(where: str, value: object) -> Iterator[tuple[str, JsonObject]]:
    """Yields the objects of a list, each after its place. A string stands for one of text."""
    if isinstance(value, str):
        yield where, {"type": "text", "text": value}
        return
    if not isinstance(value, list):
        raise FieldError(where, "is required." if value is None else "should be a list.")
    for index, item in enumerate(value):
        if not isinstance(item, dict):
            raise FieldError(f"{where}[{index}]", "should be a JSON object.")
        yield f"{where}[{index}]", item


def refuse_type(where: str, kind: object, remedy: str) -> NoReturn:
    raise FieldError(where, f"has the unsupported type {reprlib.repr(kind)}; {remedy}.")
