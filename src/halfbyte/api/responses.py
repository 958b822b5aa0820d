"""OpenAI's Responses API: /v1/responses, and the routes of stored responses."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from halfbyte.api.blocks import Block, BlocksBody, BlocksTranslator, Events
from halfbyte.api.bodies import (
    Body,
    JsonObject,
    List,
    check_limit,
    check_size,
    described,
)
from halfbyte.api.json_meter import check_together
from halfbyte.api.json_text import Encoded, json_text, to_json
from halfbyte.api.openai.bodies import Count, ResponseFormat
from halfbyte.api.openai.logprobs import Logprobs
from halfbyte.api.openai.replies import describe_error
from halfbyte.api.openai.requests import check_model
from halfbyte.api.protocol import (
    Protocol,
    Route,
    ServedModel,
    StatusError,
    holds_images,
    named_event,
)
from halfbyte.api.response_items import ItemReader
from halfbyte.api.response_store import ID, Stored
from halfbyte.errors import FieldError, HalfbyteError, RequestError
from halfbyte.frontend.events import Output, Token
from halfbyte.frontend.request import Request
from halfbyte.text.tools.input_grammar import INPUT

_LOGPROBS = "message.output_text.logprobs"
_ECHOED = (
    *("instructions", "previous_response_id", "store", "metadata", "tool_choice"),
    *("parallel_tool_calls", "temperature", "top_p", "top_logprobs", "tools"),
)
_UNSUPPORTED = {
    "background": "wait for the reply, or stream it",
    "conversation": "use previous_response_id",
    "prompt": "send instructions and input",
    "moderation": "leave it out",
}
# For each type of item: how its id begins, and the name of its text's events.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
    "tool_search_call": ("tsc", ""),
}
_CALLS = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}


class TextConfig(Body):
    format: ResponseFormat | None = None


class ReasoningConfig(Body):
    effort: str | None = None


class ResponsesBody(BlocksBody):
    input: Annotated[str | List[JsonObject], described("a string or a list of items")] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: JsonObject = Field({})

    tools: List[JsonObject] = Field([])
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | JsonObject,
        described("auto, none, required or a JSON object"),
    ] = "auto"
    parallel_tool_calls: bool = True

    max_completion_tokens: Count | None = Field(
        None, validation_alias=AliasChoices("max_output_tokens", "max_completion_tokens")
    )
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: List[str] = Field([])
    top_logprobs: Count = 0


class ResponsesTranslator(BlocksTranslator):
    """Answers a list of items with more: reasoning, a message and calls."""

    ping_seconds = 15.0

    def __init__(self, model: ServedModel, data: JsonObject) -> None:
        super().__init__()
        self.model, self._body, self._data = model, ResponsesBody.parse(data), data
        body = self._body
        check_model(body.model, model)
        for name, remedy in _UNSUPPORTED.items():
            if data.get(name):
                raise FieldError(name, f"is not supported by this server; {remedy}.")
        self.streams = body.stream
        self._id, self._created_at = model.responses.new_id(), int(time.time())
        self._reader = ItemReader(self.transcript)
        self._scores = bool(body.top_logprobs or _LOGPROBS in body.include)
        self._logprobs = Logprobs(model.frontend.tokenizer, body.return_tokens_as_token_ids)
        self._numbers = count()
        self._history: list[str] = []  # the items so far, if the response is to be stored
        self._items = list(self._look_up())
        self.recalled_bytes = sum(len(item) for _, item in self._items if isinstance(item, str))

    def _look_up(self) -> Iterator[tuple[str, JsonObject | str]]:
        """Yields the conversation's items with their places, a stored one as its JSON text."""
        body = self._body
        if body.previous_response_id is not None:
            earlier = _stored(self.model, body.previous_response_id, "previous_response_id")
            self.recalls_images = earlier.has_images
            yield from (("The previous response's conversation", item) for item in earlier.history)
        if isinstance(body.input, str):
            yield "input", {"role": "user", "content": body.input}
            return
        for index, item in enumerate(body.input):
            where = f"input[{index}]"
            given = [name for name, value in item.items() if value is not None]
            is_reference = item.get("type") == "item_reference" or given == ["id"]
            yield where, self._referred_to(where, item) if is_reference else item

    def _referred_to(self, where: str, reference: JsonObject) -> str:
        item_id = str(reference.get("id"))
        parts = ID.fullmatch(item_id)
        stored = parts and self.model.responses.get(self.model.tenant, f"resp_{parts['response']}")
        if not stored or item_id not in stored.output:
            raise _not_found(self.model, "item", item_id, f"{where}.id")
        return stored.history[stored.output[item_id]]

    def request(self) -> Request:
        body, limits, reader = self._body, self.model.limits, self._reader
        check_limit("top_logprobs", body.top_logprobs, limits.max_logprobs)
        for name in ("tools", "tool_choice", "text", "metadata"):  # each event may repeat them
            check_size(name, self._data.get(name), limits.max_schema_bytes)
        self._check_recalled()
        if body.instructions:
            text = "instructions", {"type": "text", "text": body.instructions}
            self.transcript.add("instructions", "system", [text])
        reader.add_tools("tools", body.tools)
        for where, item in self._items:
            reader.add_item(where, json.loads(item) if isinstance(item, str) else item)
            if body.store:
                self._history.append(item if isinstance(item, str) else to_json(item))
        if not self.transcript.messages:
            raise FieldError("input", "is required, and must hold a message.")
        chat = body.chat(
            self.transcript,
            limits,
            tool_choice=reader.tool_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning.effort,
        )
        self._settings = self._echoed_settings()
        format_ = body.text.format or body.response_format
        return self.request_for(
            body.model_copy(update={"response_format": format_}),
            replace(chat, tool_grammars=reader.grammars),
            body.top_logprobs if self._scores else None,
        )

    def _check_recalled(self) -> None:
        """Holds the stored items to the limits of a body, which they would otherwise outgrow."""
        most = self.model.limits.body_bytes(with_images=self.recalls_images)
        if self.recalled_bytes > most:
            raise RequestError(
                f"The stored items that the request names have over {most} bytes; send a shorter "
                "conversation in input."
            )
        texts = ",".join(item for _, item in self._items if isinstance(item, str))
        check_together("The stored conversation", [texts], self.model.limits)

    def begin_stream(self) -> str:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return self._write({"type": kind, "response": response} for kind in kinds)

    def ping(self) -> str:
        """Codex gives up on a stream with no events, and a comment is none."""
        event = {"type": "response.in_progress", "response": self._response("in_progress")}
        return self._write([event])

    def stream(self, output: Output) -> str:
        text = super().stream(output)
        if output.end:
            kind = "incomplete" if output.end.reason == "length" else "completed"
            text += self._write([{"type": f"response.{kind}", "response": self._whole()}])
        return text

    def streams_slowly(self, output: Output) -> bool:
        return bool(output.end or (self._scores and output.calls))  # a call closes a scored text

    def end_stream(self, error: HalfbyteError | None) -> str:
        if error is None:
            return ""
        failure = {"code": "server_error", "message": str(error)}
        failed = {"type": "response.failed", "response": self._response("failed", error=failure)}
        return self._write([_error(error), failed])

    def _write(self, events: Events) -> str:
        return super()._write(event | {"sequence_number": next(self._numbers)} for event in events)

    def _whole(self) -> Encoded:
        (choice,) = self.generation.choices
        end, items = choice.output.end, [self._item(block) for block in self.blocks]
        fields: JsonObject = {"output": items, "usage": self._usage()}
        if end and end.reason == "length":
            reason = {"reason": "max_output_tokens"}
            response = self._response("incomplete", incomplete_details=reason, **fields)
        else:
            response = self._response("completed", completed_at=int(time.time()), **fields)
        text = json_text(response)
        if self._body.store:
            places = {item["id"]: len(self._history) + n for n, item in enumerate(items)}
            unscored = (self._item(replace(block, tokens=[])) for block in self.blocks)
            history = (*self._history, *map(json_text, unscored))
            has_images = self.recalls_images or holds_images(self._data)
            stored = Stored(text, history, places, has_images)
            self.model.responses.put(self.model.tenant, self._id, stored)
        return Encoded((text,))

    def _response(self, status: str, **fields: object) -> JsonObject:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "model": self.model.names[0],
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **self._settings,
            **fields,
        }

    def _echoed_settings(self) -> JsonObject:
        """Returns what a response repeats of its request, encoded once for all of its events."""
        body, sent = self._body, self._data
        settings = {name: getattr(body, name) for name in _ECHOED} | {
            "max_output_tokens": body.max_completion_tokens or body.max_tokens,
            "text": {"format": {"type": "text"}} | (sent.get("text") or {}),
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "background": False,
            "truncation": "disabled",
        }
        return {name: Encoded.of(value) for name, value in settings.items()}

    def _usage(self) -> JsonObject:
        (choice,) = self.generation.choices
        cached = {"cached_tokens": choice.prefill.cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": len(choice.prompt_ids),
            "input_tokens_details": cached,
            "output_tokens": choice.token_count,
            "output_tokens_details": {"reasoning_tokens": self.thought_tokens},
            "total_tokens": len(choice.prompt_ids) + choice.token_count,
        }

    def _opened(self, block: Block) -> Events:
        item = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index}
        if block.kind == "call":
            yield added | {"item": item}
        else:
            yield added | {"item": item | {"content": []}}
            yield self._about(block, "content_part.added", part=item["content"][0])

    def _grown(self, block: Block, text: str, tokens: Sequence[Token]) -> Events:
        if (kind := self._type(block)) in ("reasoning", "message", "function_call"):
            scores = {"logprobs": self._scored(tokens)} if kind == "message" else {}
            yield self._about(block, f"{_ITEMS[kind][1]}.delta", delta=text, **scores)

    def _closed(self, block: Block) -> Events:
        item = self._item(block)
        events = _ITEMS[item["type"]][1]
        if item["type"] == "function_call":
            yield self._about(block, f"{events}.done", name=item["name"], arguments=block.text)
        elif item["type"] == "custom_tool_call":  # the model wrote its input inside JSON
            yield self._about(block, f"{events}.delta", delta=item["input"])
            yield self._about(block, f"{events}.done", input=item["input"])
        elif block.kind != "call":
            (part,) = item["content"]
            scores = {"logprobs": part["logprobs"]} if block.kind == "text" else {}
            yield self._about(block, f"{events}.done", text=block.text, **scores)
            yield self._about(block, "content_part.done", part=part)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _about(self, block: Block, kind: str, **fields: object) -> JsonObject:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        part = {} if block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{kind}", **place, **part, **fields}

    def _type(self, block: Block) -> str:
        if block.kind == "call":
            return _CALLS[self._reader.offered[block.name].type]
        return "reasoning" if block.kind == "thought" else "message"

    def _item_id(self, block: Block) -> str:
        return f"{_ITEMS[self._type(block)][0]}{self._id.removeprefix('resp')}_{block.index}"

    def _item(self, block: Block) -> JsonObject:
        kind, status = self._type(block), "incomplete" if block.cut_short else "completed"
        item = {"id": self._item_id(block), "type": kind, "status": status}
        if kind == "reasoning":
            return item | {
                "summary": [],
                "content": [{"type": "reasoning_text", "text": block.text}],
            }
        if kind == "message":
            part = {"type": "output_text", "text": block.text, "annotations": []}
            content = [part | {"logprobs": self._scored(block.tokens)}]
            return item | {"role": "assistant", "content": content}
        tool = self._reader.offered[block.name]
        item["call_id"] = f"call_{block.call_id}"
        if kind == "tool_search_call":
            return item | {"execution": "client", "arguments": block.arguments() or {}}
        item |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        return item | ({"arguments": block.text} if tool.type == "function" else _input(block))

    def _scored(self, tokens: Sequence[Token]) -> object:
        return Encoded.of(self._logprobs.for_chat(tokens)["content"]) if self._scores else []


