"""The three ways to ask for structured output, as `Sampling`'s fields."""

from typing import Any

from halfbyte.errors import RequestError
from halfbyte.server.bodies import FieldError, JsonObject, check_size
from halfbyte.server.openai.requests import GenerationBody, ResponseFormat, StructuredOutputs
from halfbyte.server.tgi.requests import grammar_fields

_ANY_OBJECT = {"json_schema": {"type": "object"}}


def structure_fields(body: GenerationBody, max_bytes: int) -> JsonObject:
    """One of json_schema, regex, choice and grammar; or nothing."""
    asked = {
        "response_format": _from_format(body.response_format),
        "structured_outputs": _from_outputs(body.structured_outputs),
        "guided_json": _given(json_schema=body.guided_json),
        "guided_regex": _given(regex=body.guided_regex),
        "guided_choice": _given(choice=body.guided_choice),
        "guided_grammar": _given(grammar=body.guided_grammar),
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
    if format_.json_schema is not None:
        return {"json_schema": format_.json_schema.body}
    if format_.value is not None:
        return grammar_fields(format_.type, format_.value)
    if format_.type == "json_object":
        return _ANY_OBJECT
    missing = "json_schema" if format_.type == "json_schema" else "value"
    raise FieldError(f"response_format.{missing}", f"is required for the type {format_.type}.")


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
