"""The one driver of the engine. `LLM` and `batch` run it themselves, and `serve` in a process."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np
from numpy.typing import NDArray

from halfbyte.engine.engine import Engine
from halfbyte.engine.messages import EngineRequest, Update
from halfbyte.errors import EngineError, HalfbyteError
from halfbyte.frontend.forks import FORKS
from halfbyte.frontend.interrupts import holding_interrupts, interruptible
from halfbyte.frontend.startup import make_grammar_tokenizer
from halfbyte.image import PlacedImage

Order = Callable[[tuple[EngineRequest, ...], tuple[int, ...]], object]
"""Carries the arguments of `Driver.order` to a driver, wherever it runs."""


class Driver:
    """Takes orders, steps an engine, and gives each step's updates to `deliver`.

    No step runs in the background: a caller who needs a step takes it for everyone. Threads may
    share a driver. A signal stops a step only where that loses nothing, and a fork waits for its
    end.
    """

    def __init__(self, engine: Engine, deliver: Callable[[list[Update]], object]) -> None:
        self._engine: Engine | None = engine
        self._deliver = deliver
        self._closed_because: str | None = None
        # Queued without a lock, since the garbage collector can end a stream in mid-step.
        self._orders: deque[tuple[Sequence[EngineRequest], Sequence[int]]] = deque()
        self._make_locks()
        FORKS.watch(self)

    def _make_locks(self) -> None:
        self._in_use = threading.Lock()
        self._user: int | None = None  # the thread that holds it
        self._turnstile = threading.Lock()  # lets a single call in between a busy thread's steps
        self._stepped = threading.Condition()

    @property
    def engine(self) -> Engine:
        self.check_open()
        assert self._engine is not None
        return self._engine

    @property
    def has_orders(self) -> bool:
        return bool(self._orders)

    def check_open(self) -> None:
        if self._closed_because:
            raise EngineError(f"This LLM {self._closed_because}; make a new one.")

    def order(self, add: Sequence[EngineRequest], cancel: Sequence[int]) -> None:
        """Queues requests to add, and ids to cancel, for the next step."""
        self._orders.append((add, cancel))

    @interruptible
    def step(self, unless: Callable[[], object] = lambda: False) -> None:
        """Takes one step, or waits for the one that another thread is taking.

        `unless` says whether another thread's step has already brought what the caller wants.
        """
        with self._turnstile:
            pass
        with self._stepped:
            if self._in_use.locked() and not unless():
                self._stepped.wait()
                return
        with holding_interrupts() as computing:
            in_use = self._in_use  # a fork within this step replaces it
            if unless() or not in_use.acquire(blocking=False):
                return
            try:
                self._user = threading.get_ident()
                engine = self.engine
                self._take_orders(engine)
                self._deliver(engine.step(computing) if engine.busy else [])
                self._take_orders(engine)  # a stop string frees its blocks at once
            finally:
                self._user = None
                in_use.release()
                self._wake_others()

    def logits(
        self, token_ids: Sequence[int], images: Sequence[PlacedImage] = (), adapter: int = 0
    ) -> NDArray[np.float32]:
        """Returns the logits after each token, computed between two steps."""
        with self._exclusive():
            return self.engine.runner.logits(token_ids, images, adapter)

    def load_adapter(self, name: str, number: int, source: str, vocabulary: bytes) -> None:
        """Loads an adapter between two steps, with its `pickled_vocabularies`."""
        with self._exclusive():
            engine = self.engine
            self._take_orders(engine)
            engine.load_adapter(name, number, source)
            load, sizes = partial(pickle.loads, vocabulary), engine.runner.adapter_vocab_sizes
            engine.add_adapter(number, partial(make_grammar_tokenizer, load, sizes, {}, number))

    def unload_adapter(self, number: int) -> None:
        """Lets the requests that have been ordered finish, and then frees the adapter."""
        with self._exclusive():
            self._take_orders(self.engine)
            self.engine.remove_adapter(number)

    def close(self) -> None:
        """Frees the engine. Calls that are under way in other threads fail after this step."""
        self._closed_because = "has been closed"
        # The garbage collector may call this from a thread that the fork is waiting for.
        with nullcontext() if FORKS.holds(self) else self._exclusive():
            engine, self._engine = self._engine, None
            if engine is not None:
                engine.close()

    def hold_for_fork(self, until: ExitStack) -> bool:
        """Keeps the engine between two steps. That cannot be if this very thread is within one."""
        if self._user == threading.get_ident():
            return False
        until.enter_context(self._exclusive())
        return True

    def resume_after_fork(self, held: bool) -> None:
        self._make_locks()
        if not held:
            self._closed_because = "was in the middle of a step when this process was forked"

    def _take_orders(self, engine: Engine) -> None:
        while self._orders:
            add, cancel = self._orders.popleft()
            for request in add:
                engine.add(request)
            for request_id in cancel:
                engine.cancel(request_id)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        try:
            with self._turnstile, self._in_use:
                self._user = threading.get_ident()
                try:
                    yield
                finally:
                    self._user = None
        finally:
            self._wake_others()

    def _wake_others(self) -> None:
        with self._stepped:
            self._stepped.notify_all()


def probe_device(engine: Engine) -> NDArray[np.float32]:
    """Returns one token's logits, or raises if the device computes nothing any more.

    A fault on a GPU spoils the whole process, but at first it looks like one request's failure.
    """
    try:
        return engine.runner.logits([0])
    except HalfbyteError:
        raise
    except Exception as error:
        raise EngineError(
            f"The device has stopped computing, and needs a restart: {error}"
        ) from None
