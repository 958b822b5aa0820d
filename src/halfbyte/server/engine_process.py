"""The server's handle on the engine's process."""

import asyncio
import contextlib
import logging
import pickle
import signal
import socket
import subprocess
import sys
import threading
from queue import SimpleQueue
from typing import Any

from halfbyte.errors import EngineError
from halfbyte.options import Settings
from halfbyte.server.channel import LENGTH, Orders, Refused, Start, pack


class EngineProcess:
    """Starts loading at once; `receive` from it after `connect`, and `close` it in the end."""

    def __init__(self, settings: Settings, memory_share: int | None = None) -> None:
        orders, their_orders = socket.socketpair()
        self._reports, their_reports = socket.socketpair()
        with their_orders, their_reports:
            theirs = [their_orders.fileno(), their_reports.fileno()]
            self._process = subprocess.Popen(
                # -P: the working directory may be a checkpoint, and none of it is imported.
                [sys.executable, "-P", "-m", "halfbyte.server.engine_worker", *map(str, theirs)],
                stdin=subprocess.DEVNULL,
                pass_fds=theirs,
                process_group=0,  # Ctrl-C is for the server
            )
        self._unsent: SimpleQueue[list[bytes | memoryview]] = SimpleQueue()
        threading.Thread(target=self._keep_sending, args=(orders,), daemon=True).start()
        log_level = logging.getLogger("halfbyte").getEffectiveLevel()
        self.send(Start(settings, log_level, memory_share))

    async def connect(self) -> None:
        # A writer that is collected closes its socket.
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._reports)

    def send(self, orders: Start | Orders) -> None:
        """Returns at once."""
        self._unsent.put(pack(orders))

    async def receive(self) -> Any:
        """The next message. Raises the engine's refusal to start, or EngineError if it died."""
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            message = pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise EngineError(await asyncio.to_thread(self._cause_of_death)) from None
        if isinstance(message, Refused):
            raise message.error
        return message

    def close(self) -> None:
        self._process.kill()  # it holds nothing that needs saving
        self._process.wait()
        self._unsent.put([])

    def _keep_sending(self, orders: socket.socket) -> None:
        with orders, contextlib.suppress(ConnectionError):  # `receive` reports the engine's death
            while parts := self._unsent.get():
                while parts:
                    orders.sendall(parts.pop(0))

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(timeout=1)
        except subprocess.TimeoutExpired:
            return "The engine's process stopped answering; the server's log says why."
        if status == -signal.SIGKILL:
            return (
                "The engine's process was killed (SIGKILL), most often for lack of memory; "
                "if so, lower --kv-cache-memory or --max-model-len."
            )
        how = (
            f"on a signal ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
        )
        return f"The engine's process ended {how}; the server's log has what it last said."
