"""An engine in the caller's own process, driven by whichever thread is waiting on it."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from halfbyte.engine.engine import Engine
from halfbyte.engine.messages import Update
from halfbyte.errors import EngineError, HalfbyteError
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.interrupts import holding_interrupts
from halfbyte.frontend.startup import open_frontend, start_engine
from halfbyte.frontend.values import Delta
from halfbyte.image import PlacedImage
from halfbyte.options import Settings
from halfbyte.runtime.startup import open_checkpoint

_News = tuple[int, Delta | HalfbyteError]
_Inbox = deque[_News]


class LocalEngine:
    """Nothing runs in the background: a step is taken for everyone by a caller who needs one."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._closed = False
        self._listeners: dict[int, tuple[Generation, int, _Inbox]] = {}
        # Queued without a lock, since the garbage collector can end a stream in mid-step.
        self._orders: deque[tuple[Sequence[Generation], _Inbox | None]] = deque()
        self._in_use = threading.Lock()
        self._turnstile = threading.Lock()  # lets a single call in between a busy thread's steps
        self._stepped = threading.Condition()

    @property
    def engine(self) -> Engine:
        self.check_open()
        assert self._engine is not None
        return self._engine

    def check_open(self) -> None:
        if self._closed:
            raise EngineError("This LLM has been closed; make a new one.")

    def run(self, generations: Sequence[Generation]) -> Generator[_News, None, None]:
        """Each one's deltas, or its error, with its index. Closing the iterator cancels them."""
        inbox: _Inbox = deque()
        unfinished = len(generations)
        try:
            self._orders.append((generations, inbox))
            while unfinished:
                while not inbox:
                    self._step_or_wait(inbox)
                index, news = inbox.popleft()
                unfinished -= not isinstance(news, Delta) or news.finish is not None
                yield index, news
        finally:
            if unfinished:
                self._orders.append((generations, None))

    def logits(
        self, token_ids: Sequence[int], images: Sequence[PlacedImage] = ()
    ) -> NDArray[np.float32]:
        with self._exclusive():
            return self.engine.runner.logits(token_ids, images)

    def close(self) -> None:
        """Calls that are under way in other threads fail after the current step."""
        self._closed = True
        with self._exclusive():
            if self._engine is not None:
                self._engine.close()
            self._engine = None
            self._listeners.clear()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        try:
            with self._turnstile, self._in_use:
                yield
        finally:
            self._wake_others()

    def _step_or_wait(self, inbox: _Inbox) -> None:
        with self._turnstile:
            pass
        with self._stepped:
            if self._in_use.locked() and not inbox:
                self._stepped.wait()
                return
        with holding_interrupts() as interruptible:
            if inbox or not self._in_use.acquire(blocking=False):
                return
            try:
                engine = self.engine
                self._take_orders(engine)
                for update in engine.step(interruptible):
                    self._deliver(engine, update)
            finally:
                self._in_use.release()
                self._wake_others()

    def _wake_others(self) -> None:
        with self._stepped:
            self._stepped.notify_all()

    def _take_orders(self, engine: Engine) -> None:
        while self._orders:
            generations, inbox = self._orders.popleft()
            for index, generation in enumerate(generations):
                request = generation.request
                if inbox is None:
                    self._listeners.pop(request.id, None)
                    engine.cancel(request.id)
                else:
                    self._listeners[request.id] = generation, index, inbox
                    engine.add(request)

    def _deliver(self, engine: Engine, update: Update) -> None:
        generation, index, inbox = self._listeners[update.id]
        try:
            inbox.append((index, generation.advance(update)))
        except HalfbyteError as error:
            inbox.append((index, error))
        if update.finish or generation.finish:
            del self._listeners[update.id]
            engine.cancel(update.id)


def start_locally(settings: Settings) -> tuple[Frontend, LocalEngine]:
    plan = open_checkpoint(settings)
    frontend = open_frontend(settings, plan)
    engine = start_engine(settings, plan, frontend.codec)
    frontend.fit(engine.capacity)
    return frontend, LocalEngine(engine)
