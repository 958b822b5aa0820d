"""JSON and server-sent events as both protocols read and write them."""

import asyncio
import codecs
import json
from collections.abc import AsyncIterator, Callable, Mapping
from importlib.metadata import version
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import from_json

from halfbyte.server.bodies import Body, JsonObject

VERSION = version("halfbyte")
LOWEST_LOGPROB = -9999.0  # JSON has no infinity

# ASCII only: some clients take a raw U+2028 for the end of an event's line.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


async def read_json(request: Request) -> JsonObject:
    """The body, whatever its content type says. NaN and lone surrogates are not JSON."""
    content = (await request.body()).removeprefix(codecs.BOM_UTF8)
    try:
        data = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        hint = " (a lone surrogate is no character)" if "hex escape" in str(error) else ""
        raise HTTPException(400, f"The body is not valid JSON: {error}{hint}.") from None
    if not isinstance(data, dict):
        raise HTTPException(400, "The body must be a JSON object.")
    return data


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(content), status, headers, "application/json")


async def large_response(
    build: Callable[[], object], headers: Mapping[str, str] | None = None
) -> Response:
    """Builds a reply on a thread: a million log-probabilities must not stall other streams."""
    return await asyncio.to_thread(lambda: json_response(build(), headers=headers))


def event(content: object) -> str:
    return f"data: {_encode(content)}\n\n"


def event_stream(events: AsyncIterator[str], headers: Mapping[str, str] | None = None) -> Response:
    unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(events, 200, unbuffered | dict(headers or {}), "text/event-stream")


def floored(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, LOWEST_LOGPROB)


def takes(*bodies: type[Body]) -> JsonObject:
    """The OpenAPI description of a route that reads one of these bodies by itself."""
    schemas = [body.model_json_schema() for body in bodies]
    schemas = [_inlined(schema, schema.pop("$defs", {})) for schema in schemas]
    schema = {"anyOf": schemas} if len(schemas) > 1 else schemas[0]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _inlined(node: Any, definitions: JsonObject) -> Any:
    if isinstance(node, list):
        return [_inlined(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    return {key: _inlined(value, definitions) for key, value in node.items()}
