"""OpenAI-style messages, checked and brought into one shape."""

import hashlib
import json
import re
import reprlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from halfbyte.errors import RequestError
from halfbyte.images.parts import ImagePart, is_image, parse_image, refuse_stray_image
from halfbyte.text.tools.parser import ID_LENGTH

ROLES = ("system", "developer", "user", "assistant", "tool")
_MISTRAL_ID = re.compile(rf"[a-zA-Z0-9]{{{ID_LENGTH}}}")


@dataclass(frozen=True)
class FunctionCall:
    id: str | None
    name: str
    arguments: Any  # JSON data, or the text of it if the model that wrote it was cut short

    @property
    def arguments_text(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Message:
    index: int  # in the caller's list, for errors
    role: str
    parts: tuple[str | ImagePart, ...]  # images come from the user and from tools
    calls: tuple[FunctionCall, ...] = ()
    call_id: str | None = None
    name: str | None = None
    reasoning: str | None = None

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]

    @property
    def is_empty_answer(self) -> bool:
        return self.role == "assistant" and not (self.calls or self.text.strip())


def join_texts(parts: Iterable[str | ImagePart], separator: str) -> tuple[str | ImagePart, ...]:
    """Makes one part of each run of texts."""
    joined: list[str | ImagePart] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += [separator.join(map(str, run))] if is_text else run
    return tuple(joined)


def parse_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list with at least one message.")
    return [_parse_message(index, message) for index, message in enumerate(messages)]


def _parse_message(index: int, message: object) -> Message:
    where = f"messages[{index}]"
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and content.")
    role = message.get("role")
    if role not in ROLES:
        raise RequestError(
            f"{where} has the unknown role {reprlib.repr(role)}. Use {', '.join(ROLES)}."
        )
    refuse_stray_image(message, where)
    calls = message.get("tool_calls") or []
    if not calls and message.get("function_call"):  # OpenAI's older field
        calls = [{"function": message["function_call"]}]
    if not isinstance(calls, list | tuple) or (calls and role != "assistant"):
        raise RequestError(f"{where}.tool_calls must be a list, in an assistant's message.")
    if message.get("content") is None and role != "assistant":
        raise RequestError(f"{where} has no content. Give it a string or a list of parts.")
    content, thought = message.get("content"), None
    if role == "assistant":
        content, thought = _split_off_thought(content or message.get("refusal") or content)
    elif role in ("system", "developer"):
        content = _with_thought_spelled(content)
    parsed = Message(
        index,
        "system" if role == "developer" else role,
        _parse_content(content, f"{where}.content"),
        tuple(_parse_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)),
        _optional_text(message, "tool_call_id", where),
        _optional_text(message, "name", where),
        _optional_text(message, "reasoning_content", where)
        or _optional_text(message, "reasoning", where)
        or thought,
    )
    if parsed.images and role not in ("user", "tool"):
        raise RequestError(
            f"{parsed.images[0].where} is an image in a message with the role {role!r}, but these "
            "models take images only from the user and from tools; move it to a user's message."
        )
    return parsed


def _split_off_thought(content: object) -> tuple[object, str | None]:
    """Returns an assistant's content without the parts in which some clients keep its thought."""
    match content:
        case [{"type": "thinking", "thinking": str(thought)}, *rest]:
            return rest, thought
    return content, None


def _with_thought_spelled(content: object) -> object:
    """Returns a system prompt as one text, if it has the parts that Mistral's model cards show."""
    match content:
        case [{"text": str(before)}, {"thinking": str(thought)}, {"text": str(after)}]:
            return f"{before}[THINK]{thought}[/THINK]{after}"
    return content


def _parse_content(content: object, where: str) -> tuple[str | ImagePart, ...]:
    if content is None:
        return ()
    if isinstance(content, str):
        return (content,)
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of parts.")
    return tuple(_parse_part(part, f"{where}[{n}]") for n, part in enumerate(content))


def _parse_part(part: object, where: str) -> str | ImagePart:
    match part:
        case str(text):
            return text
        case {"type": "text", "text": str(text), **rest}:
            refuse_stray_image(rest, where)
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case Mapping() if is_image(part):
            return parse_image(part, where)
        case {"type": str(kind)} if kind != "text":
            raise RequestError(
                f"{where} has the unsupported type {reprlib.repr(kind)}. Send text or image_url."
            )
    raise RequestError(f'{where} must look like {{"type": "text", "text": "..."}}.')


def _parse_call(call: object, where: str) -> FunctionCall:
    match call:
        case {"function": {"name": str(name), **function}, **rest}:
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                with suppress(ValueError, RecursionError):
                    parsed = json.loads(arguments)
                    json.dumps(parsed, ensure_ascii=False).encode()  # fails on a lone surrogate
                    arguments = parsed
            return FunctionCall(_optional_text(rest, "id", where), name, arguments)
    raise RequestError(f"{where} must have a function with a name.")


def _optional_text(fields: Mapping[Any, Any], key: str, where: str) -> str | None:
    value = fields.get(key)
    if value is None or isinstance(value, str):
        return value
    raise RequestError(f"{where}.{key} must be a string.")


def with_mistral_ids(messages: Sequence[Message]) -> list[Message]:
    """Gives calls and results ids of nine letters and digits, the same in every turn."""

    def shorten(call_id: str) -> str:
        if _MISTRAL_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:ID_LENGTH]

    renamed = []
    awaited: Iterator[str] = iter(())  # results with no id answer the calls in order
    for message in messages:
        if message.calls:
            ids = [shorten(c.id or f"{message.index}.{n}") for n, c in enumerate(message.calls)]
            calls = (replace(call, id=new) for call, new in zip(message.calls, ids, strict=True))
            message, awaited = replace(message, calls=tuple(calls)), iter(ids)
        elif message.role == "tool":
            in_order = next(awaited, None)
            call_id = shorten(message.call_id) if message.call_id else in_order
            message = replace(message, call_id=call_id)
        renamed.append(message)
    return renamed


def broken_rule(error: Exception) -> str:
    """Returns what a chat format said as it refused, in one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def refusal(
    messages: Sequence[Message], error: Exception, encode: Callable[[Sequence[Message]], object]
) -> RequestError:
    """Names the first message at which `encode` refuses a conversation as it did with `error`."""

    def refused_by(end: int) -> bool:
        try:
            encode(messages[: end + 1])
        except Exception as other:
            return broken_rule(other) == broken_rule(error)
        return False

    message = messages[bisect_left(range(len(messages) - 1), True, key=refused_by)]
    return RequestError(
        f"The model's chat format refuses messages[{message.index}] "
        f"({message.role}): {broken_rule(error).rstrip('.')}."
    )
