"""Typed request bodies, and one-sentence errors for JSON that does not fit them."""

import json
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from halfbyte.errors import RequestError
from halfbyte.sampling import Sampling

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # one error for a million wrong items
JsonObject = dict[str, Any]

_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")] = 1
_STEP[list(b"]}")] = -1


class FieldError(RequestError):
    """A request is refused because of the field called `param`."""

    def __init__(self, param: str, complaint: str) -> None:
        super().__init__(f"{param} {complaint}")
        self.param = param


class Body(BaseModel):
    """A JSON body, in which types are strict, null means absent and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True, defer_build=True)

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Fields that change other servers' answers, each with the values that ask for nothing."""

    @classmethod
    def parse(cls, data: object) -> Self:
        """Raises `FieldError` for the first field that is wrong."""
        try:
            return cls.model_validate(data)
        except ValidationError as failure:
            error = failure.errors(include_url=False)[0]
        param = ".".join(map(str, error["loc"])) or "The body"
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
        given = {name: value for name, value in data.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                other = f", or send {json.dumps(harmless[0])}" if harmless else ""
                raise FieldError(name, f"is not supported by this server; leave it out{other}.")
        return given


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
    return {name: getattr(body, name) for name in names}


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
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _OTHER_BYTES), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    depths = np.cumsum(_STEP[marks[~in_string]], dtype=np.int32)
    return bool(depths.max(initial=0) > limit)