def get_response(model: ServedModel, parameters: JsonObject) -> Encoded:
    """Gives a stored response."""
    if parameters.get("stream", "").lower() == "true":
        raise FieldError("stream", "is not supported for a stored response; fetch it whole.")
    return Encoded((_stored(model, parameters["id"], "response_id").response,))


def delete_response(model: ServedModel, parameters: JsonObject) -> JsonObject:
    """Removes a stored response."""
    if not model.responses.delete(model.tenant, response_id := parameters["id"]):
        raise _not_found(model, "response", response_id, "response_id")
    return {"id": response_id, "object": "response", "deleted": True}


def _stored(model: ServedModel, response_id: str, param: str) -> Stored:
    if stored := model.responses.get(model.tenant, response_id):
        return stored
    raise _not_found(model, "response", response_id, param)


def _not_found(model: ServedModel, kind: str, wanted: str, param: str) -> StatusError:
    return StatusError(
        404,
        f"The {kind} {wanted[:100]!r} is not found: this server keeps only the latest "
        f"{model.responses.max_bytes // 2**20} MiB of those with store set to true, until it "
        "stops. Send the whole conversation in input.",
        param,
    )


def _input(block: Block) -> JsonObject:
    """Returns a custom tool's input: the one text among the arguments, or else all of them."""
    arguments = block.arguments("trailing-strings")
    if arguments is not None and INPUT in arguments:
        arguments = {INPUT: arguments[INPUT]}
    match None if arguments is None else list(arguments.values()):
        case []:
            return {"input": ""}
        case [str(text)]:
            return {"input": text}
    return {"input": block.text}


def _error(error: Exception) -> JsonObject:
    """Returns the event for an error. Clients look for its fields in both of these places."""
    fields: JsonObject = describe_error(error)[1]["error"] | {"code": "server_error"}
    return fields | {"type": "error", "error": fields}


RESPONSES = Protocol(
    "OpenAI Responses",
    describe_error,
    lambda error: named_event(_error(error)),
    [
        Route("POST", "/v1/responses", ResponsesTranslator, ResponsesBody),
        Route("GET", "/v1/responses/{id}", get_response),
        Route("DELETE", "/v1/responses/{id}", delete_response),
    ],
)
