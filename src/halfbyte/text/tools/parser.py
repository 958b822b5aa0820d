"""Splits an answer into content and tool calls, the same way however it is cut into pieces.

The grammar is written as generators that ask for one character, or one marker token, at a time.
Text that opens like a call is held back until the function's name and the start of its arguments
have been read. From there on the arguments are streamed; if the text turns out to be no call, it is
content after all. Where the vocabulary has a token to open a call, its letters open none.
"""

import json
import secrets
import string
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, TypeVar

from halfbyte.text.stops import Piece
from halfbyte.text.tools.syntax import ARGS, CALL_ID, PYTHON_TAG, Body, ToolSyntax, ToolUse

T = TypeVar("T")
Reader = Generator[None, None, T]  # yields when it needs more text

ID_ALPHABET = string.ascii_letters + string.digits
ID_LENGTH = 9  # the only length that Mistral's models take
_END = ""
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


class _NotACallError(Exception):
    pass


class ToolParser:
    """Reads one answer, whose text is pushed piece by piece."""

    def __init__(self, use: ToolUse) -> None:
        self.call_count = 0
        self._use = use
        self._bare = use.syntax.is_bare
        self._names = {tool.name for tool in use.choice.allowed}
        self._unread: deque[str] = deque()
        self._held: list[str] = []  # read, but not yet known to belong to a call
        self._ended = False
        self._parsed: list[str | ToolCall] = []
        self._reader = self._answer()

    def push(self, piece: Piece, *, last: bool = False) -> list[str | ToolCall]:
        """Returns the content and the pieces of calls that are now certain, in their order."""
        text, marker = piece
        self._unread.extend([marker] if marker and marker in self._use.tokens else text)
        self._ended = last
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
        while (yield from self._peek()) != _END:
            if self._bare:
                if not (yield from self._drop_python_tag()):
                    self._add_content(self._unread.popleft())
            elif not (yield from self._attempt(self._marked_calls)):
                return

    def _attempt(self, read: Callable[[], Reader[None]]) -> Reader[bool]:
        """Reads calls; what was read in vain is content. False if nothing is left to read."""
        self._held.clear()
        try:
            yield from read()
        except _NotACallError:
            if not self._held and self._unread and not self._bare:
                self._held.append(self._unread.popleft())
            self._add_content("".join(self._held))
        return bool(self._unread) or not self._ended

    def _bare_calls(self) -> Reader[None]:
        yield from self._skip()
        yield from self._drop_python_tag()
        yield from self._call_object()
        while (yield from self._skip(";,")) != _END:
            yield from self._call_object()

    def _drop_python_tag(self) -> Reader[bool]:
        held = len(self._held)
        found = self._use.syntax is ToolSyntax.LLAMA and (yield from self._opening(PYTHON_TAG))
        del self._held[held:]
        return found

    def _marked_calls(self) -> Reader[None]:
        if (yield from self._skip()) == _END and self.call_count:
            return
        syntax = self._use.syntax
        for opening in syntax.openings:
            if (yield from self._opening(opening)):
                break
        else:
            raise _NotACallError
        if (yield from self._skip()) == "{" or syntax.body is Body.OBJECT:
            yield from self._call_object()
        elif (yield from self._accept("[")):
            yield from self._call_object()
            while (yield from self._skip(",}")) == "{":  # small models add a brace too many
                yield from self._call_object()
            yield from self._accept("]")
        else:
            yield from self._named_call()
        if syntax.closing:
            yield from self._skip()
            yield from self._accept(syntax.closing)

    def _named_call(self) -> Reader[None]:
        """name[CALL_ID]id[ARGS]{...}, where both markers may be missing."""
        name = yield from self._word()
        if (yield from self._accept(CALL_ID)):
            yield from self._word()
        yield from self._accept(ARGS)
        if (yield from self._skip()) != "{":
            raise _NotACallError
        self._open_call(name)
        yield from self._value(self._add_arguments)

    def _call_object(self) -> Reader[None]:
        """{"name": ..., "arguments": ...}, with the keys in any order."""
        yield from self._skip()
        if not (yield from self._accept("{")):
            raise _NotACallError
        name: object = None
        arguments: object = None
        streamed = False
        while (yield from self._skip(",")) == '"':
            key = yield from self._json()
            first = yield from self._skip(":")
            is_arguments = key in ("arguments", "parameters") and not streamed
            if is_arguments and name is not None and first == "{":
                self._open_call(name)
                yield from self._value(self._add_arguments)
                streamed = True
            elif is_arguments:
                arguments = yield from self._json()
            elif key == "name":
                name = yield from self._json()
            elif self._bare and not streamed and key not in _OTHER_KEYS:
                raise _NotACallError  # such as a tool's description, which has its name too
            else:
                yield from self._json()
        closed = yield from self._accept("}")
        if not streamed:
            if not closed:
                raise _NotACallError
            self._open_call(name)
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments or {}, ensure_ascii=False)
            self._add_arguments(arguments)
        self._held.clear()

    def _open_call(self, name: object) -> None:
        if not isinstance(name, str) or name not in self._names:
            raise _NotACallError
        call_id = "".join(secrets.choice(ID_ALPHABET) for _ in range(ID_LENGTH))
        self._add_piece(ToolCall(self.call_count, call_id, name, ""))
        self.call_count += 1

    def _add_arguments(self, text: str) -> None:
        self._add_piece(ToolCall(self.call_count - 1, None, None, text))
        self._held.clear()

    def _add_piece(self, piece: ToolCall) -> None:
        if self._use.choice.parallel or piece.index == 0:
            self._parsed.append(piece)

    def _add_content(self, text: str) -> None:
        if text:
            self._parsed.append(text)

    def _json(self) -> Reader[object]:
        characters: list[str] = []
        yield from self._value(characters.append)
        try:
            value = json.loads("".join(characters), strict=False)
            json.dumps(value, ensure_ascii=False).encode()  # refuses an escaped lone surrogate
        except (ValueError, RecursionError):
            raise _NotACallError from None
        return value

    def _value(self, emit: Callable[[str], None]) -> Reader[None]:
        """Passes on the characters of one JSON value, as far as the text goes."""
        depth, quoted, escaped = 0, False, False
        while (character := (yield from self._peek())) != _END:
            if not quoted and depth == 0 and character in ",}]":
                return
            emit(self._take())
            if quoted:
                quoted = escaped or character != '"'
                escaped = not escaped and character == "\\"
            else:
                quoted = character == '"'
                depth += (character in "{[") - (character in "}]")
            if not quoted and depth == 0 and character in '"}]':
                return

    def _word(self) -> Reader[str]:
        word = ""
        while (character := (yield from self._peek()))[:1] not in (_END, "[", "{", "\n"):
            word += character
            self._take()
        return word.strip()

    def _skip(self, separators: str = "") -> Reader[str]:
        """Passes white space and `separators`, and returns the character after them."""
        while (character := (yield from self._peek())) != _END:
            if not character.isspace() and character not in separators:
                break
            self._take()
        return character

    def _opening(self, marker: str) -> Reader[bool]:
        """Passes a marker that opens a call, but not the letters of one that is a token."""
        if marker in self._use.tokens and (yield from self._peek()) != marker:
            return False
        return (yield from self._accept(marker))

    def _accept(self, text: str) -> Reader[bool]:
        """Passes `text`, as one token or in letters, if it comes next."""
        if (yield from self._peek()) == text:
            self._take()
            return True
        for ahead, character in enumerate(text):
            if (yield from self._peek(ahead)) != character:
                return False
        for _ in text:
            self._take()
        return True

    def _peek(self, ahead: int = 0) -> Reader[str]:
        while len(self._unread) <= ahead:
            if self._ended:
                return _END
            yield
        return self._unread[ahead]

    def _take(self) -> str:
        self._held.append(self._unread.popleft())
        return self._held[-1]
