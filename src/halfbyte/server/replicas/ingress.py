"""The front as a deployment, to which a cluster's own proxy sends requests."""

import asyncio
from dataclasses import replace
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halfbyte.errors import HalfbyteError, SettingError
from halfbyte.server.gateway import REQUEST_ID
from halfbyte.server.launch import Launch
from halfbyte.server.lifecycle import SHUT_DOWN
from halfbyte.server.replicas import internals
from halfbyte.server.replicas.address import Address, check_proxy
from halfbyte.server.replicas.front import Front
from halfbyte.server.replicas.pool import ReplicaPool
from halfbyte.server.summary import Facts


class Ingress:
    """The class that Ray Serve deploys. It does not start behind a proxy that listens unasked."""

    async def __init__(self, launch: Launch, asked: Address, replicas: Any) -> None:  # type: ignore[misc]
        internals.close_replica_port(is_ingress=True)
        launch.prepare_process()
        try:
            host = check_proxy(asked, *internals.proxy_address(), bool(launch.config.api_keys))
        except SettingError as error:
            raise HalfbyteError(error) from None  # the last line of the deployment's status
        self._front = Front(replace(launch.config, host=host))
        self._pool = await asyncio.to_thread(ReplicaPool, replicas)
        self._front.open(self._pool)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return behind_rays_proxy(self._front.app())

    async def facts(self) -> Facts:
        return await self._pool.facts()

    async def drain(self) -> None:
        await self._front.drain()

    async def end_requests(self) -> None:
        """Fails the requests that are left, and returns once the proxy has their errors."""
        self._front.fail(SHUT_DOWN)
        await self._front.drain()


def behind_rays_proxy(app: ASGIApp) -> ASGIApp:
    """Returns the application, adapted to the ways in which Ray's proxy differs from a server."""

    async def adapted(scope: Scope, receive: Receive, send: Send) -> None:
        if prefix := scope.get("root_path"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix) or "/", "root_path": ""}

        async def receive_or_disconnect() -> Message:
            try:
                return await receive()
            except Exception:  # it is a call to the proxy, which a hang-up can cancel
                return {"type": "http.disconnect"}

        async def send_without_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                del MutableHeaders(scope=message)[REQUEST_ID]  # the proxy adds it
            await send(message)

        await app(
            scope, receive_or_disconnect if scope["type"] == "http" else receive, send_without_id
        )

    return adapted
