"""Progress on standard error. No bar has a thread, which would compete with the engine."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

REDRAW_SECONDS = 0.25
LOG_SECONDS = 30.0


def at_most_every(seconds: float, act: Callable[[], None]) -> Callable[[], None]:
    """Returns a function to call often, which acts once that time has passed since it last did."""
    due = time.monotonic() + seconds

    def tick() -> None:
        nonlocal due
        if time.monotonic() >= due:
            act()
            due = time.monotonic() + seconds

    return tick


@contextmanager
def progress_bar(total: int, unit: str, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to call often, with the number of `unit`s that were done since."""
    if not shown:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        unit,
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    bar = Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False
    )
    task, redraw = bar.add_task(unit, total=total), at_most_every(REDRAW_SECONDS, bar.refresh)

    def advance(count: int) -> None:
        if count:
            bar.advance(task, count)
        redraw()

    with bar:
        yield advance


@contextmanager
def job_progress(total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Is `progress_bar` on a terminal, and elsewhere logs a line now and then."""
    if sys.stderr.isatty():
        with progress_bar(total, unit) as advance:
            yield advance
        return
    done = 0
    log = at_most_every(
        LOG_SECONDS, lambda: logger.warning("%d%% of the %s are done.", 100 * done // total, unit)
    )

    def count_and_log(count: int) -> None:
        nonlocal done
        done += count
        log()

    yield count_and_log
