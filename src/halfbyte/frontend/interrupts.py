"""Lets the caller's signal handlers, Ctrl-C's among them, end a call with their own exception.

Python raises a handler's exception in whatever code is running. There it could break into the
engine's book-keeping, or be caught and taken for a failure of the model, a template or a file.
"""

import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import ClassVar, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_SIGNALS = tuple(map(int, signal.valid_signals()))


class _Interruption(BaseException):
    """Carries a handler's exception past every `except Exception`."""


class _Relay:
    """Stands in for the handlers during one call. As a context, it lets held signals act."""

    current: ClassVar["_Relay | None"] = None

    def __init__(self) -> None:
        self.holding = False
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._held: dict[int, FrameType | None] = {}

    def __enter__(self) -> None:
        self.release()

    def __exit__(self, *_: object) -> None:
        self.holding = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _Relay.current is not self:
            self._handlers[number](number, frame)
            return
        self._held[number] = frame
        if not self.holding:
            self.release()

    def install(self) -> None:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self)

    def uninstall(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) is self:  # or else a handler has set another
                signal.signal(number, handler)
        while self._held:
            self(*self._held.popitem())

    def release(self) -> None:
        """Runs the handlers of the held signals. If one raises, later signals stay held."""
        self.holding = True  # nothing may break into the clean-up
        while self._held:
            number, frame = self._held.popitem()
            try:
                self._handlers[number](number, frame)
            except Exception as error:
                raise _Interruption(error) from None
        self.holding = False


# A child that another thread forks never returns from the main thread's call.
os.register_at_fork(after_in_child=lambda: setattr(_Relay, "current", None))


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function raise, unchanged, whatever a signal handler raises while it runs."""

    @functools.wraps(function)
    def relaying(*arguments: P.args, **keywords: P.kwargs) -> T:
        if _Relay.current or not _in_main_thread():
            return function(*arguments, **keywords)
        relay = _Relay()
        try:
            try:
                _Relay.current = relay
                relay.install()
                return function(*arguments, **keywords)
            finally:
                _Relay.current = None
                relay.uninstall()
        except _Interruption as interruption:
            (error,) = interruption.args
        raise error

    return relaying


@contextmanager
def holding_interrupts() -> Iterator[AbstractContextManager[None]]:
    """Puts signals off until the end. The value is a context in which they act at once.

    It is for use within an `interruptible` function.
    """
    if (relay := _Relay.current) is None or not _in_main_thread():
        yield nullcontext()
        return
    relay.holding = True
    try:
        yield relay
    finally:
        relay.holding = False
    relay.release()
