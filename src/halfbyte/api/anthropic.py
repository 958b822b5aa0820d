"""Anthropic's Messages API: /v1/messages and /v1/messages/count_tokens."""

import json
import uuid
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from halfbyte.api.anthropic_content import BlockReader
from halfbyte.api.blocks import (
    Block,
    BlocksBody,
    BlocksTranslator,
    Events,
    note_left_out,
)
from halfbyte.api.bodies import Body, JsonObject, List, Strings, described
from halfbyte.api.openai.bodies import Count, ResponseFormat
from halfbyte.api.openai.requests import check_model
from halfbyte.api.protocol import Protocol, Route, ServedModel, named_event, status_of
from halfbyte.api.transcript import (
    Transcript,
)
from halfbyte.errors import FieldError, HalfbyteError
from halfbyte.frontend.events import Output, Token
from halfbyte.frontend.request import Request
from halfbyte.options import Limits
from halfbyte.text.chat.conversation import Conversation

_SIGNATURE = "halfbyte"  # clients send back only thoughts that have one; nothing checks it
_BUDGETS = {"low": 4096, "medium": 16_384}  # the most tokens of thought that stand for an effort
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


Blocks = Annotated[str | List[JsonObject], described("a string or a list of blocks")]


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: ResponseFormat | None = None


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field([])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig | None = None


class CountBody(BlocksBody):
    messages: List[Message] = Field(min_length=1)
    system: Blocks = ""
    tools: List[JsonObject] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # the older place of `output_config.format`
    stop: Strings = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    mcp_servers: List[JsonObject] = Field([])
    thread: JsonObject | None = None
    compaction: JsonObject | None = None

    def conversation(self, transcript: Transcript, limits: Limits) -> Conversation:
        """Fills `transcript`, and returns the chat that it then holds."""
        for name in ("thread", "compaction"):
            if getattr(self, name):
                raise FieldError(name, "is not supported; send the whole conversation instead.")
        reader, choice = BlockReader(transcript), self.tool_choice
        reader.add_tools(self.tools)
        reader.add_system(self.system)
        users = [index for index, message in enumerate(self.messages) if message.role == "user"]
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or not users or users[-1] <= index:
                reader.add_message(f"messages[{index}]", message.role, message.content)
        is_prefilled = reader.open_last_answer()
        note_left_out([*reader.hosted.values(), *["mcp_servers"] * bool(self.mcp_servers)])
        return self.chat(
            transcript,
            limits,
            tool_choice=reader.tool_choice(choice.type, choice.name),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=is_prefilled,
            reasoning_effort=self._effort(),
        )

    def _effort(self) -> str | None:
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        efforts = (config.effort for config in reversed(configs) if config)
        thinking, effort = self.thinking, next(filter(None, efforts), None)
        if thinking and thinking.type == "disabled":
            return "none"
        if effort or not thinking:
            return effort
        budget = thinking.budget_tokens or _BUDGETS["medium"]
        return next((name for name, most in _BUDGETS.items() if budget <= most), "high")


class MessagesBody(CountBody):
    max_tokens: Count
    max_completion_tokens: None = None


