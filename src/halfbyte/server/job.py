"""One HTTP request's sequences, from their submission to their last token."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, Self

from halfbyte.errors import RequestError
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.values import Delta

Outcome = Literal["finished", "cancelled", "failed"]


class Job:
    """Iterate it for (index, delta) pairs as they come, or `await job.wait()` for the end.

    Either raises the first error of any sequence, which cancels the others. Whatever is still
    running when the HTTP request ends is cancelled, so routes need not close a job.
    """

    def __init__(
        self, generations: Sequence[Generation], max_unread: int, on_end: Callable[["Job"], None]
    ) -> None:
        self.generations = tuple(generations)
        images = {placed.image for each in generations for placed in each.request.images}
        self.image_bytes = sum(image.pixels.nbytes for image in images)
        self.outcome: Outcome | None = None
        self.submitted_at = time.monotonic()
        self.ended_at: float | None = None
        self._unfinished = len(self.generations)
        self._unread: deque[tuple[int, Delta]] = deque()
        self._max_unread = max_unread
        self._streaming = True
        self._error: Exception | None = None
        self._news = asyncio.Event()
        self._on_end = on_end

    @property
    def queue_seconds(self) -> float:
        """How long the first sequence waited for the engine."""
        return self.generations[0].queue_seconds

    @property
    def inference_seconds(self) -> float:
        """From leaving the queue to the last token, or to now."""
        elapsed = (self.ended_at or time.monotonic()) - self.submitted_at
        return max(elapsed - self.queue_seconds, 0.0)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Delta]:
        while not self._unread:
            if self._error:
                raise self._error
            if self.outcome:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        return self._unread.popleft()

    async def wait(self) -> None:
        """Returns when every sequence has finished; the results are on `generations`."""
        self._streaming = False
        async for _ in self:
            pass

    def close(self) -> None:
        """Cancels whatever is still running."""
        self._end("cancelled")

    def deliver(self, index: int, delta: Delta) -> None:
        if self._streaming:
            self._unread.append((index, delta))
            self._news.set()
        self._unfinished -= delta.finish is not None
        if not self._unfinished:
            self._end("finished")
        elif len(self._unread) > self._max_unread:
            self.fail(
                RequestError(
                    f"The stream was cancelled with more than {self._max_unread} tokens unread; "
                    "read it as it comes, or ask for a whole reply."
                )
            )

    def fail(self, error: Exception) -> None:
        if not self.outcome:
            self._error = error
            self._end("failed")

    def _end(self, outcome: Outcome) -> None:
        if not self.outcome:
            self.outcome = outcome
            self.ended_at = time.monotonic()
            self._news.set()
            self._on_end(self)
