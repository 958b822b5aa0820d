"""How to choose tokens and when to stop."""

import json
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from halfbyte.errors import RequestError

_LARGEST_FLOAT32 = 3.4e38

# field: (type, test, the test in words)
_NUMBERS: dict[str, tuple[type, Callable[[float], bool], str]] = {
    "temperature": (float, lambda x: x >= 0, "a number from 0 up"),
    "top_k": (int, lambda x: x >= -1, "a whole number from 1 up, or 0 for no limit"),
    "top_p": (float, lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
    "min_p": (float, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "typical_p": (float, lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
    "repetition_penalty": (float, lambda x: 1e-6 <= x <= 1e6, "a number from 1e-6 to 1e6"),
    "presence_penalty": (float, lambda x: -2 <= x <= 2, "a number from -2 to 2"),
    "frequency_penalty": (float, lambda x: -2 <= x <= 2, "a number from -2 to 2"),
    "max_tokens": (int, lambda x: x >= 0, "a whole number from 0 up"),
    "min_tokens": (int, lambda x: x >= 0, "a whole number from 0 up"),
    "seed": (int, lambda x: -(2**63) <= x < 2**64, "a whole number that fits in 64 bits"),
    "logprobs": (int, lambda x: x >= 0, "a whole number from 0 up"),
    "prompt_logprobs": (int, lambda x: x >= 0, "a whole number from 0 up"),
}
_STRUCTURES = ("json_schema", "regex", "choice", "grammar")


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
        logprobs: Reports each new token's log-probability, and this many likeliest alternatives.
        prompt_logprobs: The same for the prompt's tokens.
        json_schema, regex, choice, grammar: At most one; the text is JSON that fits the schema,
            matches the expression, is one of the strings, or follows the Lark or GBNF grammar.

    Raises:
        RequestError: A value has the wrong type or is out of range.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: str | Sequence[str] = ()
    max_tokens: int | None = None
    min_tokens: int | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        for name, rule in _NUMBERS.items():
            if (value := getattr(self, name)) is not None:
                self._set(name, _number(name, value, *rule))
        self._set("stop", _strings("stop", self.stop))
        self._set("bad_words", _strings("bad_words", self.bad_words))
        self._set("stop_token_ids", token_ids("stop_token_ids", self.stop_token_ids))
        if self.allowed_token_ids is not None:
            self._set("allowed_token_ids", token_ids("allowed_token_ids", self.allowed_token_ids))
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids is empty; give at least one id, or None.")
        if self.logit_bias is not None:
            self._set("logit_bias", _biases(self.logit_bias))
        if not isinstance(self.ignore_eos, bool):
            raise _refusal("ignore_eos", "True or False", self.ignore_eos)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})."
            )
        self._check_structure()

    def _check_structure(self) -> None:
        given = [name for name in _STRUCTURES if getattr(self, name) is not None]
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} each constrain the output; give only one.")
        if given and self.ignore_eos:
            raise RequestError(
                f"{given[0]} ends the output when it is complete, so ignore_eos must be off."
            )
        for name in ("regex", "grammar"):
            if name in given:
                _text(name, getattr(self, name))
        if self.choice is not None:
            self._set("choice", _strings("choice", self.choice))
            if not self.choice:
                raise RequestError("choice is empty; give at least one string, or None.")
        if self.json_schema is not None:
            self._set("json_schema", _schema(self.json_schema))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def token_ids(name: str, values: object) -> tuple[int, ...]:
    """Plain ints from a list, a tuple or an array of ids."""
    if values is None:
        return ()
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise _refusal(name, "a list of token ids", values)
    return tuple(
        value
        if type(value) is int and value >= 0
        else _number(f"each id in {name}", value, int, lambda x: x >= 0, "a whole number from 0 up")
        for value in values
    )


def _number(name: str, value: Any, kind: type, test: Callable[[float], bool], words: str) -> Any:
    if isinstance(value, bool) or not isinstance(value, Integral if kind is int else Real):
        raise _refusal(name, words, value)
    number: Any = value
    if not abs(number) < _LARGEST_FLOAT32 or not test(number):
        raise _refusal(name, words, value)
    return kind(value)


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


def _biases(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise _refusal("logit_bias", "a mapping from token ids to numbers", biases)
    values = (
        value
        if isinstance(value, float) and value == -math.inf
        else _number("each value in logit_bias", value, float, lambda _: True, "a finite number")
        for value in biases.values()
    )
    return dict(zip(token_ids("logit_bias", list(biases)), values, strict=True))


def _schema(schema: object) -> dict[str, Any]:
    """A private copy, so that later changes to the caller's dict don't reach a frozen value."""
    try:
        if not isinstance(schema, str):
            schema = dict(schema) if isinstance(schema, Mapping) else schema
            schema = json.dumps(schema, allow_nan=False)
        parsed = json.loads(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"json_schema is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise _refusal("json_schema", "a JSON object", parsed)
    return parsed


def _refusal(name: str, expected: str, value: object) -> RequestError:
    unprintable = isinstance(value, int) and value.bit_length() > 1000
    shown = "a number that large" if unprintable else reprlib.repr(value)
    return RequestError(f"{name} must be {expected}, not {shown}.")
