"""Replicas on a Ray of our own. This process is their front, and Ray has no proxy."""

import asyncio
import contextlib
import socket
import ssl
from typing import TYPE_CHECKING, Any, NoReturn

from halfbyte.errors import EngineError
from halfbyte.options import Settings
from halfbyte.server.engine_process import EngineProcess
from halfbyte.server.launch import Launch
from halfbyte.server.lifecycle import serve
from halfbyte.server.replicas.front import Front
from halfbyte.server.replicas.local_ray import LocalRay
from halfbyte.server.replicas.ray_thread import RayThread, first_of
from halfbyte.server.replicas.shares import Resources, replica_settings

if TYPE_CHECKING:
    from halfbyte.server.replicas.deployment import Deployment
    from halfbyte.server.replicas.pool import ReplicaPool


class LocalFront(Front):
    """A front that starts Ray and its replicas, and stops them."""

    def __init__(
        self, launch: Launch, each: Resources, node: Resources, options: dict[str, Any]
    ) -> None:
        super().__init__(launch.config)
        self._launch, self._each, self._node, self._options = launch, each, node, options
        self._ray, self._thread = LocalRay(), RayThread()

    async def serve(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            await serve(self, listener, tls)
        finally:  # within the event loop, whose handlers keep further signals from cutting it short
            if self._ray.cause_of_death():
                self._thread.abandon()
            else:
                self._thread.finish(self._ray.stop)
            self._ray.close()

    async def run(self, url: str) -> None:
        await _locate_model(*replica_settings(self.config.settings, self._each, self._node))
        await self._thread.call(lambda: self._ray.start(self._node, **self._options), seconds=None)
        await first_of(self._run_replicas(url), self._watch_ray())

    async def _run_replicas(self, url: str) -> None:
        deployment, pool = await self._thread.call(self._deploy, seconds=None)
        self.open(pool)
        await deployment.watch(self._thread, url)

    def _deploy(self) -> "tuple[Deployment, ReplicaPool]":
        from halfbyte.server.replicas.application import build_replicas
        from halfbyte.server.replicas.deployment import Deployment
        from halfbyte.server.replicas.pool import ReplicaPool

        deployment = Deployment(self._launch, self._each)
        deployment.start_without_proxy()
        replicas = build_replicas(self._launch, resources=self._each)
        return deployment, ReplicaPool(deployment.deploy(replicas, route=None))

    async def _watch_ray(self) -> NoReturn:
        while not (cause := self._ray.cause_of_death()):
            await asyncio.to_thread(self._ray.note_processes)
            await asyncio.sleep(1)
        raise EngineError(cause)


async def _locate_model(settings: Settings, memory: int | None) -> None:
    """Downloads the model once for all replicas, or refuses it before Ray has been started."""
    with contextlib.closing(EngineProcess(settings, memory)) as engine:
        await engine.connect()
        await engine.receive()
