"""gpt-oss's Harmony format, in which an output is several messages, each with a header.

    <|channel|>analysis<|message|>A thought<|end|>
    <|start|>assistant<|channel|>commentary<|message|>A preamble, for the user<|end|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>
    <|start|>assistant<|channel|>final<|message|>The answer<|return|>

The prompt holds the first `<|start|>assistant`. The recipient may also come before the channel.
`<|call|>` and `<|return|>` end the output, and `<|end|>` does not.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from halfbyte.text.cursor import END, Cursor, Reader
from halfbyte.text.lark import ANY, Lark, either, literal
from halfbyte.text.reasoning import Section
from halfbyte.text.stops import Piece
from halfbyte.text.tools.definitions import ToolChoice
from halfbyte.text.tools.grammar import json_arguments
from halfbyte.text.tools.parser import Calls, ToolCall, join_calls

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END_OF_MESSAGE = "<|end|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END_OF_MESSAGE)
LEVELS = ("low", "medium", "high")  # of reasoning; the template would pass on any word

_NEXT = f"{END_OF_MESSAGE}{START}assistant"
EMPTY_THOUGHT = f"{CHANNEL}analysis{MESSAGE}{_NEXT}"
ANSWER_HEADER = f"{CHANNEL}final{MESSAGE}"
PREAMBLE = f"{START}assistant{CHANNEL}commentary{MESSAGE}{{}}{END_OF_MESSAGE}"

_HEADER_WORDS = ("assistant", "analysis", "commentary", "final", "json", "to=")
_LONGEST_HEADER = 256
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)([^\s<]+)")
_ANY_MARKER = re.compile("|".join(map(re.escape, MARKERS)))

Part = tuple[Section, str] | ToolCall


def is_harmony(template: str) -> bool:
    return all(word in template for word in (START, CHANNEL, MESSAGE, "final"))


@dataclass(frozen=True)
class Channels:
    """What the parser and the grammar must know about one output in Harmony."""

    tokens: Mapping[str, int]  # the ids of those markers that are tokens
    in_answer: bool  # the prompt ends inside the final message
    whole_text: bool  # thoughts and headers are content too


class ChannelParser:
    """Splits one output, whose text is pushed piece by piece, into thought, answer and calls."""

    def __init__(self, channels: Channels, choice: ToolChoice) -> None:
        self._channels = channels
        self._cursor = Cursor(channels.tokens)
        self._parts: list[Part] = []
        self.calls = Calls(choice, self._parts.append)
        self._shown: dict[str, str] = {}  # each marker's text, which is empty if it is hidden
        self._begun: set[Section] = set()
        self._reader = self._messages()

    def push(self, piece: Piece, *, last: bool = False) -> list[Part]:
        """Returns the parts that are now certain, in their order."""
        if piece.marker:
            self._shown[piece.marker] = piece.text
        self._cursor.push(piece, last=last)
        next(self._reader, None)
        parts: list[Part] = []
        for section, run in groupby(
            self._parts, lambda p: None if isinstance(p, ToolCall) else p[0]
        ):
            if section is None:
                parts += join_calls(part for part in run if isinstance(part, ToolCall))
            elif text := "".join(map(itemgetter(1), run)):  # type: ignore[arg-type]
                parts.append((Section.ANSWER if self._channels.whole_text else section, text))
        self._parts.clear()
        return parts

    def _messages(self) -> Reader[None]:
        cursor = self._cursor
        if self._channels.in_answer:
            yield from self._text(Section.ANSWER)
        while (yield from cursor.peek()) != END:
            cursor.taken.clear()
            header = yield from self._header()
            text = "".join(self._shown.get(item, item) for item in cursor.taken)
            if header is None:
                self._parts.append((Section.ANSWER, text))
                yield from self._text(Section.ANSWER)
            elif recipient := _RECIPIENT.search(header):
                yield from self._call(recipient[1], is_whole=header.endswith(MESSAGE))
            else:
                self._parts.append((Section.MARKUP, text))
                is_thought = header.rpartition(CHANNEL)[2].lstrip().startswith("analysis")
                yield from self._text(Section.THOUGHT if is_thought else Section.ANSWER)

    def _header(self) -> Reader[str | None]:
        """Reads a header, whole or cut short. None if the text turns out to be no header."""
        cursor = self._cursor
        yield from cursor.skip()
        if not (yield from cursor.first_of(*MARKERS, "to=", real=True)):
            return None
        while (yield from cursor.peek()) != END and len(cursor.taken) < _LONGEST_HEADER:
            if (yield from cursor.accept(MESSAGE, real=True)):
                return "".join(cursor.taken)
            cursor.take()
        header = _ANY_MARKER.sub(" ", "".join(cursor.taken))
        could_be = (
            word.startswith("to=") or any(known.startswith(word) for known in _HEADER_WORDS)
            for word in header.split()
        )
        return header if (yield from cursor.peek()) == END and all(could_be) else None

    def _call(self, recipient: str, *, is_whole: bool) -> Reader[None]:
        if is_whole and self.calls.open(recipient.removeprefix("functions.")):
            yield from self._cursor.skip()
            if not (yield from self._body(self.calls.add_arguments)):
                self.calls.add_arguments("{}")
        else:
            yield from self._text(Section.ANSWER, f"to={recipient} ")

    def _text(self, section: Section, lead: str = "") -> Reader[None]:
        """Reads a message's text. A blank line parts it from an earlier one of its kind."""
        gap = "\n\n" * (section in self._begun)

        def add(text: str) -> None:
            nonlocal gap
            self._parts.append((section, gap + self._shown.get(text, text)))
            self._begun.add(section)
            gap = ""

        if lead:
            add(lead)
        yield from self._body(add)

    def _body(self, emit: Callable[[str], None]) -> Reader[bool]:
        """Passes on the text before the next header, and says whether there was any."""
        cursor, found = self._cursor, False
        while (item := (yield from cursor.peek())) != END:
            ends = item[0] == "<" and (
                yield from cursor.first_of(END_OF_MESSAGE, START, CHANNEL, real=True)
            )
            if ends:
                break
            emit(cursor.take())
            cursor.taken.clear()
            found = True
        return found


