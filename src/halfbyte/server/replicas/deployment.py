"""The command's application on Ray Serve: how it is deployed, watched and deleted."""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from ray import serve

from halfbyte.errors import EngineError, HalfbyteError, SettingError
from halfbyte.server.launch import Launch
from halfbyte.server.listener import listen
from halfbyte.server.replicas import internals
from halfbyte.server.replicas.address import Address, check_proxy
from halfbyte.server.replicas.pool import RAY_FAILURES
from halfbyte.server.replicas.ray_thread import RayThread
from halfbyte.server.replicas.shares import Resources
from halfbyte.server.summary import announce_ready

logger = logging.getLogger(__name__)

_REFUSAL = re.compile(r"^halfbyte\.errors\.HalfbyteError: (.*)", re.MULTILINE | re.DOTALL)


class Deployment:
    """Its plain methods block, and so belong on the `RayThread`."""

    def __init__(self, launch: Launch, each: Resources) -> None:
        self._config, self._each = launch.config, each
        self._name = f"halfbyte-{secrets.token_hex(4)}"  # deploying a name again replaces it
        self._deployed = self._said_why_waiting = False
        self._rays_level = "INFO" if launch.log_level <= logging.DEBUG else "CRITICAL"
        logging.getLogger("ray.serve").setLevel(self._rays_level)

    def start_without_proxy(self) -> None:
        # Its controller would log a refusal as a traceback, once for each replica and attempt.
        _start_serve(proxy_location="Disabled", logging_config={"log_level": self._rays_level})

    def start_beside_others(self, asked: Address) -> tuple[str, int]:
        """Starts Ray Serve on a cluster unless it runs, and returns its proxy's host and port."""
        if name := internals.application_at("/"):
            raise SettingError(
                f"The cluster's application {name!r} has the route /; delete it, or deploy "
                "halfbyte:ray_app under another route prefix."
            )
        if not internals.serve_is_running():
            with listen(self._config.host, self._config.port) as free:  # Ray would share a port
                options = {"host": self._config.host, "port": free.getsockname()[1]}
            _start_serve(http_options=options)
        host, port = internals.proxy_address()
        return check_proxy(asked, host, port, bool(self._config.api_keys)), port

    def deploy(self, application: serve.Application, route: str | None) -> Any:
        """Returns the handle of the application's outermost deployment, before it runs."""
        cpus, gpus = self._each["CPU"], self._each["GPU"]
        share = f"{cpus:g} CPU{'s' * (cpus != 1)}"
        if gpus:
            share += f" and {gpus:g} GPU{'s' * (gpus != 1)}"
        logger.info("Replicas to start: %d, with %s each.", self._config.replicas, share)
        self._deployed = True
        with _explaining_failures():
            (handle,) = serve.run_many(
                [serve.RunTarget(application, self._name, route)],
                wait_for_applications_running=False,
            )
        # Only ever this one: a second handle in one process can miss its config, and never route.
        self._handle = internals.through_actor_calls(handle)
        return self._handle

    async def watch(self, ray: RayThread, url: str) -> NoReturn:
        """Prints the summary once all replicas run. Raises if they cannot, or if Ray is lost."""
        with _explaining_failures():
            while not await ray.call(self._is_running):
                await asyncio.sleep(0.2)
            facts = await ray.call(lambda: self._handle.facts.remote().result())
            count = self._config.replicas
            rows = facts.rows | {"Replicas": f"{count}, each as above, as {self._name} on Ray"}
            announce_ready(self._config, replace(facts, rows=rows), url)
            while True:
                await asyncio.sleep(2)
                await ray.call(self._status)

    def delete(self) -> None:
        with contextlib.suppress(*RAY_FAILURES):
            if self._deployed:
                serve.delete(self._name)

    def _status(self) -> Any:
        if not (status := serve.status().applications.get(self._name)):
            raise EngineError(f"The application {self._name} was deleted from the Ray cluster.")
        return status

    def _is_running(self) -> bool:
        status = self._status()
        messages = [each.message for each in status.deployments.values() if each.message]
        for message in messages or [status.message]:
            if refusal := _REFUSAL.search(message):
                raise HalfbyteError(refusal[1].strip())
            if "to be scheduled" in message and not self._said_why_waiting:
                self._said_why_waiting = True
                logger.warning("%s", message)
        if status.status == "DEPLOY_FAILED":
            raise EngineError(f"Ray could not start the replicas: {_last_line(message)}")
        return bool(status.status == "RUNNING")


def _start_serve(**options: Any) -> None:
    try:
        serve.start(**options)
    except RAY_FAILURES as error:
        raise SettingError(f"Ray Serve did not start: {_last_line(str(error))}") from None


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except RAY_FAILURES as error:
        raise EngineError(f"Ray Serve failed: {_last_line(str(error))}") from None


def _last_line(message: str) -> str:
    """Returns the last line of a message that may be a traceback."""
    return message.strip().rpartition("\n")[2]
