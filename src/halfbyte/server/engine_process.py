"""The server's handle on the engine's process."""

import asyncio
import logging
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any

from halfbyte.errors import EngineError
from halfbyte.server.channel import LENGTH, Orders, Refused, Start, frame
from halfbyte.serving.settings import Settings


class EngineProcess:
    """Starts loading at once; talk to it after `connect`, and `close` it in the end."""

    def __init__(self, settings: Settings) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P: the working directory may be a checkpoint, and none of it is imported.
                [sys.executable, "-P", "-m", "halfbyte.server.engine_worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the server
            )
        log_level = logging.getLogger("halfbyte").getEffectiveLevel()
        self._socket.sendall(frame(Start(settings, log_level)))

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)

    def send(self, orders: Orders) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(orders))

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
        self._process.communicate()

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
