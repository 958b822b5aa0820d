"""Serves the routes of every protocol in `api/` on one port."""

import asyncio
import codecs
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from itertools import islice
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.routing import compile_path

from halfbyte.api.anthropic import ANTHROPIC
from halfbyte.api.bodies import JsonObject
from halfbyte.api.json_text import json_pieces, to_json
from halfbyte.api.llama_cpp import LLAMA_CPP
from halfbyte.api.openai.routes import OPENAI
from halfbyte.api.protocol import (
    Protocol,
    Route,
    ServedModel,
    StatusError,
    Translator,
    holds_images,
    status_of,
)
from halfbyte.api.responses import RESPONSES
from halfbyte.api.tgi import TGI
from halfbyte.errors import HalfbyteError
from halfbyte.server.access_log import RECORD, RequestRecord
from halfbyte.server.service import Service
from halfbyte.server.stream import OutputStream

PROTOCOLS = (OPENAI, RESPONSES, ANTHROPIC, LLAMA_CPP, TGI)

_OWNERS = {route.path: each for each in PROTOCOLS for route in each.routes if not route.key}
_HANDLERS = {route.path: compile_path(route.path)[0] for each in PROTOCOLS for route in each.routes}
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}

_Shared = Sequence[tuple[Protocol, Route]]  # the routes of one method and path


def mount(app: FastAPI, service: Service) -> None:
    by_path: dict[tuple[str, str], list[tuple[Protocol, Route]]] = defaultdict(list)
    for protocol in PROTOCOLS:
        for route in protocol.routes:
            by_path[route.method, route.path].append((protocol, route))
    for (_, path), shared in by_path.items():
        shared.sort(key=lambda pair: pair[1].key is None)  # the one that takes any body is last
        app.add_api_route(path, _endpoint(service, shared), **_description(shared))
    app.add_exception_handler(HTTPException, _no_route)


def protocol_of(path: str) -> Protocol:
    """Returns the protocol whose clients call `path`, which need not be a route."""
    owner = _OWNERS.get(path) or _OWNERS.get("/".join(path.split("/")[:3]))
    return owner or (OPENAI if path.startswith("/v1/") else TGI)


def error_response(path: str, error: Exception, headers: Mapping[str, str] | None) -> Response:
    """Returns an error in the shape that the clients of `path` read."""
    status, body = protocol_of(path).describe_error(error)
    return _json_response(body, status, headers)


def handler_of(path: str) -> str:
    """Returns the path of the route that takes `path`, as metrics name it, or "none"."""
    return next((name for name, pattern in _HANDLERS.items() if pattern.match(path)), "none")


def _endpoint(service: Service, shared: _Shared) -> Callable[[Request], Any]:
    async def endpoint(request: Request) -> Response:
        protocol, route = shared[-1]
        record: RequestRecord = request.scope[RECORD]
        model = replace(service.model, tenant=record.tenant)
        try:
            if route.body is None:
                parameters = {**request.query_params, **request.path_params}
                return _reply(service, route.handler(model, parameters))
            content = await request.body()
            data = await service.read(lambda: _parse(content), len(content))
            protocol, route = next((pair for pair in shared if pair[1].key in data), shared[-1])
            model = model.chosen_by(data)
            return await _answer(service, model, route, data, len(content), record)
        except HalfbyteError as error:
            _note_failure(service, route, record, error)
            status, body = protocol.describe_error(error)
            return _json_response(body, status)

    return endpoint