def before_answer(channels: Channels) -> str:
    """Returns the grammar of any thought, and of a final message that holds `@answer`."""
    lark = Lark(channels.tokens)
    return lark.source(f"{_message(lark, 'analysis')}? {_final_header(lark)} @answer")


def call_grammar(channels: Channels, choice: ToolChoice) -> str:
    """Returns the grammar of any thought and one call."""
    lark = Lark(channels.tokens)
    preamble = "" if choice.forced else f"{_message(lark, 'commentary')}?"
    return lark.source(f"{_message(lark, 'analysis')}? {preamble} {_call(lark, choice)}")


def answer_or_call_grammar(channels: Channels, choice: ToolChoice, stops: Collection[int]) -> str:
    """Returns the grammar of any output whose call, if it has one, is valid."""
    lark = Lark(channels.tokens)
    notes = either([_message(lark, "analysis"), _message(lark, "commentary")])
    ending = either([f"{_final_header(lark)} /{ANY}/", _call(lark, choice)])
    stop = f"{either(f'<[{token}]>' for token in stops)}?" if stops else ""
    return lark.source(f"{notes}* {ending} {stop}")


def _message(lark: Lark, channel: str) -> str:
    """Returns the rule for a message of free text, and for the start of the next."""
    header = f"{lark.text(CHANNEL)} {literal(channel)} {lark.text(MESSAGE)}"
    return lark.rule(f"{header} {lark.until(END_OF_MESSAGE)} {lark.text(f'{START}assistant')}")


def _final_header(lark: Lark) -> str:
    return f'{lark.text(CHANNEL)} "final" {_content_type(lark)} {lark.text(MESSAGE)}'


def _call(lark: Lark, choice: ToolChoice) -> str:
    channel = f'{lark.text(CHANNEL)} ("commentary" | "analysis")'
    calls = []
    for tool in choice.allowed:
        recipient = literal(f" to=functions.{tool.name}")
        header = f"({recipient} {channel} | {channel} {recipient}) {_content_type(lark)}"
        calls.append(f"{header} {lark.text(MESSAGE)} {json_arguments(lark, choice, tool)}")
    return either(calls)


def _content_type(lark: Lark) -> str:
    return lark.rule(f'(" "? {lark.text(CONSTRAIN)} " "? "json" | " json")?')
