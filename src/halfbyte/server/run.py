"""Runs a server until it is told to stop."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from halfbyte.options import ServerConfig
from halfbyte.server.engine_process import EngineProcess
from halfbyte.server.listener import listen, url_of

if TYPE_CHECKING:
    from halfbyte.checkpoint.plan import LoadPlan

logger = logging.getLogger(__name__)


def run_server(config: ServerConfig, review_plan: Callable[["LoadPlan"], None]) -> None:
    # Until the event loop takes it over. A container's first process has no default handlers.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    with (
        listen(config.host, config.port) as listener,
        contextlib.closing(EngineProcess(config.settings)) as engine,
    ):
        signal.signal(signal.SIGTERM, lambda *_: _abandon(engine))
        logger.info("Listening on %s; loading %s.", url_of(listener), config.settings.model)
        from halfbyte.server.lifecycle import Lifecycle  # slow, so it overlaps with the loading
        from halfbyte.server.model_host import ModelHost

        asyncio.run(Lifecycle(ModelHost(config, engine, review_plan), listener).run())


def _abandon(engine: EngineProcess) -> NoReturn:
    """Raises nothing: an exception in the middle of an import can be swallowed or disguised."""
    engine.close()
    os._exit(0)
