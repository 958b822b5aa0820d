"""Which heads, and which of a feed-forward network's units, each rank takes."""

from dataclasses import dataclass
from math import lcm

_LARGEST_BLOCK = 256  # of inputs that share a factor, beyond a group: GGUF's K-quants
_BLOCKS_FOR_BALANCE = 8  # with this many each, one more on some ranks costs little


@dataclass(frozen=True)
class HeadShare:
    """One rank's heads. Each of its KV heads serves the same number of its query heads."""

    query: range
    kv: range


def even_share(total: int, rank: int, count: int) -> range:
    """Returns a rank's near-equal share. The first rank also samples, so it gets no extra one."""
    return range(total * rank // count, total * (rank + 1) // count)


def head_share(heads: int, kv_heads: int, rank: int, count: int) -> HeadShare:
    per_kv = heads // kv_heads
    if count <= kv_heads:
        kv = even_share(kv_heads, rank, count)
        return HeadShare(range(kv.start * per_kv, kv.stop * per_kv), kv)
    # Several ranks keep a copy of one KV head, and divide its query heads.
    teams = (even_share(count, head, kv_heads) for head in range(kv_heads))
    head, team = next((head, team) for head, team in enumerate(teams) if rank in team)
    query, first = even_share(per_kv, team.index(rank), len(team)), head * per_kv
    return HeadShare(range(first + query.start, first + query.stop), range(head, head + 1))


def unit_share(units: int, group_size: int, rank: int, count: int) -> range:
    """Returns whole groups of a matrix's inputs, unless there are too few to go round."""
    step = lcm(group_size, _LARGEST_BLOCK)
    if units // step < _BLOCKS_FOR_BALANCE * count:
        step = group_size
    while units // step < count:
        step //= 2
    steps = even_share(-(-units // step), rank, count)
    return range(steps.start * step, min(steps.stop * step, units))
