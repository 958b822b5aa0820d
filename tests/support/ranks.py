"""Ranks as threads, which start at once: the real sharding and model, but no PyTorch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

from halfbyte.errors import HalfbyteError
from halfbyte.runtime.ranks.rank import Rank


class ThreadRanks:
    """Stands in for `RankProcesses`."""

    def __init__(self, placements):
        count = len(placements)
        self._terms = [None] * count
        self._barrier = threading.Barrier(count, timeout=60)
        self._pool = ThreadPoolExecutor(count)
        self.ranks = [Rank(i, count, partial(self._all_reduce, i)) for i in range(count)]

    def call(self, calls):
        values = list(self._pool.map(self._run, self.ranks, calls))
        answers = [value for value, call in zip(values, calls, strict=True) if call.answered]
        for answer in answers:
            if isinstance(answer, HalfbyteError):
                raise answer
        return answers

    def check(self):
        pass

    def close(self):
        self._pool.shutdown(wait=False)

    def _run(self, rank, call):
        try:
            return getattr(rank, call.method)(*call.arguments)
        except Exception:
            self._barrier.abort()
            raise

    def _all_reduce(self, index, x):
        self._terms[index] = x
        self._barrier.wait()
        total = reduce(lambda a, b: a + b, self._terms)
        self._barrier.wait()
        return total
