"""From the fields that completions and chat share to a `Request`."""

import reprlib
from collections.abc import Sequence
from typing import Any

from halfbyte.api.bodies import (
    Grammar,
    JsonObject,
    check_limit,
    check_size,
    grammar_fields,
    sampling_fields,
    temperature_for,
)
from halfbyte.api.openai.bodies import GenerationBody, ResponseFormat, StructuredOutputs
from halfbyte.api.protocol import ServedModel, StatusError
from halfbyte.errors import FieldError, RequestError
from halfbyte.frontend.request import Prompt, Request
from halfbyte.options import Limits
from halfbyte.sampling import STRUCTURES, Sampling
from halfbyte.text.chat.conversation import Conversation
from halfbyte.text.tools.definitions import parse_tools

PLACEHOLDER_MODELS = (None, "", "tgi", "dummy")  # what TGI's clients send for "the one you have"
_LARGEST_BIAS = 100.0
_ANY_OBJECT = {"json_schema": {"type": "object"}}
_NAMED_SCHEMA_KEYS = frozenset({"name", "description", "strict", "schema"})


def check_model(name: str | None, model: ServedModel) -> None:
    """Raises a 404 unless `name` means the model that is served."""
    if name not in (*PLACEHOLDER_MODELS, *model.names, model.root):
        served = ", ".join(map(repr, model.all_names))
        asked = reprlib.Repr()
        asked.maxstring = 200
        message = f"model {asked.repr(name)} does not exist here; this server has {served}."
        raise StatusError(404, message, "model")


def to_request(
    model: ServedModel,
    body: GenerationBody,
    prompts: Sequence[Prompt],
    *,
    logprobs: int | None,
    prompt_logprobs: int | None,
) -> Request:
    """Returns the request for a body, given what each route spells in its own way."""
    _check(body, model.limits)
    lengths = (body.max_completion_tokens, body.max_tokens)
    biases = {
        int(token): max(-_LARGEST_BIAS, min(bias, _LARGEST_BIAS))
        for token, bias in (body.logit_bias or {}).items()
    }
    defaults = model.frontend.defaults
    spelled_otherwise = {
        "temperature": temperature_for(body.do_sample, body.temperature, defaults.temperature),
        "logit_bias": biases or None,
        "max_tokens": next((length for length in lengths if length is not None), None),
        "logprobs": logprobs,
        "prompt_logprobs": prompt_logprobs,
        **dict.fromkeys(STRUCTURES),
        **_structure(body, model.limits.max_schema_bytes),
    }
    sampling = Sampling(**sampling_fields(body) | spelled_otherwise)
    truncate = body.truncate_prompt_tokens
    if truncate == -1:
        truncate = max(model.frontend.max_model_len - (sampling.max_tokens or 1), 1)
    return Request(
        prompts,
        sampling,
        choices=body.n,
        truncate=truncate,
        cache_salt=body.cache_salt,
        prediction=body.prediction.text if body.prediction else "",
        keep_stop_text=body.include_stop_str_in_output,
    )


def chat_request(
    model: ServedModel, body: GenerationBody, chat: Conversation, logprobs: int | None
) -> Request:
    """Returns the request for a conversation, whichever protocol it came in."""
    if body.response_format and parse_tools(chat.tools, chat.tool_choice, parallel=True).forced:
        body = body.model_copy(update={"response_format": None})  # it has no content to format
    return to_request(model, body, [chat], logprobs=logprobs, prompt_logprobs=body.prompt_logprobs)


def skips_special_tokens(model: ServedModel, body: GenerationBody) -> bool:
    asked = body.skip_special_tokens
    return model.frontend.defaults.skip_special_tokens if asked is None else asked


def _check(body: GenerationBody, limits: Limits) -> None:
    """Enforces the server's limits, and the rules between fields."""
    check_limit("n", body.n, limits.max_n)
    check_limit("prompt_logprobs", body.prompt_logprobs, limits.max_logprobs)
    if isinstance(body.stop, list):
        check_limit("stop", len(body.stop), limits.max_stop_sequences, "strings")
    if body.best_of not in (None, 1, body.n):
        raise FieldError("best_of", "must equal n here; TGI's /generate picks the best of several.")
    if body.prompt_logprobs is not None and body.stream:
        raise FieldError("prompt_logprobs", "cannot be streamed; set stream to false.")
    if body.truncate_prompt_tokens == 0:
        raise FieldError("truncate_prompt_tokens", "must be at least 1, or -1 for what fits.")


def _structure(body: GenerationBody, max_bytes: int) -> JsonObject:
    """Returns the field of `Sampling`, if any, for the ways to ask for structured output."""
    asked = {
        "response_format": _from_format(body.response_format),
        "structured_outputs": _from_outputs(body.structured_outputs),
        "json_schema (guided_json)": _from_schema(body.json_schema),
        "regex (guided_regex)": _given(regex=body.regex),
        "choice (guided_choice)": _given(choice=body.choice),
        "grammar (guided_grammar)": _from_grammar(body.grammar),
    }
    asked = {param: fields for param, fields in asked.items() if fields}
    if len(asked) > 1 and asked.get("response_format") == _ANY_OBJECT:
        others = [fields for param, fields in asked.items() if param != "response_format"]
        if "json_schema" in others[0]:  # JSON mode with a schema beside it, as older clients send
            del asked["response_format"]
    if len(asked) > 1:
        raise RequestError(f"{' and '.join(asked)} each constrain the output; give only one.")
    for param, fields in asked.items():
        check_size(param, fields, max_bytes)
    return next(iter(asked.values()), {})


def _from_format(format_: ResponseFormat | None) -> JsonObject:
    if format_ is None or format_.type == "text":
        return {}
    if named := _from_schema(format_.json_schema) | _given(json_schema=format_.body):
        return named if named["json_schema"] != {} else _ANY_OBJECT
    if format_.value is not None:
        return grammar_fields(format_.type, format_.value)
    if format_.type == "json_object":
        return _ANY_OBJECT
    missing = "json_schema" if format_.type == "json_schema" else "value"
    raise FieldError(f"response_format.{missing}", f"is required for the type {format_.type}.")


def _from_schema(schema: JsonObject | str | None) -> JsonObject:
    """Reads a schema, or OpenAI's {name, schema} around one. Clients mix the two up."""
    if isinstance(schema, dict) and schema.get("schema") is not None:
        return {"json_schema": schema["schema"]}
    if isinstance(schema, dict) and schema and schema.keys() <= _NAMED_SCHEMA_KEYS:
        return _ANY_OBJECT
    return _given(json_schema=schema)


def _from_grammar(grammar: Grammar | str) -> JsonObject:
    if isinstance(grammar, Grammar):
        return grammar_fields(grammar.type, grammar.value)
    return _given(grammar=grammar or None)


def _from_outputs(outputs: StructuredOutputs | None) -> JsonObject:
    if outputs is None:
        return {}
    fields = (_ANY_OBJECT if outputs.json_object else {}) | _given(
        json_schema=outputs.json_schema,
        regex=outputs.regex,
        choice=outputs.choice,
        grammar=outputs.grammar,
    )
    if not fields:
        raise FieldError(
            "structured_outputs", "needs one of json, json_object, regex, choice and grammar."
        )
    return fields


def _given(**fields: Any) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
