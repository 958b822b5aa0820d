"""What a model and its ranks say to each other: pickles, over socket pairs with no address.

A rank that cannot go on sends its `HalfbyteError` last.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from halfbyte.backends.protocol import BackendOptions
from halfbyte.options import Settings
from halfbyte.runtime.memory import MemoryPlan


class PeerError(RuntimeError):
    """Another rank has gone, or has stopped answering."""


@dataclass(frozen=True)
class Placement:
    """Where one rank runs."""

    device: str  # "cpu" or "cuda:N"
    options: BackendOptions
    cpus: frozenset[int] | None = None  # the processors that it keeps to


@dataclass(frozen=True)
class ModelSource:
    """What each rank loads. A load plan does not pickle, so the rank makes it again from this."""

    settings: Settings
    files: Mapping[str, int]  # of the plan that memory was divided by
    memory: MemoryPlan


class LoadedRank(NamedTuple):
    device: str
    adapter_vocab_sizes: dict[int, int]
    overlaps: bool
    sees_images: bool
    memory: MemoryPlan
    same_bits: bool


class Call(NamedTuple):
    """A call of a method of `Rank`."""

    method: str
    arguments: tuple[Any, ...] = ()
    answered: bool = False


class CallResult(NamedTuple):
    """The result of the oldest call that awaits one."""

    value: Any


class Logged(NamedTuple):
    logger: str
    level: int
    message: str
