"""Chat through a Jinja template, rendered as transformers renders it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from halfbyte.errors import RequestError
from halfbyte.images.parts import ImagePart
from halfbyte.text.chat.format import ChatFormat, ParsedChat
from halfbyte.text.chat.guard import Guard
from halfbyte.text.chat.messages import Message, join_texts, refusal, with_mistral_ids
from halfbyte.text.chat.rewrites import merge_neighbours, system_as_user, tools_as_text
from halfbyte.text.chat.sandbox import compile_template
from halfbyte.text.chat.sources import Templates
from halfbyte.text.tokenizers.base import Tokenizer
from halfbyte.text.tools.syntax import ToolSyntax, syntax_of_template, syntax_of_vocabulary

_PROBE = "halfbyte_probe"  # a word to look for in what a template renders
_QUESTION = {"role": "user", "content": "Hello"}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE,
        "description": "A tool",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "A text"}},
            "required": ["text"],
        },
    },
}
_CONTINUE = "\ufdd1continue\ufdd1 "  # with a space, to show whether the template trims


class _RefusedError(Exception):
    pass


class _Template:
    """One template, and what it does with system messages and tools, found by trying."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._compiled = compile_template(source)
        self._defaults = {"tools": None, "documents": None, **named_tokens}
        self.syntax = syntax_of_template(source)

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._compiled.render({**self._defaults, **variables})
        except Exception as error:  # a template can raise anything
            raise _RefusedError(str(error) or type(error).__name__) from error

    def probe(self, *messages: Mapping[str, Any], **variables: Any) -> str:
        try:
            return self.render({"messages": messages, "add_generation_prompt": False, **variables})
        except _RefusedError:
            return ""

    @cached_property
    def shows_system(self) -> bool:
        messages = {"role": "system", "content": _PROBE}, _QUESTION
        return _PROBE in (self.probe(*messages) or self.probe(*messages, tools=[]))

    @cached_property
    def shows_tools(self) -> bool:
        return _PROBE in self.probe(_QUESTION, tools=[_PROBE_TOOL])

    def shows_images(self, marker: str) -> bool:
        content = [_as_block(ImagePart("", None)), _as_block(_PROBE)]
        rendered = self.probe({"role": "user", "content": content})
        return marker in rendered and _PROBE in rendered


