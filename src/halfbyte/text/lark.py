"""Writes grammars in llguidance's Lark, in which a marker is its token if the vocabulary has one.

llguidance's lexer is greedy and never goes back. So free text and the letters that end it must be
one terminal.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count

from halfbyte.text.tokenizers.base import any_of

ANY = "(?s:.*)"
_BREAK = r"/[ \n]{1,6}/?"


class Lark:
    """The rules of one grammar."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._split = any_of(tokens).split
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = count()

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def new_name(self, kind: str = "rule") -> str:
        return f"{kind}_{next(self._numbers)}"

    def define(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        return name

    def rule(self, body: str, kind: str = "rule") -> str:
        """Returns the name of a rule for `body`, or of a terminal if `kind` is in capitals."""
        if (kind, body) not in self._names:
            self._names[kind, body] = self.define(self.new_name(kind), body)
        return self._names[kind, body]

    def text(self, text: str) -> str:
        """Returns the expression for exactly this text."""
        parts = filter(None, self._split(text))
        return " ".join(
            f"<[{self._tokens[p]}]>" if p in self._tokens else literal(p) for p in parts
        )

    def spaced(self, text: str) -> str:
        """Returns the expression for a text whose line breaks stand for a little white space."""
        return f" {_BREAK} ".join(map(self.text, text.split("\n")))

    def until(self, closer: str, shapes: Iterable[str] = (), without: Iterable[str] = ()) -> str:
        """Returns the expression for free text and the `closer` after it.

        The text matches all the terminals in `shapes`, and holds none of the texts in `without`.
        """
        letters = self._split(closer)[0]
        body = list(shapes)
        if body or letters:  # otherwise the token itself ends the text, wherever it comes
            banned = "|".join(map(pattern, filter(None, [closer.strip(), *without])))
            body = [*(body or [f"/{ANY}/"]), f"~/{ANY}({banned}){ANY}/"]
        text = f"({' & '.join(body or [f'/{ANY}/'])}) {literal(letters) if letters else ''}"
        return f"{self.rule(text, 'TEXT')} {self.text(closer.removeprefix(letters))}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def pattern(text: str) -> str:
    """Returns the regex for exactly this text."""
    return re.sub(r"[\x00-\x2f:-@\[-^`{-\x7f]", lambda found: rf"\x{ord(found[0]):02x}", text)


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"
