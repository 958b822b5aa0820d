"""The life of the command's application on Ray Serve: deploy, watch, drain, delete."""

import contextlib
import logging
import re
import secrets
import signal
import threading
import time
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from halfbyte.errors import EngineError, HalfbyteError, SettingError
from halfbyte.server.launch import Launch
from halfbyte.server.listener import url_at
from halfbyte.server.replicas import internals
from halfbyte.server.replicas.application import DEPLOYMENT, build_application
from halfbyte.server.replicas.shares import Resources
from halfbyte.server.summary import announce_drain, announce_ready

logger = logging.getLogger(__name__)

_REFUSAL = re.compile(r"^halfbyte\.errors\.HalfbyteError: (.*)", re.MULTILINE | re.DOTALL)
_RAY_FAILURES = (RayError, RayServeException, TimeoutError)
_ANSWER_SECONDS = 10


class Deployment:
    """Serves until a signal. Raises if the model is refused or the application is lost."""

    def __init__(self, launch: Launch, each: Resources) -> None:
        self._launch, self._config, self._each = launch, launch.config, each
        self._name = f"halfbyte-{secrets.token_hex(4)}"  # deploying a name again replaces it
        self._said_why_waiting = False
        self._signals: SimpleQueue[int] = SimpleQueue()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._signals.put(number))
        self._rays_level = "INFO" if launch.log_level <= logging.DEBUG else "CRITICAL"
        logging.getLogger("ray.serve").setLevel(self._rays_level)

    def serve_on_our_own(self, host: str, port: int) -> None:
        # Its controller would log a refusal as a traceback, once for each replica and attempt.
        self._start_proxy(host, port, logging_config={"log_level": self._rays_level})
        self._serve()

    def serve_beside_others(self) -> None:
        """Serves on a shared cluster. It touches no other application, and leaves Ray Serve up."""
        if name := internals.application_at("/"):
            raise SettingError(
                f"The cluster's application {name!r} has the route /; delete it, or deploy "
                "halfbyte:ray_app under another route prefix."
            )
        self._start_proxy(self._config.host, self._config.port)
        try:
            self._serve()
        finally:
            with contextlib.suppress(*_RAY_FAILURES):
                serve.delete(self._name)

    def _start_proxy(self, host: str, port: int, **options: Any) -> None:
        """Starts Ray Serve. If it runs already, its own address stands."""
        try:
            serve.start(http_options={"host": host, "port": port}, **options)
        except _RAY_FAILURES as error:
            raise SettingError(
                f"Ray Serve did not start on {host}, port {port}: {_last_line(str(error))}"
            ) from None
        actual_host, actual_port = internals.proxy_address()
        if not actual_host:
            raise SettingError("The cluster's Ray Serve has no HTTP proxy; set its proxy_location.")
        if (actual_host, actual_port) != (host, port):
            logger.info("Ray Serve is running already, so --host and --port have no effect.")
        self._url = url_at(actual_host, actual_port)

    def _serve(self) -> None:
        count, cpus, gpus = self._config.replicas, self._each["CPU"], self._each["GPU"]
        share = f"{cpus:g} CPU{'s' * (cpus != 1)}"
        if gpus:
            share += f" and {gpus:g} GPU{'s' * (gpus != 1)}"
        logger.info(
            "Listening on %s; replicas to start: %d, with %s each.", self._url, count, share
        )
        application = build_application(self._launch, resources=self._each)
        try:
            (replicas,) = serve.run_many(
                [serve.RunTarget(application, self._name)],
                wait_for_ingress_deployment_creation=False,
                wait_for_applications_running=False,
            )
            while not self._is_running():
                if self._signalled(0.2):
                    return
            facts = replicas.facts.remote().result()
            rows = facts.rows | {"Replicas": f"{count}, each as above, as {self._name} on Ray"}
            announce_ready(self._config, replace(facts, rows=rows), self._url)
            while not self._signalled(2):
                self._status()
        except _RAY_FAILURES as error:
            raise EngineError(f"Ray Serve failed: {_last_line(str(error))}") from None
        self._drain(replicas)

    def _status(self) -> Any:
        if not (status := serve.status().applications.get(self._name)):
            raise EngineError(f"The application {self._name} was deleted from the Ray cluster.")
        return status

    def _is_running(self) -> bool:
        status = self._status()
        deployment = status.deployments.get(DEPLOYMENT)
        message = deployment.message if deployment else status.message
        if refusal := _REFUSAL.search(message):
            raise HalfbyteError(refusal[1].strip())
        if status.status == "DEPLOY_FAILED":
            raise EngineError(f"Ray could not start the replicas: {_last_line(message)}")
        if "to be scheduled" in message and not self._said_why_waiting:
            self._said_why_waiting = True
            logger.warning("%s", message)
        return bool(status.status == "RUNNING")

    def _drain(self, replicas: Any) -> None:
        """Tells the replicas to drain. Deleting them would answer 404, and cut streams."""
        announce_drain(self._config.shutdown_timeout)

        def tell_all(method: str, seconds: float | None) -> None:
            with contextlib.suppress(*_RAY_FAILURES):
                replicas.broadcast(method).results(timeout_s=seconds, return_exceptions=True)

        draining = threading.Thread(target=tell_all, args=("drain", None), daemon=True)
        draining.start()
        deadline = time.monotonic() + self._config.shutdown_timeout
        while draining.is_alive() and time.monotonic() < deadline and not self._signalled(0.05):
            pass
        tell_all("end_requests", _ANSWER_SECONDS)

    def _signalled(self, seconds: float) -> bool:
        try:
            self._signals.get(timeout=seconds)
        except Empty:
            return False
        return True


def _last_line(message: str) -> str:
    """Returns the last line of a message that may be a traceback."""
    return message.strip().rpartition("\n")[2]
