"""The front of the replicas, which takes every request and relays it to one of them.

It has a lone server's gateway, so keys, limits, ids, the log and the drain are the same.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from fastapi import FastAPI
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halfbyte.api.protocol import StatusError
from halfbyte.errors import HalfbyteError
from halfbyte.options import ServerConfig
from halfbyte.server.access_log import RECORD, RequestRecord
from halfbyte.server.admission import LOADING, Admission
from halfbyte.server.app import create_app
from halfbyte.server.gateway import REQUEST_ID
from halfbyte.server.replicas.balancer import Balancer
from halfbyte.server.replicas.messages import LOG_MESSAGE, RelayedRequest
from halfbyte.server.replicas.prompts import prompt_in, store_named_in
from halfbyte.server.routes import error_response, protocol_of
from halfbyte.server.server_metrics import ServerMetrics, render_together
from halfbyte.server.stream import unread_error

if TYPE_CHECKING:
    from halfbyte.server.replicas.pool import ReplicaPool

_RELAYED_KEYS = ("type", "asgi", "http_version", "method", "scheme", "path", "query_string")
_DECLINED = (429, 503)
_BYTES_A_TURN = 2**14  # of a backlog, sent as one before other requests get the event loop

_Unread = asyncio.Queue[Message | Exception | None]  # ends with an error, or else with None


class Front(Admission):
    """Answers 503 until `open` gives it the replicas, and after that while none is ready."""

    def __init__(self, config: ServerConfig) -> None:
        super().__init__(config.limits, ServerMetrics(descendants=False))
        self.config = config
        self._pool: ReplicaPool | None = None
        self._failure: HalfbyteError | None = None
        self._balancer = Balancer(config.limits.max_concurrent_requests)
        self._fetching: dict[asyncio.Task[None], _Unread] = {}

    def open(self, pool: "ReplicaPool") -> None:
        self._pool = pool
        if self.closed_because == LOADING:
            self.closed_because = None

    def app(self) -> ASGIApp:
        def mount(app: FastAPI) -> None:
            app.mount("", self._relay)
            # The replicas know the routes, and so describe them.
            app.router.routes = [
                route for route in app.routes if getattr(route, "path", "") != app.openapi_url
            ]

        app = create_app(self, self.config, mount, self._scrape)
        any_models_limit = self.limits.body_bytes(with_images=True)

        async def with_the_replicas_state(scope: Scope, receive: Receive, send: Send) -> None:
            if pool := self._pool:
                self.stalled_because = pool.unready_because
                self.max_body_bytes = pool.max_body_bytes or any_models_limit
            await app(scope, receive, send)

        return with_the_replicas_state

    def fail(self, error: HalfbyteError) -> None:
        """Ends every request that a replica still holds with `error`, and takes no more."""
        self._failure, self.closed_because = error, str(error)
        for fetching, unread in self._fetching.items():
            if fetching.cancel():
                unread.put_nowait(error)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: RequestRecord = scope[RECORD]
        headers = MutableHeaders(raw=list(scope["headers"]))
        headers[REQUEST_ID] = record.id
        relayed = {key: scope[key] for key in _RELAYED_KEYS} | {"headers": headers.raw}
        request = RelayedRequest(relayed, (await receive())["body"])
        unread = _Unread()
        fetching = asyncio.create_task(self._fetch(request, record.tenant or "", unread))
        self._fetching[fetching] = unread
        record.fields["outcome"] = "cancelled"  # unless the reply is delivered, or fails
        try:
            await _deliver(unread, scope, receive, send)
        finally:
            fetching.cancel()
            del self._fetching[fetching]

    async def _fetch(self, request: RelayedRequest, tenant: str, unread: _Unread) -> None:
        """Reads the reply as fast as it comes, since Ray would hold any amount of it."""
        most = self.limits.max_unread_tokens
        try:
            if self._failure:  # it came while the request's body was on its way
                raise StatusError(503, str(self._failure))
            async with contextlib.aclosing(self._batches(request, tenant)) as batches:
                async for batch in batches:
                    for message in batch:
                        unread.put_nowait(message)
                    if unread.qsize() > most and batch[-1].get("more_body"):
                        raise unread_error(most)
            unread.put_nowait(None)
        except Exception as error:
            unread.put_nowait(error)

    async def _batches(
        self, request: RelayedRequest, tenant: str
    ) -> AsyncGenerator[list[Message], None]:
        """Yields the reply of the best replica, or of another if that one is full or failing.

        A request that names a stored response goes only to the replica that holds it.
        """
        pool, balancer, prompt = self._pool, self._balancer, prompt_in(request.body)
        assert pool
        balancer.keep_only(states := pool.states())
        untried = [name for name, unready in states.items() if not unready]
        if (owner := store_named_in(request.scope["path"], request.body)) in states:
            untried = [owner]
        while True:
            with contextlib.ExitStack() as place:
                # With no replica running, "" lets the request wait for Ray to start one.
                name = place.enter_context(balancer.place(untried or [""], tenant, prompt))
                untried = [other for other in untried if other != name]
                async with contextlib.aclosing(pool.send(request._replace(replica=name))) as reply:
                    async for batch in reply:
                        declined = batch[0].get("status") in _DECLINED
                        if declined and any(map(balancer.has_room, untried)):
                            break
                        if any(map(_ends_reply, batch)):
                            place.close()  # or the client's next request would find this running
                        yield batch
                    else:
                        return

    async def _scrape(self) -> bytes:
        """Returns every replica's metrics and the front's, since a scraper reaches only this."""
        snapshots = await self._pool.metrics() if self._pool else []
        return await asyncio.to_thread(
            lambda: render_together([self.metrics.snapshot("front"), *snapshots])
        )


async def _deliver(unread: _Unread, scope: Scope, receive: Receive, send: Send) -> None:
    """Sends a reply to its client, with an error in place of whatever part of it never came."""
    record: RequestRecord = scope[RECORD]
    start: Message | None = None
    complete, held = False, b""
    while isinstance(message := await unread.get(), dict):
        if message["type"] == LOG_MESSAGE:
            record.fields.update(message["fields"])
            continue
        start = start or message
        complete = _ends_reply(message)
        if message["type"] == "http.response.body":
            held += message.get("body", b"")
            if not (complete or unread.empty() or len(held) >= _BYTES_A_TURN):
                continue
            message, held = {**message, "body": held}, b""
        await send(message)
        if complete:
            del record.fields["outcome"]
        elif not unread.empty():  # sending waits only for a full socket
            await asyncio.sleep(0)
    if complete or not isinstance(message, Exception):
        return
    if not isinstance(message, HalfbyteError):
        raise message
    record.note(message)
    record.fields["outcome"] = "failed"
    if start is None:
        await error_response(scope["path"], message, None)(scope, receive, send)
    elif "text/event-stream" in Headers(raw=start["headers"]).get("content-type", ""):
        last = held + protocol_of(scope["path"]).break_stream(message).encode()
        await send({"type": "http.response.body", "body": last})


def _ends_reply(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")
