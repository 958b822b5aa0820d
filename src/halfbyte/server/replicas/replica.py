"""One replica: the server's own application and engine process, inside a Ray actor."""

# mypy: allow-untyped-calls

import asyncio
import contextlib
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray
from ray import serve
from starlette.types import ASGIApp, Receive, Scope, Send

from halfbyte.errors import EngineError, HalfbyteError
from halfbyte.server.engine_process import EngineProcess
from halfbyte.server.launch import Launch
from halfbyte.server.replicas import internals
from halfbyte.server.replicas.shares import replica_settings

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric

    from halfbyte.server.summary import Facts

logger = logging.getLogger(__name__)

_ERROR_DELIVERY_SECONDS = 0.25  # for failed requests' errors to reach the proxy
_SCRAPE_SECONDS = 5


class Replica:
    """The class that Ray Serve deploys. It imports slow modules while the engine loads."""

    async def __init__(self, launch: Launch) -> None:  # type: ignore[misc]
        internals.keep_replica_on_loopback()
        launch.prepare_process()
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        if launch.folder:
            with contextlib.suppress(OSError):
                os.chdir(launch.folder)
        context = ray.get_runtime_context()
        (node,) = (each for each in ray.nodes() if each["NodeID"] == context.get_node_id())
        settings, memory = replica_settings(
            launch.config.settings, context.get_assigned_resources(), node["Resources"]
        )
        self._failure: HalfbyteError | None = None
        self._engine = EngineProcess(settings, memory)
        from halfbyte.server.model_host import ModelHost

        config = replace(launch.config, settings=settings)
        self._host = ModelHost(replace(launch, config=config), self._engine)
        try:
            self._facts = await self._host.load()
        except (HalfbyteError, OSError) as error:
            self._engine.close()
            raise HalfbyteError(error) from None  # the last line of the deployment's status
        self._relaying = asyncio.create_task(self._relay())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = self._host.app(self._scrape)

        async def without_route_prefix(scope: Scope, receive: Receive, send: Send) -> None:
            if prefix := scope.get("root_path"):
                path = scope["path"].removeprefix(prefix) or "/"
                scope = {**scope, "path": path, "root_path": ""}
            await app(scope, receive, send)

        return without_route_prefix

    async def check_health(self) -> None:
        if self._failure:
            raise self._failure

    async def facts(self) -> "Facts":
        return self._facts

    async def metrics(self) -> "list[Metric]":
        return self._host.service.metrics.snapshot(serve.get_replica_context().replica_id.unique_id)

    async def drain(self) -> None:
        await self._host.drain()

    async def end_requests(self) -> None:
        from halfbyte.server.lifecycle import SHUT_DOWN

        await self._fail_requests(SHUT_DOWN)

    async def __del__(self) -> None:
        if hasattr(self, "_relaying"):
            self._relaying.cancel()
            self._engine.close()

    async def _relay(self) -> None:
        try:
            await self._host.relay()
        except Exception as error:
            logger.error("%s", error, exc_info=not isinstance(error, HalfbyteError))
            self._failure = EngineError(error)
            # Until three health checks had failed, Ray would go on sending requests, and most of
            # them here, where the queue is shortest.
            try:
                internals.send_new_requests_elsewhere()
                await self._fail_requests(self._failure)
            finally:
                os._exit(1)

    async def _fail_requests(self, error: HalfbyteError) -> None:
        self._host.service.fail(error)
        await asyncio.sleep(_ERROR_DELIVERY_SECONDS)

    async def _scrape(self) -> bytes:
        """Returns every replica's metrics, since a scraper cannot choose which one it reaches."""
        from halfbyte.server.server_metrics import render_together

        if not hasattr(self, "_replicas"):
            self._replicas: Any = serve.get_deployment_handle(
                serve.get_replica_context().deployment
            )
        try:
            answers = await self._replicas.broadcast("metrics").results_async(
                timeout_s=_SCRAPE_SECONDS, return_exceptions=True
            )
        except (TimeoutError, serve.exceptions.RayServeException):
            answers = [await self.metrics()]
        return render_together(each for each in answers if isinstance(each, list))
