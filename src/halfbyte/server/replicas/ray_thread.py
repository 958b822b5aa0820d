"""The one thread on which the command makes Ray's blocking calls."""

import asyncio
import atexit
import concurrent.futures
import itertools
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from halfbyte.errors import EngineError

T = TypeVar("T")

_ANSWER_SECONDS = 60  # longer than Ray takes to restart its controller
_CLEAN_UP_SECONDS = 15


class RayThread:
    """Keeps the command able to answer and to stop, since Ray's calls never end once it has died.

    The thread never exits, because Linux would then kill the processes that Ray started from it.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]]]
        self._calls = SimpleQueue()
        threading.Thread(target=self._run, name="halfbyte-ray", daemon=True).start()

    async def call(self, function: Callable[[], T], seconds: int | None = _ANSWER_SECONDS) -> T:
        """Returns the function's result, or raises `EngineError` if it takes too long."""
        result = asyncio.wrap_future(self._submit(function))
        try:
            # A second at a time, so that a pause of the whole machine counts as one.
            for _ in range(seconds) if seconds else itertools.count():
                if (await asyncio.wait([result], timeout=1))[0]:
                    return result.result()
        finally:
            result.cancel()
        raise EngineError(f"Ray has not answered for {seconds} s; check that its node is running.")

    def finish(self, clean_up: Callable[[], object]) -> None:
        """Makes a last call. If it hangs, so would Ray's exit handler, which is then skipped."""
        if not concurrent.futures.wait([self._submit(clean_up)], _CLEAN_UP_SECONDS).done:
            self.abandon()

    def abandon(self) -> None:
        """Makes the process exit without waiting for Ray, with 1 if an error is being raised."""
        atexit.register(os._exit, int(sys.exception() is not None))

    def _submit(self, function: Callable[[], T]) -> concurrent.futures.Future[T]:
        result = concurrent.futures.Future[T]()
        self._calls.put((function, result))
        return result

    def _run(self) -> None:
        while True:
            function, result = self._calls.get()
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(function())
                except Exception as error:
                    result.set_exception(error)


async def first_of(*awaitables: Awaitable[object]) -> None:
    """Waits for the first to end, raises its error if it has one, and cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()
