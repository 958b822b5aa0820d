"""Whether a server takes requests, and how many it is answering."""

import asyncio
import contextlib
from collections.abc import Iterator

from halfbyte.options import Limits
from halfbyte.server.server_metrics import ServerMetrics

LOADING = "The model is still loading; try again shortly."


class Admission:
    """All that the gateway and the health check know of what is behind them.

    Attributes:
        closed_because: Why no request is taken before the model is ready, or after the end began.
        stalled_because: Why none is taken while the engine hangs, from which it may recover.
    """

    def __init__(self, limits: Limits, metrics: ServerMetrics) -> None:
        self.limits = limits
        self.metrics = metrics
        self.max_body_bytes = limits.body_bytes(with_images=False)
        self.closed_because: str | None = LOADING
        self.stalled_because: str | None = None
        self._in_flight = 0

    @property
    def unavailable_because(self) -> str | None:
        """The message of the 503 that requests and health checks get now, if they get one."""
        return self.closed_because or self.stalled_because

    @contextlib.contextmanager
    def in_flight(self) -> Iterator[None]:
        """Marks an HTTP request that a drain waits for."""
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    async def drain(self) -> None:
        """Takes no more requests, and returns when there are none."""
        self.closed_because = "The server is shutting down."
        while self._in_flight:
            await asyncio.sleep(0.02)
