"""One replica: the server's own application and engine process, inside a Ray actor."""

# mypy: allow-untyped-calls

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import TYPE_CHECKING

import ray
from ray import serve
from starlette.types import Message

from halfbyte.errors import EngineError, HalfbyteError
from halfbyte.server.engine_process import EngineProcess
from halfbyte.server.launch import Launch
from halfbyte.server.replicas import internals
from halfbyte.server.replicas.messages import LOG_MESSAGE, Receipt, RelayedRequest
from halfbyte.server.replicas.shares import replica_settings

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric

    from halfbyte.server.summary import Facts

logger = logging.getLogger(__name__)

_SECONDS_A_BATCH = 0.001  # the least between batches, of all replies together
_LONGEST_PAUSE = 3.0  # between one reply's batches; also how long a receipt counts


class Replica:
    """The class that Ray Serve deploys. It imports slow modules while the engine loads."""

    async def __init__(self, launch: Launch) -> None:  # type: ignore[misc]
        internals.close_replica_port(is_ingress=False)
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
        self._app = self._host.app()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._host.service.model.responses.name = self._name
        self._replies = 0
        self._lag = self._lag_noted_at = 0.0
        self._relaying = asyncio.create_task(self._relay())

    async def answer(self, request: RelayedRequest) -> AsyncIterator[tuple[Receipt, list[Message]]]:
        """Yields an empty batch at once, then the reply's ASGI messages, then its log's fields."""
        from halfbyte.server.access_log import LOG_FIELDS
        from halfbyte.server.gateway import RELAYED

        scope = {**request.scope, RELAYED: True, LOG_FIELDS: {}}
        incoming, news = asyncio.Queue[Message](), asyncio.Event()
        incoming.put_nowait({"type": "http.request", "body": request.body})
        unsent: list[Message] = []

        async def send(message: Message) -> None:
            unsent.append(message)
            news.set()

        replying = asyncio.ensure_future(self._app(scope, incoming.get, send))
        replying.add_done_callback(lambda _: news.set())
        self._replies += 1
        try:
            yield self._receipt(), []
            while await news.wait() and not replying.done():
                news.clear()
                batch, unsent = unsent, []
                yield self._receipt(), batch
                await asyncio.wait([replying], timeout=self._pause())
            yield self._receipt(), [*unsent, {"type": LOG_MESSAGE, "fields": scope[LOG_FIELDS]}]
        finally:
            self._replies -= 1
            replying.cancel()

    async def take_receipt(self, receipt: Receipt) -> None:
        if receipt.replica == self._name:
            self._lag_noted_at = time.monotonic()
            self._lag = min(self._lag_noted_at - receipt.sent_at, _LONGEST_PAUSE)

    async def check_health(self) -> None:
        """Ray replaces a replica that fails this, and lets its last replies leave first."""
        if self._failure:
            raise self._failure

    async def record_routing_stats(self) -> dict[str, str | None]:
        return {"unready_because": self._host.service.unavailable_because}

    async def record_replica_metadata(self) -> dict[str, int]:
        return {"max_body_bytes": self._host.service.max_body_bytes}

    async def facts(self) -> "Facts":
        return self._facts

    async def metrics(self) -> "list[Metric]":
        return await asyncio.to_thread(self._host.service.metrics.snapshot, self._name)

    async def __del__(self) -> None:
        if hasattr(self, "_relaying"):
            self._relaying.cancel()
            self._engine.close()

    def _receipt(self) -> Receipt:
        return Receipt(self._name, time.monotonic())

    def _pause(self) -> float:
        """Returns how long a reply gathers its next batch: as long as the front takes to get one.

        Ray would queue any number of batches for a front that is slower than its replicas.
        """
        recent = time.monotonic() - self._lag_noted_at < _LONGEST_PAUSE
        return max(_SECONDS_A_BATCH * self._replies, self._lag if recent else 0)

    async def _relay(self) -> None:
        try:
            await self._host.relay()
        except Exception as error:
            logger.error("%s", error, exc_info=not isinstance(error, HalfbyteError))
            self._failure = EngineError(error)
            self._host.fail(self._failure)
