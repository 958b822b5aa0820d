"""A Ray of our own, which listens on loopback only and sends no reports."""

import contextlib
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil

from halfbyte.errors import EngineError
from halfbyte.server.replicas.internals import start_no_dashboard
from halfbyte.server.replicas.shares import Resources

logger = logging.getLogger(__name__)

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On every system, whatever its name says: the node's address is loopback, which its servers
    # then bind. Otherwise Ray finds one by opening a socket towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code as this one
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # it listens on every interface
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_TRACING_EXPORTER_IMPORT_PATH": "",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR": "",
}
_OBJECT_STORE_BYTES = 256 * 2**20  # only requests' bodies pass through it
_LONGEST_TEMP_PATH = 16  # Ray adds up to 90 characters, and a Unix socket's path holds 107
_EXIT_SECONDS = 5


def prepare_environment() -> None:
    """Sets Ray's variables. Call it before Ray is imported, which is when it reads most."""
    os.environ.update(_ENVIRONMENT)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray's, to itself
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


@contextlib.contextmanager
def local_ray(resources: Resources, **options: Any) -> Iterator[None]:
    """Starts a new Ray, never joining one that runs. When it ends, all its processes have."""
    import ray

    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
    folder = tempfile.mkdtemp(prefix="halfbyte-", dir=None if short else "/tmp")
    others = set(psutil.Process().children(recursive=True))
    try:
        _start(folder, resources, options)
        yield
    finally:
        ours = set(psutil.Process().children(recursive=True)) - others
        ray.shutdown()
        for process in ours:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        _wait_for(ours)
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("Ray's logs are kept in %s.", folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _start(folder: str, resources: Resources, options: dict[str, Any]) -> None:
    import ray

    start_no_dashboard()
    try:
        with contextlib.chdir(folder):  # Ray's workers import from the working directory
            ray.init(
                "local",
                num_cpus=int(resources["CPU"]),
                num_gpus=int(resources["GPU"]),
                resources={"TPU": 0},  # or, with one, it would ask Google's metadata server
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                _memory=int(resources["memory"]),
                _temp_dir=folder,
                **options,
            )
    except Exception as error:  # Ray raises the base class itself
        raise EngineError(
            f"Ray did not start: {first_sentence(error)}. On a busy machine, try again; "
            "--log-level debug keeps its logs."
        ) from None


def first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


def _wait_for(processes: set[psutil.Process]) -> None:
    """Waits until each has exited or is a zombie, as orphans stay in many containers."""
    for _ in range(_EXIT_SECONDS * 20):
        if not any(map(_runs, psutil.wait_procs(processes, timeout=0.05)[1])):
            return


def _runs(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
