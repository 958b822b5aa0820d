"""The main program of the engine's process.

The engine has an interpreter to itself because every native call takes the interpreter's lock back
when it returns: beside a thread that is busy with HTTP, a step would mostly wait.
"""

import contextlib
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
from typing import Any

from halfbyte.engine.engine import Engine
from halfbyte.engine.messages import Update
from halfbyte.errors import HalfbyteError
from halfbyte.server.channel import LENGTH, Loaded, Located, Orders, Refused, Report, Start, frame
from halfbyte.server.logs import configure_logging
from halfbyte.serving.startup import open_checkpoint, start_engine


class _Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)  # the server learns of our death by its closing
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def has_message(self) -> bool:
        return bool(self._poll.poll(0))

    def receive(self) -> Any:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        return pickle.loads(self._read(length))

    def send(self, message: object) -> None:
        self._socket.sendall(frame(message))

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            if not (piece := self._socket.recv(length - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError
            data += piece
        return data


def _exit_with_the_server() -> None:
    """Only the server holds the other end of stdin, so it closes however the server ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _load(channel: _Channel) -> Engine:
    start: Start = channel.receive()
    configure_logging(start.log_level)
    plan = open_checkpoint(start.settings)
    channel.send(Located())
    engine = start_engine(start.settings, plan)
    channel.send(Loaded(engine.capacity))
    return engine


def _run(engine: Engine, channel: _Channel) -> None:
    updates: list[Update] = []
    while True:
        channel.send(Report(updates, engine.stats()))
        if not engine.busy:
            _obey(engine, channel.receive())
        while channel.has_message():
            _obey(engine, channel.receive())
        updates = engine.step() if engine.busy else []


def _obey(engine: Engine, orders: Orders) -> None:
    for request in orders.add:
        engine.add(request)
    for request_id in orders.cancel:
        engine.cancel(request_id)


def main() -> None:
    # A service manager may signal both processes at once, and a drain needs the engine.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_the_server, daemon=True).start()
    channel = _Channel(int(sys.argv[1]))
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # the server has gone
        try:
            engine = _load(channel)
        except (HalfbyteError, OSError) as error:
            channel.send(Refused(error))
        else:
            _run(engine, channel)


if __name__ == "__main__":
    # No orderly shutdown of the interpreter: with a thread still blocked, it reports false leaks.
    try:
        main()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
