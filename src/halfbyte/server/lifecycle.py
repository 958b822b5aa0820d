"""A server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import dataclasses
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


@dataclasses.dataclass
class Lifecycle:
    host: ModelHost
    listener: socket.socket

    def __post_init__(self) -> None:
        self._signals: asyncio.Queue[None] = asyncio.Queue()

    async def run(self) -> None:
        """Returns after a signal and a drain. Raises if the model won't load or the engine dies."""
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(_WORKER_THREADS))
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._signals.put_nowait, None)
        model = asyncio.create_task(self._run_model())
        drain = asyncio.create_task(self._drain_on_signal())
        http = self._http_server()
        serving = asyncio.create_task(http.serve([self.listener]))
        reason: HalfbyteError = SHUT_DOWN
        try:
            done, _ = await asyncio.wait(
                (model, drain, serving), return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                task.result()
        except HalfbyteError as error:
            reason = error
            raise
        finally:
            model.cancel()
            drain.cancel()
            self.host.service.fail(reason)
            http.should_exit = True
            await serving

    def _http_server(self) -> uvicorn.Server:
        config = self.host.config
        app = create_app(self.host.service, config.api_keys, config.allowed_origins)
        return _HttpServer(
            uvicorn.Config(
                app,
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

    async def _run_model(self) -> None:
        facts = await self.host.load()
        sys.stderr.write(summarize(self.host.config, facts, url_of(self.listener)))
        await self.host.relay()

    async def _drain_on_signal(self) -> None:
        await self._signals.get()
        timeout = self.host.config.shutdown_timeout
        announce_drain(timeout)
        idle = asyncio.create_task(self.host.drain())
        again = asyncio.create_task(self._signals.get())
        await asyncio.wait((idle, again), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
