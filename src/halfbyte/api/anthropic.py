"""Anthropic's Messages API: /v1/messages and /v1/messages/count_tokens."""

import json
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from halfbyte.api.blocks import (
    Block,
    BlocksBody,
    BlocksTranslator,
    Events,
    forced_hosted_tool,
    note_left_out,
)
from halfbyte.api.bodies import Body, FieldError, JsonObject, List, Strings, described
from halfbyte.api.openai.bodies import Count, ResponseFormat
from halfbyte.api.openai.requests import check_model
from halfbyte.api.protocol import Protocol, Route, ServedModel, named_event, status_of
from halfbyte.api.transcript import (
    Part,
    Transcript,
    function_call,
    image_part,
    objects,
    optional,
    refuse_type,
    required,
    text_part,
)
from halfbyte.errors import HalfbyteError
from halfbyte.frontend.events import Output, Token
from halfbyte.frontend.request import Request
from halfbyte.options import Limits
from halfbyte.text.chat.conversation import Conversation

# Claude Code's first system block changes with each request, and would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SIGNATURE = "halfbyte"  # clients send back only thoughts that have one; nothing checks it
_BUDGETS = {"low": 4096, "medium": 16_384}  # the most tokens of thought that stand for an effort
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[str | List[JsonObject], described("a string or a list of blocks")]
    clear_at: Literal["never", "next_user_message"] = "never"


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


class CountBody(BlocksBody):
    messages: List[Message] = Field(min_length=1)
    system: Annotated[str | List[JsonObject], described("a string or a list of blocks")] = ""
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
        if system := list(_without_billing_header(_parts("system", self.system))):
            transcript.add("system", "system", system)
        users = [index for index, message in enumerate(self.messages) if message.role == "user"]
        for index, message in enumerate(self.messages):
            if message.clear_at == "never" or not users or users[-1] <= index:
                _add_message(transcript, f"messages[{index}]", message)
        is_prefilled = _open_last_answer(transcript)
        return self.chat(
            transcript,
            limits,
            tool_choice=self._add_tools(transcript),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=is_prefilled,
            reasoning_effort=self._effort(),
        )

    def _add_tools(self, transcript: Transcript) -> JsonObject | str:
        """Adds the tools that the client runs, and returns the choice among them."""
        choice, hosted = self.tool_choice, ["mcp_servers"] if self.mcp_servers else []
        for where, tool in objects("tools", self.tools):
            if (kind := optional(where, tool, "type", str)) in (None, "custom"):
                _add_tool(transcript, where, tool)
            elif choice.type == "tool" and choice.name == tool.get("name"):
                raise forced_hosted_tool(kind)
            else:
                hosted.append(kind)
        if hosted and choice.type == "any" and not transcript.tools:
            raise forced_hosted_tool(hosted[-1])
        note_left_out(hosted)
        if choice.type == "tool" and choice.name is None:
            raise FieldError("tool_choice.name", "is required.")
        return _CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}}

    def _effort(self) -> str | None:
        thinking, effort = self.thinking, self.output_config.effort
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


def _add_message(transcript: Transcript, where: str, message: Message) -> None:
    parts: list[Part] = []
    thoughts, calls = [], []
    for at, block in objects(f"{where}.content", message.content):
        match message.role, block.get("type"):
            case "assistant", "thinking":
                thoughts.append(required(at, block, "thinking", str))
            case "assistant", "redacted_thinking":  # another model's, which only that one can read
                pass
            case "assistant", "tool_use":
                call_id, name = required(at, block, "id", str), required(at, block, "name", str)
                calls.append(function_call(call_id, name, required(at, block, "input", dict)))
            case "user", "tool_result":  # results must come straight after their calls
                call_id = required(at, block, "tool_use_id", str)
                transcript.add(at, "tool", _result(at, block), tool_call_id=call_id)
            case _:
                parts += _parts_of_block(at, block)
    if message.role == "assistant":
        transcript.add_answer(where, parts, "\n".join(thoughts), calls)
    elif parts:
        transcript.add(where, message.role, parts)
    elif message.role == "user" and not message.content:
        raise FieldError(f"{where}.content", "is empty; give it at least one block.")


def _open_last_answer(transcript: Transcript) -> bool:
    """Says whether the last message is an answer to go on with. An empty one is removed."""
    last = transcript.messages[-1] if transcript.messages else {}
    if last.get("role") != "assistant" or last["tool_calls"]:
        return False
    if last["reasoning"] or any(part.get("text") != "" for part in last["content"]):
        return True
    transcript.messages.pop()
    return False


def _result(where: str, block: JsonObject) -> Iterator[Part]:
    if optional(where, block, "is_error", bool):
        yield text_part(where, "Error:")
    if (content := block.get("content")) is not None:
        yield from _parts(f"{where}.content", content)


def _parts(where: str, content: object) -> Iterator[Part]:
    for at, block in objects(where, content):
        yield from _parts_of_block(at, block)


def _parts_of_block(where: str, block: JsonObject) -> Iterator[Part]:
    match block.get("type"):
        case "text":
            yield text_part(where, required(where, block, "text", str))
        case "image":
            source = required(where, block, "source", dict)
            yield image_part(where, _image_url(f"{where}.source", source))
        case "document":
            yield from _labels(where, block, "title", "context")
            yield from _document(f"{where}.source", required(where, block, "source", dict))
        case "search_result":
            yield from _labels(where, block, "title", "source")
            yield from _parts(f"{where}.content", block.get("content"))
        case "tool_reference":  # deferred tools are offered from the start
            name = required(where, block, "tool_name", str)
            yield text_part(where, f"You can call the tool {name}.")
        case kind:
            refuse_type(where, kind, "here a block can be text, an image or a document of text")


def _labels(where: str, block: JsonObject, *names: str) -> Iterator[Part]:
    for name in names:
        if label := optional(where, block, name, str):
            yield text_part(where, f"{name.title()}: {label}")


def _image_url(where: str, source: JsonObject) -> str:
    if source.get("type") == "url":
        return required(where, source, "url", str)
    if source.get("type") != "base64":
        refuse_type(where, source.get("type"), "send the image as base64 or by its url")
    media_type = required(where, source, "media_type", str)
    return f"data:{media_type};base64,{required(where, source, 'data', str)}"


def _document(where: str, source: JsonObject) -> Iterator[Part]:
    if source.get("type") == "text":
        yield text_part(where, required(where, source, "data", str))
    elif source.get("type") == "content":
        yield from _parts(f"{where}.content", source.get("content"))
    else:
        refuse_type(where, source.get("type"), "a document such as a PDF must be sent as text")


def _without_billing_header(parts: Iterator[Part]) -> Iterator[Part]:
    for where, part in parts:
        if (text := part.get("text", "")).startswith(_BILLING_HEADER):
            where, part = text_part(where, text.partition("\n")[2].lstrip("\n"))
        if part.get("text") != "":
            yield where, part


def _add_tool(transcript: Transcript, where: str, tool: JsonObject) -> None:
    description = optional(where, tool, "description", str)
    if examples := optional(where, tool, "input_examples", list):
        shown = json.dumps(examples, ensure_ascii=False)
        description = f"{description or ''}\nExamples of its input: {shown}".lstrip()
    transcript.add_tool(
        where,
        name=required(where, tool, "name", str),
        description=description,
        parameters=required(where, tool, "input_schema", dict),
        strict=optional(where, tool, "strict", bool) or None,
    )
