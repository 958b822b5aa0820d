"""`halfbyte serve --replicas`: finds or starts a Ray, and keeps an application on it."""

import asyncio
import logging
import os
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

from halfbyte.backends.select import resolve_device
from halfbyte.errors import SettingError
from halfbyte.machine import free_memory
from halfbyte.options import Settings
from halfbyte.server.launch import Launch, require_ray
from halfbyte.server.listener import listen, url_of
from halfbyte.server.replicas.address import Address
from halfbyte.server.replicas.local_ray import prepare_environment
from halfbyte.server.replicas.shares import Resources, resources_per_replica, this_machine
from halfbyte.server.tls import context_for

logger = logging.getLogger(__name__)

_RAYS_OWN_BYTES = 2**30


def run_replicas(launch: Launch, asked: Address) -> None:
    require_ray()
    # Until the event loop takes it over, which it does before anything has been started.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # it would report SIGTERM as a crash
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # it would hide one replica's lines as repeats
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    if launch.config.log_format == "json":
        os.environ["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"
    launch = replace(launch, folder=str(Path.cwd()))
    debugging = launch.log_level <= logging.DEBUG
    options = {
        "namespace": "serve",
        "logging_level": logging.INFO if debugging else logging.ERROR,
        # From a cluster that is not ours it would be every application's log.
        "log_to_driver": debugging or launch.config.ray_address is None,
    }
    if launch.config.ray_address is None:
        _serve_on_this_machine(launch, options)
    else:
        from halfbyte.server.replicas.cluster import serve_on_a_cluster

        serve_on_a_cluster(launch, asked, options)


def _serve_on_this_machine(launch: Launch, options: dict[str, Any]) -> None:
    config, tls = launch.config, context_for(launch.config)
    with listen(config.host, config.port) as listener:
        each, node = _divide_this_machine(config.settings, config.replicas or 1)
        url = url_of(listener, secure=bool(tls))
        logger.info("Listening on %s; loading %s on a local Ray.", url, config.settings.model)
        prepare_environment()
        from halfbyte.server.replicas.local_front import LocalFront  # slow, so refusals come first

        asyncio.run(LocalFront(launch, each, node, options).serve(listener, tls))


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
