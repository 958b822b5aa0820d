"""Plans and loads a draft model, which takes its memory out of the main model's share."""

from dataclasses import dataclass, replace

from halfbyte.backends.protocol import BLOCK_TOKENS, Backend
from halfbyte.backends.select import open_budget
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.errors import CheckpointError, SettingError
from halfbyte.options import DRAFT_KINDS, Settings
from halfbyte.runtime.loader import build_runner
from halfbyte.runtime.memory import MemoryLimits, MemoryPlan, plan_memory
from halfbyte.runtime.planner import plan_model
from halfbyte.runtime.runner import Runner
from halfbyte.runtime.startup import backend_options, memory_limits
from halfbyte.runtime.weights import applicable_method

_MOST_CACHE_TOKENS = 65_536
_CACHE_SHARE = 0.1  # of the memory that the draft model's weights leave


@dataclass(frozen=True)
class DraftPlan:
    plan: LoadPlan
    memory: MemoryPlan
    settings: Settings  # the main model's, with the share of memory that is left to it

    def load(self, backend: Backend) -> Runner:
        method = applicable_method(self.plan, self.settings.quantize)
        return build_runner(self.plan, backend, method, self.memory)


def plan_draft(settings: Settings, *, download: bool = True) -> DraftPlan | None:
    """Returns the plan of the model that `settings.draft` names, if it names one."""
    if settings.draft == "mtp":
        raise SettingError(f"{settings.model} has no MTP head to draft with; use --draft auto.")
    if settings.draft in DRAFT_KINDS:
        return None
    budget, limits = (
        open_budget(settings.device, backend_options(settings)),
        memory_limits(settings),
    )
    own = Settings(settings.draft, language_model_only=True, generation_config="none")
    try:
        plan = plan_model(own, download=download)
        steps = replace(limits, max_model_len=None, cache_bytes=None)
        most = plan_memory(plan, budget, settings.quantize, steps)
    except CheckpointError as error:
        kinds = ", ".join(DRAFT_KINDS)
        raise CheckpointError(f"--draft takes {kinds} or a model that loads. {error}") from None
    blocks = min(int(most.blocks * _CACHE_SHARE) + 1, _MOST_CACHE_TOKENS // BLOCK_TOKENS)
    memory = replace(most, blocks=blocks)
    memory = replace(memory, max_model_len=min(most.max_model_len, memory.cache_tokens))
    taken = memory.weight_bytes + memory.activation_bytes + memory.cache_bytes
    fraction = settings.memory_utilization or MemoryLimits.memory_fraction
    left = max(fraction - taken / budget.usable_memory(1), 0.01)
    return DraftPlan(plan, memory, replace(settings, memory_utilization=left))
