"""The thought that a model writes before its answer: its markers, and telling the two apart."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from halfbyte.errors import RequestError, SettingError
from halfbyte.text.stops import Piece, partial_start

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Markers(NamedTuple):
    opening: str
    closing: str


# Each pair, with the names that `--reasoning-parser` has for it in vLLM.
_PARSERS = {
    Markers("<think>", "</think>"): (
        "deepseek_r1 deepseek_v3 deepseek_v4 ernie45 glm45 glm47 holo2 kimi_k2 mimo minimax_m2 "
        "nemotron_v3 olmo3 poolside_v1 qwen3 step3 step3p5"
    ),
    Markers("[THINK]", "[/THINK]"): "mistral",
    Markers("<|channel>", "<channel|>"): "gemma4",
    Markers("<seed:think>", "</seed:think>"): "seed_oss",
    Markers("<mm:think>", "</mm:think>"): "minimax_m3",
    Markers("<|START_THINKING|>", "<|END_THINKING|>"): "",
    Markers("<|inner_prefix|>", "<|inner_suffix|>"): "",
    Markers("<thought>", "</thought>"): "",
    Markers("<thinking>", "</thinking>"): "",
    Markers("◁think▷", "◁/think▷"): "",
    Markers("Here is my thought process:", "Here is my response:"): "granite",
}
# What follows an opening marker, and is no part of the thought.
_LABELS = {"<|channel>": "thought\n"}
# Phi-4-mini-reasoning's files show no markers, but its template has these words.
_THINKS_UNMARKED = "Your name is Phi, an AI math expert"
# Granite 3.3's template asks for these around the answer that follows a thought.
_RESPONSE = Markers("<response>", "</response>")
_BY_NAME = {name: markers for markers, names in _PARSERS.items() for name in names.split()}
# Indentation on the first line of an answer is the answer's own.
_GAP = re.compile(r"\s*\n|\s*")


def find_markers(parser: str | None, template: str, added: Container[str]) -> Markers | None:
    """Returns the markers that `parser` names, or else those that a template or tokenizer has."""
    if parser not in (None, "auto", "none", "openai_gptoss"):  # Harmony has channels, not markers
        if named := _BY_NAME.get(str(parser).replace("-", "_")):
            return named
        raise SettingError(
            f"The reasoning parser {parser!r} is not one of none, {', '.join(sorted(_BY_NAME))}. "
            "Leave it out: the markers are found in the model's template and tokenizer."
        )
    if _THINKS_UNMARKED in template:
        return _BY_NAME["deepseek_r1"]
    in_template = (pair for pair in _PARSERS if pair.closing in template)
    opened_by_template = (pair for pair in _PARSERS if pair.opening in template)
    in_vocabulary = (pair for pair in _PARSERS if pair.opening in added and pair.closing in added)
    return next(iter([*in_template, *opened_by_template, *in_vocabulary]), None)


def find_answer_markers(template: str) -> Markers | None:
    """Returns the markers in which a template asks for the answer after a thought, if it does."""
    return _RESPONSE if "".join(_RESPONSE) in template else None


def check_effort(effort: object) -> None:
    if effort not in (None, *EFFORTS):
        raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}.")


def nearest_efforts(effort: str) -> list[str]:
    """Returns the efforts that can stand in for one that a model lacks, best first, itself too."""
    if effort == "none":
        return [effort]
    wanted = EFFORTS.index(effort)
    return sorted(EFFORTS[:0:-1], key=lambda other: abs(EFFORTS.index(other) - wanted))


class Start(Enum):
    """Where a prompt leaves the model, with regard to its thought."""

    BEFORE = auto()  # it may open one
    OPENED = auto()  # the prompt ends with the opening marker
    INSIDE = auto()  # it goes on with a thought that has begun
    AFTER = auto()  # the thought is over
    REFUSED = auto()  # the caller wants none


def start_after(turn: str, markers: Markers) -> Start:
    """Returns where the model stands, given what the prompt holds of its turn."""
    _, opened, thought = turn.rpartition(markers.opening)
    if markers.closing in thought:
        return Start.AFTER
    if not opened:
        return Start.BEFORE
    return Start.INSIDE if thought.strip() else Start.OPENED


@dataclass(frozen=True)
class Thinking:
    """What the parser and the grammar must know about the thought in one answer."""

    markers: Markers
    tokens: Mapping[str, int]  # the ids of those markers that are tokens; their letters are text
    start: Start = Start.BEFORE
    special: bool = False  # a special token opens a thought anywhere, since it can't be a quotation
    answer_markers: Markers | None = None  # around the answer that follows a thought

    @property
    def is_open(self) -> bool:
        return self.start in (Start.OPENED, Start.INSIDE)

    def first_in(self, prompt: Sequence[int]) -> int | None:
        """Returns the position of the token that opens a prompt's first thought."""
        opening = self.tokens.get(self.markers.opening, -1)
        return prompt.index(opening) if opening in prompt else None


