"""Limits how many threads compute at once, without counting those that only wait.

The event loop gives up the interpreter at every read and write, and gets it back only after each
busy thread has had it. Beside dozens of those, every stream stands still.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_this_thread = threading.local()


def in_turn(turns: threading.Semaphore, work: Callable[[], T]) -> T:
    """Waits for one of `turns`, and holds it while `work` runs."""
    with turns:
        _this_thread.turns = turns
        try:
            return work()
        finally:
            del _this_thread.turns


@contextmanager
def waiting() -> Iterator[None]:
    """Lends this thread's turn, if it has one, to another until the block ends."""
    turns = getattr(_this_thread, "turns", None) or threading.Semaphore()
    turns.release()
    try:
        yield
    finally:
        turns.acquire()
