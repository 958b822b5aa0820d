"""Runs a model once over all the calibration tokens, and quantizes each matrix as they reach it.

So every matrix is fitted to the inputs that the quantized ones before it give, only one is in
memory at a time, and the family's own forward pass serves.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from halfbyte import machine
from halfbyte.backends.cpu.backend import CpuBackend
from halfbyte.backends.protocol import (
    BLOCK_TOKENS,
    AttentionSpec,
    BackendOptions,
    Batch,
    Experts,
    Floats,
    KVCache,
)
from halfbyte.checkpoint.config import ModelConfig
from halfbyte.checkpoint.plan import LoadPlan, TensorPlan
from halfbyte.errors import SettingError
from halfbyte.models.family import Family, Loaded
from halfbyte.models.layers import GroupedProjection, Projection, UpdateTable
from halfbyte.models.step import Step, cache_groups
from halfbyte.runtime.memory import format_bytes
from halfbyte.runtime.weights import WeightLoader


class Pending(NamedTuple):
    """Stands in for a product's weights until its inputs are known."""

    multiply: Callable[[Floats, int | None], Floats]  # quantizes it, or that expert's, and uses it


class _Backend(CpuBackend):
    def __init__(self, threads: int | None, config: ModelConfig, blocks: int) -> None:
        super().__init__(BackendOptions("exact", threads))
        shares_keys = any(layer.keys_from is not None for layer in config.attention)
        self._used_once = [] if shares_keys else list(range(blocks))

    def linear(self, x: Floats, weights: Any) -> Floats:
        if isinstance(weights, Pending):
            return weights.multiply(x, None)
        return super().linear(x, weights)

    def mix_experts(
        self, x: Floats, router_logits: Floats, experts: Experts, large: Floats | None = None
    ) -> Floats:
        routing, out = experts.routing, np.zeros_like(x)
        chosen = np.argsort(-router_logits, axis=1, kind="stable")[:, : routing.top]
        odds = np.exp(router_logits - router_logits.max(axis=1, keepdims=True))
        weights = np.take_along_axis(odds, chosen, axis=1)
        weights *= routing.scale / (weights if routing.renormalize else odds).sum(1, keepdims=True)
        for expert in range(router_logits.shape[1]):
            tokens, places = np.nonzero(chosen == expert)
            inner = self.gated(experts.gate_up.multiply(x[tokens], expert), experts.activation)
            out[tokens] += weights[tokens, places, None] * experts.down.multiply(inner, expert)
        return out

    def paged_attention(
        self, qkv: Floats, spec: AttentionSpec, rotation: Any, cache: KVCache, batch: Batch
    ) -> Floats:
        out = super().paged_attention(qkv, spec, rotation, cache, batch)
        cache.release(self._used_once)
        return out


def check_memory(plan: LoadPlan, tokens: int) -> None:
    """Refuses more tokens than there is room for in the widest product."""
    products = [fused for layer in plan.layers for fused in layer.products().values()]
    outputs = max(sum(matrix.shape[0] for matrix in fused) for fused in products)
    inputs = max(fused[0].shape[1] for fused in products)
    fixed = 28 * inputs**2 + 4 * (plan.embedding.nbytes + outputs * plan.config.hidden_size)
    each = 4 * (2 * outputs + inputs + 4 * plan.config.hidden_size)
    if fixed + each * tokens > (free := machine.free_memory()):
        fewer = (free - fixed) // each
        remedy = f"give --calibration-tokens {fewer}" if fewer > 0 else "leave --calibration out"
        raise SettingError(
            f"Calibrating on {tokens:,} tokens takes {format_bytes(fixed + each * tokens)}, and "
            f"{format_bytes(free)} is free; {remedy}."
        )


def calibrate(
    plan: LoadPlan,
    pending: Sequence[Mapping[str, Pending]],
    sequences: Sequence[Sequence[int]],
    threads: int | None,
) -> None:
    """Has each of `pending`, which holds each layer's products by name, multiply its inputs."""
    config, batch = plan.config, _batch(sequences)
    assert isinstance(config, Family)
    blocks = int(batch.block_tables[0].max()) + 1
    ops = _Backend(threads, config, blocks)
    loader = WeightLoader(ops, lambda _: None)
    layers = [_load(loader, *each) for each in zip(plan.layers, pending, strict=True)]
    model = config.build({**loader.load_ends(plan), **loader.load(plan.outer)}, layers)
    groups = cache_groups(config).items()
    caches = [ops.allocate_cache(count, group.heads, blocks) for group, count in groups]
    states = ops.allocate_states(config.state_values, 1) if config.state_values else None
    step = Step(batch, np.arange(len(batch.positions), dtype=np.int32), caches, states)
    model(ops, step, model.embedding(ops, step))


def _load(loader: WeightLoader, tensors: TensorPlan, pending: Mapping[str, Pending]) -> Loaded:
    specs = [spec for spec in tensors.specs if (spec.fuse or spec.role) not in pending]
    rest = replace(tensors, specs=specs, by_role={s.role: tensors.by_role[s.role] for s in specs})
    grouped, no_updates = tensors.grouped_products(), UpdateTable(loader.ops, None)
    return {**loader.load(rest)} | {
        name: GroupedProjection(weights) if name in grouped else Projection(weights, no_updates)
        for name, weights in pending.items()
    }


def _batch(sequences: Sequence[Sequence[int]]) -> Batch:
    lengths = np.array([len(ids) for ids in sequences])
    blocks = -(-lengths // BLOCK_TOKENS)
    table = np.full((len(sequences), blocks.max()), -1, np.int32)
    table[np.arange(blocks.max()) < blocks[:, None]] = np.arange(blocks.sum())
    return Batch(
        np.hstack(sequences, dtype=np.int32),
        np.hstack([np.arange(length, dtype=np.int32) for length in lengths]),
        np.cumsum([0, *lengths], dtype=np.int32),
        (table,),
        state_slots=np.full((lengths.sum(), 2), -1, np.int32),  # none is read, and none kept
    )
