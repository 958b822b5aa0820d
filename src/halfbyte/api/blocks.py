"""What the Responses and Messages APIs share: a chat whose one answer is a list of blocks."""

import json
import logging
import re
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import Field
from pydantic_core import from_json

from halfbyte.api.bodies import JsonObject
from halfbyte.api.openai.bodies import ConversationBody, OneChoiceBody
from halfbyte.api.openai.requests import chat_request
from halfbyte.api.protocol import Translator, named_event
from halfbyte.api.transcript import Transcript
from halfbyte.errors import FieldError
from halfbyte.frontend.events import End, Markup, Output, Reasoning, Text, Token
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.request import Request
from halfbyte.options import Limits
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.tools.parser import ToolCall

logger = logging.getLogger(__name__)

Events = Iterable[JsonObject]


class BlocksBody(OneChoiceBody):
    """The fields that both protocols borrow from a chat's body."""

    chat_template_kwargs: JsonObject = Field({})
    reasoning_effort: str | None = None

    def chat(self, transcript: Transcript, limits: Limits, **fields: object) -> Conversation:
        """Returns the conversation, given the other fields of a chat that the protocol sets."""
        data = {
            "messages": transcript.chat_messages(),
            "tools": transcript.tools or None,
            "chat_template_kwargs": self.chat_template_kwargs,
            **fields,
            "reasoning_effort": self.reasoning_effort or fields.get("reasoning_effort"),
        }
        chat = ConversationBody.parse(data).conversation(limits)
        return replace(chat, deferred_tools=transcript.deferred)


@dataclass
class Block:
    """A thought, a run of text or a call."""

    index: int
    kind: Literal["thought", "text", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # those that wrote a run of text
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self, partial: Literal["on", "trailing-strings"] = "on") -> JsonObject | None:
        """Returns a call's arguments, unless they are no JSON object.

        If they were cut short, `partial` says whether an unfinished string counts.
        """
        with suppress(ValueError, RecursionError):
            if self.cut_short:
                parsed = from_json(self.text, allow_partial=partial)
            else:
                parsed = json.loads(self.text, strict=False)  # models leave line breaks unescaped
            json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
            return parsed if isinstance(parsed, dict) else None
        return None


class BlocksTranslator(Translator):
    """Groups an answer's events into blocks. A subclass gives the stream's events for each."""

    def __init__(self) -> None:
        self.transcript = Transcript()
        self.blocks: list[Block] = []
        self.thought_tokens = 0  # with the markers around the thought
        self._unclaimed: list[Token] = []  # of which no text has come yet

    def prepare(self, admit: Callable[[int], object] = lambda sequences: None) -> Generation:
        with self.transcript.naming_origins():
            return super().prepare(admit)

    def request_for(
        self, body: BlocksBody, chat: Conversation, logprobs: int | None = None
    ) -> Request:
        return replace(chat_request(self.model, body, chat, logprobs), max_tokens_must_fit=False)

    def reply(self) -> object:
        deque(self._read(self.generation.choices[0].output), maxlen=0)
        return self._whole()

    def stream(self, output: Output) -> str:
        return self._write(self._read(output))

    def _write(self, events: Events) -> str:
        return "".join(map(named_event, events))

    @abstractmethod
    def _opened(self, block: Block) -> Events: ...

    @abstractmethod
    def _grown(self, block: Block, text: str, tokens: Sequence[Token]) -> Events: ...

    @abstractmethod
    def _closed(self, block: Block) -> Events: ...

    @abstractmethod
    def _whole(self) -> object:
        """Returns the reply, once every block has been closed."""

    def _read(self, output: Output) -> Iterator[JsonObject]:
        for event in output.events:
            match event:
                case Token():
                    self._unclaimed.append(event)
                case Markup():
                    thinks = not self.blocks or self.blocks[-1].kind == "thought"
                    self.thought_tokens += len(self._claim()) * thinks
                case Reasoning(text):
                    self.thought_tokens += len(self._claim())
                    yield from self._extend("thought", text)
                case Text(text):
                    yield from self._extend("text", text, self._claim())
                case ToolCall(id=call_id, name=name, arguments=arguments):
                    self._claim()
                    if call_id and name:
                        yield from self._open(Block(len(self.blocks), "call", call_id, name))
                    yield from self._extend("call", arguments)
                case End(reason):
                    yield from self._end(cut_short=reason == "length")

    def _claim(self) -> list[Token]:
        tokens, self._unclaimed = self._unclaimed, []
        return tokens

    def _extend(
        self, kind: Literal["thought", "text", "call"], text: str, tokens: Sequence[Token] = ()
    ) -> Events:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(Block(len(self.blocks), kind))
        if text:
            block = self.blocks[-1]
            block.pieces.append(text)
            block.tokens += tokens
            yield from self._grown(block, text, tokens)

    def _open(self, block: Block) -> Events:
        if self.blocks:
            yield from self._closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self._opened(block)

    def _end(self, *, cut_short: bool) -> Events:
        if not any(block.kind == "thought" for block in self.blocks):
            self.thought_tokens = 0
        if not self.blocks and self.generation.choices[0].token_count:
            yield from self._open(Block(0, "text"))  # clients read the first block unchecked
        if self.blocks:
            self.blocks[-1].cut_short = cut_short
            yield from self._closed(self.blocks[-1])


def note_left_out(kinds: Iterable[str]) -> None:
    """Logs the types of tools that only their vendor's servers can describe or run."""
    if names := sorted({re.sub(r"\W", "_", kind[:40], flags=re.ASCII) for kind in kinds})[:8]:
        logger.info("Hosted tools are left out of a request: %s.", ", ".join(names))


def forced_hosted_tool(kind: str) -> FieldError:
    return FieldError(
        "tool_choice",
        f"forces {kind[:40]!r}, a hosted tool that this server lacks; offer a function instead.",
    )