class TemplateFormat(ChatFormat):
    """A model's default template, and any second one for conversations that involve tools."""

    def __init__(self, tokenizer: Tokenizer, named: Mapping[str, str], sources: Templates) -> None:
        super().__init__(tokenizer)
        assert sources.default is not None
        self.template, for_tools = sources.default, sources.by_name.get("tool_use")
        self._origin = sources.origin
        self._reserved = {"messages", "tools", "add_generation_prompt", *named}
        self._plain = _Template(sources.default, named)
        self._with_tools = _Template(for_tools, named) if for_tools else self._plain

    @property
    def description(self) -> str:
        template = self._with_tools
        if not template.shows_tools:
            return f"Jinja template ({self._origin}); tools are described in the prompt"
        calls = (
            f"{template.syntax.value} tool calls" if template.syntax else "forced tool calls only"
        )
        return f"Jinja template ({self._origin}); {calls}"

    def end_of_turn_id(self) -> int | None:
        rendered = self._plain.probe(_QUESTION, {"role": "assistant", "content": _PROBE})
        ending = rendered.partition(_PROBE)[2].lstrip()
        closers = [text for text in self.tokenizer.controls if ending.startswith(text)]
        return self.tokenizer.controls[max(closers, key=len)] if closers else None

    @cached_property
    def _guard(self) -> Guard:
        return Guard(self.tokenizer.controls)

    def _encode(self, chat: ParsedChat) -> tuple[list[int], ToolSyntax]:
        messages, tool_choice = chat.messages, chat.tool_choice
        if reserved := sorted(self._reserved.intersection(chat.template_kwargs)):
            raise RequestError(f"chat_template_kwargs can't set {reserved[0]!r}. Leave it out.")
        involves_tools = bool(tool_choice.offered) or any(
            m.calls or m.role == "tool" for m in messages
        )
        template = self._with_tools if involves_tools else self._plain
        messages = [self._guarded(message) for message in messages]
        if chat.image_id is not None:
            marker = self.tokenizer.token_text(chat.image_id)
            if not template.shows_images(marker):  # as many a fine-tune's does not
                messages = [_with_images_spelled(message, marker) for message in messages]
        variables = self._guard.data(chat.template_kwargs)
        variables["add_generation_prompt"] = chat.wants_answer

        syntax = template.syntax or ToolSyntax.JSON
        if involves_tools and not template.shows_tools:
            syntax = template.syntax or syntax_of_vocabulary(self.tokenizer.added)
            messages = tools_as_text(messages, tool_choice.offered, syntax, self._guard)
        elif tool_choice.offered:
            if template.syntax is None and not tool_choice.forced:
                raise RequestError(
                    "This model writes tool calls in a syntax that halfbyte can't read. Set "
                    'tool_choice to "required" or to a named tool, or leave tools out.'
                )
            variables["tools"] = [self._guard.data(tool.definition) for tool in tool_choice.offered]
        if syntax in (ToolSyntax.MISTRAL_LIST, ToolSyntax.MISTRAL_ARGS):
            messages = with_mistral_ids(messages)
        if any(message.role == "system" for message in messages) and not template.shows_system:
            messages = system_as_user(messages)

        if chat.continues:
            parts = join_texts([*messages[-1].parts, _CONTINUE], "")
            messages = [*messages[:-1], replace(messages[-1], parts=parts)]
        text = self._render(template, messages, variables)
        if chat.continues:
            text = _cut_after_final_message(text)
        return self.tokenizer.encode(Guard.restore(text)), syntax

    def _guarded(self, message: Message) -> Message:
        parts = join_texts(message.parts, "\n")
        guarded = (self._guard.text(part) if isinstance(part, str) else part for part in parts)
        return replace(message, parts=tuple(guarded))

    def _render(
        self, template: _Template, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> str:
        """Renders the conversation as it is, or else with its turns merged."""

        def render(turns: Sequence[Message]) -> str:
            return template.render({**variables, "messages": [self._as_data(m) for m in turns]})

        errors = []
        for rewrite in (list, merge_neighbours, system_as_user):
            try:
                return render(rewrite(messages))
            except _RefusedError as error:
                errors.append(error)
        raise refusal(merge_neighbours(messages), errors[1], render)

    def _as_data(self, message: Message) -> dict[str, Any]:
        calls = [
            {
                **({"id": call.id} if call.id else {}),
                "type": "function",
                "function": {"name": call.name, "arguments": call.parsed_arguments},
            }
            for call in message.calls
        ]
        optional = {
            "tool_calls": calls,
            "tool_call_id": message.call_id,
            "name": message.name,
            "reasoning_content": message.reasoning,
            "thinking": message.reasoning,
        }
        present = self._guard.data({key: value for key, value in optional.items() if value})
        content = list(map(_as_block, message.parts)) if message.images else message.text
        return {"role": message.role, "content": content, **present}


def _as_block(part: str | ImagePart) -> dict[str, str]:
    """Returns a part as templates read it. Pixtral's first reads `content`, later ones `text`."""
    if isinstance(part, str):
        return {"type": "text", "text": part, "content": part}
    return {"type": "image"}


def _with_images_spelled(message: Message, marker: str) -> Message:
    text = "".join(part if isinstance(part, str) else marker for part in message.parts)
    return replace(message, parts=(text,))


def _cut_after_final_message(text: str) -> str:
    before, found, after = text.rpartition(_CONTINUE.strip())
    if not found:
        raise RequestError(
            "continue_final_message is set, but the chat template leaves the last message out."
        )
    return before if after.startswith(" ") else before.rstrip()
