"""Replicas on a cluster that somebody else started, behind its Ray Serve's proxy.

No other application is touched, and Ray Serve stays up.
"""

import asyncio
import contextlib
import logging
import signal
import socket
from typing import Any
from urllib.parse import urlsplit

import ray

from halfbyte.errors import SettingError
from halfbyte.server.launch import Launch
from halfbyte.server.listener import url_at
from halfbyte.server.replicas import internals
from halfbyte.server.replicas.address import Address, refuse_proxy_settings
from halfbyte.server.replicas.application import behind_ingress, build_replicas, nodes
from halfbyte.server.replicas.deployment import Deployment
from halfbyte.server.replicas.local_ray import first_sentence
from halfbyte.server.replicas.pool import RAY_FAILURES
from halfbyte.server.replicas.ray_thread import RayThread, first_of
from halfbyte.server.replicas.shares import Resources, resources_per_replica
from halfbyte.server.summary import announce_drain

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 10


def serve_on_a_cluster(launch: Launch, asked: Address, options: dict[str, Any]) -> None:
    """Serves until a signal. Raises if the model is refused or the application is lost."""
    refuse_proxy_settings(launch.config)
    asyncio.run(_ClusterServer(launch, asked, options).serve())


class _ClusterServer:
    def __init__(self, launch: Launch, asked: Address, options: dict[str, Any]) -> None:
        self._launch, self._asked, self._options = launch, asked, options
        self._ray = RayThread()
        self._deployment: Deployment | None = None
        self._ingress: Any = None

    async def serve(self) -> None:
        signals = asyncio.Queue[None]()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
        running = asyncio.create_task(self._run())
        try:
            await first_of(running, signals.get())
            timeout = self._launch.config.shutdown_timeout
            announce_drain(timeout)
            await first_of(self._tell_ingress("drain", None), signals.get(), asyncio.sleep(timeout))
            await self._tell_ingress("end_requests", _ANSWER_SECONDS)
        finally:
            self._ray.finish(self._leave)

    async def _run(self) -> None:
        url = await self._ray.call(self._deploy, seconds=None)
        assert self._deployment
        await self._deployment.watch(self._ray, url)

    def _deploy(self) -> str:
        launch = self._launch
        _join(launch.config.ray_address or "auto", self._options)
        each = _divide_the_cluster(launch)
        self._deployment = Deployment(launch, each)
        url = url_at(*self._deployment.start_beside_others(self._asked))
        logger.info("Listening on %s; loading %s.", url, launch.config.settings.model)
        application = behind_ingress(build_replicas(launch, resources=each), launch, self._asked)
        self._ingress = self._deployment.deploy(application, "/")
        return url

    async def _tell_ingress(self, method: str, seconds: float | None) -> None:
        """Deleting the application is no way to drain it: that answers 404, and cuts streams."""
        if self._ingress is not None:
            with contextlib.suppress(*RAY_FAILURES):
                answers = self._ingress.broadcast(method)
                await answers.results_async(timeout_s=seconds, return_exceptions=True)

    def _leave(self) -> None:
        if self._deployment:
            self._deployment.delete()
        ray.shutdown()  # only disconnects


def _join(address: str, options: dict[str, Any]) -> None:
    internals.log_rays_notices()
    try:
        if address != "auto":  # Ray would go on trying for minutes
            head = urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), _CONNECT_SECONDS).close()
        with contextlib.chdir("/"):  # Ray's workers import from the working directory
            ray.init(address, **options)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise SettingError(
            f"Cannot join the Ray cluster at {address}: {first_sentence(error)}. Run this on one "
            "of its nodes, or leave out --ray-address for a local Ray."
        ) from None


def _divide_the_cluster(launch: Launch) -> Resources:
    settings, count = launch.config.settings, launch.config.replicas or 1
    unclaimed = {"CPU": ray.available_resources().get("CPU", 0)}
    each = resources_per_replica(settings, count, nodes())
    return {
        **each,
        "CPU": min(each["CPU"], resources_per_replica(settings, count, [unclaimed])["CPU"]),
    }
