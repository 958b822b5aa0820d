"""Prompts as the bytes that their requests spell, and how much of one matches earlier ones.

A client spells a conversation the same way at each turn, so bytes show a shared prefix as well as
tokens would, with no template and no tokenizer.
"""

import bisect
import contextlib
import json
import re
from collections import deque
from itertools import chain

import numpy as np

from halfbyte.api.response_store import ID

# In this order, since a chat's tools may have a parameter with one of the later names.
_FIELDS = [
    re.compile(rb'"%s"\s*:\s*(?=["\[])' % name)
    for name in (b"messages", b"input_prefix", b"input", b"prompt", b"inputs")
]
_SYSTEM = re.compile(rb'"(system|instructions)"\s*:\s*(?=["\[])')
_BILLING_HEADER = re.compile(rb'x-anthropic-billing-header:[^"\\]*')
# A client moves this mark to its latest message at each turn.
_CACHE_CONTROL = re.compile(rb',\s*"cache_control"\s*:\s*\{[^{}]{0,100}\}')
_STORED_IDS = (
    re.compile(rb'"previous_response_id"\s*:\s*"(\w{1,100})"'),
    re.compile(rb'"item_reference"\s*,\s*"id"\s*:\s*"(\w{1,100})"'),
    re.compile(rb'\{\s*"id"\s*:\s*"(\w{1,100})"\s*(?:,\s*"type"\s*:\s*"item_reference"|\})'),
)
_SHORTEST_BYTES = 32  # less fills no block of the cache
_LONGEST_BYTES = 256 * 1024
_SEARCHED_BYTES = 2**20  # tools may come first, but they are smaller
_ANSWER_BYTES = 128  # credited for an earlier prompt's answer, which is in the cache too
_KEPT_PROMPTS = 4096
_KEPT_BYTES = 32 * 2**20


def prompt_in(body: bytes) -> bytes:
    """Returns the JSON of a body's system text and prompt, left open, unless it is too short."""
    found = next(filter(None, (field.search(body, 0, _SEARCHED_BYTES) for field in _FIELDS)), None)
    system = _BILLING_HEADER.sub(b"", _value_at(_SYSTEM.search(body, 0, _SEARCHED_BYTES), body))
    text = _CACHE_CONTROL.sub(b"", system + _value_at(found, body)).rstrip(b'"] \t\r\n')
    return text if len(text) >= _SHORTEST_BYTES else b""


def store_named_in(path: str, body: bytes) -> str | None:
    """Returns the name of the store that holds the response or the item that a request needs."""
    route, _, wanted = path.partition("/v1/responses")
    if route:
        return None
    found = (match[1].decode() for field in _STORED_IDS if (match := field.search(body)))
    ids = map(ID.fullmatch, chain([wanted.removeprefix("/")], found))
    return next((each["store"] for each in ids if each), None)


def _value_at(found: re.Match[bytes] | None, body: bytes) -> bytes:
    text = body[found.end() : found.end() + _LONGEST_BYTES] if found else b""
    with contextlib.suppress(ValueError, RecursionError):  # cut short, or to be refused
        text = text[: json.JSONDecoder().raw_decode(text.decode("latin-1"))[1]]
    return text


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
