"""A thread for jobs of very different sizes, where a small one must not wait for many large."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, PriorityQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class ShortestFirst(Generic[T]):
    """Runs jobs one at a time, and always takes the smallest of those that wait."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._jobs: PriorityQueue[tuple[int, int, Callable[[], T], Future[T]]] = PriorityQueue()
        self._arrivals = itertools.count()

    def submit(self, size: int, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((size, next(self._arrivals), job, future))
        self._thread.submit(self._run_all)
        return future

    def _run_all(self) -> None:
        with suppress(Empty):
            while True:
                _, _, job, future = self._jobs.get_nowait()
                try:
                    future.set_result(job())
                except BaseException as error:  # a panic in Rust is no Exception
                    future.set_exception(error)
