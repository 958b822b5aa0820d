"""The server's handle on the engine's process."""

import asyncio
import contextlib
import logging
import pickle
import socket
import threading
from queue import SimpleQueue
from typing import Any

from halfbyte.errors import EngineError
from halfbyte.options import Settings
from halfbyte.runtime.supervisor import ChildProcess, Watchdog
from halfbyte.server.channel import LENGTH, Message, Start, pack
from halfbyte.server.log import current_format


class EngineProcess:
    """Starts loading at once; `receive` from it after `connect`, and `close` it in the end."""

    def __init__(self, settings: Settings, memory_share: int | None = None) -> None:
        orders, their_orders = socket.socketpair()
        self._reports, their_reports = socket.socketpair()
        with their_orders, their_reports:
            theirs = [their_orders.fileno(), their_reports.fileno()]
            self._process = ChildProcess("The engine", "halfbyte.server.engine_worker", theirs)
        self.watchdog = Watchdog([self._process])
        self._unsent: SimpleQueue[list[bytes | memoryview]] = SimpleQueue()
        threading.Thread(target=self._keep_sending, args=(orders,), daemon=True).start()
        log_level = logging.getLogger("halfbyte").getEffectiveLevel()
        self.send(Start(settings, log_level, current_format(), memory_share))

    async def connect(self) -> None:
        # A writer that is collected closes its socket.
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._reports)

    def send(self, orders: Message) -> None:
        """Queues a message for the engine, and returns at once."""
        self._unsent.put(pack(orders))

    async def receive(self) -> Any:
        """Returns the next message. Raises the engine's refusal, or EngineError if it died."""
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            message = pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise EngineError(await asyncio.to_thread(self._process.cause_of_death)) from None
        if isinstance(message, Exception):
            raise message
        return message

    def close(self) -> None:
        self._process.stop()
        self._unsent.put([])

    def _keep_sending(self, orders: socket.socket) -> None:
        with orders, contextlib.suppress(ConnectionError):  # `receive` reports the engine's death
            while parts := self._unsent.get():
                while parts:
                    orders.sendall(parts.pop(0))
