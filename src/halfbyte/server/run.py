"""Runs a server until it is told to stop."""

import asyncio
import contextlib
import logging
import os
import signal
from typing import NoReturn

from halfbyte.server.engine_process import EngineProcess
from halfbyte.server.launch import Launch
from halfbyte.server.listener import listen, url_of
from halfbyte.server.tls import context_for

logger = logging.getLogger(__name__)


def run_server(launch: Launch) -> None:
    config, tls = launch.config, context_for(launch.config)
    # Until the event loop takes it over. A container's first process has no default handlers.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    with (
        listen(config.host, config.port) as listener,
        contextlib.closing(EngineProcess(config.settings)) as engine,
    ):
        signal.signal(signal.SIGTERM, lambda *_: _abandon(engine))
        url = url_of(listener, secure=bool(tls))
        logger.info("Listening on %s; loading %s.", url, config.settings.model)
        from halfbyte.server.lifecycle import serve  # slow, so it overlaps with the loading
        from halfbyte.server.model_host import ModelHost

        asyncio.run(serve(ModelHost(launch, engine), listener, tls))


def _abandon(engine: EngineProcess) -> NoReturn:
    """Stops the engine and exits without raising, since an import may swallow an exception."""
    engine.close()
    os._exit(0)
