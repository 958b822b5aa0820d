"""How memory divides between weights, a step's activations, the vision part and the cache.

It is worked out from the load plan alone, so that a model that cannot fit is refused before any
weight is read, and `inspect` reports just what loading would do.
"""

import sys
from dataclasses import dataclass, replace
from typing import Self

from halfbyte.backends.protocol import BLOCK_TOKENS, Budget, CacheType
from halfbyte.checkpoint.config import ModelConfig
from halfbyte.checkpoint.plan import LoadPlan, VisionPlan, text_only
from halfbyte.errors import CheckpointError, SettingError
from halfbyte.models.family import Tower
from halfbyte.models.step import cache_groups, pool_windows
from halfbyte.quant.methods import Method
from halfbyte.runtime.features import IDLE_FEATURE_ROWS
from halfbyte.runtime.pools import LEAST_SLOTS, MOST_SNAPSHOTS, SLOTS_A_SEQUENCE, Pool
from halfbyte.runtime.weight_sizes import step_bytes, tower_bytes, weight_bytes

FLOAT_BYTES = 4
LOGIT_SLICE_BYTES = 32 << 20
"""A prompt's logits are computed this much at a time, which pays for reading the head again."""

IMAGES_IN_USE = 4
"""Room is left for the features of this many of the largest images, besides idle ones."""

SIDE_POOL_SHARE = 0.3
"""Of the cache, for states or windows: their pools bound how many sequences run at once."""

SUGGESTED_METHODS: tuple[Method, ...] = ("int8", "int4")  # the more faithful first


@dataclass(frozen=True)
class MemoryLimits:
    max_model_len: int | None = None  # None: the model's own context, or as much as fits
    cache_bytes: int | None = None  # None: all that the weights and activations leave
    memory_fraction: float = 0.9  # the share of free memory that everything together may take
    step_tokens: int = 512  # the most tokens in one batch
    step_sequences: int = 128


