"""Splits an answer into content and tool calls, the same way however it is cut into pieces.

Text that opens like a call is held back until the function's name and the start of its arguments
have been read. From there on the arguments are streamed; if the text turns out to be no call, it is
content after all. Where the vocabulary has a token to open a call, its letters open none.
"""

import json
import secrets
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from halfbyte.text.cursor import END, Cursor, Reader
from halfbyte.text.stops import Piece
from halfbyte.text.tools.arguments import TaggedArguments, read_quoted
from halfbyte.text.tools.definitions import ToolChoice
from halfbyte.text.tools.syntax import (
    ARGS,
    CALL_ID,
    CLOSE_TAG,
    FENCE,
    FIELD,
    PYTHON_TAG,
    Body,
    Layout,
    ToolSyntax,
    ToolUse,
)

ID_ALPHABET = string.ascii_letters + string.digits
ID_LENGTH = 9  # the only length that Mistral's models take
_OTHER_KEYS = ("id", "type")  # that models write in a call, beside its name and arguments


@dataclass(frozen=True)
class ToolCall:
    """A call, or in a stream a piece of one: only its first piece has `id` and `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str


def join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    """Returns one piece for each call, with all the arguments that `pieces` hold for it."""
    calls = []
    for _, group in groupby(pieces, lambda piece: piece.index):
        first, *rest = group
        arguments = "".join([first.arguments, *(piece.arguments for piece in rest)])
        calls.append(replace(first, arguments=arguments))
    return calls


class Calls:
    """Numbers an answer's calls, and passes on the pieces of those that the request allows."""

    def __init__(self, choice: ToolChoice, emit: Callable[[ToolCall], None]) -> None:
        self.count = 0
        self.tools = {tool.name: tool for tool in choice.allowed}
        self._parallel, self._emit = choice.parallel, emit

    def open(self, name: object) -> bool:
        """Starts a call, if `name` is a tool's."""
        if not isinstance(name, str) or name not in self.tools:
            return False
        call_id = "".join(secrets.choice(ID_ALPHABET) for _ in range(ID_LENGTH))
        self._add(ToolCall(self.count, call_id, name, ""))
        self.count += 1
        return True

    def add_arguments(self, text: str) -> None:
        if text:
            self._add(ToolCall(self.count - 1, None, None, text))

    def _add(self, piece: ToolCall) -> None:
        if self._parallel or piece.index == 0:
            self._emit(piece)


class _NotACallError(Exception):
    pass