class MessagesTranslator(BlocksTranslator):
    """Answers a conversation with blocks of thought, text and tool use."""

    ping_seconds = 1.0

    def __init__(self, model: ServedModel, data: JsonObject) -> None:
        super().__init__()
        self.model, self._body = model, MessagesBody.parse(data)
        check_model(self._body.model, model)
        self.streams = self._body.stream
        self._id = f"msg_{uuid.uuid4().hex}"
        self._started = False

    def request(self) -> Request:
        body = self._body
        chat = body.conversation(self.transcript, self.model.limits)
        format_ = body.output_config.format or body.output_format or body.response_format
        if chat.continue_final_message and format_ and format_.type != "text":
            raise FieldError(
                "output_config.format",
                "applies to a whole answer, so it cannot continue a prefilled one; leave one out.",
            )
        return self.request_for(body.model_copy(update={"response_format": format_}), chat)

    def stream(self, output: Output) -> str:
        return self._start() + super().stream(output)

    def ping(self) -> str:
        return self._start() + named_event({"type": "ping"})

    def end_stream(self, error: HalfbyteError | None) -> str:
        if error:
            return _error_event(error)
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self._write([delta, {"type": "message_stop"}])

    def _start(self) -> str:
        """The first event waits for a token or a ping, so that it mostly knows what was cached."""
        if self._started:
            return ""
        self._started = True
        unfinished: JsonObject = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage() | {"output_tokens": 0}
        return named_event(
            {"type": "message_start", "message": self._head() | unfinished | {"usage": usage}}
        )

    def _whole(self) -> JsonObject:
        content = list(map(_content, self.blocks))
        return self._head() | {"content": content} | self._stop() | {"usage": self._usage()}

    def _head(self) -> JsonObject:
        model = self.model.names[0]
        return {"id": self._id, "type": "message", "role": "assistant", "model": model}

    def _opened(self, block: Block) -> Events:
        unsigned = {"signature": ""} if block.kind == "thought" else {}
        yield _about(block, "start", content_block=_content(block) | unsigned)

    def _grown(self, block: Block, text: str, tokens: Sequence[Token]) -> Events:
        if block.kind == "text":
            yield _about(block, "delta", delta={"type": "text_delta", "text": text})
        elif block.kind == "thought":
            yield _about(block, "delta", delta={"type": "thinking_delta", "thinking": text})

    def _closed(self, block: Block) -> Events:
        if block.kind == "thought":
            yield _about(block, "delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        elif block.kind == "call":  # in one piece, since clients fail on JSON that is not valid
            text = json.dumps(_content(block)["input"], ensure_ascii=False)
            yield _about(block, "delta", delta={"type": "input_json_delta", "partial_json": text})
        yield _about(block, "stop")

    def _stop(self) -> JsonObject:
        (choice,) = self.generation.choices
        end, sequence = choice.output.end, None
        assert end
        if end.reason == "length":
            as_asked = choice.token_count >= self._body.max_tokens
            reason = "max_tokens" if as_asked else "model_context_window_exceeded"
        elif isinstance(end.matched, str) and end.matched in self._stops():
            reason, sequence = "stop_sequence", end.matched
        else:
            reason = "tool_use" if choice.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stops(self) -> list[str]:
        """Returns the caller's stop strings. Those of the checkpoint end a turn."""
        stop = self._body.stop
        return [stop] if isinstance(stop, str) else stop

    def _usage(self) -> JsonObject:
        (choice,) = self.generation.choices
        cached = choice.prefill.cached_tokens
        return {
            "input_tokens": len(choice.prompt_ids) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": choice.token_count,
            "output_tokens_details": {"thinking_tokens": self.thought_tokens},
        }


def count_tokens(model: ServedModel, data: JsonObject) -> JsonObject:
    """Gives the number of tokens in the prompt that /v1/messages would make."""
    body, transcript = CountBody.parse(data), Transcript()
    check_model(body.model, model)
    with transcript.naming_origins():
        chat = body.conversation(transcript, model.limits)
        prompt = model.frontend.encode(chat, any_length=True, pixels=False)
    return {"input_tokens": len(prompt.token_ids)}


def describe_error(error: Exception) -> tuple[int, JsonObject]:
    status = status_of(error, refused=400, failed=500)
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": str(error)}}


def _error_event(error: Exception) -> str:
    return named_event(describe_error(error)[1])


ANTHROPIC = Protocol(
    "Anthropic Messages",
    describe_error,
    _error_event,
    [
        Route("POST", "/v1/messages", MessagesTranslator, MessagesBody),
        Route("POST", "/v1/messages/count_tokens", count_tokens, CountBody),
    ],
)


def _about(block: Block, change: str, **fields: object) -> JsonObject:
    return {"type": f"content_block_{change}", "index": block.index, **fields}


def _content(block: Block) -> JsonObject:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if (arguments := block.arguments()) is None:
        arguments = {"INVALID_JSON": block.text} if block.text else {}  # as Anthropic advises
    call_id = f"toolu_{block.call_id}"
    return {"type": "tool_use", "id": call_id, "name": block.name, "input": arguments}
