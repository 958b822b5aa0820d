"""What all chat formats share: checking the conversation, and setting up tool calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from halfbyte.errors import RequestError
from halfbyte.image import PlacedImage
from halfbyte.images.parts import without_images
from halfbyte.images.reader import ImageReader
from halfbyte.text.chat.conversation import Conversation, EncodedPrompt
from halfbyte.text.chat.messages import Message, parse_messages
from halfbyte.text.chat.rewrites import tool_images_as_user
from halfbyte.text.tokenizers.base import Tokenizer, require_unicode
from halfbyte.text.tools.definitions import ToolChoice, parse_tools
from halfbyte.text.tools.grammar import forcing_grammar
from halfbyte.text.tools.syntax import ToolSyntax, ToolUse

_NO_IMAGES = ImageReader()


class ParsedChat(NamedTuple):
    """A conversation whose messages and tools have been checked."""

    messages: Sequence[Message]
    tool_choice: ToolChoice
    template_kwargs: Mapping[str, Any]
    continues: bool  # the last message stays open
    wants_answer: bool  # the prompt ends by opening the assistant's turn
    image_id: int | None  # marks each image, once; None if there are no images


class ChatFormat(ABC):
    """Turns conversations into token ids. Instances can be shared between threads."""

    available = True
    """Whether the model can chat at all."""
    template: str | None = None
    """The Jinja source, for formats that have one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @property
    @abstractmethod
    def description(self) -> str:
        """One line that tells people which format this is."""

    @abstractmethod
    def _encode(self, chat: ParsedChat) -> tuple[list[int], ToolSyntax]:
        """Returns the ids, and the syntax in which the model will call tools."""

    def end_of_turn_id(self) -> int | None:
        """Returns the token that closes the assistant's turn, where it may differ from EOS."""
        return None

    def warm_up(self) -> None:  # noqa: B027
        """Does any slow set-up that the first conversation would otherwise wait for."""

    def encode(self, conversation: Conversation, reader: ImageReader = _NO_IMAGES) -> EncodedPrompt:
        _require_json(conversation)
        messages = tool_images_as_user(parse_messages(conversation.messages))
        tool_choice = parse_tools(
            conversation.tools, conversation.tool_choice, parallel=conversation.parallel_tool_calls
        )
        continues, kwargs = conversation.continue_final_message, conversation.template_kwargs
        wants_answer = conversation.add_generation_prompt and not continues
        if continues and (messages[-1].calls or tool_choice.forced):
            raise RequestError(
                "continue_final_message continues text, so the last message can't hold a tool "
                "call and tool_choice can't force one."
            )
        parts = [part for message in messages for part in message.images]
        image_id = reader.admit(parts).image_id if parts else None
        chat = ParsedChat(messages, tool_choice, kwargs, continues, wants_answer, image_id)
        try:
            ids, syntax = self._encode(chat)
        except RecursionError:
            raise RequestError("The messages or tools are nested too deeply.") from None
        images: tuple[PlacedImage, ...] = ()
        if parts:
            ids, images = reader.place(ids, parts)
        if not tool_choice.offered:
            return EncodedPrompt(ids, images=images, starts_text=not continues)
        added = self.tokenizer.added
        use = ToolUse(
            syntax,
            frozenset(tool.name for tool in tool_choice.offered),
            frozenset(added[marker] for marker in syntax.markers if marker in added),
            tool_choice.parallel,
        )
        grammar = (
            forcing_grammar(syntax, tool_choice, self.tokenizer) if tool_choice.forced else None
        )
        return EncodedPrompt(ids, grammar, use, images, not continues)


class NoChat(ChatFormat):
    """Stands in for a template that is missing or broken: completions still work."""

    available = False

    def __init__(self, tokenizer: Tokenizer, reason: str) -> None:
        super().__init__(tokenizer)
        self._reason = reason

    @property
    def description(self) -> str:
        return f"none: the model {self._reason}"

    def _encode(self, chat: ParsedChat) -> tuple[list[int], ToolSyntax]:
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
