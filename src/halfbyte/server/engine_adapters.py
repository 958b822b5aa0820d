"""Carries changes of adapters from the threads of requests to the engine's process."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from halfbyte.errors import HalfbyteError
from halfbyte.server.channel import LoadAdapter, Message, UnloadAdapter

_GRACE_SECONDS = 5.0


class EngineAdapters:
    """An `AdapterHost` for one caller at a time. The event loop calls `answer`."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._answers = SimpleQueue[HalfbyteError | None]()
        self.answer = self._answers.put

    def load_adapter(self, name: str, number: int, source: str, vocabulary: bytes) -> None:
        self._send(LoadAdapter(name, number, source, vocabulary))
        if error := self._answers.get():
            raise error

    def unload_adapter(self, number: int) -> None:
        """Waits a little first, for the requests that chose it and are still being tokenized."""
        timer = threading.Timer(_GRACE_SECONDS, self._send, [UnloadAdapter(number)])
        timer.daemon = True
        timer.start()
