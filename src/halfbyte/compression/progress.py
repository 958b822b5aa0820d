"""The progress of a long job, on standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

_LOG_SECONDS = 30


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount done. It draws a bar, or logs now and then."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done, logged_at = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, logged_at
        done += amount
        if time.monotonic() - logged_at > _LOG_SECONDS:
            logger.warning("%s: %d%%", title, 100 * done // total)
            logged_at = time.monotonic()

    yield advance
