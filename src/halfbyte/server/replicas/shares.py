"""What a replica asks Ray for, and how much of its machine it takes in return."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from halfbyte.backends.select import usable_gpus
from halfbyte.errors import SettingError
from halfbyte.machine import usable_cores
from halfbyte.options import Settings

Resources = Mapping[str, float]  # by Ray's names: "CPU", "GPU" and "memory"


def this_machine() -> Resources:
    return {"CPU": usable_cores(), "GPU": usable_gpus()}


def resources_per_replica(
    settings: Settings, replicas: int, nodes: Sequence[Resources]
) -> Resources:
    """Returns what to ask Ray for: a GPU a rank, or as many CPUs as leave room for the others."""
    if settings.device not in ("auto", "cpu", "cuda"):
        raise SettingError(
            f"The device of replicas must be auto, cpu or cuda, not {settings.device!r}: Ray "
            "gives each its GPUs, from those in CUDA_VISIBLE_DEVICES."
        )
    ranks = settings.tensor_parallel_size
    has_gpus = any(node.get("GPU") for node in nodes)
    if settings.device == "cuda" or (settings.device == "auto" and has_gpus):
        return {"CPU": max(settings.threads or 0, ranks), "GPU": ranks}
    sizes = [int(node.get("CPU", 0)) for node in nodes]
    fitting = (
        cpus
        for cpus in range(max(sizes, default=0), 0, -1)
        if sum(size // cpus for size in sizes) >= replicas
    )
    return {"CPU": max(settings.threads or next(fitting, 0), ranks), "GPU": 0}


def replica_settings(
    settings: Settings, given: Resources, node: Resources
) -> tuple[Settings, int | None]:
    """Returns a replica's settings, and its bytes of the machine's memory unless it is on GPUs.

    Its share of the node's CPUs is its share of the memory, unless Ray was asked for memory too.
    """
    cpus = given.get("CPU", 0)
    share = cpus / node["CPU"] if cpus else 1
    # Ray counts hardware threads, and the kernels gain nothing from a core's second.
    cores = int(min(cpus or usable_cores(), usable_cores() * share))
    settings = replace(
        settings, threads=settings.threads or max(cores, settings.tensor_parallel_size)
    )
    if settings.device == "auto":  # Ray decides: it neither takes another's GPU nor idles its own
        settings = replace(settings, device="cuda" if given.get("GPU") else "cpu")
    if given.get("GPU") and settings.device == "cuda":
        return settings, None
    return settings, int(given.get("memory") or node["memory"] * share)
