"""Sends generations to a driver, in this process or another, and hands each its own updates."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from halfbyte.engine.messages import Update
from halfbyte.frontend.driver import Order
from halfbyte.frontend.events import Output
from halfbyte.frontend.generation import Choice, Generation


class _Running(NamedTuple):
    choice: Choice
    generation: Generation
    on_end: Callable[[Exception | None], object]
    on_output: Callable[[Output], object] | None


class Dispatcher:
    """Tracks the running generations. Any thread may start or cancel; one at a time dispatches."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._running: dict[int, _Running] = {}  # by the id of the engine's request

    @property
    def sequences(self) -> int:
        """The number of choices that are running or waiting."""
        return len(self._running)

    def start(
        self,
        generation: Generation,
        on_end: Callable[[Exception | None], object],
        on_output: Callable[[Output], object] | None = None,
        *,
        group: int | None = None,
    ) -> None:
        """Sends a generation's choices to the engine.

        `on_output` gets each step's events for each choice. `on_end` follows once: with None after
        the last choice's end, or with the first error, which cancels the other choices.

        A generation has one share of the engine, however many choices it has. Those that name the
        same `group`, the id of any one's first choice, have one between them and run in order.
        """
        generation.started_at = time.monotonic()
        generation.unfinished = len(generation.choices)
        for choice in generation.choices:
            self._running[choice.engine_request.id] = _Running(
                choice, generation, on_end, on_output
            )
        requests = tuple(choice.engine_request for choice in generation.choices)
        if group is not None:
            requests = tuple(replace(request, group=group) for request in requests)
        self._order(requests, ())

    def cancel(self, generation: Generation) -> None:
        """Stops whatever is left of a generation. Its callbacks hear nothing of that."""
        ids = (choice.engine_request.id for choice in generation.choices)
        if running := tuple(each for each in ids if self._running.pop(each, None)):
            self._order((), running)

    def fail_all(self, error: Exception) -> None:
        """Ends every generation with `error`."""
        callbacks = {one.generation: one.on_end for one in self._running.values()}
        for generation, on_end in callbacks.items():
            self.cancel(generation)
            on_end(error)

    def dispatch(self, updates: Iterable[Update]) -> None:
        """Turns one step's updates into events, and calls their generations' callbacks."""
        for update in updates:
            if running := self._running.get(update.id):  # or else it was cancelled meanwhile
                self._advance(running, update)

    def _advance(self, running: _Running, update: Update) -> None:
        choice, generation, on_end, on_output = running
        try:
            output = choice.advance(update)
        except Exception as error:  # whatever it is, it ends this generation only
            self.cancel(generation)
            on_end(error)
            return
        if output.end:
            self._running.pop(update.id, None)
            generation.unfinished -= 1
            if not update.finish:  # a stop string, of which the engine knows nothing
                self._order((), (update.id,))
        if on_output:
            on_output(output)
        if not generation.unfinished:
            generation.ended_at = time.monotonic()
            on_end(None)
