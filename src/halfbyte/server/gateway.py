"""What every HTTP request passes through on its way to a route.

The key, the server's state and the body's limits are checked here, a route is cancelled when its
client hangs up, and each request gets its line in the log.
"""

import asyncio
import contextlib
import hmac
import logging
import time
from collections.abc import Sequence
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halfbyte.api.bodies import nests_deeper_than
from halfbyte.api.protocol import StatusError
from halfbyte.server.routes import STREAMS, error_response
from halfbyte.server.service import Service
from halfbyte.server.stream import OutputStream

logger = logging.getLogger(__name__)

_HEALTH_CHECKS = frozenset({"/", "/health", "/ping"})  # "/" is the chat page too, which is static
_NEED_NO_MODEL = _HEALTH_CHECKS | {"/metrics", "/version"}
_RETRY_AFTER = (b"retry-after", b"1")
_HUNG_UP = 499  # nginx's code, for the log
_LINGER_SECONDS = 10
_LARGE_BODY = 256 * 1024


class _Exchange:
    """One request and its reply."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.streams: list[OutputStream] = []
        self.scope = scope
        scope[STREAMS] = self.streams
        self.headers = Headers(scope=scope)
        self.path: str = scope["path"]
        self.status: int | None = None
        self.replied = False
        self.body_pending = (
            self.headers.get("content-length", "0") != "0" or "transfer-encoding" in self.headers
        )
        self.receive = receive
        self._send = send
        self._started_at = time.monotonic()

    def reads(self, paths: frozenset[str]) -> bool:
        # POST / generates, but POST /ping is SageMaker's health check.
        only_reads = self.scope["method"] in ("GET", "HEAD") or self.path == "/ping"
        return only_reads and self.path in paths

    async def next_piece(self) -> bytes:
        message = await self.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self.body_pending = message.get("more_body", False)
        return bytes(message.get("body", b""))

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            if self.status in (429, 503) and _RETRY_AFTER[0] not in dict(message["headers"]):
                message["headers"] = [*message["headers"], _RETRY_AFTER]
        await self._send(message)
        self.replied = message["type"] == "http.response.body" and not message.get("more_body")

    async def refuse(self, refusal: StatusError) -> None:
        challenge = {"www-authenticate": "Bearer"} if refusal.status == 401 else None
        reply = error_response(self.path, refusal, challenge)
        if self.body_pending:
            reply.headers["connection"] = "close"
        await self.send(
            {"type": "http.response.start", "status": refusal.status, "headers": reply.raw_headers}
        )
        await self.send({"type": "http.response.body", "body": reply.body, "more_body": True})
        # Most clients read nothing until they have sent everything, and closing under them would
        # turn the answer into a reset connection.
        with contextlib.suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(_LINGER_SECONDS):
                while self.body_pending:
                    await self.next_piece()
        await self.send({"type": "http.response.body"})

    def describe(self) -> str:
        """Returns the line for the log, with nothing from the body, the query or the headers."""
        client = self.scope.get("client") or ("-",)
        words = [client[0], self.scope["method"], quote(self.path[:80]), self.status or _HUNG_UP]
        words.append(f"{(time.monotonic() - self._started_at) * 1000:.0f}ms")
        for stream in self.streams:
            choices = stream.generation.choices
            words += [
                f"prompt_tokens={sum(len(choice.prompt_ids) for choice in choices)}",
                f"generated_tokens={sum(choice.token_count for choice in choices)}",
                f"queue={stream.generation.queue_seconds * 1000:.0f}ms",
                stream.outcome,
            ]
        return " ".join(map(str, words))


class Gateway:
    """The ASGI middleware that admits, limits, cancels and logs each request."""

    def __init__(self, app: ASGIApp, service: Service, api_keys: Sequence[str]) -> None:
        self._app = app
        self._service = service
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        exchange = _Exchange(scope, receive, send)
        try:
            self._admit(exchange)
            with self._service.in_flight():
                await self._handle(exchange, await self._read_body(exchange))
        except StatusError as refusal:
            await exchange.refuse(refusal)
        except (ClientDisconnect, asyncio.CancelledError):  # the second only as the server exits
            pass
        except Exception:
            logger.exception("A request failed on a bug in the server.")
            if exchange.status is None:
                await exchange.refuse(StatusError(500, "Internal error; see the server's log."))
        finally:
            for stream in exchange.streams:
                stream.close()
            is_probe = exchange.reads(_NEED_NO_MODEL) and exchange.status != 401
            logger.log(logging.DEBUG if is_probe else logging.INFO, "%s", exchange.describe())

    def _admit(self, exchange: _Exchange) -> None:
        if self._keys and not exchange.reads(_HEALTH_CHECKS):
            scheme, _, token = exchange.headers.get("authorization", "").partition(" ")
            given = token.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
            if not any(hmac.compare_digest(given, key) for key in self._keys):
                raise StatusError(
                    401, "The API key is missing or wrong; send it as 'Authorization: Bearer KEY'."
                )
        if self._service.closed_because and not exchange.reads(_NEED_NO_MODEL):
            raise StatusError(503, self._service.closed_because)

    async def _read_body(self, exchange: _Exchange) -> bytes:
        limits, most = self._service.limits, self._service.max_body_bytes
        pieces = []
        size = 0
        declared = int(exchange.headers.get("content-length", 0))
        while max(size, declared) <= most:
            pieces.append(await exchange.next_piece())
            size += len(pieces[-1])
            if not exchange.body_pending:
                break
        if max(size, declared) > most:
            raise StatusError(
                413,
                f"The request's body is over the limit of {most} bytes; "
                "send less, or raise the server's --payload-limit.",
            )
        body = b"".join(pieces)
        if (
            await asyncio.to_thread(nests_deeper_than, body, limits.max_json_depth)
            if size > _LARGE_BODY
            else nests_deeper_than(body, limits.max_json_depth)
        ):
            raise StatusError(
                400, f"The JSON nests deeper than {limits.max_json_depth} levels; flatten it."
            )
        return body

    async def _handle(self, exchange: _Exchange, body: bytes) -> None:
        """Runs the route until it has replied or its client has gone."""
        unread: list[Message] = [{"type": "http.request", "body": body}]
        over = asyncio.ensure_future(exchange.receive())  # after the body, only a disconnect comes

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.shield(over)

        route = asyncio.ensure_future(self._app(exchange.scope, replay, exchange.send))
        try:
            await asyncio.wait((route, over), return_when=asyncio.FIRST_COMPLETED)
            if route.done() or exchange.replied:
                await route
        finally:
            route.cancel()
            over.cancel()
