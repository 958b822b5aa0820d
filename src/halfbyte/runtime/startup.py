"""From settings to a load plan, and from that to a model on its devices."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from halfbyte.backends.protocol import Backend, BackendOptions
from halfbyte.backends.select import open_backend, open_budget, resolve_device
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.errors import CheckpointError, HalfbyteError, SettingError
from halfbyte.options import Settings
from halfbyte.runtime.loader import load_runner, loading_notes
from halfbyte.runtime.memory import MemoryLimits
from halfbyte.runtime.planner import plan_model
from halfbyte.runtime.protocol import Model
from halfbyte.runtime.ranks.memory import Division, divide_among
from halfbyte.runtime.ranks.messages import ModelSource, Placement
from halfbyte.runtime.ranks.placement import listed, place_ranks, rank_counts

logger = logging.getLogger(__name__)

_AMPLE_CONTEXT = 32_768


def open_checkpoint(settings: Settings) -> LoadPlan:
    """Finds or downloads the model, unless it cannot fit. Reads no weights."""
    memory_limits(settings)  # a wrong device is refused before the hub is asked

    def check_memory(plan: LoadPlan) -> None:
        with naming_workable_counts(settings, plan):
            divide(replace(settings, threads=1), plan).within_limits()

    return plan_model(settings, before_download=check_memory)


def load_model(
    settings: Settings,
    plan: LoadPlan,
    on_failure: Callable[[HalfbyteError], None] | None,
    backend: Backend | None = None,
) -> Model:
    """Loads the weights. A thread calls `on_failure` if ranks end without `close`.

    A model on one device uses `backend`, if it is given one.
    """
    method, limits = settings.quantize, memory_limits(settings)
    plan = as_loaded(settings, plan)
    if settings.tensor_parallel_size == 1:
        backend = backend or open_backend(settings.device, backend_options(settings))
        return load_runner(plan, backend, method, limits)
    from halfbyte.runtime.ranks.model import ParallelModel

    memory = divide(settings, plan).within_limits()
    for note in loading_notes(plan, memory, method, limits):
        logger.warning("%s", note)
    source = ModelSource(settings, plan.files, memory)
    return ParallelModel(source, _placements(settings, plan), on_failure)


def as_loaded(settings: Settings, plan: LoadPlan) -> LoadPlan:
    """Adds the plan's MTP head. `auto` leaves out one that costs the tower or needed context."""
    if plan.mtp is None:
        return plan
    if settings.draft == "auto":
        try:
            plain, aided = (divide(settings, p).within_limits() for p in (plan, plan.with_mtp()))
        except (CheckpointError, SettingError):
            return plan
        too_short = aided.max_model_len < min(plain.max_model_len, _AMPLE_CONTEXT)
        if too_short or aided.vision_bytes < plain.vision_bytes:
            return plan
    return plan.with_mtp()


def divide(settings: Settings, plan: LoadPlan) -> Division:
    """Divides memory on the ranks. Raises SettingError if there cannot be that many."""
    limits = memory_limits(settings)
    return divide_among(plan, _placements(settings, plan), settings.quantize, limits)


def workable_counts(settings: Settings, plan: LoadPlan) -> list[int]:
    """Returns the values of `tensor_parallel_size` that the shape and the memory allow."""

    def fits(count: int) -> bool:
        trial = replace(settings, tensor_parallel_size=count, threads=1)
        try:
            divide(trial, plan).within_limits()
        except HalfbyteError:
            return False
        return True

    counts = rank_counts(plan, settings.device)
    if resolve_device(settings.device) != "cpu":
        return list(filter(fits, counts))
    # Ranks that share one memory only ever need more of it.
    if fits(counts[-1]):
        return list(counts)
    return list(counts[: bisect_left(counts[:-1], True, key=lambda count: not fits(count))])


@contextmanager
def naming_workable_counts(settings: Settings, plan: LoadPlan) -> Iterator[None]:
    """Ends a refusal of this number of ranks with the numbers that would not be refused."""
    try:
        yield
    except (CheckpointError, SettingError) as error:
        if not (counts := workable_counts(settings, plan)):
            raise
        remedy = f"With --tensor-parallel-size {listed(counts)} it runs."
        raise type(error)(f"{error} {remedy}") from None


def _placements(settings: Settings, plan: LoadPlan) -> list[Placement]:
    count = settings.tensor_parallel_size
    return place_ranks(plan, count, settings.device, backend_options(settings))


def backend_options(settings: Settings) -> BackendOptions:
    return BackendOptions(settings.precision, settings.threads, settings.kv_cache_dtype)


def memory_limits(settings: Settings) -> MemoryLimits:
    usual = open_budget(settings.device, BackendOptions(threads=1)).usual_limits
    return MemoryLimits(
        max_model_len=settings.max_model_len,
        cache_bytes=settings.kv_cache_memory,
        memory_fraction=settings.memory_utilization or MemoryLimits.memory_fraction,
        step_tokens=settings.max_num_batched_tokens
        or max(usual.tokens, settings.max_num_seqs or 0),
        step_sequences=settings.max_num_seqs or usual.sequences,
    )
