"""A place in an output that is still being written, for parsers that are generators.

They ask for one character, or one marker token, at a time, and yield when it has not come yet. So
what they find does not depend on how the text was cut into pieces.
"""

from collections import deque
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from halfbyte.text.stops import Piece

T = TypeVar("T")
Reader = Generator[None, None, T]

END = ""


class Cursor:
    def __init__(self, tokens: Collection[str]) -> None:
        """`tokens` are the markers that the vocabulary has as tokens."""
        self.taken: list[str] = []
        """What has been read since the parser last cleared this."""
        self._tokens = tokens
        self._unread: deque[str] = deque()
        self._ended = False

    def push(self, piece: Piece, *, last: bool) -> None:
        text, marker = piece
        self._unread.extend([marker] if marker and marker in self._tokens else text)
        self._ended = last

    def peek(self, ahead: int = 0) -> Reader[str]:
        while len(self._unread) <= ahead:
            if self._ended:
                return END
            yield
        return self._unread[ahead]

    def take(self, count: int = 1) -> str:
        items = [self._unread.popleft() for _ in range(count)]
        self.taken += items
        return "".join(items)

    def skip(self, separators: str = "") -> Reader[str]:
        """Passes white space and `separators`, and returns the character after them."""
        while (character := (yield from self.peek())) != END:
            if not character.isspace() and character not in separators:
                break
            self.take()
        return character

    def past_space(self, at: int) -> Reader[int]:
        while (yield from self.peek(at)).isspace():
            at += 1
        return at

    def match(self, text: str, at: int = 0, *, real: bool = False) -> Reader[int | None]:
        """Returns where `text` ends, if it comes `at` places ahead.

        White space in it stands for any or none. With `real`, letters don't stand for a token.
        """
        while text:
            if text[0].isspace():
                at, text = (yield from self.past_space(at)), text.lstrip()
                continue
            item = yield from self.peek(at)
            if item == END or not text.startswith(item):
                return None
            if real and item not in self._tokens and text.startswith(tuple(self._tokens)):
                return None
            at, text = at + 1, text[len(item) :]
        return at

    def first_of(self, *texts: str, at: int = 0, real: bool = False) -> Reader[str | None]:
        """Returns the first of `texts` that comes next, without passing it."""
        for text in texts:
            if text and (yield from self.match(text, at, real=real)) is not None:
                return text
        return None

    def accept(self, text: str, *, real: bool = False) -> Reader[bool]:
        """Passes `text` if it comes next."""
        end = yield from self.match(text, real=real)
        self.take(end or 0)
        return end is not None

    def word(self, is_part: Callable[[str], object]) -> Reader[str]:
        word = ""
        while (item := (yield from self.peek())) != END and is_part(item):
            word += self.take()
        return word

    def json_value(self, emit: Callable[[str], None]) -> Reader[None]:
        """Passes on the characters of one JSON value, as far as the text goes."""
        depth, quoted, escaped = 0, False, False
        while (character := (yield from self.peek())) != END:
            if not quoted and depth == 0 and character in ",}]":
                return
            emit(self.take())
            if quoted:
                quoted = escaped or character != '"'
                escaped = not escaped and character == "\\"
            else:
                quoted = character == '"'
                depth += (character in "{[") - (character in "}]")
            if not quoted and depth == 0 and character in '"}]':
                return