class ToolParser:
    """Reads one answer, whose text is pushed piece by piece."""

    def __init__(self, use: ToolUse) -> None:
        self._syntax = use.syntax
        self._bare = use.syntax.is_bare
        self._cursor = Cursor(use.tokens)
        self._held = self._cursor.taken  # read, but not yet known to belong to a call
        self._parsed: list[str | ToolCall] = []
        self.calls = Calls(use.choice, self._parsed.append)
        self._reader = self._answer()

    def push(self, piece: Piece, *, last: bool = False) -> list[str | ToolCall]:
        """Returns the content and the pieces of calls that are now certain, in their order."""
        self._cursor.push(piece, last=last)
        next(self._reader, None)
        parsed: list[str | ToolCall] = []
        for is_content, group in groupby(self._parsed, lambda part: isinstance(part, str)):
            run: list[Any] = list(group)
            parsed += ["".join(run)] if is_content else join_calls(run)
        self._parsed.clear()
        return parsed

    def _answer(self) -> Reader[None]:
        if self._bare:
            yield from self._attempt(self._bare_calls)
        while (yield from self._cursor.peek()) != END:
            if not self._bare:
                yield from self._attempt(self._marked_calls)
            elif not (yield from self._drop_python_tag()):
                self._add_content(self._cursor.take())

    def _attempt(self, read: Callable[[], Reader[None]]) -> Reader[None]:
        """Reads calls; what was read in vain is content."""
        self._held.clear()
        try:
            yield from read()
        except _NotACallError:
            if not self._held and not self._bare:
                self._cursor.take()
            self._add_content("".join(self._held))

    def _bare_calls(self) -> Reader[None]:
        yield from self._cursor.skip()
        yield from self._drop_python_tag()
        fenced = yield from self._open_fence()
        yield from self._call_object()
        while (yield from self._cursor.skip(";,")) != END:
            if fenced and (yield from self._cursor.accept(FENCE)):
                fenced = False
                self._held.clear()
            else:
                fenced = fenced or (yield from self._open_fence())
                yield from self._call_object()

    def _open_fence(self) -> Reader[bool]:
        """A model with no syntax of its own, such as Gemma 3, tends to put JSON in a code block."""
        found = self._syntax is ToolSyntax.JSON and (yield from self._cursor.accept(FENCE))
        yield from self._cursor.word(lambda item: found and item.isidentifier())
        return found

    def _drop_python_tag(self) -> Reader[bool]:
        held, is_llama = len(self._held), self._syntax is ToolSyntax.LLAMA
        found = is_llama and (yield from self._cursor.accept(PYTHON_TAG, real=True))
        del self._held[held:]
        return found

    def _marked_calls(self) -> Reader[None]:
        if (yield from self._cursor.skip()) == END and self.calls.count:
            return
        syntax = self._syntax
        if opening := (yield from self._cursor.first_of(*syntax.openings, real=True)):
            yield from self._cursor.accept(opening)
        elif not (syntax is ToolSyntax.QWEN and (yield from self._lacks_only_opening())):
            raise _NotACallError
        if isinstance(layout := syntax.body, Layout):
            yield from self._laid_out_call(layout)
            more = f" {layout.separator} {FIELD.split(layout.head)[0]}"
            while layout.grouped and (yield from self._cursor.first_of(more)):
                yield from self._cursor.accept(f" {layout.separator}")
                yield from self._laid_out_call(layout)
        elif (yield from self._cursor.skip()) == "{" or syntax.body is Body.OBJECT:
            yield from self._call_object()
        elif (yield from self._cursor.accept("[")):
            yield from self._call_object()
            while (yield from self._cursor.skip(",}")) == "{":  # small models add a brace too many
                yield from self._call_object()
            yield from self._cursor.accept("]")
        else:
            yield from self._named_call()
        if syntax.closing:
            yield from self._cursor.skip()
            yield from self._cursor.accept(syntax.closing)

    def _lacks_only_opening(self) -> Reader[bool]:
        """Qwen3-Coder often leaves the opening token out. The closing one then shows a call."""
        cursor, first, last = self._cursor, "<function=", "</function>"
        # No grammar has held such a call to its schema.
        heads = (f"{first}{name}>" for name, tool in self.calls.tools.items() if not tool.strict)
        if not ((yield from cursor.first_of(first)) and (yield from cursor.first_of(*heads))):
            return False
        at = 1
        while (yield from cursor.peek(at)) != END:
            if (yield from cursor.first_of(first, last, at=at)):
                break
            at += 1
        return bool((yield from cursor.first_of(f"{last} {CLOSE_TAG}", at=at, real=True)))

    def _laid_out_call(self, layout: Layout) -> Reader[None]:
        cursor, closing, name = self._cursor, self._syntax.closing, ""
        for part in FIELD.split(layout.head):
            if part == "$id":
                yield from cursor.word(str.isalnum)
            elif part == "$name":
                longest_first = sorted(self.calls.tools, key=len, reverse=True)
                name = (yield from cursor.first_of(*longest_first)) or ""
                yield from cursor.accept(name)
            elif not (yield from cursor.accept(f" {part} ")):
                raise _NotACallError
        tagged = None
        if layout.argument:
            tagged = TaggedArguments(cursor, layout, closing, self._add_arguments)
        if not (yield from cursor.first_of(*(tagged.followers if tagged else "{"))):
            raise _NotACallError
        self._open_call(name)
        if tagged:
            yield from tagged.read(self.calls.tools[name])
        elif layout.quote:
            yield from read_quoted(cursor, layout.quote, closing, self._add_arguments)
        else:
            yield from cursor.json_value(self._add_arguments)
        yield from cursor.accept(f" {layout.tail}")
        self._held.clear()

    def _named_call(self) -> Reader[None]:
        """name[CALL_ID]id[ARGS]{...}, where both markers may be missing."""
        name = yield from self._word()
        if (yield from self._cursor.accept(CALL_ID)):
            yield from self._word()
        yield from self._cursor.accept(ARGS)
        if (yield from self._cursor.skip()) != "{":
            raise _NotACallError
        self._open_call(name)
        yield from self._cursor.json_value(self._add_arguments)

    def _call_object(self) -> Reader[None]:
        """{"name": ..., "arguments": ...}, with the keys in any order."""
        yield from self._cursor.skip()
        if not (yield from self._cursor.accept("{")):
            raise _NotACallError
        name: object = None
        arguments: object = None
        streamed = False
        while (yield from self._cursor.skip(",")) == '"':
            key = yield from self._json()
            first = yield from self._cursor.skip(":")
            is_arguments = key in ("arguments", "parameters") and not streamed
            if is_arguments and name is not None and first == "{":
                self._open_call(name)
                yield from self._cursor.json_value(self._add_arguments)
                streamed = True
            elif is_arguments:
                arguments = yield from self._json()
            elif key == "name":
                name = yield from self._json()
            elif self._bare and not streamed and key not in _OTHER_KEYS:
                raise _NotACallError  # such as a tool's description, which has its name too
            else:
                yield from self._json()
        closed = yield from self._cursor.accept("}")
        if not streamed:
            if not closed:
                raise _NotACallError
            self._open_call(name)
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments or {}, ensure_ascii=False)
            self._add_arguments(arguments)
        self._held.clear()

    def _open_call(self, name: object) -> None:
        if not self.calls.open(name):
            raise _NotACallError

    def _add_arguments(self, text: str) -> None:
        self.calls.add_arguments(text)
        self._held.clear()

    def _add_content(self, text: str) -> None:
        if text:
            self._parsed.append(text)

    def _json(self) -> Reader[object]:
        characters: list[str] = []
        yield from self._cursor.json_value(characters.append)
        try:
            value = json.loads("".join(characters), strict=False)
            json.dumps(value, ensure_ascii=False).encode()  # refuses an escaped lone surrogate
        except (ValueError, RecursionError):
            raise _NotACallError from None
        return value

    def _word(self) -> Reader[str]:
        return (yield from self._cursor.word(lambda item: item[0] not in "[{\n")).strip()
