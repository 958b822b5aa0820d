"""One memory plan for all ranks, since they must agree on the cache's blocks and the context.

On the CPU they draw on one pool, so sizes are totals. On GPUs sizes are those of the fullest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfbyte.backends.cuda.driver import interpreting
from halfbyte.backends.protocol import Budget, CacheType, Heads
from halfbyte.backends.select import open_budget
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.errors import CheckpointError
from halfbyte.quant.methods import Method
from halfbyte.runtime.memory import (
    MemoryLimits,
    MemoryPlan,
    apply_limits,
    divide_memory,
    format_bytes,
)
from halfbyte.runtime.ranks.messages import Placement
from halfbyte.runtime.ranks.placement import describe
from halfbyte.runtime.ranks.plan import rank_plan, share_sizes
from halfbyte.runtime.ranks.shares import head_share

PROCESS_BYTES = 160 << 20
"""What an interpreter with PyTorch in it does not share with others."""

NCCL_BYTES = 512 << 20
"""An allowance for NCCL's buffers on each GPU."""

_ON_ONE_GPU = "These sizes are the GPU's; --device cpu uses the machine's memory instead."


@dataclass(frozen=True)
class Division:
    device: str  # for people
    ranks: tuple[MemoryPlan, ...]  # what each one's weights, activations and blocks take
    most: MemoryPlan  # the largest cache and context that all can hold, which may be none
    _plan: LoadPlan
    _budget: Budget
    _limits: MemoryLimits
    _remark: str = ""

    def within_limits(self) -> MemoryPlan:
        """Raises CheckpointError if the model cannot fit, SettingError if a limit cannot be met."""
        try:
            return apply_limits(self._plan, self._budget, self.most, self._limits)
        except CheckpointError as error:
            raise CheckpointError(f"{error} {self._remark}".rstrip()) from None


def divide_among(
    plan: LoadPlan, placements: Sequence[Placement], method: Method | None, limits: MemoryLimits
) -> Division:
    count = len(placements)
    budgets = [open_budget(placement.device, placement.options) for placement in placements]
    device = describe([budget.description for budget in budgets])
    if count == 1:
        most = divide_memory(plan, budgets[0], method, limits)
        remark = "" if placements[0].device == "cpu" else _ON_ONE_GPU
        return Division(device, (most,), most, plan, budgets[0], limits, remark)

    if placements[0].device != "cpu" and not interpreting():
        budgets = [_Reduced(budget, NCCL_BYTES) for budget in budgets]
    kinds = [
        (placement.device, share_sizes(plan, rank, count))
        for rank, placement in enumerate(placements)
    ]
    divided = {}
    for rank in map(kinds.index, set(kinds)):
        share = rank_plan(plan, rank, count)
        divided[kinds[rank]] = share, divide_memory(share, budgets[rank], method, limits)
    plans, ranks = zip(*(divided[kind] for kind in kinds), strict=True)
    step_bytes = sum(rank.step_bytes for rank in ranks)

    if placements[0].device == "cpu":
        whole = divide_memory(plan, budgets[0], method, limits)
        extra = count * PROCESS_BYTES + sum(map(_fixed_bytes, ranks)) - _fixed_bytes(whole)
        pool = _Reduced(budgets[0], extra, count)
        most = replace(divide_memory(plan, pool, method, limits), step_bytes=step_bytes)
        remark = f"That is after {format_bytes(extra)} for running it as {count} ranks."
        return Division(device, ranks, most, plan, pool, limits, remark)

    index = min(range(count), key=lambda rank: ranks[rank].blocks)
    first = ranks[0]  # which alone samples and sees
    most = replace(
        ranks[index],
        step_bytes=step_bytes,
        logit_rows=first.logit_rows,
        vision_bytes=first.vision_bytes,
        vision_problem=first.vision_problem,
    )
    remark = f"These sizes are for rank {index} of {count}, on {placements[index].device}."
    return Division(device, ranks, most, plans[index], budgets[index], limits, remark)


def _fixed_bytes(memory: MemoryPlan) -> int:
    return memory.weight_bytes + memory.activation_bytes


class _Reduced:
    """A `Budget` of which some is spoken for, and whose blocks may be several ranks' together."""

    def __init__(self, budget: Budget, taken: int, ranks: int = 1) -> None:
        self.budget, self.taken, self.ranks = budget, taken, ranks
        self.description = budget.description
        self.head_method = budget.head_method
        self.format_bits = budget.format_bits
        self.usual_limits = budget.usual_limits
        self.update_bytes = budget.update_bytes

    def free_memory(self) -> int:
        return max(0, self.budget.free_memory() - self.taken)

    def usable_memory(self, fraction: float) -> int:
        return max(0, self.budget.usable_memory(fraction) - self.taken)

    def cache_block_bytes(
        self, layers: int, heads: Heads, cache_type: CacheType | None = None
    ) -> int:
        shares = (head_share(heads.query, heads.kv, rank, self.ranks) for rank in range(self.ranks))
        each = (heads._replace(query=len(share.query), kv=len(share.kv)) for share in shares)
        return sum(self.budget.cache_block_bytes(layers, own, cache_type) for own in each)
