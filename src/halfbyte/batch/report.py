"""What a run tells on stderr: its progress, its bad lines, and OpenNMT-py's closing figures."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from fractions import Fraction

from halfbyte.batch.values import LineResult
from halfbyte.progress import LOG_SECONDS, REDRAW_SECONDS, at_most_every

logger = logging.getLogger(__name__)


class RunStats:
    """Counts over the whole file, and rates over the part of it that this process has done."""

    def __init__(
        self, total: int | None, place_of: Callable[[int], str] = "Line {}".format
    ) -> None:
        self.total = total
        self._place_of = place_of
        self.lines = self.failed = self.answered = self.resumed = 0
        self._scored = self._new_answers = self._new_tokens = 0
        self._scores = Fraction()  # exact, so that the order of finishing cannot matter
        self._started = time.perf_counter()

    def add(self, answer: LineResult, *, resumed: bool = False) -> None:
        self.lines += 1
        self.resumed += resumed
        if answer.error is not None:
            self.failed += 1
            logger.error("%s: %s", self._place_of(answer.line), answer.error)
        elif answer.score is not None or answer.output.strip():
            self.answered += 1
            if not resumed:
                self._new_answers += 1
                self._new_tokens += answer.tokens
        if answer.score is not None:
            self._scored += 1
            self._scores += Fraction(answer.score)

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def status(self) -> str:
        seconds = time.perf_counter() - self._started
        rate = (self.lines - self.resumed) / seconds
        of_total = "" if self.total is None else f"/{self.total:,}"
        parts = [f"{self.lines:,}{of_total} lines"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if rate:
            parts += [f"{rate:.3g} lines/s" if rate < 100 else f"{rate:,.0f} lines/s"]
            parts += [f"{self._new_tokens / seconds:,.0f} tokens/s"]
            if self.total is not None:
                parts.append(f"{timedelta(seconds=round((self.total - self.lines) / rate))} left")
        return ", ".join(parts)

    def log_summary(self, *, with_times: bool) -> None:
        seconds = time.perf_counter() - self._started
        if self._scored:
            score = float(self._scores / self._scored)
            perplexity = math.exp(-score) if score > -700 else math.inf
            logger.info(
                "PRED SCORE: %.4f, PRED PPL: %.2f NB SENTENCES: %d", score, perplexity, self._scored
            )
        elif self.answered:
            logger.info("%d requests were answered.", self.answered)
        else:
            logger.info("PRED No translations")
        if with_times and self._new_answers:
            logger.info("Total translation time (s): %.1f", seconds)
            logger.info("Average translation time (ms): %.1f", seconds / self._new_answers * 1000)
            logger.info("Tokens per second: %.1f", self._new_tokens / seconds)


@contextmanager
def showing_progress(stats: RunStats, *, bar: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call often, which draws a bar on a terminal or logs now and then."""
    if not (bar and sys.stderr.isatty()):
        yield at_most_every(LOG_SECONDS, lambda: logger.info("%s", stats.status()))
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    console = Console(stderr=True, soft_wrap=True)
    with Progress(
        BarColumn(20), "{task.description}", console=console, auto_refresh=False
    ) as progress:
        task = progress.add_task(stats.status(), total=stats.total, completed=stats.lines)

        def draw() -> None:
            progress.update(task, description=stats.status(), completed=stats.lines, refresh=True)

        yield at_most_every(REDRAW_SECONDS, draw)
        draw()
