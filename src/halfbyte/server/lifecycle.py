"""A server's life: listen, load, serve, drain."""

import asyncio
import contextlib
import signal
import socket
import ssl
from collections.abc import Iterator
from typing import Any, Protocol, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from halfbyte.api.protocol import StatusError
from halfbyte.errors import HalfbyteError
from halfbyte.options import ServerConfig
from halfbyte.server.connections import EvictingListener
from halfbyte.server.listener import url_of
from halfbyte.server.summary import announce_drain

SHUT_DOWN = StatusError(503, "The server shut down before it could finish.")

_CLOSING_SECONDS = 2  # for failed requests to send their errors before connections are closed


class Host(Protocol):
    """What answers a server's requests: one model, or the front of several replicas."""

    config: ServerConfig

    def app(self) -> ASGIApp:
        """Returns the application, which answers 503 until `run` has loaded the model."""

    async def run(self, url: str) -> None:
        """Loads the model, announces it, and serves until it raises why it cannot go on."""

    async def drain(self) -> None:
        """Takes no more requests, and returns when there are none."""

    def fail(self, error: HalfbyteError) -> None:
        """Ends every request with `error`, and takes no more."""


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are ours: the port stays open during a drain, to answer 503


async def serve(host: Host, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
    """Returns after a signal and a drain. Raises if the model won't load or the engine dies."""
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[None]()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, None)
    model = asyncio.create_task(host.run(url_of(listener, secure=bool(tls))))
    listener = EvictingListener(listener)
    http = _http_server(listener.watching(_behind_proxies(host)), tls)
    serving = asyncio.create_task(http.serve([listener]))
    drain = asyncio.create_task(_drain_on_signal(host, http, signals))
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
        host.fail(reason)
        http.should_exit = True
        await serving


def _behind_proxies(host: Host) -> ASGIApp:
    """Returns the application, with the client's address taken from the proxies that are listed."""
    proxies = ",".join(host.config.forwarded_allow_ips)
    return cast(ASGIApp, ProxyHeadersMiddleware(cast(Any, host.app()), proxies))


def _http_server(app: ASGIApp, tls: ssl.SSLContext | None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        workers=1,
        log_config=None,
        access_log=False,  # the gateway writes it, without query strings
        proxy_headers=False,  # by default, any local client could choose its address in the log
        server_header=False,
        timeout_keep_alive=75,  # longer than load balancers keep idle connections
        timeout_graceful_shutdown=_CLOSING_SECONDS,
    )
    config.load()
    config.ssl = tls
    return _HttpServer(config)


async def _drain(host: Host, http: uvicorn.Server) -> None:
    """Returns when every request has been answered, and the system has taken each reply's end."""
    await host.drain()
    while any(each.transport.get_write_buffer_size() for each in http.server_state.connections):
        await asyncio.sleep(0.02)


async def _drain_on_signal(host: Host, http: uvicorn.Server, signals: asyncio.Queue[None]) -> None:
    await signals.get()
    timeout = host.config.shutdown_timeout
    announce_drain(timeout)
    idle, again = asyncio.create_task(_drain(host, http)), asyncio.create_task(signals.get())
    await asyncio.wait((idle, again), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
