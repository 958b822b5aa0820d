"""`halfbyte serve --replicas`: finds or starts a Ray, and keeps an application on it."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from halfbyte.backends.select import resolve_device
from halfbyte.errors import SettingError
from halfbyte.machine import free_memory
from halfbyte.options import Settings
from halfbyte.server.engine_process import EngineProcess
from halfbyte.server.launch import Launch, require_ray
from halfbyte.server.listener import listen
from halfbyte.server.replicas.local import first_sentence, local_ray, prepare_environment
from halfbyte.server.replicas.shares import (
    Resources,
    replica_settings,
    resources_per_replica,
    this_machine,
)

logger = logging.getLogger(__name__)

_RAYS_OWN_BYTES = 2**30
_CONNECT_SECONDS = 10


def run_replicas(launch: Launch) -> None:
    require_ray()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # it would take requests' lines for repeats
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    launch = replace(launch, folder=str(Path.cwd()))
    try:
        if launch.config.ray_address is None:
            _on_our_own_ray(launch)
        else:
            _on_a_cluster(launch, launch.config.ray_address)
    except SystemExit as stop:
        if stop.code != signal.SIGTERM:  # from the handler that Ray installs as it starts
            raise


def _on_our_own_ray(launch: Launch) -> None:
    config = launch.config
    count = config.replicas or 1
    with listen(config.host, config.port) as listener:  # Ray's proxy would share a taken port
        host, port = listener.getsockname()[:2]
    each, node = _divide_this_machine(config.settings, count)
    logger.info("Starting a local Ray; loading %s.", config.settings.model)
    asyncio.run(_locate_model(*replica_settings(config.settings, each, node)))
    prepare_environment()
    with local_ray(node, **_driver_options(launch)):
        from halfbyte.server.replicas.deployment import Deployment

        Deployment(launch, each).serve_on_our_own(host, port)


def _divide_this_machine(settings: Settings, count: int) -> tuple[Resources, Resources]:
    """Returns what each replica gets, and a node that holds just `count` of them."""
    machine = this_machine()
    each = resources_per_replica(settings, count, [machine])
    resolve_device(settings.device)  # says why a GPU cannot be used
    if count * each["GPU"] > machine["GPU"]:
        raise SettingError(
            f"{count} replicas need {count * each['GPU']} GPUs, and {machine['GPU']} can be used; "
            "ask for fewer, or give --device cpu."
        )
    if count * each["CPU"] > machine["CPU"] and not each["GPU"]:
        logger.warning(
            "%d threads will take turns on %d cores; fewer would be faster.",
            count * each["CPU"],
            machine["CPU"],
        )
    free = free_memory()
    memory = max(free - _RAYS_OWN_BYTES, free // 2)
    return each, {"CPU": count * each["CPU"], "GPU": count * each["GPU"], "memory": memory}


async def _locate_model(settings: Settings, memory: int | None) -> None:
    """Downloads the model once for all replicas, or refuses it before Ray has been started."""
    with contextlib.closing(EngineProcess(settings, memory)) as engine:
        await engine.connect()
        await engine.receive()


def _on_a_cluster(launch: Launch, address: str) -> None:
    with _connection(address, launch):
        from halfbyte.server.replicas.deployment import Deployment

        Deployment(launch, _divide_the_cluster(launch)).serve_beside_others()


@contextlib.contextmanager
def _connection(address: str, launch: Launch) -> Iterator[None]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    try:
        if address != "auto":  # Ray would go on trying for minutes
            head = urlsplit(f"//{address}")
            socket.create_connection((head.hostname, head.port or 0), _CONNECT_SECONDS).close()
        with contextlib.chdir("/"):  # Ray's workers import from the working directory
            ray.init(address, **_driver_options(launch))
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise SettingError(
            f"Cannot join the Ray cluster at {address}: {first_sentence(error)}. Run this on one "
            "of its nodes, or leave out --ray-address for a local Ray."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()  # only disconnects


def _divide_the_cluster(launch: Launch) -> Resources:
    import ray

    from halfbyte.server.replicas.application import nodes

    settings, count = launch.config.settings, launch.config.replicas or 1
    unclaimed = {"CPU": ray.available_resources().get("CPU", 0)}
    each = resources_per_replica(settings, count, nodes())
    return {
        **each,
        "CPU": min(each["CPU"], resources_per_replica(settings, count, [unclaimed])["CPU"]),
    }


def _driver_options(launch: Launch) -> dict[str, Any]:
    debugging = launch.log_level <= logging.DEBUG
    return {
        "namespace": "serve",
        "logging_level": logging.INFO if debugging else logging.ERROR,
        # From a cluster that is not ours it would be every application's log.
        "log_to_driver": debugging or launch.config.ray_address is None,
    }
