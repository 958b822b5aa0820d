"""The routes of the OpenAI API, and vLLM's for tokenizing."""

import time

from fastapi import APIRouter, Request, Response

from halfbyte.errors import RequestError
from halfbyte.server.bodies import FieldError, JsonObject
from halfbyte.server.openai.chat import conversation_ids, prepare_chat
from halfbyte.server.openai.completions import prepare_completion
from halfbyte.server.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    ModelBody,
    TokenizeBody,
)
from halfbyte.server.openai.translate import check_model
from halfbyte.server.service import Service, ServiceDependency
from halfbyte.server.wire import json_response, read_json, takes

router = APIRouter(tags=["OpenAI"])
_STARTED = int(time.time())


@router.post("/v1/completions", openapi_extra=takes(CompletionBody))
async def completions(request: Request, service: ServiceDependency) -> Response:
    """Continues one or more prompts of text or token ids."""
    reply = await service.prepare(prepare_completion, service, await read_json(request))
    return await reply.send(service)


@router.post("/v1/chat/completions", openapi_extra=takes(ChatBody))
async def chat_completions(request: Request, service: ServiceDependency) -> Response:
    """Answers a conversation."""
    reply = await service.prepare_conversation(prepare_chat, await read_json(request))
    return await reply.send(service)


@router.get("/v1/models")
async def models(service: ServiceDependency) -> Response:
    """The one model, under each of its names."""
    cards = [_card(service, name) for name in service.model.names]
    return json_response({"object": "list", "data": cards})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: ServiceDependency) -> Response:
    check_model(ModelBody(model=name), service.model)
    names = service.model.names
    return json_response(_card(service, name if name in names else names[0]))


@router.get("/tokenizer_info")
async def tokenizer_info(service: ServiceDependency) -> Response:
    """What a client needs to tokenize through this server, with no tokenizer of its own."""
    tokenizer = service.frontend.tokenizer
    ends = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    info = {
        name: None if token is None else tokenizer.token_text(token) for name, token in ends.items()
    }
    template = service.frontend.chat.template
    return json_response(
        {"tokenizer_class": tokenizer.description, "chat_template": template, **info}
    )


@router.post("/detokenize", openapi_extra=takes(DetokenizeBody))
async def detokenize(request: Request, service: ServiceDependency) -> Response:
    """The text of token ids, special tokens included."""
    return await service.prepare(_detokenize, service, await read_json(request))


async def tokenize(service: Service, data: JsonObject) -> Response:
    return await service.prepare_conversation(_tokenize, data)


def _tokenize(service: Service, data: JsonObject) -> Response:
    body, tokenizer = TokenizeBody.parse(data), service.frontend.tokenizer
    check_model(body, service.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages (or inputs, for TGI's reply).")
    if body.prompt is None:
        ids = conversation_ids(service, data)
    else:
        ids = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    return json_response(
        {
            "count": len(ids),
            "max_model_len": service.frontend.max_model_len,
            "tokens": ids,
            "token_strs": list(map(tokenizer.token_text, ids)) if body.return_token_strs else None,
        }
    )


def _detokenize(service: Service, data: JsonObject) -> Response:
    body, tokenizer = DetokenizeBody.parse(data), service.frontend.tokenizer
    check_model(body, service.model)
    if max(body.tokens, default=0) >= tokenizer.size:
        raise FieldError("tokens", f"holds an id past the tokenizer's last, {tokenizer.size - 1}.")
    return json_response({"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)})


def _card(service: Service, name: str) -> JsonObject:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "halfbyte",
        "root": service.model.root,
        "parent": None,
        "max_model_len": service.frontend.max_model_len,
        "input_modalities": ["text", "image"] if service.frontend.takes_images else ["text"],
    }
