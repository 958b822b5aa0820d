"""A progress bar on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REDRAW_SECONDS = 0.25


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
    # No thread of its own, which would compete with the engine for the interpreter.
    bar = Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False
    )
    task, due = bar.add_task(unit, total=total), 0.0

    def advance(count: int) -> None:
        nonlocal due
        if count:
            bar.advance(task, count)
        if time.monotonic() >= due:
            bar.refresh()
            due = time.monotonic() + _REDRAW_SECONDS

    with bar:
        yield advance
