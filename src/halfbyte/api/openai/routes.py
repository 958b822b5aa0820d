"""The routes of the OpenAI API and vLLM's for tokenizing, with those that generate nothing."""

import time

from halfbyte.api.bodies import JsonObject
from halfbyte.api.openai.adapters import LoadBody, UnloadBody, load_adapter, unload_adapter
from halfbyte.api.openai.bodies import (
    ChatBody,
    CompletionBody,
    ConversationBody,
    DetokenizeBody,
    TokenizeBody,
)
from halfbyte.api.openai.embeddings import EmbeddingBody, EmbeddingTranslator
from halfbyte.api.openai.replies import DONE, ChatTranslator, CompletionTranslator, describe_error
from halfbyte.api.openai.requests import check_model
from halfbyte.api.protocol import Protocol, Route, ServedModel, event
from halfbyte.errors import FieldError, RequestError

_STARTED = int(time.time())


def list_models(model: ServedModel, _: JsonObject) -> JsonObject:
    """Lists the model under each of its names, and then its adapters."""
    cards = [_card(model.chosen_by({"model": name}), name) for name in model.all_names]
    return {"object": "list", "data": cards}


def show_model(model: ServedModel, parameters: JsonObject) -> JsonObject:
    """Describes the model or an adapter, if this is one of their names."""
    model = model.chosen_by({"model": (name := parameters["name"])})
    check_model(name, model)
    return _card(model, name if name in model.names else model.names[0])


def tokenizer_info(model: ServedModel, _: JsonObject) -> JsonObject:
    """Gives what a client needs to tokenize through this server, with no tokenizer of its own."""
    tokenizer = model.frontend.tokenizer
    ends = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    info = {
        name: None if token is None else tokenizer.token_text(token) for name, token in ends.items()
    }
    template = model.frontend.chat.template
    return {"tokenizer_class": tokenizer.description, "chat_template": template, **info}


def tokenize(model: ServedModel, data: JsonObject) -> JsonObject:
    """Gives the token ids of `prompt` or `messages`."""
    body, tokenizer = TokenizeBody.parse(data), model.frontend.tokenizer
    check_model(body.model, model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages (or inputs, for TGI's reply).")
    if body.prompt is None:
        ids = conversation_ids(model, data)
    else:
        ids = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    return {
        "count": len(ids),
        "max_model_len": model.frontend.max_model_len,
        "tokens": iter(ids),
        "token_strs": map(tokenizer.token_text, ids) if body.return_token_strs else None,
    }


def detokenize(model: ServedModel, data: JsonObject) -> JsonObject:
    """Gives the text of token ids, special tokens included."""
    body, tokenizer = DetokenizeBody.parse(data), model.frontend.tokenizer
    check_model(body.model, model)
    if max(body.tokens, default=0) >= tokenizer.size:
        raise FieldError("tokens", f"holds an id past the tokenizer's last, {tokenizer.size - 1}.")
    return {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}


def conversation_ids(model: ServedModel, data: JsonObject) -> list[int]:
    conversation = ConversationBody.parse(data).conversation(model.limits)
    return model.frontend.encode(conversation, any_length=True, pixels=False).token_ids


def _card(model: ServedModel, name: str) -> JsonObject:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "halfbyte",
        "root": model.root,
        "parent": model.parent,
        "max_model_len": model.frontend.max_model_len,
        "input_modalities": ["text", "image"] if model.frontend.takes_images else ["text"],
    }


OPENAI = Protocol(
    "OpenAI",
    describe_error,
    lambda error: event(describe_error(error)[1]) + DONE,
    [
        Route("POST", "/v1/completions", CompletionTranslator, CompletionBody),
        Route("POST", "/v1/chat/completions", ChatTranslator, ChatBody),
        Route("POST", "/v1/embeddings", EmbeddingTranslator, EmbeddingBody),
        Route("GET", "/v1/models", list_models),
        Route("GET", "/v1/models/{name:path}", show_model),
        Route("POST", "/v1/load_lora_adapter", load_adapter, LoadBody),
        Route("POST", "/v1/unload_lora_adapter", unload_adapter, UnloadBody),
        Route("GET", "/tokenizer_info", tokenizer_info),
        Route("POST", "/tokenize", tokenize, TokenizeBody),
        Route("POST", "/detokenize", detokenize, DetokenizeBody),
        Route("POST", "/invocations", ChatTranslator, ChatBody, key="messages"),
        Route("POST", "/invocations", CompletionTranslator, CompletionBody, key="prompt"),
    ],
)