def _parse(content: bytes) -> JsonObject:
    """Reads a body as JSON, whatever its content type says. NaN and lone surrogates are refused."""
    try:
        data = from_json(
            content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        hint = " (a lone surrogate is no character)" if "hex escape" in str(error) else ""
        raise StatusError(400, f"The body is not valid JSON: {error}{hint}.") from None
    if not isinstance(data, dict):
        raise StatusError(400, "The body must be a JSON object.")
    return data


def _note_failure(service: Service, route: Route, record: RequestRecord, error: Exception) -> None:
    record.note(error)
    invalid = status_of(error, refused=400, failed=500) < 429
    if invalid and isinstance(route.handler, type) and not record.streams:
        service.metrics.refused("validation")


async def _answer(
    service: Service,
    model: ServedModel,
    route: Route,
    data: JsonObject,
    size: int,
    record: RequestRecord,
) -> Response:
    handler = route.handler
    sees = model.frontend.takes_images and await service.read(lambda: holds_images(data), size)
    if not isinstance(handler, type):
        return await service.prepare(
            lambda: _reply(service, handler(model, data)), size, has_images=sees
        )
    translator: Translator = await service.read(lambda: handler(model, data), size)

    async def start() -> OutputStream:
        work = partial(service.prepare_generation, translator)
        generation = await service.prepare(
            work, size + translator.recalled_bytes, has_images=sees or translator.recalls_images
        )
        record.streams.append(service.submit(generation, record.received_at))
        return record.streams[-1]

    async def events(stream: OutputStream | None) -> AsyncIterator[str]:
        failure = None
        try:
            async for text in _texts(service, translator, stream or await start()):
                yield text
        except HalfbyteError as error:
            _note_failure(service, route, record, failure := error)
        if text := translator.end_stream(failure):
            yield text

    if translator.streams:
        stream = None if translator.refuses_in_stream else await start()
        headers = {**_UNBUFFERED, **translator.headers()}
        return StreamingResponse(events(stream), 200, headers, "text/event-stream")
    await (await start()).wait()
    # On a thread: a million log-probabilities must not stall other streams.
    return await asyncio.to_thread(
        lambda: _reply(service, translator.reply(), translator.headers())
    )


async def _texts(
    service: Service, translator: Translator, stream: OutputStream
) -> AsyncIterator[str]:
    """Yields a stream's events up to its end, with a ping whenever it has long been silent."""
    clock, silence = asyncio.get_running_loop().time, translator.ping_seconds
    text, ping_at = translator.begin_stream(), None
    while True:
        if text:
            yield text
        if silence and (text or not ping_at):
            ping_at = clock() + silence
        try:
            async with asyncio.timeout_at(ping_at) if silence else nullcontext():
                output = await anext(stream)
        except StopAsyncIteration:
            return
        except TimeoutError:
            text = translator.ping()
            continue
        if translator.streams_slowly(output):
            text = await service.write(partial(translator.stream, output))
        else:
            text = translator.stream(output)


def _reply(service: Service, content: object, headers: Mapping[str, str] | None = None) -> Response:
    """Returns a JSON value as a response. A large one is encoded on threads, as it is sent."""
    pieces = json_pieces(content)
    first = list(islice(pieces, 2))
    if len(first) == 1:
        return Response(first[0], 200, headers, "application/json")

    async def all_pieces() -> AsyncIterator[str]:
        while first:
            yield first.pop(0)
        while piece := await service.write(lambda: next(pieces, "")):
            yield piece

    return StreamingResponse(all_pieces(), 200, headers, "application/json")


def _json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content), status, headers, "application/json")


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    how = "" if error.status_code == HTTPStatus.NOT_FOUND else f" for {request.method}"
    message = f"There is no such route{how}. This server has these APIs. {_list_of_routes()}"
    refusal = StatusError(error.status_code, message)
    request.scope[RECORD].fields["reason"] = HTTPStatus(error.status_code).phrase
    return error_response(request.scope["path"], refusal, error.headers)


def _list_of_routes() -> str:
    def listed(protocol: Protocol) -> str:
        names = (f"{route.method} {route.path.replace(':path', '')}" for route in protocol.routes)
        return f"{protocol.name}: {', '.join(dict.fromkeys(names))}."

    return " ".join(map(listed, PROTOCOLS))


def _description(shared: _Shared) -> JsonObject:
    """Returns the arguments with which FastAPI describes a path in /openapi.json."""
    routes = [route for _, route in shared]
    extra: JsonObject = {}
    if names := re.findall(r"{(\w+)", routes[0].path):
        text = {"in": "path", "required": True, "schema": {"type": "string"}}
        extra["parameters"] = [{"name": name, **text} for name in names]
    if schemas := [route.body.model_json_schema() for route in routes if route.body]:
        schemas = [_inlined(schema, schema.pop("$defs", {})) for schema in schemas]
        schema = {"anyOf": schemas} if len(schemas) > 1 else schemas[0]
        content = {"application/json": {"schema": schema}}
        extra["requestBody"] = {"required": True, "content": content}
    return {
        "methods": [routes[0].method],
        "name": re.sub(r"\W+", "_", routes[0].path).strip("_") or "root",
        "description": "\n\n".join(route.handler.__doc__ or "" for route in routes),
        "tags": sorted({protocol.name for protocol, _ in shared}),
        "openapi_extra": extra,
    }


def _inlined(node: Any, definitions: JsonObject) -> Any:
    if isinstance(node, list):
        return [_inlined(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    return {key: _inlined(value, definitions) for key, value in node.items()}
