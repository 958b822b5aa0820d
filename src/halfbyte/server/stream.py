"""One generation's events on their way to one client."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from halfbyte.errors import RequestError
from halfbyte.frontend.events import Output
from halfbyte.frontend.generation import Generation
from halfbyte.server.metrics import Metrics, Outcome

_TURN_SECONDS = 0.002  # of rendering a backlog, before other requests get the event loop


def unread_error(most: int) -> RequestError:
    """Returns the error that ends the stream of a reader who has fallen too far behind."""
    return RequestError(
        f"The stream was cancelled with more than {most} tokens unread; read it as it comes, or "
        "ask for a whole reply."
    )


class OutputStream:
    """Iterate it for each step's events as they come, or `await stream.wait()` for the end.

    Either raises the generation's error, if it has one. `on_end` is called once, however it ends.
    """

    def __init__(
        self,
        generation: Generation,
        received_at: float,
        metrics: Metrics,
        max_unread: int,
        on_end: Callable[["OutputStream"], None],
    ) -> None:
        self.generation = generation
        self.outcome: Outcome | None = None
        self._metrics = metrics
        self._received_at = received_at
        self._token_times: dict[int, tuple[float, float]] = {}  # each choice's first and latest
        self._turn_ends_at = 0.0
        self._unread: deque[Output] = deque()
        self._max_unread = max_unread
        self._streaming = True
        self._error: Exception | None = None
        self._news = asyncio.Event()
        self._on_end = on_end

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while not self._unread:
            if self._error:
                raise self._error
            if self.outcome:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
            self._turn_ends_at = time.monotonic() + _TURN_SECONDS
        if time.monotonic() > self._turn_ends_at:  # sending waits only while the socket is full
            await asyncio.sleep(0)
            self._turn_ends_at = time.monotonic() + _TURN_SECONDS
        return self._unread.popleft()

    async def wait(self) -> None:
        """Returns when every choice has ended. The events are then on the generation's choices."""
        self._streaming = False
        async for _ in self:
            pass

    def deliver(self, output: Output) -> None:
        """Takes one step's events. A reader who has fallen too far behind loses the stream."""
        self._measure(output)
        if self._streaming:
            self._unread.append(output)
            self._news.set()
        if len(self._unread) > self._max_unread and self.generation.unfinished:
            self.end(unread_error(self._max_unread))

    def end(self, error: Exception | None) -> None:
        """Marks the generation as finished, or with `error` as failed."""
        self._error = error
        self._settle("failed" if error else "finished")

    def close(self) -> None:
        """Cancels whatever is still running."""
        if not self.outcome:
            self._settle("cancelled")

    def _settle(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._news.set()
        self._metrics.ended(self.generation, outcome)
        self._on_end(self)

    def _measure(self, output: Output) -> None:
        now = time.monotonic()
        if times := self._token_times.get(output.choice):
            first, latest = times
            self._metrics.observe("next_token", now - latest)
        else:
            first = now
            self._metrics.observe("first_token", now - self._received_at)
        self._token_times[output.choice] = first, now
        if end := output.end:
            choice = self.generation.choices[output.choice]
            self._metrics.choice_finished(choice, end.reason, now - self._received_at, now - first)
