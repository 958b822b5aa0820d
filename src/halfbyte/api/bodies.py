"""Typed request bodies, and one-sentence errors for JSON that does not fit them."""

import json
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from halfbyte.api.json_meter import JsonMeter
from halfbyte.errors import FieldError, RequestError
from halfbyte.sampling import Sampling
from halfbyte.setting_names import GENERATION_SETTINGS

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # one error for a million wrong items
JsonObject = dict[str, Any]

# Where other servers and client libraries keep their settings.
_NESTS = ("parameters", "generation_config", "generate_kwargs", "sampling_params", "extra_body")
_UNLIMITED = (-1, -2)  # llama.cpp's values of n_predict for "until the context is full"


class Body(BaseModel):
    """A JSON body, in which types are strict, null means absent and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True, defer_build=True)

    screened: ClassVar[Collection[str]] = ()
    """Names of settings. Each is a field, is renamed to a synonym that is one, or is refused."""

    @classmethod
    def parse(cls, data: object) -> Self:
        """Raises `FieldError` for the first field that is wrong."""
        try:
            return cls.model_validate(data)
        except ValidationError as failure:
            error = failure.errors(include_url=False)[0]
        param = _as_sent(error["loc"], data) or "The body"
        if isinstance(cause := error.get("ctx", {}).get("error"), RequestError):
            raise cause
        if error["type"] == "missing":
            raise FieldError(param, "is required.")
        if error["type"] in ("model_type", "dict_type"):
            rule = "should be a JSON object"
        else:
            # pydantic's messages begin "Input should" or "List should".
            rule = error["msg"].partition(" ")[2].replace(" after validation", "")
        raise FieldError(param, f"{rule}; the request has {reprlib.repr(error['input'])}.")

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        given = {name: _as_whole(value) for name, value in data.items() if value is not None}
        return cls._with_own_names(given) if cls.screened else given

    @classmethod
    def _with_own_names(cls, given: JsonObject) -> JsonObject:
        own = cls.model_fields
        for nest in _NESTS:
            if nest not in own and isinstance(nested := given.get(nest), dict):
                for name in filter(nested.__contains__, cls.screened):
                    if not GENERATION_SETTINGS[name].asks_nothing(nested[name], nested):
                        raise FieldError(f"{nest}.{name}", f"is not read; take it out of {nest}.")

        renamed, sent_as = dict(given), {name: name for name in own if name in given}
        for name in [name for name in cls.screened if name in given and name not in own]:
            setting, value = GENERATION_SETTINGS[name], renamed.pop(name)
            field = next(filter(own.__contains__, setting.names), None)
            if field is None:
                if not setting.asks_nothing(value, given):
                    raise cls._refusal(name)
                continue
            value = None if name == "n_predict" and value in _UNLIMITED else value
            if field not in renamed or setting.asks_nothing(renamed[field], given):
                renamed[field], sent_as[field] = value, name
            elif renamed[field] != value and not setting.asks_nothing(value, given):
                raise FieldError(name, f"and {sent_as[field]} are one setting; give only one.")
        return renamed

    @classmethod
    def _refusal(cls, name: str) -> FieldError:
        neutral = GENERATION_SETTINGS[name].neutral
        other = f", or send {json.dumps(neutral[0])}" if neutral else ""
        return FieldError(name, f"is not supported on this route; leave it out{other}.")


class Envelope(Body):
    """A body that keeps its settings in `parameters`, so that any beside it is a slip."""

    screened: ClassVar = GENERATION_SETTINGS

    @classmethod
    def _refusal(cls, name: str) -> FieldError:
        return FieldError(name, "is not read there; move it into parameters.")


def _as_whole(value: object) -> object:
    """Returns 40.0 as 40, since JSON has one type of number and sliders give floats."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _as_sent(location: tuple[int | str, ...], data: object) -> str:
    """Returns a field's dotted path, with any synonym as the client spelled it."""
    path = []
    for step in location:
        fields = data if isinstance(data, Mapping) else {}
        setting = GENERATION_SETTINGS.get(str(step))
        names = (step, *setting.names) if setting else ()
        path.append(next((name for name in names if fields.get(name) is not None), step))
        data = fields.get(path[-1])
    return ".".join(map(str, path))


if TYPE_CHECKING:
    SamplingBody = Body
else:
    # Every number and flag of `Sampling`, under its own name. A subclass adds the other fields.
    SamplingBody = create_model(
        "SamplingBody",
        __base__=Body,
        **{
            each.name: (each.type, each.default)
            for each in fields(Sampling)
            if each.type in (float | None, int | None, bool)
        },
    )


def sampling_fields(body: Body) -> JsonObject:
    """Returns those of a body's fields that have the name of a field of `Sampling`."""
    declared = type(body).model_fields
    names = (each.name for each in fields(Sampling) if each.name in declared)
    found = {name: getattr(body, name) for name in names}
    if found.get("seed") == -1:  # how vLLM and llama.cpp ask for none
        found["seed"] = None
    if found.get("top_p") == 0:  # it keeps the likeliest token alone
        found |= {"top_p": None, "top_k": 1}
    return found


def temperature_for(
    do_sample: bool | None, asked: float | None, usual: float | None
) -> float | None:
    """Returns the temperature under transformers' `do_sample`. `usual` is the checkpoint's."""
    if do_sample is False:
        return 0.0
    return (usual or 1.0) if do_sample and asked is None else asked


def grammar_fields(kind: str, value: JsonObject | str) -> JsonObject:
    """Returns the field of `Sampling` for TGI's {type, value}, which chats take too."""
    if kind == "regex":
        return {"regex": value}
    if kind == "json_schema" and isinstance(value, dict):
        return {"json_schema": value.get("schema", value)}
    return {"json_schema": value}


def described(expected: str) -> WrapValidator:
    """Gives a union one error that says what is `expected`, in place of one for each member."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError(
                "union", "Input should be {expected}", {"expected": expected}
            ) from None

    return WrapValidator(validate)


Strings = Annotated[str | List[str], described("a string or a list of strings")]
Schema = Annotated[JsonObject | str, described("a JSON object or a string")]
TokenIds = Annotated[
    int | List[int],
    described("a token id or a list of them"),
    AfterValidator(lambda ids: [ids] if isinstance(ids, int) else ids),
]


class Grammar(Body):
    """TGI's way to ask for structured output."""

    type: Literal["json", "json_object", "json_schema", "regex"]
    value: Schema


def check_limit(param: str, count: int | None, limit: int, unit: str = "") -> None:
    if count is not None and count > limit:
        found = f"has {count} {unit}" if unit else f"is {reprlib.repr(count)}"
        raise FieldError(param, f"{found}, and this server's limit is {limit}.")


def check_size(param: str, value: object, limit: int) -> None:
    """Bounds a schema, a grammar or a tool list, before anything compiles it."""
    check_limit(param, len(json.dumps(value, ensure_ascii=False).encode()), limit, "bytes")


def nests_deeper_than(text: bytes, limit: int) -> bool:
    """Measures a JSON text without parsing it, since parsers and validators recurse."""
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    meter = JsonMeter()
    meter.add(text)
    return meter.depth > limit
