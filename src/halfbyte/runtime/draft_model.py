"""Plans and loads a draft model, which takes its memory out of the main model's share."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from halfbyte.backends.protocol import BLOCK_TOKENS, Backend, Budget
from halfbyte.backends.select import open_budget
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.errors import CheckpointError, SettingError
from halfbyte.options import DRAFT_KINDS, Settings
from halfbyte.runtime.loader import build_runner
from halfbyte.runtime.memory import MemoryPlan, format_bytes, plan_memory
from halfbyte.runtime.planner import plan_model
from halfbyte.runtime.runner import Runner
from halfbyte.runtime.startup import backend_options, divide, memory_limits

_MOST_CACHE_TOKENS = 65_536
_CACHE_SHARE = 0.1  # of the memory that both models' weights, and any cache asked for, leave
_PARTS = 10_000  # in which memory is shared out


@dataclass(frozen=True)
class DraftPlan:
    plan: LoadPlan
    memory: MemoryPlan
    settings: Settings  # the main model's, with the share of memory that is left to it

    def load(self, backend: Backend) -> Runner:
        with naming_the_draft():
            return build_runner(self.plan, backend, self.settings.quantize, self.memory)


def plan_draft(settings: Settings, main: LoadPlan, *, download: bool = True) -> DraftPlan | None:
    """Returns the plan of the model that `settings.draft` names, if it names one."""
    if settings.draft in DRAFT_KINDS:
        return None
    own = Settings(
        settings.draft,
        ignore_config_keys=settings.ignore_config_keys,
        language_model_only=True,
        generation_config="none",
        draft="off",
    )

    def check_memory(plan: LoadPlan) -> None:
        _fit_beside(settings, main, plan)

    with naming_the_draft():
        plan = plan_model(own, download=download, before_download=check_memory)
        return _fit_beside(settings, main, plan)


@contextmanager
def naming_the_draft() -> Iterator[None]:
    """Makes a checkpoint's refusal say that it is the draft model's."""
    try:
        yield
    except CheckpointError as error:
        kinds = ", ".join(DRAFT_KINDS)
        raise CheckpointError(f"--draft takes {kinds} or a model that loads. {error}") from None


def _fit_beside(settings: Settings, main: LoadPlan, plan: LoadPlan) -> DraftPlan:
    """Divides memory between the two models, or raises SettingError if both cannot fit."""
    budget = open_budget(settings.device, backend_options(settings))
    limits = memory_limits(settings)
    steps = replace(limits, max_model_len=None, cache_bytes=None)
    most = plan_memory(plan, budget, settings.quantize, steps)
    if most.state_pool:
        raise SettingError(
            f"{settings.draft} cannot draft, since it has recurrent layers; use --draft auto."
        )
    fixed = most.weight_bytes + most.activation_bytes

    beside = divide(_leaving(fixed, settings, budget), main).most
    spare = beside.cache_bytes - (limits.cache_bytes or beside.bytes_for(limits.max_model_len or 1))
    memory = _with_one_table(most, int(spare * _CACHE_SHARE))
    taken = fixed + memory.cache_bytes
    settings = _leaving(taken, settings, budget)
    try:
        divide(settings, main).within_limits()
    except (CheckpointError, SettingError) as error:
        remark = (
            f"That is after {format_bytes(taken)} for the draft model, which --draft auto saves."
        )
        raise SettingError(f"{error} {remark}") from None
    return DraftPlan(plan, memory, settings)


def _with_one_table(most: MemoryPlan, size: int) -> MemoryPlan:
    """Gives all pools the same blocks, since a draft model frees none behind a window."""
    blocks = size // sum(pool.block_bytes for pool in most.pools)
    blocks = max(1, min(blocks, _MOST_CACHE_TOKENS // BLOCK_TOKENS))
    context = most.short_context or most.max_model_len  # nor does it take LongRoPE's long factors
    return replace(
        most,
        blocks=blocks,
        window_pool=most.window_pool and most.window_pool._replace(blocks=blocks),
        max_model_len=min(context, blocks * BLOCK_TOKENS),
    )


def _leaving(taken: int, settings: Settings, budget: Budget) -> Settings:
    """Lowers the share of memory by this many bytes. On a GPU the two are not in proportion."""
    left = budget.usable_memory(memory_limits(settings).memory_fraction) - taken
    shares = range(1, _PARTS + 1)
    parts = bisect_right(shares, left, key=lambda parts: budget.usable_memory(parts / _PARTS))
    return replace(settings, memory_utilization=max(parts, 1) / _PARTS)
