"""What goes into a chat format, and what comes out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from halfbyte.image import PlacedImage
from halfbyte.text.harmony import Channels
from halfbyte.text.reasoning import Thinking
from halfbyte.text.tools.syntax import ToolUse


@dataclass(frozen=True)
class Conversation:
    """A conversation in OpenAI's shapes, as the caller sent it. Encoding checks all of it."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    """"auto" (the default), "none", "required", a named function, or "allowed_tools"."""
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """Leave the last message open. This overrides `add_generation_prompt`."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    """How much the model is to think before it answers; "none" makes it answer at once."""
    tool_grammars: Mapping[str, str] = field(default_factory=dict)
    """For tools whose one argument is a text, by name: the Lark that the text must fit."""
    deferred_tools: Collection[str] = ()
    """Tools that a message describes, by name. The list of tools omits them, and stays cached."""


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt's token ids and images, and how to generate and read its answer."""

    token_ids: list[int]
    tool_use: ToolUse | None = None
    """Present if the answer may hold tool calls."""
    images: tuple[PlacedImage, ...] = ()
    starts_text: bool = False
    """The answer is a text of its own, with no leading space, not the rest of the prompt's."""
    thinking: Thinking | None = None
    """Present if a thought may come before the answer."""
    banned_ids: frozenset[int] = frozenset()
    """Tokens that the answer must not hold."""
    channels: Channels | None = None
    """Present, in place of `thinking`, if the answer is in Harmony's channels."""
