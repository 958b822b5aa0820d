"""Lets Ctrl-C stop the model at once, but never while the engine is updating its own state."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType


class _Interrupts:
    """Holds Ctrl-C back, except inside a `with` block."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler
        self._allowed = False
        self._held = False

    def __enter__(self) -> None:
        self.deliver()
        self._allowed = True

    def __exit__(self, *_: object) -> None:
        self._allowed = False

    def receive(self, number: int, frame: FrameType | None) -> None:
        self._held = True
        if self._allowed:
            self._allowed = False  # a second one must not break into the clean-up
            self.deliver()
            self._allowed = True

    def deliver(self) -> None:
        if self._held:
            self._held = False
            self._handler(signal.SIGINT, None)


@contextmanager
def holding_interrupts() -> Iterator[AbstractContextManager[None]]:
    """Puts Ctrl-C off until the end. The value is a context in which it acts at once."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield nullcontext()
        return
    interrupts = _Interrupts(handler)
    signal.signal(signal.SIGINT, interrupts.receive)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, handler)
        interrupts.deliver()
