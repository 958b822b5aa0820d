"""The request path, made asynchronous and limited, in front of the engine's process."""

import asyncio
import logging
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NoReturn, TypeVar

from halfbyte.api.protocol import ServedModel, StatusError, Translator
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.frontend.dispatcher import Dispatcher
from halfbyte.frontend.generation import Generation
from halfbyte.options import Limits
from halfbyte.server.admission import LOADING, Admission
from halfbyte.server.channel import Orders, StepReport
from halfbyte.server.metrics import Metrics
from halfbyte.server.stream import OutputStream
from halfbyte.turns import in_turn

logger = logging.getLogger(__name__)

T = TypeVar("T")

_IMAGE_THREADS = 8
# Bodies of each size have threads of their own, of which few compute at once. So a body waits only
# for those of its size, and the memory for tokenizing is bounded. The others wait, for a turn or
# for a grammar's check. A thread is made when it is needed.
_BODY_BYTES = (2**10, 2**12, 2**14, 2**16, 2**18, 2**20)  # the last threads take all larger ones
_BODY_THREADS = (1024, 1024, 1024, 64, 16, 4, 2)
_TURNS = 2
_SMALL_BYTES = 2**14  # quicker to parse than to hand to a thread


class _Threads:
    """A pool of threads, of which only `_TURNS` compute at once."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, "requests")
        self._turns = threading.Semaphore(_TURNS)

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._pool.submit(in_turn, self._turns, work))


class Service(Admission):
    """Admits generations and runs them. All but reading and preparing is on the event loop."""

    model: ServedModel  # set by `open`, before which the gateway lets no request reach a route
    metrics: Metrics

    def __init__(self, send: Callable[[Orders], None], model_name: str, limits: Limits) -> None:
        super().__init__(limits, Metrics(model_name))
        self._dispatcher = Dispatcher(lambda add, cancel: send(Orders(add, cancel)))
        self._streams: dict[OutputStream, int] = {}  # each with the bytes of its images' pixels
        self._preparing = 0
        self._reserved = 0  # sequences of the requests that threads are preparing
        self._reserving_lock = threading.Lock()
        self._failure: HalfbyteError | None = None
        self._image_threads = ThreadPoolExecutor(_IMAGE_THREADS, "images")
        self._threads = list(map(_Threads, _BODY_THREADS))
        self._reply_threads = _Threads(_TURNS)

    def open(self, model: ServedModel) -> None:
        """Begins to take requests, unless the server is already stopping."""
        self.model = model
        self.max_body_bytes = self.limits.body_bytes(with_images=model.frontend.takes_images)
        if self.closed_because == LOADING:
            self.closed_because = None

    async def read(self, work: Callable[[], T], size: int) -> T:
        """Parses or checks a body of `size` bytes: at once if it is small, or else on a thread."""
        if size <= _SMALL_BYTES:
            return work()
        return await self._threads_for(size).run(work)

    async def prepare(self, work: Callable[[], T], size: int, *, has_images: bool = False) -> T:
        """Runs a body's blocking work (templates, tokenizing, grammars) on a thread.

        Bodies with images have threads of their own, so that no text waits for a download.
        """
        self._check_room(self._preparing + len(self._streams))
        slow = self.model.frontend.takes_images and has_images
        self._preparing += 1
        started = time.monotonic()
        try:
            if slow:
                return await asyncio.wrap_future(self._image_threads.submit(work))
            return await self._threads_for(size).run(work)
        finally:
            self._preparing -= 1
            self.metrics.observe("validation", time.monotonic() - started)

    async def write(self, work: Callable[[], T]) -> T:
        """Runs the work on a piece of a large reply, on threads that only such replies wait for."""
        return await self._reply_threads.run(work)

    def prepare_generation(self, translator: Translator) -> Generation:
        """Prepares a request on the caller's thread, or raises a 429 if it could not then start."""
        with ExitStack() as stack:
            return translator.prepare(lambda count: stack.enter_context(self._reserving(count)))

    def submit(self, generation: Generation, received_at: float) -> OutputStream:
        """Starts all of a generation's choices, or raises a 429 or a 503 and starts none."""
        if self._failure:
            raise StatusError(503, str(self._failure))
        requests = [choice.engine_request for choice in generation.choices]
        self._check_room(len(self._streams), len(requests))
        images = {placed.image for request in requests for placed in request.images}
        image_bytes = sum(image.pixels.nbytes for image in images)
        self._check_room_for_images(image_bytes)

        stream = OutputStream(
            generation, received_at, self.metrics, self.limits.max_unread_tokens, self._retire
        )
        self._dispatcher.start(generation, partial(_end, stream), stream.deliver)
        self._streams[stream] = image_bytes
        self.metrics.submitted(generation)
        return stream

    def dispatch(self, report: StepReport) -> None:
        """Hands one step's updates to their streams."""
        started = time.monotonic()
        self._dispatcher.dispatch(report.updates)
        self.metrics.stepped(report, time.monotonic() - started)

    def fail(self, error: HalfbyteError) -> None:
        """Ends every stream with `error`, and takes no more requests."""
        self._failure = error
        self.closed_because = str(error)
        for stream in list(self._streams):
            stream.end(error)

    @contextmanager
    def _reserving(self, sequences: int) -> Iterator[None]:
        with self._reserving_lock:
            self._check_room(0, sequences, self._reserved)
            self._reserved += sequences
        try:
            yield
        finally:
            with self._reserving_lock:
                self._reserved -= sequences

    def _threads_for(self, size: int) -> _Threads:
        return self._threads[bisect_left(_BODY_BYTES, size)]

    def _retire(self, stream: OutputStream) -> None:
        del self._streams[stream]
        self._dispatcher.cancel(stream.generation)

    def _check_room(self, requests: int, new_sequences: int = 0, reserved: int = 0) -> None:
        limits, sequences = self.limits, self._dispatcher.sequences + reserved
        if requests >= limits.max_concurrent_requests:
            self._refuse_holding(f"its limit of {limits.max_concurrent_requests} requests")
        if sequences + new_sequences > limits.max_queued_sequences:
            self._refuse_holding(f"{sequences} of at most {limits.max_queued_sequences} sequences")

    def _check_room_for_images(self, image_bytes: int) -> None:
        held = sum(self._streams.values()) if image_bytes else 0
        if held and held + image_bytes > self.limits.max_queued_image_bytes:
            self._refuse_holding(f"{held:,} bytes of other requests' images")

    def _refuse_holding(self, held: str) -> NoReturn:
        self.metrics.refused("overloaded")
        raise StatusError(429, f"The server is overloaded: it holds {held}. Try again shortly.")


def _end(stream: OutputStream, error: Exception | None) -> None:
    if error and not isinstance(error, RequestError):
        unforeseen = None if isinstance(error, HalfbyteError) else error
        logger.error("A request failed: %s", error, exc_info=unforeseen)
    stream.end(error)
