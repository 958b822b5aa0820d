"""Renders all of a conversation with a template, in as few of the rewrites as that takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, NamedTuple

from halfbyte.errors import RequestError
from halfbyte.text.chat import rewrites, tool_rewrites
from halfbyte.text.chat.messages import Message, refusal
from halfbyte.text.chat.probing import RefusedError, Template
from halfbyte.text.chat.tool_rewrites import Definition
from halfbyte.text.chat.tracing import Trace
from halfbyte.text.reasoning import Markers
from halfbyte.text.tools.syntax import ToolSyntax


class Rewrite(Flag):
    """What can be done to a conversation, from the least change to the greatest."""

    FILL_IN_TOOLS = auto()
    DEFAULTS_AS_TEXT = auto()
    NAME_RESULTS = auto()
    ADD_EMPTY_THOUGHTS = auto()
    MERGE_NEIGHBOURS = auto()
    DROP_EMPTY_ANSWERS = auto()
    USER_FIRST = auto()
    LATER_SYSTEMS_AS_USER = auto()
    SYSTEM_AS_USER = auto()
    TEXT_BEFORE_CALLS = auto()
    ONE_CALL_A_TURN = auto()
    CALLS_AS_TEXT = auto()
    RESULTS_AS_TEXT = auto()
    TOOLS_AS_TEXT = auto()


WITHOUT_TOOLS = (
    Rewrite.CALLS_AS_TEXT
    | Rewrite.RESULTS_AS_TEXT
    | Rewrite.TOOLS_AS_TEXT
    | Rewrite.MERGE_NEIGHBOURS
)


class Fit(NamedTuple):
    text: str
    last_turn: str  # the end of the text, which holds none of the closed messages


class _Draft(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Definition] | None
    aside: Mapping[str, str]  # text for which the template has no place


@dataclass(frozen=True)
class Fitter:
    """A conversation, whose text is guarded already, and the template to render it with."""

    template: Template
    messages: Sequence[Message]
    tools: Sequence[Definition]
    syntax: ToolSyntax
    markers: Markers | None
    variables: Mapping[str, Any]
    continues: bool

    def fit(self, needed: Rewrite) -> Fit:
        """Adds rewrites to `needed` until nothing is missing, then takes back those it can."""
        documents = self.variables.get("documents")
        trace = Trace(self.messages, self.tools, documents, self.markers, continues=self.continues)
        tried: list[tuple[_Draft, Fit | str | RefusedError]] = []

        def attempt(chosen: Rewrite) -> Fit | str | RefusedError:
            draft = self._rewrite(self.messages, self.tools, chosen)
            for earlier, outcome in tried:  # most rewrites change nothing in most conversations
                if earlier == draft:
                    return outcome
            try:
                text = self._render(draft)
                tagged = self._rewrite(trace.messages, trace.tools, chosen)
                traced = self._render(tagged, documents=trace.documents)
                outcome = trace.missing(traced) or Fit(text, trace.last_turn(traced))
            except RefusedError as error:
                outcome = error
            tried.append((draft, outcome))
            return outcome

        chosen, unused = needed, list(~needed)
        while not isinstance(outcome := attempt(chosen), Fit):
            if not unused:
                raise self._refusal(outcome)
            chosen |= unused.pop(0)
        for rewrite in reversed(list(chosen & ~needed)):
            if isinstance(simpler := attempt(chosen & ~rewrite), Fit):
                chosen, outcome = chosen & ~rewrite, simpler
        return outcome

    def _render(self, draft: _Draft, **changes: object) -> str:
        variables = {**self.variables, "tools": draft.tools, **changes}
        text = self.template.render(*draft.messages, variables=variables)
        if draft.aside:
            return rewrites.with_text_put_back(text, draft.aside, self.syntax)
        return text

    def _rewrite(
        self, messages: Sequence[Message], tools: Sequence[Definition], chosen: Rewrite
    ) -> _Draft:
        if Rewrite.NAME_RESULTS in chosen:
            messages = rewrites.named_results(messages)
        if Rewrite.DROP_EMPTY_ANSWERS in chosen:
            messages = rewrites.without_empty_answers(messages)
        if Rewrite.CALLS_AS_TEXT in chosen:
            messages = rewrites.calls_as_text(messages, self.syntax)
        if Rewrite.RESULTS_AS_TEXT in chosen:
            messages = rewrites.results_as_text(messages)
        if Rewrite.TOOLS_AS_TEXT in chosen:
            messages, tools = rewrites.tools_as_text(messages, tools, self.syntax), []
        if Rewrite.LATER_SYSTEMS_AS_USER in chosen:
            messages = rewrites.later_systems_as_user(messages)
        if Rewrite.SYSTEM_AS_USER in chosen:
            last = self.template.puts_system_last
            messages = rewrites.system_as_user(messages, in_last_turn=last)
        if Rewrite.USER_FIRST in chosen:
            messages = rewrites.user_first(messages)
        if Rewrite.MERGE_NEIGHBOURS in chosen:
            messages = rewrites.merge_neighbours(messages)
        if Rewrite.ONE_CALL_A_TURN in chosen:
            messages = rewrites.one_call_a_turn(messages)
        if Rewrite.ADD_EMPTY_THOUGHTS in chosen:
            messages = rewrites.with_empty_thoughts(messages)
        aside: Mapping[str, str] = {}
        if Rewrite.TEXT_BEFORE_CALLS in chosen and not self.syntax.is_bare:
            messages, aside = rewrites.text_set_aside(messages)
        if Rewrite.FILL_IN_TOOLS in chosen:
            tools = list(map(tool_rewrites.filled_in, tools))
        if Rewrite.DEFAULTS_AS_TEXT in chosen:
            tools = list(map(tool_rewrites.defaults_as_text, tools))
        is_list = tools or Rewrite.FILL_IN_TOOLS in chosen  # which makes a list even of none
        return _Draft(messages, tools if is_list else None, aside)

    def _refusal(self, cause: str | RefusedError) -> RequestError:
        if isinstance(cause, str):
            return RequestError(
                f"The model's chat template leaves out {cause}, so the model would not see it. "
                "Remove it, or give the model another template with --chat-template."
            )
        draft = self._rewrite(self.messages, self.tools, ~Rewrite(0))
        return refusal(
            draft.messages, cause, lambda turns: self._render(draft._replace(messages=turns))
        )
