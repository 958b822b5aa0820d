"""What every HTTP request passes through on its way to a route.

The key or the origin, the server's state and the body's limits are checked here, a route is
cancelled when its client hangs up, and each request gets its id and its line in the log.
"""

import asyncio
import contextlib
import hmac
import logging

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halfbyte.api.json_meter import PIECE_BYTES, JsonMeter
from halfbyte.api.protocol import StatusError
from halfbyte.errors import RequestError
from halfbyte.options import ServerConfig
from halfbyte.server.access_log import RECORD, RequestRecord
from halfbyte.server.admission import Admission
from halfbyte.server.chat_page import ASSET_PATHS
from halfbyte.server.origins import OriginPolicy
from halfbyte.server.routes import error_response, handler_of

logger = logging.getLogger(__name__)

REQUEST_ID = "x-request-id"
RELAYED = "halfbyte.relayed"
"""Is true in the ASGI scope of a request whose origin, id and log another gateway sees to."""

_NEED_NO_KEY = ASSET_PATHS | {"/", "/health", "/ping"}  # the chat page and the health checks
_NEED_NO_MODEL = _NEED_NO_KEY | {"/metrics", "/version"}
_LINGER_SECONDS = 10


class _Exchange:
    """One request and its reply."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.record = scope[RECORD] = RequestRecord(scope)
        self.relayed: bool = scope.get(RELAYED, False)
        self.headers = Headers(scope=scope)
        self.path: str = scope["path"]
        self.reply_begun = self.replied = False
        self.body_pending = (
            self.headers.get("content-length", "0") != "0" or "transfer-encoding" in self.headers
        )
        self.receive = receive
        self._send = send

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
            self.reply_begun, self.record.status = True, message["status"]
            headers = MutableHeaders(scope=message)
            if message["status"] in (429, 503):
                headers.setdefault("retry-after", "1")
            if not self.relayed:
                headers[REQUEST_ID] = self.record.id
        await self._send(message)
        self.replied = message["type"] == "http.response.body" and not message.get("more_body")

    async def refuse(self, refusal: StatusError) -> None:
        self.record.note(refusal)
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


class Gateway:
    """The ASGI middleware that admits, limits, cancels and logs each request."""

    def __init__(self, app: ASGIApp, admission: Admission, config: ServerConfig) -> None:
        self._app = app
        self._admission = admission
        self._keys = [key.encode() for key in config.api_keys]
        self._origins = OriginPolicy(config)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        exchange = _Exchange(scope, receive, send)
        try:
            self._admit(exchange)
            with self._admission.in_flight():
                await self._handle(exchange, await self._read_body(exchange))
        except StatusError as refusal:
            await exchange.refuse(refusal)
        except (ClientDisconnect, asyncio.CancelledError):  # the second only as the server exits
            pass
        except Exception:
            logger.exception("The request %s failed on a bug in the server.", exchange.record.id)
            if not exchange.reply_begun:
                await exchange.refuse(StatusError(500, "Internal error; see the server's log."))
        finally:
            exchange.record.close()
            if not exchange.relayed:
                self._report(exchange)

    def _admit(self, exchange: _Exchange) -> None:
        if not (self._keys or exchange.relayed):
            self._origins.check(exchange.headers)
        if self._keys and not exchange.reads(_NEED_NO_KEY):
            exchange.record.tenant = self._tenant(exchange.headers)
        if (cause := self._admission.unavailable_because) and not exchange.reads(_NEED_NO_MODEL):
            raise StatusError(503, cause)

    def _tenant(self, headers: Headers) -> str:
        """Returns the place of the request's key among the server's, or raises a 401."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for given in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for place, key in enumerate(self._keys):
                if hmac.compare_digest(given.strip().encode("latin-1"), key):
                    return str(place)
        raise StatusError(
            401,
            "The API key is missing or wrong; send it as 'Authorization: Bearer KEY' or as "
            "'x-api-key: KEY'.",
        )

    def _report(self, exchange: _Exchange) -> None:
        record = exchange.record
        if exchange.reads(_NEED_NO_MODEL) and record.status not in (401, 403):
            record.log(logging.DEBUG)
        else:
            record.log(logging.INFO)
            handler = handler_of(exchange.path)
            self._admission.metrics.answered(handler, record.method, record.status, record.seconds)

    async def _read_body(self, exchange: _Exchange) -> bytes:
        most, meter = self._admission.max_body_bytes, JsonMeter()
        pieces = []
        size = 0
        declared = int(exchange.headers.get("content-length", 0))
        while max(size, declared) <= most:
            pieces.append(piece := await exchange.next_piece())
            size += len(piece)
            for start in range(0, len(piece), PIECE_BYTES):
                if start:
                    await asyncio.sleep(0)
                meter.add(piece[start : start + PIECE_BYTES])
                try:
                    meter.check(self._admission.limits)
                except (
                    RequestError
                ) as error:  # as for any JSON that is not read, on TGI's routes too
                    raise StatusError(400, str(error)) from None
            if size <= most and not exchange.body_pending:
                return b"".join(pieces)
        raise StatusError(
            413,
            f"The request's body is over the limit of {most} bytes; "
            "send less, or raise the server's --payload-limit.",
        )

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