class Section(Enum):
    THOUGHT = auto()
    ANSWER = auto()
    MARKUP = auto()  # a marker, or the white space beside one


Parts = Iterator[tuple[Section, Piece]]


class ThoughtParser:
    """Gives every character of an output a section, the same however it is cut into pieces."""

    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self._opening, self._closing = thinking.markers
        self._inside = thinking.is_open
        self._may_open = thinking.start is not Start.INSIDE  # only white space has come so far
        self._after_marker = thinking.start is Start.OPENED  # and likewise since the last marker
        self._held = ""
        self._label = ""  # that may come next
        self._answer: ThoughtParser | None = None  # finds the answer's own markers

    @property
    def in_thought(self) -> bool:
        return self._inside

    def push(self, piece: Piece) -> Parts:
        """Yields the text whose section is now certain."""
        return self._unwrap(self._push(piece))

    def flush(self) -> Parts:
        """Yields what was held back, when no more text follows it."""
        yield from self._unwrap(self._flush())
        if self._answer:
            yield from _as_answer(self._answer.flush())

    def _unwrap(self, parts: Parts) -> Parts:
        for section, piece in parts:
            if self._answer and section is Section.ANSWER:
                yield from _as_answer(self._answer.push(piece))
            else:
                yield section, piece

    def _push(self, piece: Piece) -> Parts:
        if piece.marker == self._opening and (self._may_open or self._thinking.special):
            yield from self._cross(piece.text, inside=True)
        elif piece.marker == self._closing and (self._may_open or self._inside):
            yield from self._cross(piece.text, inside=False)
        elif piece.marker and not self._inside:
            yield from self._flush()
            self._may_open = self._after_marker = False
            yield Section.ANSWER, piece
        else:
            yield from self._read(piece.text)

    def _flush(self) -> Parts:
        if self._inside or self._after_marker:
            return self._cross("", inside=self._inside)
        return self._release(len(self._held))

    def _read(self, text: str) -> Parts:
        self._held = held = self._held + text
        end = len(held)
        if label := self._label:
            if held.startswith(label):
                self._held, self._label = "", ""
                yield Section.MARKUP, Piece(label)
                yield from self._read(held.removeprefix(label))
            if held.startswith(label) or label.startswith(held):
                return
            self._label = ""
        if self._may_open and self._opening not in self._thinking.tokens:
            if held.lstrip().startswith(self._opening):
                yield from self._cross_letters(self._opening, inside=True)
                return
            if self._opening.startswith(held.lstrip()):
                return
        if self._inside and self._closing not in self._thinking.tokens:
            if self._closing in held:
                yield from self._cross_letters(self._closing, inside=False)
                return
            end = partial_start(held, self._closing)
        if self._inside:
            yield from self._release(len(held[:end].rstrip()))
        elif held.strip() or not (self._may_open or self._after_marker):
            yield from self._release(end)

    def _cross_letters(self, marker: str, *, inside: bool) -> Parts:
        self._held, _, rest = self._held.partition(marker)
        yield from self._cross(marker, inside=inside)
        yield from self._read(rest)

    def _cross(self, marker: str, *, inside: bool) -> Parts:
        yield from self._release(0 if self._label else len(self._held.rstrip()))
        yield Section.MARKUP, Piece(self._held + marker)
        self._label = _LABELS.get(self._opening, "") if inside else ""
        self._held, self._inside, self._may_open, self._after_marker = "", inside, False, True
        if marker == self._closing and (around := self._thinking.answer_markers):
            self._answer = ThoughtParser(Thinking(around, {}))

    def _release(self, end: int) -> Parts:
        text, self._held = self._held[:end], self._held[end:]
        if not text:
            return
        if self._after_marker and (gap := _GAP.match(text)):
            yield Section.MARKUP, Piece(gap[0])
            text = text[gap.end() :]
        self._may_open = self._after_marker = False
        yield Section.THOUGHT if self._inside else Section.ANSWER, Piece(text)


def _as_answer(parts: Parts) -> Parts:
    for section, piece in parts:
        yield Section.ANSWER if section is Section.THOUGHT else section, piece
