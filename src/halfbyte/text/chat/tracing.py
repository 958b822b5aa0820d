"""Finds out which parts of a conversation a template leaves out.

Looking for the text itself would not do, since templates trim and escape it, and a short text is
found anywhere. So a copy is rendered in which each part ends with a number of its own.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from halfbyte.text.chat.messages import FunctionCall, Message, join_texts
from halfbyte.text.chat.tool_rewrites import Definition
from halfbyte.text.reasoning import Markers, Start, start_after

_PREFIX = "90417356"  # digits, which no filter changes
_TAG = re.compile(rf"{_PREFIX}\d{{8}}")


class Trace:
    """A tagged copy of a conversation.

    A message that is left open gets no tag, nor does an answer that never got past its thought.
    """

    def __init__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Definition],
        documents: object,
        markers: Markers | None,
        *,
        continues: bool,
    ) -> None:
        self._markers = markers
        self._places: dict[str, str] = {}
        closed = len(messages) - continues
        self.messages = [*map(self._message, messages[:closed]), *messages[closed:]]
        self.tools = [self._tool(tool, f"tools[{n}]") for n, tool in enumerate(tools)]
        self.documents = documents
        if isinstance(documents, list):
            self.documents = [self._document(d, f"documents[{n}]") for n, d in enumerate(documents)]

    def missing(self, rendered: str) -> str | None:
        """Names the first part that the rendered copy lacks."""
        shown = set(_TAG.findall(rendered))
        return next((place for tag, place in self._places.items() if tag not in shown), None)

    @staticmethod
    def last_turn(rendered: str) -> str:
        """Returns the end of the rendered copy, where the model's own turn begins."""
        return rendered.rpartition(_PREFIX)[2]

    def _tag(self, place: str) -> str:
        tag = f"{_PREFIX}{len(self._places):08}"
        self._places[tag] = place
        return tag

    def _message(self, message: Message) -> Message:
        place, parts = f"messages[{message.index}] ({message.role})", message.parts
        is_thought = (
            message.role == "assistant"
            and self._markers is not None
            and start_after(message.text, self._markers) in (Start.OPENED, Start.INSIDE)
        )
        if message.text.strip() and not is_thought:
            parts = join_texts([*parts, self._tag(place)], "")
        calls = tuple(self._call(call, f"the tool calls of {place}") for call in message.calls)
        return replace(message, parts=parts, calls=calls)

    def _call(self, call: FunctionCall, place: str) -> FunctionCall:
        tag = self._tag(place)
        if not call.arguments:
            return replace(call, name=call.name + tag)
        if isinstance(call.arguments, dict):
            return replace(call, arguments={**call.arguments, "tag": tag})
        return replace(call, arguments=call.arguments_text + tag)

    def _document(self, document: object, place: str) -> object:
        """Tags a document's text, which templates look for under different keys."""
        match document:
            case str(text):
                return text + self._tag(place)
            case dict() if texts := [key for key in document if isinstance(document[key], str)]:
                key = "text" if "text" in texts else max(texts, key=lambda k: len(document[k]))
                return document | {key: document[key] + self._tag(place)}
        return document

    def _tool(self, tool: Definition, place: str) -> Definition:
        function = tool["function"]
        return {**tool, "function": {**function, "name": function["name"] + self._tag(place)}}
