"""Starts the ranks' processes, talks to them, and sees to it that they all end together.

Only background threads touch the sockets. So Ctrl-C in the caller never leaves half a message,
or a step that only some ranks have heard of; and a death is noticed while nothing is going on.
"""

import logging
import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from queue import Empty, SimpleQueue
from typing import Any, cast

from halfbyte.errors import EngineError, HalfbyteError
from halfbyte.runtime.ranks.messages import Call, CallResult, Logged, Placement
from halfbyte.runtime.supervisor import CHECK_SECONDS, ChildProcess, Watchdog

_Inbox = SimpleQueue[Any]
_CHECK_SECONDS = 0.1
_STUCK_CHECKS = 25  # more than a server's, whose health check fails before it exits
_WORKER = "halfbyte.runtime.ranks.worker"
_RELOAD = "The other ranks were stopped; load the model again."


class RankProcesses:
    """A model's ranks, as processes. One thread at a time may `call`; any may `close`."""

    def __init__(self, placements: Sequence[Placement]) -> None:
        self.on_failure: Callable[[HalfbyteError], None] | None = None
        self._owner = os.getpid()
        self._closed = EngineError("This model has been closed; load it again.")
        self._folder = tempfile.mkdtemp(prefix="halfbyte-ranks-")  # only this user can enter it
        self._processes: list[ChildProcess] = []
        self._connections: list[Connection] = []
        self._outbox: SimpleQueue[list[tuple[Call, _Inbox]] | None] = SimpleQueue()
        self._awaited = [deque[_Inbox]() for _ in placements]
        self._failures: list[HalfbyteError] = []  # the first is the cause
        try:
            for index, placement in enumerate(placements):
                self._start(index, len(placements), placement)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._run, name="halfbyte-ranks", daemon=True).start()

    def call(self, calls: Sequence[Call]) -> list[Any]:
        """`calls[i]` goes to rank i. Waits for the answers of those that have one.

        Once the ranks have ended, it raises why, unless no call has an answer to miss.
        """
        if os.getpid() != self._owner:
            raise EngineError(
                "A model with several ranks cannot be used after a fork; load it in this process."
            )
        queued = [(call, _Inbox()) for call in calls]
        inboxes = [inbox for call, inbox in queued if call.answered]
        if not self._failures:
            self._outbox.put(queued)
        return [self._answer(inbox) for inbox in inboxes]

    def check(self) -> None:
        """Raises why the ranks have ended, if they have."""
        if self._failures:
            raise type(self._failures[0])(str(self._failures[0]))

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._end(self._closed)

    def _start(self, index: int, count: int, placement: Placement) -> None:
        ours, theirs = Pipe()
        self._connections.append(ours)
        with theirs:
            name, arguments = f"Rank {index} of {count}", (self._folder, index, count)
            self._processes.append(
                ChildProcess(name, _WORKER, [theirs.fileno()], arguments, scratch=self._folder)
            )
            ours.send(placement)

    def _answer(self, inbox: _Inbox) -> Any:
        while True:
            self.check()
            with suppress(Empty):
                answer = inbox.get(timeout=_CHECK_SECONDS)
                if isinstance(answer, HalfbyteError):
                    raise answer
                return answer

    def _run(self) -> None:
        sender = threading.Thread(target=self._send, name="halfbyte-ranks-out", daemon=True)
        try:
            sender.start()
            failure = self._listen()
        except Exception as error:
            failure = EngineError(f"The ranks could not be heard: {error!r}. {_RELOAD}")
        self._kill()
        cause = self._failures[0] if self._failures else failure
        try:
            # Before callers know: a server must stop taking requests before their clients retry.
            if self.on_failure and cause is not self._closed:
                self.on_failure(cause)
        finally:
            self._end(failure)
        sender.join()
        for connection in self._connections:
            connection.close()

    def _send(self) -> None:
        try:
            while queued := self._outbox.get():
                for index, (call, inbox) in enumerate(queued):
                    if call.answered:
                        self._awaited[index].append(inbox)
                    with suppress(ConnectionError):  # the listener learns how it ended
                        self._connections[index].send(call)
        except Exception as error:
            self._end(EngineError(f"The ranks could not be reached: {error!r}. {_RELOAD}"))

    def _listen(self) -> HalfbyteError:
        """Hands on the ranks' answers and log lines until one ends or hangs, and returns why."""
        logged = None
        watchdog = Watchdog(self._processes, _STUCK_CHECKS)
        loading = set(self._connections)  # a slow disk takes time, but no CPU time
        while True:
            ready = cast(list[Connection], wait(self._connections, CHECK_SECONDS))
            if ready or loading or not any(self._awaited):
                watchdog.reset()
            elif hang := watchdog.check():
                return EngineError(f"{hang} The ranks were stopped; load the model again.")
            for connection in ready:
                index = self._connections.index(connection)
                try:
                    message = connection.recv()
                except (EOFError, OSError):
                    return EngineError(f"{self._processes[index].cause_of_death()} {_RELOAD}")
                if isinstance(message, CallResult):
                    loading.discard(connection)
                    self._awaited[index].popleft().put(message.value)
                elif isinstance(message, Logged):
                    if message != logged:  # ranks tend to warn of the same thing
                        logging.getLogger(message.logger).log(message.level, "%s", message.message)
                    logged = message
                elif isinstance(message, EngineError):
                    return EngineError(f"{message} {_RELOAD}")
                else:
                    return cast(HalfbyteError, message)
                del message

    def _end(self, failure: HalfbyteError) -> None:
        """Stops the ranks. It takes no locks, since the garbage collector calls it."""
        self._failures.append(failure)
        self._outbox.put(None)
        self._kill()
        for process in self._processes:
            process.stop()

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
