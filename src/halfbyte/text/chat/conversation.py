"""What goes into a chat format, and what comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from halfbyte.errors import RequestError
from halfbyte.image import PlacedImage
from halfbyte.text.tools.parser import ToolParser
from halfbyte.text.tools.syntax import ToolUse


@dataclass(frozen=True)
class Conversation:
    """A conversation in OpenAI's shapes, as the caller sent it. Encoding checks all of it."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    """"auto" (the default), "none", "required" or {"type": "function", "function": {"name": N}}."""
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """Leave the last message open. This overrides `add_generation_prompt`."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    """How much the model is to think before it answers; "none" makes it answer at once."""


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt's token ids and images, and how to generate and read its answer."""

    token_ids: list[int]
    grammar: str | None = None
    """A Lark grammar for llguidance, if `tool_choice` forces a call."""
    tool_use: ToolUse | None = None
    """Present if the answer may hold tool calls."""
    images: tuple[PlacedImage, ...] = ()
    starts_text: bool = False
    """The answer is a text of its own, with no leading space, not the rest of the prompt's."""

    @property
    def keep_ids(self) -> frozenset[int]:
        """The special tokens that the tool parser must see, and so the detokenizer must keep."""
        return self.tool_use.marker_ids if self.tool_use else frozenset()

    def tool_parser(self) -> ToolParser | None:
        """Returns a fresh parser for one answer, if it may hold calls."""
        return ToolParser(self.tool_use) if self.tool_use else None

    def output_grammar(self, answer: str | None, check: Callable[[str], str]) -> str | None:
        """Returns the grammar of the whole output, given the one that the answer must follow.

        Both are in llguidance's format, into which `check` turns a Lark grammar of tool calls.
        """
        if self.grammar and answer:
            raise RequestError(
                "tool_choice forces a call, so the output can't also have a format of its own; "
                "give only one of the two."
            )
        return check(self.grammar) if self.grammar else answer
