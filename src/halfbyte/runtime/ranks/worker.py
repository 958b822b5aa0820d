"""The main program of a rank's process: DESCRIPTOR FOLDER RANK COUNT."""

import logging
import os
import shutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from halfbyte.errors import EngineError, HalfbyteError
from halfbyte.runtime.ranks.messages import Call, CallResult, Logged, PeerError, Placement

_PEER_REPORT_SECONDS = 2.0


class _Channel(logging.Handler):
    """The connection to the parent. It carries our log too, which the parent writes."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        os.set_inheritable(descriptor, False)  # the parent learns of our death by its closing
        self._connection = Connection(descriptor)
        self._sending = threading.Lock()
        self.receive = self._connection.recv

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):
            self._connection.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Logged(record.name, record.levelno, self.format(record)))


def _serve(channel: _Channel, folder: Path, index: int, count: int) -> None:
    placement: Placement = channel.receive()
    if placement.cpus and sys.platform == "linux":
        os.sched_setaffinity(0, placement.cpus)  # before there are threads, which inherit it
    from halfbyte.runtime.ranks.collective import join
    from halfbyte.runtime.ranks.rank import Rank

    all_reduce = join(
        str(folder / "store"), index, count, placement.device, placement.options.precision
    )
    rank = Rank(index, count, all_reduce)
    while True:
        try:
            call: Call = channel.receive()
        except (EOFError, OSError):
            shutil.rmtree(folder, ignore_errors=True)
            return
        value = getattr(rank, call.method)(*call.arguments)
        if call.answered:
            channel.send(CallResult(value))
        del call, value  # they may be large, and the next call may be long in coming


def main() -> None:
    descriptor, folder, index, count = sys.argv[1:]
    channel = _Channel(int(descriptor))
    logger = logging.getLogger("halfbyte")
    logger.addHandler(channel)
    logger.setLevel(logging.INFO if index == "0" else logging.WARNING)
    logger.propagate = False
    try:
        _serve(channel, Path(folder), int(index), int(count))
    except HalfbyteError as error:
        channel.send(error)
    except Exception as error:
        if isinstance(error, PeerError):
            time.sleep(_PEER_REPORT_SECONDS)  # the rank that caused this has the better explanation
        logger.error("Rank %s failed\n%s", index, traceback.format_exc().rstrip())
        cause = f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
        channel.send(EngineError(f"Rank {index} of {count} failed with {cause}."))
