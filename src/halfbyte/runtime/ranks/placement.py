"""Where ranks run, and how many there can be."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from halfbyte.backends.cuda import driver
from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import resolve_device, usable_gpus
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.errors import SettingError
from halfbyte.machine import usable_cores
from halfbyte.runtime.ranks.messages import Placement
from halfbyte.runtime.ranks.plan import most_ranks
from halfbyte.runtime.ranks.shares import even_share

NODES = Path("/sys/devices/system/node")


def rank_counts(plan: LoadPlan, device: str) -> range:
    """Returns the numbers of ranks that the model's shape and the GPUs allow."""
    (most, _), gpus = most_ranks(plan), _gpus_from(device)
    return range(1, min(most, gpus or most) + 1)


def place_ranks(
    plan: LoadPlan, count: int, device: str, options: BackendOptions
) -> list[Placement]:
    """Refuses a count that cannot work. GPUs are taken in order, from `device` up."""
    device = resolve_device(device)
    if count == 1:
        return [Placement(device, options)]
    if count not in (counts := rank_counts(plan, device)):
        raise _too_many(plan, count, device, counts[-1])
    if find_spec("torch") is None:
        raise SettingError(
            f"--tensor-parallel-size {count} needs PyTorch, which is not installed. "
            'Run pip install ".[distributed]" in halfbyte\'s folder.'
        )
    if device != "cpu":
        gpus = [resolve_device(f"cuda:{_index(device) + rank}") for rank in range(count)]
        _check_alike(gpus, options)
        return [Placement(gpu, options) for gpu in gpus]
    threads = options.threads or usable_cores()
    # In reverse, so that a spare thread goes to the first rank, which also runs the head.
    shares = [max(1, len(even_share(threads, rank, count))) for rank in reversed(range(count))]
    return [
        Placement(device, replace(options, threads=share), cpus)
        for share, cpus in zip(shares, _memory_nodes(count), strict=True)
    ]


def describe(devices: Sequence[str]) -> str:
    """Joins the ranks' descriptions of their devices into one, for people."""
    if len(devices) == 1:
        return devices[0]
    return f"{len(devices)} ranks on {' or '.join(dict.fromkeys(devices))} each"


def listed(counts: Sequence[int]) -> str:
    """Words a list of counts, like "1", "2 or 4" or "1 to 32"."""
    if len(counts) > 2 and counts[-1] - counts[0] == len(counts) - 1:
        return f"{counts[0]} to {counts[-1]}"
    return " or ".join(map(str, counts))


def _check_alike(gpus: Sequence[str], options: BackendOptions) -> None:
    """Refuses cards that compute in different types, which NCCL would add up unchecked."""
    if driver.interpreting():
        return
    cards = [driver.visible_gpus()[_index(gpu)] for gpu in gpus]
    by_type = {card.activation_type(options.precision): card for card in cards}
    if len(by_type) > 1:
        unlike = (f"cuda:{card.index} ({card.name}) in {kind}" for kind, card in by_type.items())
        raise SettingError(
            f"Ranks must compute in one type, not {' and '.join(unlike)}. "
            "Choose like GPUs with CUDA_VISIBLE_DEVICES, or use --precision exact."
        )


def _gpus_from(device: str) -> int | None:
    """Counts the GPUs from this device up, or gives None if ranks need none."""
    device = resolve_device(device)
    return None if device == "cpu" or driver.interpreting() else usable_gpus() - _index(device)


def _index(gpu: str) -> int:
    return int(gpu.removeprefix("cuda:"))


def _too_many(plan: LoadPlan, count: int, device: str, most: int) -> SettingError:
    allowed, needed = most_ranks(plan)
    if most == allowed:
        reason = f"each rank needs {needed}, and {plan.name} has {most}"
    else:
        visible = f"{most} {'is' if most == 1 else 'are'} visible"
        start = f" from {device} up" if _index(device) else ""
        reason = f"each rank needs a GPU, and {visible}{start}"
    return SettingError(f"--tensor-parallel-size is {count}, but {reason}.")


def _memory_nodes(count: int) -> list[frozenset[int] | None]:
    """Returns each rank's processors, if the ranks divide evenly among like NUMA nodes.

    A rank that stays on one node has its weights in that node's memory.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    nodes = [
        cpus
        for node in sorted(NODES.glob("node[0-9]*"))
        if (cpus := frozenset(int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")) & allowed)
    ]
    if len(nodes) < 2 or count % len(nodes) or len(set(map(len, nodes))) > 1:
        return [None] * count
    return [nodes[rank % len(nodes)] for rank in range(count)]
