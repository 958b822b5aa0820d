"""Chat through a Jinja template, rendered as transformers renders it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from halfbyte.errors import RequestError, SettingError
from halfbyte.text import harmony
from halfbyte.text.chat.fitting import WITHOUT_TOOLS, Fitter, Rewrite
from halfbyte.text.chat.format import ChatFormat, ChatOptions, ParsedChat, Rendered
from halfbyte.text.chat.guard import Guard
from halfbyte.text.chat.messages import FunctionCall, Message, join_texts, with_mistral_ids
from halfbyte.text.chat.own_tokens import fine_tunes_own
from halfbyte.text.chat.probing import PROBE, QUESTION, Template
from halfbyte.text.chat.sources import Templates
from halfbyte.text.chat.tool_rewrites import keyword_names_guarded, spelled_out
from halfbyte.text.reasoning import Start, start_after
from halfbyte.text.tokenizers.base import Tokenizer, any_of
from halfbyte.text.tools.syntax import TOOL_TAGS, ToolSyntax, syntax_of_vocabulary

_CONTINUE = "\ufdd1continue\ufdd1 "  # with a space, to show whether the template trims


class TemplateFormat(ChatFormat):
    """A model's default template, and any second one for conversations that involve tools."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: ChatOptions,
        named: Mapping[str, str],
        sources: Templates,
    ) -> None:
        assert sources.default is not None
        super().__init__(tokenizer, options, sources.default)
        for_tools = sources.by_name.get("tool_use")
        self._origin, self._named = sources.origin, set(named.values())
        self._reserved = {"messages", "tools", "add_generation_prompt", *named}
        if reserved := sorted(self._reserved.intersection(options.template_kwargs)):
            raise SettingError(
                f"--default-chat-template-kwargs can't set {reserved[0]!r}. Leave it out."
            )
        self._plain = Template(sources.default, named)
        self._with_tools = Template(for_tools, named) if for_tools else self._plain

    def _describe(self) -> str:
        template = self._with_tools
        if not template.shows_tools:
            return f"Jinja template ({self._origin}); tools are described in the prompt"
        calls = (
            f"{template.syntax.title} tool calls" if template.syntax else "forced tool calls only"
        )
        return f"Jinja template ({self._origin}); {calls}"

    def end_of_turn_id(self) -> int | None:
        rendered = self._plain.probe(QUESTION, Message(1, "assistant", (PROBE,)))
        ending = rendered.partition(PROBE)[2].lstrip()
        closers = [text for text in self.tokenizer.controls if ending.startswith(text)]
        return self.tokenizer.controls[max(closers, key=len)] if closers else None

    @cached_property
    def _turn_markers(self) -> re.Pattern[str]:
        return any_of(self._controls)

    @cached_property
    def _controls(self) -> set[str]:
        """The control tokens, other than a thought's markers and a fine-tune's own."""
        return self.tokenizer.controls.keys() - set(self._markers or ()) - self._own_tokens

    @cached_property
    def _own_tokens(self) -> set[str]:
        written = self._plain.own_text + self._with_tools.own_text
        return fine_tunes_own(self.tokenizer, written, {*self._named, *(self._markers or ())})

    @cached_property
    def _guard(self) -> Guard:
        """Guards the operator's and the model's own text, which may hold a thought."""
        return Guard(self._controls, self._own_tokens)

    @cached_property
    def _strict_guard(self) -> Guard:
        """Guards text from users and tools, in which no tag of the template's has any force."""
        written = self._plain.own_text + self._with_tools.own_text
        tags = [tag for tag in self.tokenizer.tags if tag in written or tag in TOOL_TAGS]
        return Guard([*self._controls, *tags, *(self._markers or ())], self._own_tokens)

    def _encode(self, chat: ParsedChat) -> Rendered:
        messages, tool_choice = [self._guarded(m) for m in chat.messages], chat.tool_choice
        involves_tools = bool(tool_choice.offered) or any(
            m.calls or m.role == "tool" for m in messages
        )
        template = self._with_tools if involves_tools else self._plain
        if chat.images:
            marker = self.tokenizer.token_text(chat.images.mark_id)
            if not template.shows_images(marker):  # as many a fine-tune's does not
                written = "".join(map(self.tokenizer.token_text, chat.images.written_ids))
                messages = [_with_images_spelled(message, written) for message in messages]

        syntax, needed = template.syntax or ToolSyntax.JSON, Rewrite(0)
        if involves_tools and not template.shows_tools:
            syntax = template.syntax or syntax_of_vocabulary(self.tokenizer.added)
            needed = WITHOUT_TOOLS
        elif tool_choice.offered and template.syntax is None and not tool_choice.forced:
            raise RequestError(
                "This model writes tool calls in a syntax that halfbyte can't read. Set "
                'tool_choice to "required" or to a named tool, or leave tools out.'
            )
        # Gemma 4's template would put such text after the results, and gpt-oss's in a thought.
        if syntax in (ToolSyntax.GEMMA, ToolSyntax.HARMONY):
            needed |= Rewrite.TEXT_BEFORE_CALLS
        if syntax.is_mistral:
            messages = with_mistral_ids(messages)
        if chat.continues:
            parts = join_texts([*messages[-1].parts, _CONTINUE], "")
            messages[-1] = replace(messages[-1], parts=parts)

        tools = [spelled_out(t.definition, template.hidden_keywords) for t in tool_choice.offered]
        tools = self._strict_guard.data(tools)
        if tools and template.hides_keyword_names:
            tools = list(map(keyword_names_guarded, tools))
        variables = self._variables(template, chat)
        fitter = Fitter(template, messages, tools, syntax, self._markers, variables, chat.continues)
        text, turn = fitter.fit(needed)
        if chat.continues:
            text, turn = _cut_after_final_message(text), turn.partition(_CONTINUE.strip())[0]
        turn = self._turn_markers.split(turn)[-1]  # a template may mention a thought before that
        start = start_after(turn, self._markers) if self._markers else Start.BEFORE
        if self.has_channels:
            header, start = _open_channel(
                chat, thinks=variables.get("enable_thinking") is not False
            )
            text += header
        elif chat.effort == "none" and chat.wants_answer and not variables["enable_thinking"]:
            text, start = text + self._empty_thought(template, start), Start.REFUSED
        if chat.images and (gap := chat.images.config.markers.gap):
            text = text.replace(marker, gap + marker + gap)  # which may join the text around it
        return Rendered(self.tokenizer.encode(Guard.restore(text)), syntax, start)

    def _variables(self, template: Template, chat: ParsedChat) -> dict[str, Any]:
        if reserved := sorted(self._reserved.intersection(chat.template_kwargs)):
            raise RequestError(f"chat_template_kwargs can't set {reserved[0]!r}. Leave it out.")
        variables = dict(self._options.template_kwargs)
        if chat.effort:
            variables.pop("reasoning_effort", None)
            variables |= template.effort_variables(chat.effort)
        variables |= chat.template_kwargs
        return {**self._strict_guard.data(variables), "add_generation_prompt": chat.wants_answer}

    def _empty_thought(self, template: Template, start: Start) -> str:
        """Returns what ends the thought of a model that would think whatever it is told."""
        if self._markers is None:
            return ""
        opening, closing = self._markers
        gap = "\n\n" if opening.startswith("<") else ""
        if start in (Start.OPENED, Start.INSIDE):
            return closing + gap
        always_thinks = closing in template.source and not template.has_thinking_switch
        return opening + gap + closing + gap if always_thinks and start is Start.BEFORE else ""

    def _guarded(self, message: Message) -> Message:
        strict = self._strict_guard
        guard = strict if message.role in ("user", "tool") else self._guard
        parts = join_texts(message.parts, "\n")
        return Message(
            message.index,
            message.role,
            tuple(guard.text(part) if isinstance(part, str) else part for part in parts),
            tuple(FunctionCall(*strict.data([c.id, c.name, c.arguments])) for c in message.calls),
            *strict.data([message.call_id, message.name, message.reasoning]),
        )


def _open_channel(chat: ParsedChat, *, thinks: bool) -> tuple[str, Start]:
    """Returns what a prompt in Harmony gains, since its template has no switch for the thought."""
    if chat.continues:
        return "", Start.AFTER
    if thinks or not chat.wants_answer:
        return "", Start.BEFORE
    if chat.tool_choice.allowed:
        return harmony.EMPTY_THOUGHT, Start.BEFORE
    return harmony.EMPTY_THOUGHT + harmony.ANSWER_HEADER, Start.AFTER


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
