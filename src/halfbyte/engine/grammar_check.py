"""Has grammars checked by one kept worker process, which starts again after one that overran."""

import functools
import os
import socket
import weakref
from concurrent.futures import Future
from contextlib import nullcontext
from multiprocessing.connection import Connection
from typing import NamedTuple

from halfbyte.engine import grammar_worker
from halfbyte.engine.grammar_worker import Kind
from halfbyte.engine.shortest_first import ShortestFirst
from halfbyte.errors import EngineError
from halfbyte.runtime.supervisor import ChildProcess
from halfbyte.turns import waiting

_REMEMBERED_GRAMMARS = 64  # clients send the same few again and again


class Verdict(NamedTuple):
    grammar: str  # in llguidance's format
    fault: str | None


def check(kind: Kind, source: str, salt: str | None) -> Verdict:
    """Returns the worker's verdict. It blocks only the calling thread, which uses no CPU meanwhile.

    A verdict is remembered under its salt, since a quick answer shows that it was sent before.
    """
    checker = _checker_of(os.getpid())
    verdict = checker.submit(kind, source, salt)
    with nullcontext() if verdict.done() else waiting():
        failure = verdict.exception()
    if failure:  # the worker's failure says nothing about the grammar
        checker.submit.cache_clear()
    return verdict.result()


class _Checker:
    def __init__(self) -> None:
        self.submit = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._submit)
        self._queue = ShortestFirst[Verdict]("grammar-check")
        self._worker: _Worker | None = None

    def _submit(self, kind: Kind, source: str, _salt: str | None) -> Future[Verdict]:
        return self._queue.submit(len(source), functools.partial(self._ask, kind, source))

    def _ask(self, kind: Kind, source: str) -> Verdict:
        worker, self._worker = self._worker, None
        if worker is None or not worker.takes(kind, source):  # it may have been killed while idle
            worker = _Worker()
            if not worker.takes(kind, source):
                cause = worker.process.cause_of_death()
                raise EngineError(f"The grammar could not be checked. {cause}")
        try:
            verdict = Verdict(*worker.connection.recv())
        except (EOFError, ConnectionError):
            return Verdict("", "it is too complex to compile")
        self._worker = worker
        return verdict


class _Worker:
    """A running worker. Dropping it ends the process."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            self.process = ChildProcess(
                "The grammar worker", grammar_worker.__name__, [theirs.fileno()]
            )
            self.connection = Connection(ours.detach())
        weakref.finalize(self, _stop_if_own, self.process, os.getpid())

    def takes(self, kind: Kind, source: str) -> bool:
        """Sends a grammar, and says whether the process was alive to receive it."""
        try:
            self.connection.send((kind, source))
            self.connection.recv()
        except (EOFError, ConnectionError):
            return False
        return True


def _stop_if_own(process: ChildProcess, owner: int) -> None:
    if os.getpid() == owner:
        process.stop()


@functools.cache
def _checker_of(_pid: int) -> _Checker:
    """Returns a process's checker. A forked child has neither its parent's thread nor worker."""
    return _Checker()
