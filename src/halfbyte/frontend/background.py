"""Runs generations for asyncio, whose event loop must not wait for a step."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack

from halfbyte.errors import naming_prompt
from halfbyte.frontend.events import Output
from halfbyte.frontend.forks import FORKS
from halfbyte.frontend.generation import Generation
from halfbyte.frontend.local import LocalEngine


class BackgroundStepper:
    """Steps an engine on a thread, which lives only while one of its generations is unfinished.

    To the driver that thread is one more caller, so plain calls share its steps.
    """

    def __init__(self, local: LocalEngine) -> None:
        self._local = local
        self._unfinished: dict[Generation, Callable[[Exception], None]] = {}  # how to fail each
        self._lock = threading.Lock()
        self._has_thread = False
        FORKS.watch(self)

    async def run(
        self, generations: Sequence[Generation], *, streamed: bool = True
    ) -> AsyncGenerator[Output, None]:
        """Is like `LocalEngine.run`. Unless `streamed`, it yields only each choice's end."""
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Output | Exception | None]()

        def post(news: Output | Exception | None) -> None:
            try:
                loop.call_soon_threadsafe(inbox.put_nowait, news)
            except RuntimeError:  # the loop was closed with this call still open
                self._cancel(generations)

        def on_output(output: Output) -> None:
            if streamed or output.end or loop.is_closed():
                post(output)

        def on_end(index: int, error: Exception | None) -> None:
            self._unfinished.pop(generations[index], None)
            post(error and naming_prompt(error, index, len(generations)))

        unfinished = len(generations)
        try:
            self._unfinished.update(dict.fromkeys(generations, post))
            self._local.start_together(generations, on_end, on_output)
            self._start_thread()
            while unfinished:
                if (news := await inbox.get()) is None:
                    unfinished -= 1
                elif isinstance(news, Exception):
                    raise news
                else:
                    yield news
        finally:
            self._cancel(generations)

    def hold_for_fork(self, until: ExitStack) -> bool:
        return True

    def resume_after_fork(self, held: bool) -> None:
        self._lock, self._has_thread = threading.Lock(), False

    def _cancel(self, generations: Sequence[Generation]) -> None:
        """Takes no lock, since the garbage collector may call it from any thread."""
        for generation in generations:
            self._local.dispatcher.cancel(generation)  # first, so that the thread stays for that
            self._unfinished.pop(generation, None)

    def _start_thread(self) -> None:
        with self._lock:
            if not self._has_thread:
                threading.Thread(target=self._step, name="halfbyte-steps", daemon=True).start()
                self._has_thread = True

    def _step(self) -> None:
        failed = False
        while True:
            with self._lock:
                if not self._unfinished and (failed or not self._local.has_orders):
                    self._has_thread = False
                    return
            try:
                self._local.step()
            except Exception as error:  # such as that the engine has been closed
                failed = True
                for generation, fail in self._unfinished.copy().items():
                    self._cancel([generation])
                    fail(error)
