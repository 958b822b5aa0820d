"""`halfbyte batch`. It reads its own arguments, since it takes translate.py's as well."""

import logging
import os
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from halfbyte.cli.batch_flags import OURS, THEIRS
from halfbyte.cli.batch_sources import gather
from halfbyte.errors import SettingError

if TYPE_CHECKING:
    from halfbyte.batch.job import Job
    from halfbyte.batch.values import Format
    from halfbyte.frontend.frontend import Frontend

logger = logging.getLogger(__name__)

_SOME_LINES_FAILED = 3
_BROKEN_PIPE = 141  # as if by SIGPIPE
_USAGE = """\
Usage: halfbyte batch MODEL --src IN --output OUT [OPTIONS]
       halfbyte batch --config inference.yaml --src IN --output OUT [OPTIONS]

Answers a file of prompts, in order: one prompt a line, JSON Lines, or OpenAI's batch format.
If the run is stopped, the same command finishes it. Exits with 3 if some lines failed.

A flag may have one dash or two, and - or _ between its words.
"""


def batch(arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    if not arguments or {"-h", "--help", "-help"} & set(arguments):
        print(_help())
        return 0 if arguments else 2
    given = gather(arguments)

    from halfbyte.batch.output import is_standard_output
    from halfbyte.batch.run import run_batch
    from halfbyte.cli.batch_translate import Translation

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    started, translation = time.perf_counter(), Translation(given)
    job = translation.job
    with _logging(job, translation.get("log_file"), translation.get("log_file_level", 0)):
        for note in translation.notes:
            logger.warning("%s", note)
        try:
            failed = run_batch(job, _openai_format)
        except BrokenPipeError:
            return _BROKEN_PIPE
    if job.config and not is_standard_output(job.output):
        print("Time w/o python interpreter load/terminate: ", time.perf_counter() - started)
    return _SOME_LINES_FAILED if failed else 0


def _openai_format(job: "Job", frontend: "Frontend") -> "Format":
    from halfbyte.batch.openai import OpenAiBatch  # the server's code is slow to import

    return OpenAiBatch(job, frontend)


class _StandardError(logging.Handler):
    """Looks the stream up each time, since a progress bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr)
        except OSError:  # a full disk or a closed pipe must not end the run
            self.handleError(record)


class _LogFile(logging.Handler):
    """Given up, with one line, if it cannot be written. The run goes on."""

    def __init__(self, path: Path, level: int) -> None:
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise SettingError(f"Cannot write log_file {path}: {error.strerror}.") from None
        self._path = path
        super().__init__(level)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if not self._file.closed:
                self._file.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except OSError as error:
            self.close()
            logger.warning("The log in %s ends here: %s.", self._path, error.strerror)

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def _logging(job: "Job", file: str | None, file_level: int) -> Iterator[None]:
    """In translate.py's format, which scripts parse."""
    handlers: list[logging.Handler] = [_StandardError()]
    if file:
        path = Path(file).expanduser()
        others = (job.src, job.output, job.config, job.settings.model)
        if path.resolve() in {Path(each).expanduser().resolve() for each in others if each}:
            raise SettingError(f"log_file {file} is also read or written by the run; give another.")
        handlers.append(_LogFile(path, file_level))
    ours = logging.getLogger("halfbyte")
    level, propagate = ours.level, ours.propagate
    ours.setLevel(logging.INFO)
    ours.propagate = False
    for handler in handlers:
        handler.setFormatter(logging.Formatter("[%(asctime)s %(levelname)s] %(message)s"))
        ours.addHandler(handler)
    try:
        yield
    finally:
        ours.setLevel(level)
        ours.propagate = propagate
        for handler in handlers:
            ours.removeHandler(handler)
            handler.close()


def _help() -> str:
    lines = [_USAGE]
    for title, flags in (OURS | THEIRS).items():
        lines.append(f"{title}:")
        names = ["--" + flag.name.replace("_", "-") for flag in flags]
        if flags[0].help:
            lines += [f"  {name:27}{flag.help}" for name, flag in zip(names, flags, strict=True)]
        else:
            listed = textwrap.fill(", ".join(names), 96, break_on_hyphens=False)
            lines.append(textwrap.indent(listed, "  "))
        lines.append("")
    return "\n".join(lines).rstrip()
