"""Keeps a message from forging the tokens that open and close turns.

A template mixes its own text with the caller's, and the result is encoded in one piece, since
tokens may span the seams. So the caller's strings are marked beforehand: `GUARD` goes inside every
such token that they spell, and the tokenizer then encodes that spelling as ordinary text.
"""

import io
import re
from collections.abc import Iterable, Mapping
from typing import Any

from halfbyte.text.tokenizers.base import GUARD, any_of

_ESCAPED_GUARD = GUARD.encode("unicode_escape").decode()


class Guard:
    def __init__(self, controls: Iterable[str], allowed: Iterable[str] = ()) -> None:
        # A template may complete a spelling by joining two strings or by deleting from one, so a
        # string's unfinished end is guarded, and so is every "<|". Other tokens are matched in
        # full, since templates look for other tags in content.
        tags = {text for text in controls if len(text) > 1}
        openings = {text[:2] if text[1] in "|｜" else text for text in tags}
        self._partial = {text[:end] for text in tags for end in range(1, len(text))}
        self._longest = max(map(len, tags), default=0)
        unless = any_of(text for text in allowed if not any(tag.startswith(text) for tag in tags))
        self._pattern = re.compile(
            f"(?={any_of(openings).pattern})(?!{unless.pattern}).", re.DOTALL
        )

    def text(self, text: str) -> str:
        guarded, start = io.StringIO(), 0  # `sub` would hold a string for each of a million matches
        for match in self._pattern.finditer(text):
            guarded.write(text[start : match.end()] + GUARD)
            start = match.end()
        text = guarded.getvalue() + text[start:]
        body = text.rstrip()
        if any(body[-length:] in self._partial for length in range(1, self._longest)):
            return body + GUARD + text[len(body) :]
        return text

    def data(self, value: Any) -> Any:
        """Guards every string in JSON data."""
        if isinstance(value, str):
            return self.text(value)
        if not value:  # a copy of each of a million empty lists would add up
            return value
        if isinstance(value, Mapping):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return value

    @staticmethod
    def restore(rendered: str) -> str:
        """Unescapes the guards in data that a template wrote as ASCII JSON or as a repr."""
        return rendered.replace(_ESCAPED_GUARD, GUARD)
