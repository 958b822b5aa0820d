"""Keeps idle connections from taking every file that the process may open."""

import logging
import math
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

_SPARE_FILES = 64  # for everything else, such as images and child processes

_Peer = tuple[str, int]


class _Connection(socket.socket):
    """An accepted socket that says when it is closed."""

    on_close: Callable[[], object]

    def close(self) -> None:
        if self.fileno() >= 0:
            self.on_close()
        super().close()


class EvictingListener(socket.socket):
    """Takes over a listening socket. Near the limit on files, each connection ends an idle one.

    A connection is idle unless it has sent a whole request that is still being answered.
    """

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=listener.detach())
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = max(files - _SPARE_FILES, files // 2) if files > 0 else math.inf
        self._open: dict[_Peer, _Connection] = {}
        self._idle: dict[_Peer, None] = {}  # the longest silent first
        self._closing = False

    def accept(self) -> tuple[socket.socket, Any]:
        if self._closing:  # the event loop accepts until this, and closes connections only after
            self._closing = False
            raise BlockingIOError
        accepted, address = super().accept()
        if len(self._open) >= self._most:
            logger.warning("Connections are closed for lack of files; raise `ulimit -n`.")
            if not self._idle:
                accepted.close()
                raise BlockingIOError
            with suppress(OSError):  # its client may have just left
                self._forget(next(iter(self._idle))).shutdown(socket.SHUT_RDWR)
            self._closing = True
        connection, peer = _Connection(fileno=accepted.detach()), address[:2]
        connection.on_close = lambda: self._open.get(peer) is connection and self._forget(peer)
        self._open[peer] = connection
        self._note(peer, idle=True)
        return connection, address

    def close(self) -> None:
        """Stops listening, and stops waiting for idle clients, which TLS would do as it closes."""
        for peer in self._idle:
            with suppress(OSError):
                self._open[peer].shutdown(socket.SHUT_RD)
        super().close()

    def watching(self, app: ASGIApp) -> ASGIApp:
        """Returns the application, wrapped so that this knows which connections are idle."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            peer = scope["client"]

            async def receive_and_note() -> Message:
                message = await receive()
                if message["type"] == "http.request":
                    self._note(peer, idle=message.get("more_body", False))
                return message

            try:
                await app(scope, receive_and_note, send)
            finally:
                self._note(peer, idle=True)

        return watched

    def _note(self, peer: _Peer, *, idle: bool) -> None:
        self._idle.pop(peer, None)
        if idle and peer in self._open:
            self._idle[peer] = None

    def _forget(self, peer: _Peer) -> _Connection:
        self._idle.pop(peer, None)
        return self._open.pop(peer)
