"""Has a fork happen between steps, so that the child's engines are whole."""

# A step needs the locks that these two take before a fork. Hooks run from the last that was
# registered, so theirs must be older than ours.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from contextlib import ExitStack
from typing import Protocol
from weakref import WeakSet


class Forkable(Protocol):
    def hold_for_fork(self, until: ExitStack) -> bool:
        """Keeps its state whole until the stack closes, and says whether it could."""

    def resume_after_fork(self, held: bool) -> None:
        """Readies a forked child's copy, whose other threads are gone."""


class _Forks:
    """Calls the objects that it watches around every fork, for as long as they live."""

    def __init__(self) -> None:
        self._watched = WeakSet[Forkable]()
        self._held = WeakSet[Forkable]()
        self._holds = ExitStack()
        self._lock = threading.Lock()
        os.register_at_fork(
            before=self._hold, after_in_parent=self._let_go, after_in_child=self._resume
        )

    def watch(self, one: Forkable) -> None:
        with self._lock:
            self._watched.add(one)

    def holds(self, one: Forkable) -> bool:
        return one in self._held

    def _hold(self) -> None:
        self._lock.acquire()
        self._holds.callback(self._lock.release)
        self._held.update(one for one in self._watched if one.hold_for_fork(self._holds))

    def _let_go(self) -> None:
        self._held.clear()
        self._holds.pop_all().close()

    def _resume(self) -> None:
        for one in self._watched:
            one.resume_after_fork(self.holds(one))
        self._let_go()
        self._lock = threading.Lock()  # another thread may have been about to take it


FORKS = _Forks()
