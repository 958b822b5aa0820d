"""The replicas as the front sees them: which are ready, and the calls that they answer."""

# mypy: allow-untyped-calls

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, RayServeException
from starlette.types import Message

from halfbyte.api.protocol import StatusError
from halfbyte.errors import EngineError
from halfbyte.server.replicas import internals
from halfbyte.server.replicas.messages import Receipt, RelayedRequest

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric

    from halfbyte.server.summary import Facts

RAY_FAILURES = (RayError, RayServeException, TimeoutError)

_NONE_READY = "No replica is ready; try again shortly."
_SCRAPE_SECONDS = 5
_RECEIPT_SECONDS = 0.5  # between two that are returned to one replica
_ROUTING_SECONDS = 10  # for a request that is no longer wanted


class ReplicaPool:
    """Wraps the deployment's handle. Only the constructor blocks."""

    def __init__(self, handle: Any) -> None:
        self._handle = internals.through_actor_calls(handle)
        self._answer = self._handle.options(method_name="answer", stream=True)
        self._take_receipt = self._handle.options(method_name="take_receipt")
        self._returned_at: dict[str, float] = {}

    def states(self) -> dict[str, str | None]:
        """Returns why each running replica takes no requests, or None for those that do."""
        return {
            replica.replica_id.unique_id: (replica.routing_stats or {}).get("unready_because")
            for replica in internals.running_replicas(self._handle)
        }

    @property
    def unready_because(self) -> str | None:
        """Why no request can be answered. One that makes Ray start the first replica can be."""
        reasons = list(self.states().values())
        if not reasons:
            return None if internals.scales_to_zero(self._handle) else _NONE_READY
        return reasons[0] if all(reasons) else None

    @property
    def max_body_bytes(self) -> int | None:
        """The replicas' limit, which depends on whether the model takes images, if any runs."""
        replicas = internals.running_replicas(self._handle)
        return max((each.replica_metadata["max_body_bytes"] for each in replicas), default=None)

    async def send(self, request: RelayedRequest) -> AsyncGenerator[list[Message], None]:
        """Yields the reply's messages in batches. Closing it early cancels the request."""
        batches = self._answer.remote(request)
        accepted = asyncio.ensure_future(anext(batches))
        finished = False
        try:
            while not (await asyncio.wait([accepted], timeout=1))[0]:
                if reason := self.unready_because:  # Ray would wait for a new replica to load
                    raise StatusError(503, reason)
            accepted.result()
            async for receipt, batch in batches:
                if batch[-1].get("more_body"):
                    self._return(receipt)
                yield batch
            finished = True
        except BackPressureError as error:
            raise StatusError(error.status_code, "Ray's queue is full; try again later.") from None
        except DeploymentUnavailableError:
            raise StatusError(503, _NONE_READY) from None
        except RayActorError:
            raise EngineError("The replica that held the request has died; try again.") from None
        finally:
            if not finished:
                # Ray can lose a cancellation that crosses with the request's arrival at a replica.
                accepted.add_done_callback(lambda _: _cancel(batches, accepted))
                asyncio.get_running_loop().call_later(_ROUTING_SECONDS, accepted.cancel)

    async def facts(self) -> "Facts":
        facts: Facts = await self._handle.facts.remote()
        return facts

    async def metrics(self) -> "list[list[Metric]]":
        """Returns each running replica's metrics, or none if they do not all answer in time."""
        try:
            answers = await self._handle.broadcast("metrics").results_async(
                timeout_s=_SCRAPE_SECONDS, return_exceptions=True
            )
        except RAY_FAILURES:
            return []
        return [each for each in answers if isinstance(each, list)]

    def _return(self, receipt: Receipt) -> None:
        """Tells a replica, now and then, which of its batches has just been read."""
        if (now := time.monotonic()) > self._returned_at.get(receipt.replica, 0) + _RECEIPT_SECONDS:
            self._returned_at[receipt.replica] = now
            self._take_receipt.remote(receipt)


def _cancel(batches: Any, accepted: asyncio.Future[Any]) -> None:
    if accepted.cancelled() or not accepted.exception():
        with contextlib.suppress(*RAY_FAILURES):
            batches.cancel()
