"""A Ray of our own, which listens on loopback only and sends no reports."""

import contextlib
import logging
import os
import secrets
import shutil
import tempfile
from typing import Any

import psutil

from halfbyte.errors import EngineError
from halfbyte.server.replicas.internals import log_rays_notices, start_no_dashboard
from halfbyte.server.replicas.shares import Resources

logger = logging.getLogger(__name__)

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On every system, whatever its name says: the node's address is loopback, which its servers
    # then bind. Otherwise Ray finds one by opening a socket towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",  # or any user of this machine could run code as this one
    "RAY_worker_niceness": "0",  # by default, any other program would starve the replicas
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # it listens on every interface
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_TRACING_EXPORTER_IMPORT_PATH": "",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR": "",
}
_OBJECT_STORE_BYTES = 256 * 2**20  # only requests' bodies pass through it
_LONGEST_TEMP_PATH = 16  # Ray adds up to 90 characters, and a Unix socket's path holds 107
_ATTEMPTS = 3  # Ray gives its processes a fixed time to start, which a busy machine can miss
_EXIT_SECONDS = 5
_ESSENTIAL = ("raylet", "gcs_server")


def prepare_environment() -> None:
    """Sets Ray's variables. Call it before Ray is imported, which is when it reads most."""
    os.environ.update(_ENVIRONMENT)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray's, to itself
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


class LocalRay:
    """A new Ray, never one that runs already. After `close`, all its processes have ended."""

    def __init__(self) -> None:
        self._folder: str | None = None
        self._others: set[psutil.Process] = set()
        self._processes: set[psutil.Process] = set()
        self._essential: dict[psutil.Process, str] = {}

    def start(self, resources: Resources, **options: Any) -> None:
        self._others = _descendants()
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
        self._folder = tempfile.mkdtemp(prefix="halfbyte-", dir=None if short else "/tmp")
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                _start(self._folder, resources, options)
                break
            except Exception as error:  # Ray raises the base class itself
                cause = f"Ray did not start: {first_sentence(error)}"
                if not (attempts_left and "timed out" in cause):
                    raise EngineError(f"{cause}; --log-level debug keeps its logs.") from None
                logger.warning("%s; trying again.", cause)
                self._kill()
        self.note_processes()
        names = {}
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                names[process] = process.name()
        self._essential = {each: name for each, name in names.items() if name in _ESSENTIAL}

    def note_processes(self) -> None:
        """Remembers our descendants, which cannot be found once their parent has died."""
        self._processes = {*filter(_runs, self._processes), *(_descendants() - self._others)}

    def cause_of_death(self) -> str | None:
        """Returns a sentence for the user if a process has ended without which Ray cannot work."""
        for process, name in self._essential.items():
            if not _runs(process):
                return (
                    f"Ray's {name} (process {process.pid}) has died, and the replicas with it; "
                    "--log-level debug keeps Ray's logs."
                )
        return None

    def stop(self) -> None:
        """Stops Ray in an orderly way, which never returns if Ray has died."""
        if self._folder:
            import ray

            self.note_processes()
            ray.shutdown()

    def close(self) -> None:
        """Kills what is left of Ray, and removes its files."""
        if not self._folder:
            return
        self._kill()
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("Ray's logs are kept in %s.", self._folder)
        else:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _kill(self) -> None:
        self.note_processes()
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        _wait_for(self._processes)


def _start(folder: str, resources: Resources, options: dict[str, Any]) -> None:
    import ray

    start_no_dashboard()
    log_rays_notices()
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


def first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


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
