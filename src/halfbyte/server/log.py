"""The format of a server's log, in each of its processes."""

import json
import logging
import re
from collections import Counter
from datetime import UTC, datetime

_REPEATS = 5  # of one warning or error in a minute
_NUMBERED_WORD = re.compile(r"\b\w*\d\w*")


def configure_logging(level: int, log_format: str) -> None:
    """Sends our log to stderr from `level` up, and other libraries' from warnings up."""
    handler = logging.StreamHandler()
    handler.addFilter(_RepeatFilter())
    if log_format == "json":
        handler.setFormatter(_JsonFormatter())
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=max(level, logging.WARNING),
        handlers=[handler],
        force=True,
    )
    logging.captureWarnings(log_format == "json")
    # asyncio warns of each event written between a client's hanging up and our hearing of it.
    logging.getLogger("asyncio").addFilter(
        lambda line: line.msg not in ("socket.send() raised exception.", "SSL connection is closed")
    )
    ours = logging.getLogger("halfbyte")
    ours.handlers.clear()
    ours.propagate = True
    ours.setLevel(level)


def current_format() -> str:
    """Returns the format that `configure_logging` has set in this process."""
    formatters = (handler.formatter for handler in logging.getLogger().handlers)
    return "json" if any(isinstance(each, _JsonFormatter) for each in formatters) else "text"


class _JsonFormatter(logging.Formatter):
    """Writes a record as one object, with any entries that it has under `extra={"fields": ...}`."""

    def format(self, record: logging.LogRecord) -> str:
        entries = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entries["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entries)


class _RepeatFilter(logging.Filter):
    """Passes a few warnings or errors a minute of those that differ only in their numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._counts = Counter[str]()
        self._since = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if abs(record.created - self._since) > 60:
            self._counts.clear()
            self._since = record.created
        message = record.getMessage()
        kind = _NUMBERED_WORD.sub("", message.partition("\n")[0])
        self._counts[kind] += 1
        if self._counts[kind] == _REPEATS:
            record.msg, record.args = f"{message} (More like this are left out for a minute.)", ()
        return self._counts[kind] <= _REPEATS
