"""How to choose tokens and when to stop."""

import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from halfbyte.errors import RequestError

_LARGEST_FLOAT32 = 3.4e38
STRUCTURES = ("json_schema", "regex", "choice", "grammar")

Check = Callable[[str, Any], Any]
"""Takes a field's name and value. Returns the value in its plain form, or raises `RequestError`."""


def _number(kind: type, test: Callable[[float], bool], words: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real):
            raise _refusal(name, words, value)
        number: Any = value
        if not abs(number) < _LARGEST_FLOAT32 or not test(number):
            raise _refusal(name, words, value)
        return kind(value)

    return check


_finite = _number(float, lambda _: True, "a finite number")
count = _number(int, lambda x: x >= 0, "a whole number from 0 up")
_share = _number(float, lambda x: 0 < x <= 1, "a number above 0 and at most 1")
_penalty = _number(float, lambda x: -2 <= x <= 2, "a number from -2 to 2")


def token_ids(name: str, values: object) -> tuple[int, ...]:
    """Returns plain ints for a list, a tuple or an array of ids."""
    if values is None:
        return ()
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise _refusal(name, "a list of token ids", values)
    return tuple(
        value if type(value) is int and value >= 0 else count(f"each id in {name}", value)
        for value in values
    )


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _refusal(name, "True or False", value)
    return value


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _refusal(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise _refusal(name, "valid Unicode, with no lone surrogate", value) from None
    return value


def _strings(name: str, values: object) -> tuple[str, ...]:
    if values is None:
        return ()
    if isinstance(values, str):
        values = [values]
    if not isinstance(values, Iterable):
        raise _refusal(name, "a string or a list of strings", values)
    strings = tuple(_text(f"each entry of {name}", value) for value in values)
    if "" in strings:
        raise RequestError(f"{name} holds an empty string; remove it.")
    return strings


def _at_least_one(check: Check, noun: str) -> Check:
    def checked(name: str, values: object) -> Any:
        if not (found := check(name, values)):
            raise RequestError(f"{name} is empty; give at least one {noun}, or None.")
        return found

    return checked


def _biases(name: str, biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise _refusal(name, "a mapping from token ids to numbers", biases)
    values = (
        value
        if isinstance(value, float) and value == -math.inf
        else _finite(f"each value in {name}", value)
        for value in biases.values()
    )
    return dict(zip(token_ids(name, list(biases)), values, strict=True))


def _schema(name: str, schema: object) -> dict[str, Any]:
    """Returns a private copy, so that later changes to the caller's dict don't reach it."""
    try:
        if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = _closed(schema.model_json_schema())
        if not isinstance(schema, str):
            schema = dict(schema) if isinstance(schema, Mapping) else schema
            schema = json.dumps(schema, allow_nan=False)
        parsed = json.loads(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise _refusal(name, "a JSON object", parsed)
    return parsed


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Allows only the declared fields in a pydantic class's schema, and in the classes within."""
    for model in (schema, *schema.get("$defs", {}).values()):
        if "properties" in model:
            model["additionalProperties"] = False
    return schema


def _refusal(name: str, expected: str, value: object) -> RequestError:
    unprintable = isinstance(value, int) and value.bit_length() > 1000
    shown = "a number that large" if unprintable else reprlib.repr(value)
    return RequestError(f"{name} must be {expected}, not {shown}.")


def _field(check: Check, default: object = None) -> Any:
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Settings for one request. A field left at None takes the checkpoint's default, if it has one.

    Attributes:
        temperature: 0 always takes the likeliest token.
        top_k, top_p, min_p, typical_p: Filters, applied in this order after the temperature.
        repetition_penalty: Divides the logits of tokens in the prompt or the output; 1 is off.
        presence_penalty: Subtracted from the logits of tokens in the output.
        frequency_penalty: The same, once for each time a token has appeared.
        logit_bias: Added to the logits of these token ids.
        allowed_token_ids: Only these are chosen.
        bad_words: Never written, as the tokenizer spells them with or without a leading space.
        max_tokens: At most this many new tokens; None allows the rest of the context.
        min_tokens: Nothing stops the output before it has this many tokens.
        seed: Makes sampling repeatable.
        stop: The text ends just before the first of these strings.
        stop_token_ids: Ids that end the output, besides the model's own.
        ignore_eos: Carries on past the model's end-of-text and end-of-turn tokens.
        skip_special_tokens: False shows special tokens in the text, but for the one that ends it.
        logprobs: Reports each new token's log-probability, and this many likeliest alternatives.
        prompt_logprobs: The same for the prompt's tokens.
        json_schema, regex, choice, grammar: At most one; the text is JSON that fits the schema,
            matches the expression, is one of the strings, or follows the Lark or GBNF grammar.
            The schema may be a pydantic class, which allows only its own fields.

    Raises:
        RequestError: A value has the wrong type or is out of range.
    """

    temperature: float | None = _field(_number(float, lambda x: x >= 0, "a number from 0 up"))
    top_k: int | None = _field(
        _number(int, lambda x: x >= -1, "a whole number from 1 up, or 0 for no limit")
    )
    top_p: float | None = _field(_share)
    min_p: float | None = _field(_number(float, lambda x: 0 <= x <= 1, "a number from 0 to 1"))
    typical_p: float | None = _field(_share)
    repetition_penalty: float | None = _field(
        _number(float, lambda x: 1e-6 <= x <= 1e6, "a number from 1e-6 to 1e6")
    )
    presence_penalty: float | None = _field(_penalty)
    frequency_penalty: float | None = _field(_penalty)
    logit_bias: Mapping[int, float] | None = _field(_biases)
    allowed_token_ids: Sequence[int] | None = _field(_at_least_one(token_ids, "id"))
    bad_words: str | Sequence[str] = _field(_strings, ())
    max_tokens: int | None = _field(count)
    min_tokens: int | None = _field(count)
    seed: int | None = _field(
        _number(int, lambda x: -(2**63) <= x < 2**64, "a whole number that fits in 64 bits")
    )
    stop: str | Sequence[str] = _field(_strings, ())
    stop_token_ids: Sequence[int] = _field(token_ids, ())
    ignore_eos: bool = _field(flag, False)
    skip_special_tokens: bool | None = _field(flag)
    logprobs: int | None = _field(count)
    prompt_logprobs: int | None = _field(count)
    json_schema: Mapping[str, Any] | str | type | None = _field(_schema)  # noqa: RUF009
    regex: str | None = _field(_text)
    choice: Sequence[str] | None = _field(_at_least_one(_strings, "string"))
    grammar: str | None = _field(_text)

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is not each.default:
                object.__setattr__(self, each.name, each.metadata["check"](each.name, value))
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})."
            )
        given = [name for name in STRUCTURES if getattr(self, name) is not None]
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} each constrain the output; give only one.")
        if given and self.ignore_eos:
            raise RequestError(
                f"{given[0]} ends the output when it is complete, so ignore_eos must be off."
            )


CHECKS: Mapping[str, Check] = {each.name: each.metadata["check"] for each in fields(Sampling)}
