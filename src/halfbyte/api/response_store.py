"""The responses that a server keeps in memory, for `previous_response_id`, GET and DELETE."""

import re
import sys
import threading
import uuid
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

STORE_BYTES = 256 * 2**20
ID = re.compile(r"[a-z]+_(?P<response>(?P<store>[0-9a-z]*)_[0-9a-f]{32})(_[0-9]+)?")
"""The id of a response or of one of its items, which names the store that holds it."""

_ENTRY_BYTES, _TEXT_BYTES = 1024, 128  # what the tables take for each


class Stored(NamedTuple):
    """A response, in JSON texts."""

    response: str
    history: tuple[str, ...]  # the items of its conversation, those that it wrote last
    output: Mapping[str, int]  # the place there of each that it wrote, by id
    has_images: bool


class _Shelf:
    """One API key's responses, least recently used first. They share the items that they repeat."""

    def __init__(self) -> None:
        self.entries = OrderedDict[str, Stored]()
        self.bytes = 0
        self._texts: dict[str, str] = {}
        self._uses = Counter[str]()

    def add(self, response_id: str, stored: Stored) -> None:
        self.bytes += _own_bytes(stored) + _bytes_of(set(stored.history).difference(self._texts))
        history = tuple(self._texts.setdefault(text, text) for text in stored.history)
        self._uses.update(history)
        self.entries[response_id] = stored._replace(history=history)

    def remove(self, response_id: str) -> None:
        stored = self.entries.pop(response_id)
        self._uses.subtract(stored.history)
        unused = {text for text in stored.history if not self._uses[text]}
        for text in unused:
            del self._texts[text], self._uses[text]
        self.bytes -= _own_bytes(stored) + _bytes_of(unused)


class ResponseStore:
    """Keeps each tenant's responses apart. When full, it drops those of the one that has most."""

    name = ""
    """Goes into every id, so that the front of several replicas can tell whose it is."""

    def __init__(self, max_bytes: int = STORE_BYTES) -> None:
        self.max_bytes = max_bytes
        self._shelves: dict[str | None, _Shelf] = {}
        self._lock = threading.Lock()

    def new_id(self) -> str:
        return f"resp_{self.name}_{uuid.uuid4().hex}"

    def put(self, tenant: str | None, response_id: str, stored: Stored) -> None:
        with self._lock:
            self._shelves.setdefault(tenant, _Shelf()).add(response_id, stored)
            while sum(shelf.bytes for shelf in self._shelves.values()) > self.max_bytes:
                fullest = max(self._shelves.values(), key=lambda shelf: shelf.bytes)
                fullest.remove(next(iter(fullest.entries)))

    def get(self, tenant: str | None, response_id: str) -> Stored | None:
        with self._lock:
            shelf = self._shelves.get(tenant)
            if shelf is None or response_id not in shelf.entries:
                return None
            shelf.entries.move_to_end(response_id)
            return shelf.entries[response_id]

    def delete(self, tenant: str | None, response_id: str) -> bool:
        """Says whether there was such a response. Later ones keep what they need of it."""
        with self._lock:
            shelf = self._shelves.get(tenant)
            if shelf is None or response_id not in shelf.entries:
                return False
            shelf.remove(response_id)
            return True


def _own_bytes(stored: Stored) -> int:
    tables = sys.getsizeof(stored.history) + _TEXT_BYTES * len(stored.output)
    return _ENTRY_BYTES + sys.getsizeof(stored.response) + tables


def _bytes_of(texts: Iterable[str]) -> int:
    return sum(sys.getsizeof(text) + _TEXT_BYTES for text in texts)
