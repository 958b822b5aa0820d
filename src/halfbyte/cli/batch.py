"""`halfbyte batch`: a file of prompts in, a file of answers out."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from halfbyte import options
from halfbyte.cli.command import Command
from halfbyte.cli.compat import opennmt
from halfbyte.cli.flags import Flag
from halfbyte.errors import SettingError
from halfbyte.option_types import COUNT

logger = logging.getLogger(__name__)

_SOME_LINES_FAILED = 3
_BROKEN_PIPE = 141  # as if by SIGPIPE

COMMAND = Command(
    synopsis="halfbyte batch MODEL --src IN --output OUT",
    description="""Answers a file of prompts in order: text, JSON Lines, OpenAI's format or a table.

  halfbyte batch ./model --src prompts.txt --output answers.txt --chat
  halfbyte batch ./model --src in.csv --output out.csv --chat --prompt-template 'Sum up: {text}'
  halfbyte batch --config inference.yaml --src prompts.txt --output answers.txt

If the run is stopped, the same command finishes it. It exits with 3 if some lines failed.
The flags and config files of OpenNMT-py's translate.py work too, with one dash or two.""",
    sections={
        "Files and prompts": options.BATCH,
        "Sampling": options.SAMPLING,
        "Search and scores": opennmt.OPTIONS,
        "Model and engine": options.ENGINE,
        "Images": {name: each for name, each in options.MEDIA.items() if not each.server_only},
    },
    compat=(*opennmt.FLAGS, Flag("--max-tokens", "max_tokens", COUNT)),
    abbreviable=opennmt.ABBREVIABLE,
    nulls=opennmt.NULLS,
)


def batch(arguments: Sequence[str]) -> int:
    values = COMMAND.read(arguments)
    from halfbyte.batch.output import is_standard_output
    from halfbyte.batch.run import run_batch
    from halfbyte.cli.compat.opennmt_job import make_job

    started, job = time.perf_counter(), make_job(values)
    log = _LogFile(job.log_file, values.get("log_file_level", 0))
    with _logging(_StandardError(), log):
        for note in values.notes:
            logger.warning("%s", note)
        try:
            failed = run_batch(job, log.open)
        except BrokenPipeError:
            return _BROKEN_PIPE
    if job.configs and not is_standard_output(job.output):
        print("Time w/o python interpreter load/terminate: ", time.perf_counter() - started)
    return _SOME_LINES_FAILED if failed else 0


class _StandardError(logging.Handler):
    """Looks the stream up each time, since a progress bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr)
        except OSError:  # a full disk or a closed pipe must not end the run
            self.handleError(record)


class _LogFile(logging.Handler):
    """Appends to a file, if one is given. If that fails, it says so once and the run goes on."""

    def __init__(self, path: Path | None, level: int) -> None:
        super().__init__(level)
        self._path = path
        self._file: BinaryIO | None = None
        self._held: list[logging.LogRecord] = []

    def open(self) -> None:
        """Writes the lines that were held back while the file might have been an input."""
        if self._path:
            try:
                self._file = self._path.open("ab", buffering=0)
            except OSError as error:
                raise SettingError(
                    f"Cannot write log_file {self._path}: {error.strerror}."
                ) from None
            for record in self._held:
                self.emit(record)

    def emit(self, record: logging.LogRecord) -> None:
        if self._file is None:
            self._held += [record] if self._path else []
        elif not self._file.closed:
            try:
                self._file.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
            except OSError as error:
                self.close()
                logger.warning("The log in %s ends here: %s.", self._path, error.strerror)

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()


@contextmanager
def _logging(*handlers: logging.Handler) -> Iterator[None]:
    """Logs in translate.py's format, which scripts parse."""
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
