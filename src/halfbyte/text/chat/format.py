"""What all chat formats share: checking the conversation, and setting up tool calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halfbyte.errors import RequestError
from halfbyte.image import PlacedImage
from halfbyte.images.layout import ImageLayout
from halfbyte.images.parts import without_images
from halfbyte.images.reader import ImageReader
from halfbyte.text import harmony
from halfbyte.text.chat.conversation import Conversation, EncodedPrompt
from halfbyte.text.chat.messages import Message, parse_messages
from halfbyte.text.chat.rewrites import tool_images_as_user
from halfbyte.text.reasoning import Start, Thinking, check_effort, find_answer_markers, find_markers
from halfbyte.text.tokenizers.base import Tokenizer, require_unicode
from halfbyte.text.tools.definitions import ToolChoice, parse_tools
from halfbyte.text.tools.syntax import ToolSyntax, ToolUse

_NO_IMAGES = ImageReader()


@dataclass(frozen=True)
class ChatOptions:
    """What holds for all of a model's conversations."""

    reasoning_parser: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # a request's own come first
    rows: int | None = None  # of the model's embedding; it can't write a token past them


class ParsedChat(NamedTuple):
    """A conversation whose messages and tools have been checked."""

    messages: Sequence[Message]
    tool_choice: ToolChoice
    template_kwargs: Mapping[str, Any]
    continues: bool  # the last message stays open
    wants_answer: bool  # the prompt ends by opening the assistant's turn
    images: ImageLayout | None  # None if there are no images
    effort: str | None


class Rendered(NamedTuple):
    """A conversation's ids, and what they lead the model to write."""

    ids: list[int]
    syntax: ToolSyntax
    start: Start


class ChatFormat(ABC):
    """Turns conversations into token ids. Instances can be shared between threads."""

    available = True
    """Whether the model can chat at all."""

    def __init__(self, tokenizer: Tokenizer, options: ChatOptions, template: str | None) -> None:
        self.tokenizer = tokenizer
        self.template = template
        """The Jinja source, for formats that have one."""
        self._options = options
        self.has_channels = harmony.is_harmony(template or "")
        """Whether answers are in Harmony's channels."""
        markers = find_markers(options.reasoning_parser, template or "", tokenizer.added)
        self._markers = None if self.has_channels else markers

    @property
    def description(self) -> str:
        """One line that tells people which format this is."""
        thinking = self._thinking(Start.BEFORE)
        thought = f"; reasoning in {' '.join(thinking.markers)}" if thinking else ""
        return self._describe() + thought + "; reasoning in channels" * self.has_channels

    @property
    def reasons(self) -> bool:
        """Whether an answer may come with a thought apart from it."""
        parsed = self._options.reasoning_parser != "none"
        return parsed and (self.has_channels or self._markers is not None)

    @abstractmethod
    def _describe(self) -> str:
        """Names the format, and its syntax of tool calls."""

    @abstractmethod
    def _encode(self, chat: ParsedChat) -> Rendered: ...

    def end_of_turn_id(self) -> int | None:
        """Returns the token that closes the assistant's turn, where it may differ from EOS."""
        return None

    def warm_up(self) -> None:  # noqa: B027
        """Does any slow set-up that the first conversation would otherwise wait for."""

    def encode(self, conversation: Conversation, reader: ImageReader = _NO_IMAGES) -> EncodedPrompt:
        _require_json(conversation)
        check_effort(effort := conversation.reasoning_effort)
        messages = tool_images_as_user(parse_messages(conversation.messages))
        tool_choice = parse_tools(
            conversation.tools,
            conversation.tool_choice,
            parallel=conversation.parallel_tool_calls,
            grammars=conversation.tool_grammars,
            deferred=conversation.deferred_tools,
        )
        continues, kwargs = conversation.continue_final_message, conversation.template_kwargs
        wants_answer = conversation.add_generation_prompt and not continues
        if continues and (messages[-1].calls or tool_choice.forced):
            raise RequestError(
                "continue_final_message continues text, so the last message can't hold a tool "
                "call and tool_choice can't force one."
            )
        parts = [part for message in messages for part in message.images]
        layout = reader.admit(parts) if parts else None
        chat = ParsedChat(messages, tool_choice, kwargs, continues, wants_answer, layout, effort)
        try:
            ids, syntax, start = self._encode(chat)
        except RecursionError:
            raise RequestError("The messages or tools are nested too deeply.") from None
        images: tuple[PlacedImage, ...] = ()
        if parts:
            ids, images = reader.place(ids, parts)
        use = None
        if tool_choice.offered:
            use = ToolUse(syntax, tool_choice, self._ids(syntax.markers), self.tokenizer.adds_space)
        # Some formats can't ask for no thought, but the model can be kept from opening one.
        opening = self._markers[:1] if self._markers and start is Start.REFUSED else ()
        banned = frozenset(self._ids(opening).values())
        thinking, channels = self._thinking(start), self._channels(start)
        return EncodedPrompt(ids, use, images, not continues, thinking, banned, channels)

    def _channels(self, start: Start) -> harmony.Channels | None:
        if not self.has_channels:
            return None
        whole_text = self._options.reasoning_parser == "none"
        return harmony.Channels(self._ids(harmony.MARKERS), start is Start.AFTER, whole_text)

    def _thinking(self, start: Start) -> Thinking | None:
        if self._markers is None or self._options.reasoning_parser == "none":
            return None
        tokens = self._ids(self._markers)
        special = tokens.get(self._markers.opening) in self.tokenizer.special_ids
        around_answer = find_answer_markers(self.template or "")
        return Thinking(self._markers, tokens, start, special, around_answer)

    def _ids(self, markers: Iterable[str]) -> dict[str, int]:
        """Returns the ids of those markers that the model can write as one token."""
        added, limit = self.tokenizer.added, self._options.rows or self.tokenizer.size
        return {text: added[text] for text in markers if added.get(text, limit) < limit}


class NoChat(ChatFormat):
    """Stands in for a template that is missing or broken: completions still work."""

    available = False

    def __init__(self, tokenizer: Tokenizer, options: ChatOptions, reason: str) -> None:
        super().__init__(tokenizer, options, None)
        self._reason, self._markers = reason, None

    def _describe(self) -> str:
        return f"none: the model {self._reason}"

    def _encode(self, chat: ParsedChat) -> Rendered:
        raise RequestError(
            f"This model {self._reason}. Send a plain prompt instead, or give it a template with "
            "--chat-template or as chat_template.jinja in its folder."
        )


def _require_json(conversation: Conversation) -> None:
    """Raises unless the conversation is plain JSON data, which is all that templates get."""
    if not isinstance(conversation.template_kwargs, Mapping):
        raise RequestError("chat_template_kwargs must be an object.")
    data = [
        without_images(conversation.messages),
        conversation.tools,
        dict(conversation.template_kwargs),
    ]
    try:
        text = json.dumps(data, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(
            f"messages, tools and chat_template_kwargs must be plain JSON data: {error}."
        ) from None
    require_unicode(text)
