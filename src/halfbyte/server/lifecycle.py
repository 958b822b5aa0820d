"""A server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import signal
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from halfbyte.errors import HalfbyteError
from halfbyte.server.app import create_app
from halfbyte.server.listener import url_of
from halfbyte.server.model_host import SHUT_DOWN, ModelHost
from halfbyte.server.summary import announce_drain, summarize

# Enough that a few slow grammars hold nobody up; each busy one takes turns with the event loop.
_WORKER_THREADS = 8
_CLOSING_SECONDS = 2  # for failed requests to send their errors before connections are closed


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are ours: the port stays open during a drain, to answer 503


async def serve(host: ModelHost, listener: socket.socket) -> None:
    """Returns after a signal and a drain. Raises if the model won't load or the engine dies."""
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[None]()
    loop.set_default_executor(ThreadPoolExecutor(_WORKER_THREADS))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, None)
    model = asyncio.create_task(_run_model(host, url_of(listener)))
    drain = asyncio.create_task(_drain_on_signal(host, signals))
    http = _HttpServer(
        uvicorn.Config(
            create_app(host),
            lifespan="off",
            ws="none",
            workers=1,
            log_config=None,
            access_log=False,  # the gateway writes it, without query strings
            server_header=False,
            timeout_keep_alive=75,  # longer than load balancers keep idle connections
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
    )
    serving = asyncio.create_task(http.serve([listener]))
    reason: HalfbyteError = SHUT_DOWN
    try:
        done, _ = await asyncio.wait((model, drain, serving), return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    except HalfbyteError as error:
        reason = error
        raise
    finally:
        model.cancel()
        drain.cancel()
        host.service.fail(reason)
        http.should_exit = True
        await serving


async def _run_model(host: ModelHost, url: str) -> None:
    facts = await host.load()
    sys.stderr.write(summarize(host.config, facts, url))
    await host.relay()


async def _drain_on_signal(host: ModelHost, signals: asyncio.Queue[None]) -> None:
    await signals.get()
    timeout = host.config.shutdown_timeout
    announce_drain(timeout)
    idle, again = asyncio.create_task(host.drain()), asyncio.create_task(signals.get())
    await asyncio.wait((idle, again), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
