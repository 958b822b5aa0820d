"""Turns arguments that a model writes in a notation of its own into JSON, as they come."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress

from halfbyte.text.cursor import END, Cursor, Reader
from halfbyte.text.tools.definitions import Tool
from halfbyte.text.tools.schemas import MALFORMED, Alternatives, Schema, fits, kind_of
from halfbyte.text.tools.syntax import CDATA, END_CDATA, Layout

Emit = Callable[[str], None]

_CLOSERS = {"{": "}", "[": "]"}
_LONGEST_PYTHON = 100_000  # characters; Python's parser takes far more memory than JSON's


class TaggedArguments:
    """Reads `<parameter=key>value</parameter>` and its like. Only the schema tells 1 from "1"."""

    def __init__(self, cursor: Cursor, layout: Layout, closing: str, emit: Emit) -> None:
        self._cursor, self._layout, self._closing, self._emit = cursor, layout, closing, emit
        self._closer = layout.after_value.lstrip()
        self._break = layout.after_value.removesuffix(self._closer)
        self.followers = layout.before_key, layout.tail.strip(), closing
        """What may come after a function's name or after a value."""

    def read(self, tool: Tool) -> Reader[None]:
        cursor, separator = self._cursor, ""
        self._emit("{")
        while (yield from cursor.accept(f" {self._layout.before_key}")):
            key = yield from cursor.word(lambda item: item[0] != self._layout.before_value[0])
            is_string = yield from self._pass_tag()
            self._emit(f"{separator}{_json(key.strip())}: ")
            alternatives = _alternatives(tool, key.strip())
            if is_string or {one["type"] for one in alternatives} == {"string"}:
                self._emit('"')
                ended = yield from self._value(lambda text: self._emit(_json(text)[1:-1]))
                self._emit('"' * ended)
            else:
                parts: list[str] = []
                ended = yield from self._value(parts.append)
                self._emit(_typed("".join(parts), alternatives) if ended else "")
            separator = ", "
        if (yield from cursor.skip()) != END and (yield from cursor.first_of(*self.followers)):
            self._emit("}")

    def _pass_tag(self) -> Reader[bool]:
        """Passes the text between a key and its value. True if that calls the value a string."""
        first, field, second = self._layout.before_value.partition("$is_string")
        yield from self._cursor.accept(first.rstrip())
        flag = (yield from self._cursor.word(str.isalpha)) if field else ""
        yield from self._cursor.accept(second)
        if first.endswith("\n") and (yield from self._cursor.peek()) == "\n":
            self._cursor.take()
        return flag == "true"

    def _value(self, emit: Emit) -> Reader[bool]:
        """Passes on a value's text. False if the output ends first."""
        cursor = self._cursor
        is_wrapped = self._layout.cdata and (yield from cursor.accept(CDATA))
        while (item := (yield from cursor.peek())) != END:
            end = None
            if item[0] in (self._break, self._closer[0]):
                end = yield from self._end_of_value(int(item == self._break))
            elif is_wrapped and (yield from cursor.first_of(END_CDATA)):
                end = yield from self._end_of_value(len(END_CDATA))
            if end is not None:
                cursor.take(end)
                return True
            emit(cursor.take())
        return False

    def _end_of_value(self, at: int) -> Reader[int | None]:
        cursor = self._cursor
        if (end := (yield from cursor.match(self._closer, at, real=True))) is not None:
            # A value may quote the closing tag, but then the rest of a call does not follow it.
            after = yield from cursor.past_space(end)
            is_last = (yield from cursor.peek(after)) == END
            goes_on = yield from cursor.first_of(*self.followers, at=after)
            return end if is_last or goes_on else None
        # Qwen3-Coder sometimes leaves the closing tag out.
        rest = self._layout.before_key, self._layout.tail + self._closing
        return at if at and (yield from cursor.first_of(*rest, at=at, real=True)) else None


def read_quoted(cursor: Cursor, quote: str, closing: str, emit: Emit) -> Reader[None]:
    """Reads an object such as Gemma 4's `{days:[1,2],city:<|"|>Paris<|"|>}`."""
    closers: list[str] = []  # of the objects and arrays that are open
    separator, wants_key = "", False
    while (item := (yield from cursor.skip(",:"))) != END:
        is_over = yield from cursor.first_of(closing, real=True)
        if item in "}]" or is_over:
            cursor.take(0 if is_over else 1)
            emit("null" * (separator == ": ") + closers.pop())
        elif item in _CLOSERS:
            emit(separator + '"": ' * wants_key + cursor.take())
            closers.append(_CLOSERS[item])
            separator, wants_key = "", item == "{"
            continue
        else:
            emit(separator)
            yield from _scalar(cursor, quote, closing, emit, is_key=wants_key)
            if wants_key:
                separator, wants_key = ": ", False
                continue
        if not closers:
            return
        separator, wants_key = ", ", closers[-1] == "}"


def _scalar(cursor: Cursor, quote: str, closing: str, emit: Emit, *, is_key: bool) -> Reader[None]:
    if (yield from cursor.accept(quote, real=True)):
        emit('"')
        while not (yield from cursor.accept(quote, real=True)):
            if (yield from cursor.peek()) == END:
                return
            emit(_json(cursor.take())[1:-1])
        emit('"')
    elif (yield from cursor.peek()) == '"':  # the model has slipped into JSON
        yield from cursor.json_value(emit)
    else:
        ends = (*",}]", closing, *":" * is_key)
        word = (yield from cursor.word(lambda item: item not in ends)).strip()
        emit(_json(word.strip("'")) if is_key else _typed(word, []))


def _alternatives(tool: Tool, key: str) -> list[Schema]:
    with suppress(*MALFORMED):  # a tool that is not strict may have any schema
        return Alternatives(tool.name, tool.parameters).of_argument(key)
    return []


def _typed(text: str, alternatives: list[Schema]) -> str:
    """Returns the JSON for a bare value: a string, unless it reads as another type that fits."""
    strings = [one for one in alternatives if one["type"] == "string"]
    if any(text in one.get("enum", ()) for one in strings) or not (data := _as_json(text.strip())):
        return _json(text)
    kind = kind_of(json.loads(data))
    is_wanted = kind != "string" and any(fits(kind, one["type"]) for one in alternatives)
    return data if is_wanted or not strings else _json(text)


def _as_json(text: str) -> str | None:
    """Returns the JSON of a value that is written in JSON or, as templates do, in Python."""
    with suppress(ValueError, RecursionError):
        json.dumps(json.loads(text), allow_nan=False)
        return text
    if len(text) < _LONGEST_PYTHON and re.match(r"""[\[{']|(True|False|None)\Z""", text):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            data = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
            data.encode()  # refuses an escaped lone surrogate
            return data
    return None


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
