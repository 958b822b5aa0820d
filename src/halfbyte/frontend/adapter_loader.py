"""Loads and unloads adapters while a model runs, in a frontend and in its engine alike."""

import itertools
import logging
import threading
from typing import Protocol

from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.errors import RequestError
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.startup import AdapterCodecs, pickled_vocabularies
from halfbyte.options import Settings

logger = logging.getLogger(__name__)


class AdapterHost(Protocol):
    """A `Driver`, or the way to one in another process."""

    def load_adapter(self, name: str, number: int, source: str, vocabulary: bytes) -> None: ...

    def unload_adapter(self, number: int) -> None: ...


class AdapterLoader:
    """Any thread may call it. No number is used twice, so no cached prefix outlives its adapter."""

    def __init__(
        self, settings: Settings, plan: LoadPlan, frontend: Frontend, host: AdapterHost
    ) -> None:
        assert plan.plan_adapter is not None
        self._plan_adapter, self._frontend, self._host = plan.plan_adapter, frontend, host
        self._codecs = AdapterCodecs(settings, plan, frontend.codec)
        self._numbers = itertools.count(len(plan.adapters) + 1)
        self._lock = threading.Lock()

    def load(self, name: str, source: str, *, replace: bool = False) -> None:
        """Raises `CheckpointError` if it cannot be loaded, and leaves any older one in place."""
        with self._lock:
            if (older := self._frontend.adapters.get(name)) and not replace:
                raise RequestError(f"The adapter {name!r} is loaded already; unload it first.")
            text = self._codecs.open(self._plan_adapter(name, next(self._numbers), source))
            vocabulary = pickled_vocabularies({text.number: text.codec})
            self._host.load_adapter(name, text.number, source, vocabulary)
            # A new dictionary, since other threads may be reading the old one.
            self._frontend.adapters = self._frontend.adapters | {name: text}
            if older:
                self._host.unload_adapter(older.number)
        logger.info("The adapter %r is loaded from %s.", name, text.source)

    def unload(self, name: str) -> bool:
        """Says whether there was such an adapter. Its running requests still finish."""
        with self._lock:
            rest = dict(self._frontend.adapters)
            if (text := rest.pop(name, None)) is None:
                return False
            self._frontend.adapters = rest
            self._host.unload_adapter(text.number)
        logger.info("The adapter %r is unloaded.", name)
        return True
