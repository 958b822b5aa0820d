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
    """Ends a call in place of a handler's exception, and passes every `except Exception`."""


class _Relay:
    """Stands in for the handlers during one call. As a context, it lets held signals act."""

    current: ClassVar["_Relay | None"] = None

    def __init__(self) -> None:
        self.holding = False
        self.stepping = False
        self.error: BaseException | None = None  # that a handler raised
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

    def finish(self) -> None:
        """Runs the handlers of the held signals, and raises what a handler has raised, if any."""
        self._run_held()
        try:
            if self.error is not None:
                raise self.error from self.error.__cause__
        finally:
            self.error = None  # its traceback leads back here, and holds the call's sequences

    def _run_held(self) -> None:
        while self._held:
            number, frame = self._held.popitem()
            try:
                self._handlers[number](number, frame)
            except BaseException as error:
                self.error = error

    def release(self) -> None:
        """Runs the handlers of the held signals, and ends the call if a handler has ever raised.

        So it tries again if Python swallowed the first attempt, as it does within a finalizer.
        """
        self.holding = True
        self._run_held()
        self.holding = self.stepping and self.error is not None  # nothing breaks into its clean-up
        if self.error is not None:
            raise _Interruption if isinstance(self.error, Exception) else self.error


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
                relay.holding = True
                relay.uninstall()
        finally:
            _Relay.current = None
            relay.uninstall()  # a handler that was back in place may have cut the first one short
            relay.finish()

    return relaying


@contextmanager
def holding_interrupts() -> Iterator[AbstractContextManager[None]]:
    """Puts signals off until the end. The value is a context in which they act at once.

    It is for use within an `interruptible` function.
    """
    if (relay := _Relay.current) is None or not _in_main_thread():
        yield nullcontext()
        return
    relay.holding = relay.stepping = True
    try:
        yield relay
    finally:
        relay.holding = relay.stepping = False
    relay.release()