@dataclass(frozen=True)
class MemoryPlan:
    free_bytes: int
    weight_bytes: int  # the language model's
    step_bytes: int  # those of them that a step of one token reads
    activation_bytes: int
    block_bytes: int  # in the first pool
    blocks: int
    max_model_len: int
    step_tokens: int
    step_sequences: int  # at most `step_tokens`, so that each can have a token every step
    logit_rows: int  # of a prompt, at a time; a step holds a row for each of its sequences
    window: int | None  # if every layer with keys has one, the widest
    vision_bytes: int = 0  # the tower's weights, activations and features; 0 if it is not loaded
    vision_problem: str | None = None  # why a tower that is in the load plan is not loaded
    short_context: int | None = None  # a longer sequence takes LongRoPE's long factors
    window_pool: Pool | None = None  # of the layers with a window, if others have none
    state_pool: Pool | None = None
    mtp: bool = False  # the checkpoint's MTP head is loaded, and counted in all of the above
    whole_image_tokens: int = 0  # of the largest image, if no step may end inside one
    grid_positions: bool = False  # an image's rows and columns are axes of the rotary positions

    @property
    def longest_run(self) -> int:
        """The most tokens that one sequence has in a step."""
        return max(self.step_tokens, self.whole_image_tokens)

    @property
    def largest_step(self) -> int:
        """The most tokens in a step: `step_tokens`, unless an image and the streams need more."""
        return max(self.step_tokens, self.step_sequences + self.whole_image_tokens)

    @property
    def pools(self) -> tuple[Pool, ...]:
        """The pools of blocks, each of which has a table of its own."""
        first = Pool(self.blocks, self.block_bytes, self.window, self.longest_run)
        return (first, self.window_pool) if self.window_pool else (first,)

    @property
    def token_bytes(self) -> int:
        """What one token of context takes in the cache, windows and states aside."""
        return self.block_bytes // BLOCK_TOKENS

    @property
    def cache_bytes(self) -> int:
        return sum(pool.nbytes for pool in (*self.pools, self.state_pool) if pool)

    @property
    def cache_tokens(self) -> int:
        return self.blocks * BLOCK_TOKENS

    def needs_long_rope(self, tokens: int) -> bool:
        return self.short_context is not None and tokens > self.short_context

    def blocks_for(self, tokens: int) -> int:
        return self.pools[0].blocks_for(tokens)

    def bytes_for(self, tokens: int) -> int:
        """Returns the least cache in which one sequence of this length runs."""
        states = LEAST_SLOTS * self.state_pool.block_bytes if self.state_pool else 0
        return states + sum(pool.blocks_for(tokens) * pool.block_bytes for pool in self.pools)

    def longest_context(self, declared: int) -> int:
        return min(pool.longest_context(declared) for pool in self.pools)

    def with_cache(self, size: int, context: int | None = None) -> Self:
        """Divides bytes among the pools, so that a `context` that was asked for fits if it can."""
        left, plan = max(size, 0), self
        share = int(left * SIDE_POOL_SHARE)
        if context:
            share = min(share, left - self.blocks_for(context) * self.block_bytes)
        if pool := self.state_pool:
            most = SLOTS_A_SEQUENCE * self.step_sequences + MOST_SNAPSHOTS
            pool = pool._replace(blocks=max(min(share // pool.block_bytes, most), LEAST_SLOTS))
            snapshots = min(pool.blocks // 4 or 1, MOST_SNAPSHOTS)
            places = min(self.step_sequences, (pool.blocks - snapshots) // SLOTS_A_SEQUENCE)
            plan = replace(plan, state_pool=pool, step_sequences=places)
            left, share = max(left - pool.nbytes, 0), share - pool.nbytes
        if pool := self.window_pool:
            wanted = max(share // pool.block_bytes, pool.blocks_for(context or sys.maxsize))
            as_many_as_the_first = left // (self.block_bytes + pool.block_bytes)
            pool = pool._replace(blocks=min(wanted, as_many_as_the_first))
            plan, left = replace(plan, window_pool=pool), left - pool.nbytes
        return replace(plan, blocks=left // self.block_bytes)


def plan_memory(
    plan: LoadPlan, budget: Budget, quantize: Method | None, limits: MemoryLimits
) -> MemoryPlan:
    """Raises CheckpointError if the model cannot fit, SettingError if a limit cannot be met."""
    return apply_limits(plan, budget, divide_memory(plan, budget, quantize, limits), limits)


def divide_memory(
    plan: LoadPlan, budget: Budget, quantize: Method | None, limits: MemoryLimits
) -> MemoryPlan:
    """Plans the largest cache and context that free memory allows, which may be none."""
    config = plan.config
    free = budget.free_memory()
    weights = weight_bytes(plan, budget, quantize)
    logit_rows = max(1, LOGIT_SLICE_BYTES // (config.vocab_size * FLOAT_BYTES))
    sequences = min(limits.step_sequences, limits.step_tokens)
    whole_image = plan.largest_image * any(layer.both_ways for layer in config.attention)
    largest_step = max(limits.step_tokens, sequences + whole_image)
    activations = _activation_bytes(config, largest_step, max(logit_rows, limits.step_sequences))
    spare = budget.usable_memory(limits.memory_fraction) - weights - activations
    first, window_pool = _pools(config, budget, max(limits.step_tokens, whole_image))
    state_bytes = FLOAT_BYTES * sum(config.state_values)
    most = MemoryPlan(
        free_bytes=free,
        weight_bytes=weights,
        step_bytes=step_bytes(plan, budget, quantize),
        activation_bytes=activations,
        block_bytes=first.block_bytes,
        blocks=0,
        max_model_len=0,
        step_tokens=limits.step_tokens,
        step_sequences=sequences,
        logit_rows=logit_rows,
        window=first.window,
        short_context=config.short_context,
        window_pool=window_pool,
        state_pool=Pool(0, state_bytes) if state_bytes else None,
        mtp=config.mtp,
        whole_image_tokens=whole_image,
        grid_positions=bool(plan.largest_image and config.attention[0].rope.sections),
    ).with_cache(spare, limits.max_model_len)
    if plan.vision:
        most = _with_vision(plan, plan.vision, budget, most, spare, limits)
    return replace(most, max_model_len=most.longest_context(config.context))


def apply_limits(
    plan: LoadPlan, budget: Budget, most: MemoryPlan, limits: MemoryLimits
) -> MemoryPlan:
    """Narrows the result of `divide_memory` to the cache and context that were asked for."""
    if not most.longest_context(1):
        raise _does_not_fit(plan, budget, most, limits.memory_fraction)
    memory = _with_asked_cache(most, limits)
    return replace(memory, max_model_len=_context(plan, budget, limits, memory))


def _pools(
    config: ModelConfig, budget: Budget, step_tokens: int, kind: CacheType | None = None
) -> tuple[Pool, Pool | None]:
    """Returns empty pools of blocks, in the back end's cache type or `kind`."""
    windows = pool_windows(config)
    sizes = [0] * len(windows)
    for group, layers in cache_groups(config).items():
        sizes[group.pool] += budget.cache_block_bytes(layers, group.heads, kind)
    first, *others = (Pool(0, s or 1, w, step_tokens) for s, w in zip(sizes, windows, strict=True))
    # A prefix ends at a block's edge, so a sequence keeps the window of its last edge.
    return first, others[0]._replace(lag=BLOCK_TOKENS) if others else None


def _in_int8(memory: MemoryPlan, config: ModelConfig, budget: Budget) -> MemoryPlan:
    """Returns the plan with the sizes of 8-bit blocks, to be given a cache."""
    first, window_pool = _pools(config, budget, memory.longest_run, "int8")
    return replace(memory, block_bytes=first.block_bytes, window_pool=window_pool)


def format_bytes(count: int) -> str:
    """Gives three or four figures in a binary unit: "512 B", "64.0 KiB", "3.87 GiB"."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    size = count / 1024**power
    decimals = 0 if power == 0 or size >= 100 else 1 if size >= 10 else 2
    return f"{size:.{decimals}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _activation_bytes(config: ModelConfig, tokens: int, logit_rows: int) -> int:
    """Counts all of a layer's intermediate results as if alive at once, and some logits."""
    attention = max(2 * (one.heads + one.kv_heads) * one.head_dim for one in config.attention)
    per_token = 4 * config.hidden_size + attention + 4 * config.intermediate_size
    if mixture := config.mixture:
        per_token += mixture.experts + mixture.top * (config.hidden_size + 3 * mixture.width)
        per_token += 4 * mixture.shared_width
    return (tokens * per_token + min(tokens, logit_rows) * config.vocab_size) * FLOAT_BYTES


def _with_vision(
    plan: LoadPlan,
    vision: VisionPlan,
    budget: Budget,
    blind: MemoryPlan,
    spare: int,
    limits: MemoryLimits,
) -> MemoryPlan:
    """Makes room for the tower, unless that leaves less cache than was asked or an image needs."""
    features = (
        IDLE_FEATURE_ROWS + IMAGES_IN_USE * vision.image.most_tokens
    ) * plan.config.hidden_size
    assert isinstance(vision.config, Tower)
    size = tower_bytes(vision, budget)
    size += (vision.config.activation_values() + features) * FLOAT_BYTES
    seeing = replace(blind.with_cache(spare - size, limits.max_model_len), vision_bytes=size)
    useful = min(2 * vision.image.most_tokens, plan.config.context)
    # What fits in neither case is refused later, and the refusal can then give both limits.
    tokens = limits.max_model_len or useful
    tokens = tokens if blind.bytes_for(tokens) <= spare else useful
    asked = limits.cache_bytes or 0
    needed = asked if 0 < asked <= spare else blind.bytes_for(tokens)
    if needed <= spare - size:
        return seeing

    remedy = "Free some memory, or choose a model with fewer bits."
    is_useful = seeing.longest_context(useful) == useful
    in_int8 = _in_int8(blind, plan.config, budget)
    if limits.cache_bytes is None and in_int8.bytes_for(tokens) <= spare - size:
        remedy = "With --kv-cache-dtype int8 both fit."
    elif limits.cache_bytes is None and is_useful:
        remedy = f"With --max-model-len {seeing.longest_context(plan.config.context)} both fit."
    elif is_useful:
        remedy = f"With a cache of at most {seeing.cache_bytes} bytes both fit."
    reason = (
        f"The vision tower needs {format_bytes(size)} of memory and the cache "
        f"{format_bytes(needed)}, but {format_bytes(max(spare, 0))} is left."
    )
    return replace(blind, vision_problem=text_only(f"{reason} {remedy}"))


def _does_not_fit(
    plan: LoadPlan, budget: Budget, memory: MemoryPlan, fraction: float
) -> CheckpointError:
    needed = memory.weight_bytes + memory.activation_bytes + memory.bytes_for(1)
    excess = needed - budget.usable_memory(fraction)
    return CheckpointError(
        f"{plan.name} needs {format_bytes(needed)} of memory "
        f"({format_bytes(memory.weight_bytes)} for weights), but {format_bytes(memory.free_bytes)} "
        f"is free, of which {fraction:.0%} may be used. {_remedy(plan, budget, memory, excess)}"
    )


def _remedy(plan: LoadPlan, budget: Budget, memory: MemoryPlan, excess: int) -> str:
    """Names the least harmful option that saves `excess` bytes."""
    usual_step = MemoryLimits.step_tokens
    logit_rows = max(memory.logit_rows, memory.step_sequences)
    usual_activations = _activation_bytes(plan.config, usual_step, logit_rows)
    if memory.activation_bytes - usual_activations >= excess:
        return f"With --max-num-batched-tokens {usual_step}, not {memory.step_tokens}, it fits."
    for method in SUGGESTED_METHODS:
        size = weight_bytes(plan, budget, method)
        if memory.weight_bytes - size >= excess:
            return f"With --quantize {method} the weights take {format_bytes(size)}, which fits."
    return "Free some memory, or choose a smaller model or one with fewer bits."


def _with_asked_cache(most: MemoryPlan, limits: MemoryLimits) -> MemoryPlan:
    if (asked := limits.cache_bytes) is None:
        return most
    if not most.bytes_for(1) <= asked < most.cache_bytes + most.block_bytes:
        raise SettingError(
            f"A cache of {format_bytes(asked)} cannot work: one block of {BLOCK_TOKENS} "
            f"tokens takes {format_bytes(most.bytes_for(1))}, and the weights leave room for "
            f"{format_bytes(most.cache_bytes)}. Choose a size between those, or leave it unset."
        )
    return most.with_cache(asked, limits.max_model_len)


def _context(plan: LoadPlan, budget: Budget, limits: MemoryLimits, memory: MemoryPlan) -> int:
    asked, declared = limits.max_model_len, plan.config.context
    longest = memory.longest_context(declared)
    if asked is None:
        return longest
    if asked <= longest:
        return asked
    if asked > declared:
        reason, others = f"{plan.name} has a context of {declared:,} tokens", ""
    else:
        needed = memory.bytes_for(asked)
        available = "is free for it" if limits.cache_bytes is None else "was given to it"
        reason = (
            f"that needs {format_bytes(needed)} of cache, and "
            f"{format_bytes(memory.cache_bytes)} {available}"
        )
        others = _longer_contexts(plan, budget, limits, memory, asked)
    raise SettingError(
        f"--max-model-len is {asked:,}, but {reason}. "
        f"Use {longest} or less, or leave it unset.{others}"
    )


def _longer_contexts(
    plan: LoadPlan, budget: Budget, limits: MemoryLimits, memory: MemoryPlan, asked: int
) -> str:
    """Says what context an 8-bit cache, or the vision part's memory, would allow."""
    tower = memory.vision_bytes if limits.cache_bytes is None else 0

    def fitting(blocks: MemoryPlan, freed: int = 0) -> int:
        return blocks.with_cache(memory.cache_bytes + freed, asked).longest_context(asked)

    said, int8 = "", _in_int8(memory, plan.config, budget)
    is_smaller = int8.block_bytes < memory.block_bytes
    if is_smaller and fitting(int8) == asked:
        return f" With --kv-cache-dtype int8, {asked:,} tokens fit."
    if tower:
        said += f" Up to {fitting(memory, tower)} fit if only text is served."
    if is_smaller:
        said += f" With --kv-cache-dtype int8, {fitting(int8)} tokens fit"
        said += f", or {fitting(int8, tower)} if only text is served." if tower else "."
    return said
