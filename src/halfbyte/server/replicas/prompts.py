"""Prompts as the bytes that their requests spell, and how much of one matches earlier ones.

A client spells a conversation the same way at each turn, so bytes show a shared prefix as well as
tokens would, with no template and no tokenizer.
"""

import bisect
import contextlib
import json
import re
from collections import deque

import numpy as np

# In this order, since a chat's tools may have a parameter with one of the later names.
_FIELDS = [
    re.compile(rb'"%s"\s*:\s*(?=["\[])' % name) for name in (b"messages", b"prompt", b"inputs")
]
_SHORTEST_BYTES = 32  # less fills no block of the cache
_LONGEST_BYTES = 256 * 1024
_SEARCHED_BYTES = 2**20  # tools may come first, but they are smaller
_ANSWER_BYTES = 128  # credited for an earlier prompt's answer, which is in the cache too
_KEPT_PROMPTS = 4096
_KEPT_BYTES = 32 * 2**20


def prompt_in(body: bytes) -> bytes:
    """Returns the JSON of a body's prompt or messages, left open, or nothing if it is too short."""
    found = next(filter(None, (field.search(body, 0, _SEARCHED_BYTES) for field in _FIELDS)), None)
    text = body[found.end() : found.end() + _LONGEST_BYTES] if found else b""
    with contextlib.suppress(ValueError, RecursionError):  # cut short, or to be refused
        text = text[: json.JSONDecoder().raw_decode(text.decode("latin-1"))[1]]
    text = text.rstrip(b'"] \t\r\n')
    return text if len(text) >= _SHORTEST_BYTES else b""


class PromptIndex:
    """The latest prompts. They are kept sorted, so the best match for one is next to its place.

    A prompt matches only those of its own tenant, since API keys share no cache.
    """

    def __init__(self) -> None:
        self._sorted: list[tuple[str, bytes]] = []
        self._oldest_first: deque[tuple[str, bytes]] = deque()
        self._bytes = 0

    def add(self, tenant: str, prompt: bytes) -> None:
        if prompt:
            bisect.insort(self._sorted, entry := (tenant, prompt))
            self._oldest_first.append(entry)
            self._bytes += len(prompt)
        while self._bytes > _KEPT_BYTES or len(self._sorted) > _KEPT_PROMPTS:
            self.discard(*self._oldest_first[0])

    def discard(self, tenant: str, prompt: bytes) -> None:
        place = bisect.bisect_left(self._sorted, entry := (tenant, prompt))
        if self._sorted[place : place + 1] == [entry]:
            del self._sorted[place]
            self._oldest_first.remove(entry)
            self._bytes -= len(prompt)

    def match(self, tenant: str, prompt: bytes) -> int:
        """Returns about how many bytes of this prompt a cache of the earlier ones would hold."""
        place = bisect.bisect_left(self._sorted, (tenant, prompt))
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        return max((_reused(text, prompt) for who, text in neighbours if who == tenant), default=0)


def _reused(earlier: bytes, prompt: bytes) -> int:
    if prompt.startswith(earlier):
        return len(earlier) + _ANSWER_BYTES
    length = min(len(earlier), len(prompt))
    differs = np.frombuffer(earlier, np.uint8, length) != np.frombuffer(prompt, np.uint8, length)
    shared = int(differs.argmax()) if differs.any() else length
    # Unrelated prompts share their first words, and must not all follow them to one replica.
    return shared if shared >= min(len(earlier) // 2, 1024) and shared >= 2 * _SHORTEST_BYTES else 0
