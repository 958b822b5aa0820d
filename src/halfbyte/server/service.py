"""What routes call: the request path, made asynchronous, in front of the engine's process.

    async def route(service: ServiceDependency):
        generations = await service.prepare(make_generations, service.frontend, body)
        job = service.submit(generations)
        async for index, delta in job: ...      # or: await job.wait()

A route is called only once the model is loaded, and is cancelled when its client hangs up.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NoReturn, ParamSpec, Protocol, TypeVar

from fastapi import Depends, Request

from halfbyte.engine.messages import Capacity, Update
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Generation
from halfbyte.images.parts import has_images
from halfbyte.options import Limits
from halfbyte.server.bodies import JsonObject
from halfbyte.server.channel import Orders, Report
from halfbyte.server.errors import OverloadedError, UnavailableError
from halfbyte.server.job import Job
from halfbyte.server.metrics import Metrics

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_LOADING = "The model is still loading; try again shortly."
_IMAGE_THREADS = 8

# The jobs of the HTTP request being handled; the gateway closes and logs them when it ends.
current_jobs: ContextVar[list[Job]] = ContextVar("current_jobs")


class EngineLink(Protocol):
    def send(self, orders: Orders) -> None: ...


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]  # what requests may call it; replies use the first
    root: str  # the hub id or path
    commit: str | None = None  # of a hub repository


class Host(Protocol):
    """All that turning a body into generations needs, so that it works without a server too."""

    @property
    def frontend(self) -> Frontend: ...
    @property
    def limits(self) -> Limits: ...
    @property
    def model(self) -> ServedModel: ...


@dataclass
class _Sequence:
    job: Job
    index: int
    last_token_at: float | None = None


class Service:
    """Everything but the function given to `prepare` runs on the event loop's thread."""

    frontend: Frontend  # both are set by `open`
    capacity: Capacity

    def __init__(self, engine: EngineLink, model: ServedModel, limits: Limits) -> None:
        self.model = model
        self.limits = limits
        self.metrics = Metrics(model.names[0])
        self.closed_because: str | None = _LOADING
        self._engine = engine
        self._jobs: set[Job] = set()
        self._sequences: dict[int, _Sequence] = {}
        self._preparing = 0
        self._in_flight = 0
        self._failure: HalfbyteError | None = None
        self._image_threads = ThreadPoolExecutor(_IMAGE_THREADS, "images")

    @property
    def max_body_bytes(self) -> int:
        return self.limits.body_bytes(
            with_images=hasattr(self, "frontend") and self.frontend.takes_images
        )

    async def prepare(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs blocking work (templates, tokenizing, grammars) on a thread, if there is room."""
        return await self._on_thread(None, partial(work, *args, **kwargs))

    async def prepare_conversation(
        self, work: Callable[["Service", JsonObject], T], data: JsonObject
    ) -> T:
        """Like `prepare`. Images get threads of their own, so that no text waits for a download."""
        slow = self.frontend.takes_images and has_images(data.get("messages"))
        return await self._on_thread(
            self._image_threads if slow else None, partial(work, self, data)
        )

    async def _on_thread(self, threads: Executor | None, work: Callable[[], T]) -> T:
        self._check_room(self._preparing + len(self._jobs))
        self._preparing += 1
        started = time.monotonic()
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            self._preparing -= 1
            self.metrics.prepared(time.monotonic() - started)

    def submit(self, generations: Sequence[Generation]) -> Job:
        """Starts all of one or more sequences, or none.

        Raises:
            OverloadedError: The queue is full.
            RequestError: A prompt is over the operator's limit, or there are too many to ever fit.
            UnavailableError: The engine has stopped.
        """
        if self._failure:
            raise UnavailableError(str(self._failure))
        self.limits.check_sequences(len(generations))
        self.limits.check_input(max(len(each.request.prompt) for each in generations))
        self._check_room(len(self._jobs), len(generations))
        job = Job(generations, self.limits.max_unread_tokens, self._retire)
        self._check_room_for_images(job)
        self._engine.send(Orders(add=tuple(each.request for each in generations)))
        self._jobs.add(job)
        for index, generation in enumerate(generations):
            self._sequences[generation.request.id] = _Sequence(job, index)
        current_jobs.get([]).append(job)
        self.metrics.submitted(job)
        return job

    def open(self, frontend: Frontend, capacity: Capacity) -> None:
        frontend.fit(capacity)
        frontend.media = self.limits.media
        self.frontend, self.capacity = frontend, capacity
        if self.closed_because == _LOADING:
            self.closed_because = None

    @contextlib.contextmanager
    def in_flight(self) -> Iterator[None]:
        """Marks an HTTP request that a drain waits for."""
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    async def until_idle(self) -> None:
        while self._in_flight:
            await asyncio.sleep(0.02)

    def dispatch(self, report: Report) -> None:
        """Hands one step's updates to their jobs."""
        self.metrics.stats = report.stats
        now = time.monotonic()
        for update in report.updates:
            if sequence := self._sequences.get(update.id):  # else it was cancelled meanwhile
                try:
                    self._advance(sequence, update, now)
                except Exception as error:  # whatever it is, it ends this request only
                    if not isinstance(error, RequestError):
                        unforeseen = not isinstance(error, HalfbyteError)
                        logger.error("A request failed: %s", error, exc_info=unforeseen)
                    sequence.job.fail(error)

    def fail(self, error: HalfbyteError) -> None:
        """Ends every job with `error`, and takes no more."""
        self._failure = error
        self.closed_because = str(error)
        for job in list(self._jobs):
            job.fail(error)

    def _advance(self, sequence: _Sequence, update: Update, now: float) -> None:
        job = sequence.job
        generation = job.generations[sequence.index]
        delta = generation.advance(update)
        if sequence.last_token_at is None:
            self.metrics.first_token(now - job.submitted_at)
        else:
            self.metrics.next_token(now - sequence.last_token_at)
        sequence.last_token_at = now
        if delta.finish:
            del self._sequences[update.id]
            self.metrics.sequence_finished(generation, delta.finish, now - job.submitted_at)
            if not update.finish:  # a stop string, which the engine knows nothing of
                self._engine.send(Orders(cancel=(update.id,)))
        job.deliver(sequence.index, delta)

    def _retire(self, job: Job) -> None:
        self._jobs.remove(job)
        ids = (generation.request.id for generation in job.generations)
        if running := tuple(each for each in ids if self._sequences.pop(each, None)):
            self._engine.send(Orders(cancel=running))
        self.metrics.ended(job)

    def _check_room(self, requests: int, new_sequences: int = 0) -> None:
        if requests >= self.limits.max_concurrent_requests:
            held = f"its limit of {self.limits.max_concurrent_requests} requests"
        elif len(self._sequences) + new_sequences > self.limits.max_queued_sequences:
            held = f"{len(self._sequences)} of at most {self.limits.max_queued_sequences} sequences"
        else:
            return
        self._refuse_holding(held)

    def _check_room_for_images(self, job: Job) -> None:
        held = sum(other.image_bytes for other in self._jobs) if job.image_bytes else 0
        if held and held + job.image_bytes > self.limits.max_queued_image_bytes:
            self._refuse_holding(f"{held:,} bytes of other requests' images")

    def _refuse_holding(self, held: str) -> NoReturn:
        self.metrics.overloaded()
        raise OverloadedError(f"The server is overloaded: it holds {held}. Try again shortly.")


async def _service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_service_of)]
