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
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, ParamSpec, Protocol, TypeVar

from fastapi import Depends, Request

from halfbyte.engine.messages import Capacity, Update
from halfbyte.errors import HalfbyteError, RequestError
from halfbyte.server.channel import Orders, Report
from halfbyte.server.errors import OverloadedError, UnavailableError
from halfbyte.server.job import Job
from halfbyte.server.limits import Limits
from halfbyte.server.metrics import Metrics
from halfbyte.serving.frontend import Frontend
from halfbyte.serving.generation import Generation

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_LOADING = "The model is still loading; try again shortly."

# The jobs of the HTTP request being handled; the gateway closes and logs them when it ends.
current_jobs: ContextVar[list[Job]] = ContextVar("current_jobs")


class EngineLink(Protocol):
    def send(self, orders: Orders) -> None: ...


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]  # what requests may call it; replies use the first
    root: str  # the hub id or path
    commit: str | None = None  # of a hub repository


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

    async def prepare(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs blocking work (templates, tokenizing, grammars) on a thread, if there is room."""
        self._check_room(self._preparing + len(self._jobs))
        self._preparing += 1
        started = time.monotonic()
        try:
            return await asyncio.to_thread(work, *args, **kwargs)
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
        self._engine.send(Orders(add=tuple(each.request for each in generations)))
        self._jobs.add(job)
        for index, generation in enumerate(generations):
            self._sequences[generation.request.id] = _Sequence(job, index)
        current_jobs.get([]).append(job)
        self.metrics.submitted(job)
        return job

    def open(self, frontend: Frontend, capacity: Capacity) -> None:
        frontend.max_model_len = capacity.max_model_len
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
        self.metrics.overloaded()
        raise OverloadedError(f"The server is overloaded: it holds {held}. Try again shortly.")


async def _service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceDependency = Annotated[Service, Depends(_service_of)]
