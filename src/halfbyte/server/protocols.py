"""Both protocols on one port: their routes, the paths they share, and whose errors to speak."""

from collections.abc import Mapping
from types import ModuleType

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from halfbyte.errors import HalfbyteError
from halfbyte.server.openai import errors as openai_errors
from halfbyte.server.openai import routes as openai
from halfbyte.server.openai.requests import ChatBody, CompletionBody, TokenizeBody
from halfbyte.server.service import ServiceDependency
from halfbyte.server.tgi import errors as tgi_errors
from halfbyte.server.tgi import routes as tgi
from halfbyte.server.tgi.requests import GenerateBody, RootBody
from halfbyte.server.wire import json_response, read_json, takes

_OPENAI_PATHS = ("/v1/", "/tokenize", "/detokenize")  # and so /tokenizer_info

_shared = APIRouter()


def mount(app: FastAPI) -> None:
    for router in (openai.router, tgi.router, _shared):
        app.include_router(router)
    app.add_exception_handler(HalfbyteError, _on_error)
    app.add_exception_handler(HTTPException, _on_error)


def error_response(
    path: str, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """An error in the shape that the clients of `path` read."""
    return json_response(_errors_of(path).error_body(status, message), status, headers)


@_shared.post("/tokenize", openapi_extra=takes(TokenizeBody, GenerateBody))
async def tokenize(request: Request, service: ServiceDependency) -> Response:
    """TGI's route for a body with `inputs`; vLLM's for one with `prompt` or `messages`."""
    data = await read_json(request)
    if "inputs" in data:
        request.state.errors = tgi_errors
        return await tgi.tokenize(service, data)
    return await openai.tokenize(service, data)


@_shared.post("/invocations", openapi_extra=takes(RootBody, ChatBody, CompletionBody))
async def invocations(request: Request, service: ServiceDependency) -> Response:
    """SageMaker's one route: takes the body of /, /v1/chat/completions or /v1/completions."""
    data = await read_json(request)
    if "messages" not in data and "prompt" not in data:
        return await tgi.generate_either_way(request, service)
    request.state.errors = openai_errors
    route = openai.chat_completions if "messages" in data else openai.completions
    return await route(request, service)


def _errors_of(path: str) -> ModuleType:
    return openai_errors if path.startswith(_OPENAI_PATHS) else tgi_errors


async def _on_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        return error_response(path, error.status_code, error.detail, error.headers)
    status, body = getattr(request.state, "errors", _errors_of(path)).describe(error)
    return json_response(body, status)
