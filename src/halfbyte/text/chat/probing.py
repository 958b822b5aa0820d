"""One Jinja template, and what it does with each kind of message, which is found by trying."""

import json
import re
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from jinja2.exceptions import SecurityError, TemplateError, UndefinedError

from halfbyte.images.parts import ImagePart
from halfbyte.text import harmony
from halfbyte.text.chat.messages import FunctionCall, Message
from halfbyte.text.chat.rewrites import calls_as_text, with_empty_thoughts
from halfbyte.text.chat.sandbox import compile_template
from halfbyte.text.chat.tool_rewrites import Definition
from halfbyte.text.reasoning import EFFORTS, nearest_efforts
from halfbyte.text.tools.syntax import ToolSyntax, syntax_of_rendering, syntax_of_template

PROBE = "halfbyte_probe"  # a word to look for in what a template renders
QUESTION = Message(0, "user", ("Hello",))
ANSWER = Message(0, "assistant", ("Hello",))
CALL = Message(0, "assistant", (), (FunctionCall("abcDEF123", "tool", {"text": PROBE}),))
RESULT = Message(0, "tool", ("Hello",), call_id="abcDEF123", name="tool")
TOOL = {
    "type": "function",
    "function": {
        "name": f"{PROBE}_tool",
        "description": "A tool",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "A text"}},
            "required": ["text"],
        },
    },
}
_TEXT = {"type": "string", "description": f"{PROBE}_text"}
_DUMPED = re.compile(f"'text': '{PROBE}'|thinking['\"]: ?['\"]{PROBE}")
_HAS_TOOLS = "You are a helpful assistant with some tools."  # as in Phi-4-mini's model card


class RefusedError(Exception):
    """A template did not render a conversation. The text is fit to show a client."""


class _Shape(NamedTuple):
    """The form in which a template wants its messages. The defaults are transformers'."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    content_of_calls: str | None = ""  # in a message that has calls and no text
    thought_as_part: bool = False  # as in Mistral's templates
    tools_in_system: bool = False  # as JSON under the system message's `tools`, for Phi-4-mini


class Template:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._compiled = compile_template(source)
        self._defaults = {"tools": None, "documents": None, **named_tokens}

    def render(self, *messages: Message, variables: Mapping[str, Any]) -> str:
        shape = self._call_shape if any(message.calls for message in messages) else self._text_shape
        if any(message.reasoning for message in messages):
            shape = shape._replace(thought_as_part=self._takes_thought_as_part)
        if variables.get("tools"):
            shape = shape._replace(tools_in_system=self._takes_tools_in_system)
        return self._render(messages, shape, variables)

    def probe(self, *messages: Message, **variables: Any) -> str:
        """Renders a conversation with no prompt for an answer, or returns "" if that fails."""
        for no_tools in (None, list[object]()):
            with suppress(RefusedError):
                defaults = {"add_generation_prompt": False, "tools": no_tools}
                return self.render(*messages, variables=defaults | variables)
        return ""

    def _render(
        self, messages: Sequence[Message], shape: _Shape, variables: Mapping[str, Any]
    ) -> str:
        data = [_as_data(message, shape) for message in messages]
        if shape.tools_in_system:
            data = _with_tools_in_system(data, variables["tools"])
        try:
            return self._compiled.render({**self._defaults, **variables, "messages": data})
        except Exception as error:  # a template can raise anything
            raise RefusedError(_reason(error)) from error

    @cached_property
    def syntax(self) -> ToolSyntax | None:
        """The syntax in which the template writes calls, if it is one of ours."""
        if harmony.is_harmony(self.source):
            return ToolSyntax.HARMONY
        (call,), calling = CALL.calls, (CALL, *with_empty_thoughts([CALL]))
        written = next(filter(None, (self.probe(QUESTION, m, tools=[TOOL]) for m in calling)), "")
        named = syntax_of_template(self.source)
        shown = syntax_of_rendering(written, (call.name, call.arguments))
        if shown or named:
            return shown or named
        if f'"{PROBE}"' not in written:
            return None
        for bare in (ToolSyntax.JSON, ToolSyntax.LLAMA):
            (as_text,) = calls_as_text([CALL], bare)
            if written.split() == self.probe(QUESTION, as_text, tools=[TOOL]).split():
                return bare
        return None

    @cached_property
    def shows_tools(self) -> bool:
        return PROBE in self.probe(QUESTION, tools=[TOOL])

    @cached_property
    def hides_keyword_names(self) -> bool:
        """Whether it skips a parameter that is named like a schema's keyword, as Gemma 4's does."""
        return self._shows_parameter("text", _TEXT) and not self._shows_parameter("type", _TEXT)

    @cached_property
    def hidden_keywords(self) -> list[str]:
        """The keywords behind which it does not look, as Gemma 4's and gpt-oss's do not."""
        behind = {"$ref": "#/$defs/text", "anyOf": [_TEXT, {"type": "null"}]}
        return [
            keyword
            for keyword, value in (behind.items() if self._shows_parameter("text", _TEXT) else ())
            if not self._shows_parameter("text", {keyword: value})
        ]

    def _shows_parameter(self, name: str, schema: Mapping[str, object]) -> bool:
        parameters = {"type": "object", "properties": {name: schema}, "required": [name]}
        parameters |= {"$defs": {"text": _TEXT}} if "$ref" in schema else {}
        function = {"name": "tool", "description": "A tool", "parameters": parameters}
        return _TEXT["description"] in self.probe(QUESTION, tools=[TOOL | {"function": function}])

    def shows_images(self, marker: str) -> bool:
        rendered = self.probe(Message(0, "user", (ImagePart("", None), PROBE)))
        return marker in rendered and PROBE in rendered

    @cached_property
    def puts_system_last(self) -> bool:
        """Whether system text goes into the user's last turn, as in Mistral's older formats."""
        system = Message(0, "system", (PROBE,))
        _, shown, rest = self.probe(system, QUESTION, ANSWER, QUESTION).partition(PROBE)
        return bool(shown) and rest.count(QUESTION.text) == 1

    @cached_property
    def own_text(self) -> str:
        """The template's source, and a rendering to show any tags that it pieces together."""
        turns = self.probe(QUESTION, ANSWER, QUESTION, add_generation_prompt=True)
        return self.source + turns + self.probe(QUESTION, CALL, RESULT, tools=[TOOL])

    @cached_property
    def has_thinking_switch(self) -> bool:
        on, off = (
            self.probe(QUESTION, add_generation_prompt=True, **self.effort_variables(effort))
            for effort in ("high", "none")
        )
        return on != off

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """Returns the variables that ask for an effort, or for the nearest that is accepted."""
        known = [other for other in nearest_efforts(effort) if other in self._efforts]
        if harmony.is_harmony(self.source):
            known = known or [harmony.LEVELS[0]]
        switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        return switches | ({"reasoning_effort": known[0]} if known else {})

    @cached_property
    def _efforts(self) -> list[str]:
        return [
            effort
            for effort in (harmony.LEVELS if harmony.is_harmony(self.source) else EFFORTS)
            if self.probe(QUESTION, add_generation_prompt=True, reasoning_effort=effort)
        ]

    @cached_property
    def _text_shape(self) -> _Shape:
        shapes = _Shape(), _Shape(content_as_parts=True)
        return self._first_to_show([Message(0, "user", (PROBE,))], shapes) or _Shape()

    @cached_property
    def _call_shape(self) -> _Shape:
        as_parts = self._text_shape.content_as_parts
        shapes = (_Shape(as_parts, *rest) for rest in product((False, True), ("", None)))
        return self._first_to_show([QUESTION, CALL, RESULT], shapes) or self._text_shape

    @cached_property
    def _takes_thought_as_part(self) -> bool:
        messages = [QUESTION, replace(ANSWER, reasoning=PROBE)]
        shapes = self._text_shape, self._text_shape._replace(thought_as_part=True)
        return self._first_to_show(messages, shapes) == shapes[1]

    @cached_property
    def _takes_tools_in_system(self) -> bool:
        for in_system in (False, True):
            shape = self._text_shape._replace(tools_in_system=in_system)
            with suppress(RefusedError):
                variables = {"tools": [TOOL], "add_generation_prompt": False}
                if PROBE in self._render([QUESTION], shape, variables):
                    return in_system
        return False

    def _first_to_show(
        self, messages: Sequence[Message], shapes: Iterable[_Shape]
    ) -> _Shape | None:
        """Returns the first shape in which the probe is shown, and not in a dump of its data."""
        for shape, tools in product(shapes, (None, [TOOL])):
            with suppress(RefusedError):
                variables = {"tools": tools, "add_generation_prompt": False}
                rendered = self._render(messages, shape, variables).replace(f"{PROBE}_tool", "")
                if PROBE in rendered and not _DUMPED.search(rendered):
                    return shape
        return None


def _reason(error: Exception) -> str:
    """Returns the rule of the template or the sandbox. Jinja's own words help no client."""
    if type(error) in (TemplateError, SecurityError, OverflowError) and str(error):
        return str(error)
    if isinstance(error, UndefinedError) and (
        name := re.fullmatch(r"('\w+') is undefined", str(error))
    ):
        return f"its template needs the variable {name[1]}. Set it in chat_template_kwargs"
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == "<template>"]
    place = f" at line {lines[-1]}" if lines else ""
    return f"its template fails{place}. Give the model another with --chat-template"


def _as_data(message: Message, shape: _Shape) -> dict[str, Any]:
    calls = [
        {
            **({"id": call.id} if call.id else {}),
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": call.arguments_text if shape.arguments_as_text else call.arguments,
            },
        }
        for call in message.calls
    ]
    content: object = message.text or (shape.content_of_calls if calls else "")
    if shape.thought_as_part and message.reasoning and message.role == "assistant":
        thought = {"type": "thinking", "thinking": message.reasoning}
        content = [thought, *map(_as_block, message.parts)]
    elif message.images or shape.content_as_parts:
        content = list(map(_as_block, message.parts))
    optional = {
        "tool_calls": calls or None,
        "tool_call_id": message.call_id or None,
        "name": message.name or None,
        **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning),
    }
    present = {key: value for key, value in optional.items() if value is not None}
    return {"role": message.role, "content": content, **present}


def _with_tools_in_system(
    messages: list[dict[str, Any]], tools: Sequence[Definition]
) -> list[dict[str, Any]]:
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _HAS_TOOLS}, *messages]
    listing = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": listing}, *messages[1:]]


def _as_block(part: str | ImagePart) -> dict[str, str]:
    """Returns a part as templates read it. Pixtral's first reads `content`, later ones `text`."""
    if isinstance(part, str):
        return {"type": "text", "text": part, "content": part}
    return {"type": "image"}
