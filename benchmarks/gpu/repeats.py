"""Repeats full-size operations, requiring equal bits and the plain version's result.

A race shows only at sizes that fill the card, and only now and then.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.products import NAMES
from halfbyte.backends.cuda.backend import CudaBackend
from halfbyte.backends.cuda.check import disagreement, first_line, unsteadiness
from halfbyte.backends.cuda.versions import Version, all_versions
from halfbyte.backends.protocol import (
    BLOCK_TOKENS,
    AttentionSpec,
    BackendOptions,
    Batch,
    Experts,
    Heads,
    Routing,
    StepLimits,
)
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.runtime.planner import plan_checkpoint
from tests.support.weights import KINDS

REPEATS, TINY_REPEATS = 100, 1
BATCHES, TINY_BATCHES = (1, 16, 32, 60, 128, 256, 2048), (1,)  # every tiling
CODEBOOK, CODEBOOK_BATCHES = "IQ3_S", (1, 2048)
EXPERTS_BATCHES = 1, 16, 60, 256, 1024, 2048
HEADS, TINY_HEADS = Heads(32, 8, 128), Heads(2, 1, 32)
# Sequences, the new tokens of each, and its length with them.
STEPS = (
    *((1, 1, 288), (1, 1, 16_000), (60, 1, 288), (8, 1, 4000)),
    *((2, 16, 16_000), (60, 32, 32), (1, 2048, 4096)),
)
TINY_STEPS = ((2, 1, 40),)

Case = tuple[str, str, tuple[Any, ...]]  # a label, an operation and its arguments


def report(path: Path, *, tiny: bool) -> bool:
    ops = CudaBackend(0, BackendOptions())
    attention = _attention(ops, TINY_HEADS if tiny else HEADS, tiny)
    return _report(ops, chain(_products(ops, path, tiny), attention), tiny)


def report_layers(path: Path, *, tiny: bool) -> bool:
    """Repeats a model's experts, and its attention where the heads are not Mistral's size."""
    ops, plan = CudaBackend(0, BackendOptions()), plan_checkpoint(str(path))
    layers = (layer for layer in plan.config.attention if not layer.recurrent)
    shapes = sorted({Heads(layer.heads, layer.kv_heads, layer.head_dim) for layer in layers})
    usual = HEADS.dim, TINY_HEADS.dim
    cases = [_attention(ops, heads, tiny) for heads in shapes if heads.dim not in usual]
    if plan.config.mixture:
        cases.append(_experts(ops, plan, tiny))
    return _report(ops, chain(*cases), tiny)


def _report(ops: CudaBackend, cases: Iterable[Case], tiny: bool) -> bool:
    """Prints each failure, and a count for each version of an operation. Says if all passed."""
    repeats = TINY_REPEATS if tiny else REPEATS
    versions = all_versions(ops.card, "triton")
    results: dict[str, list[bool]] = {}
    print(f"\nEach case, against the plain version and {repeats} repeats of itself:")
    for label, name, arguments in cases:
        *kernels, plain = versions[name]
        expected = _run(plain, arguments)
        for kernel in kernels:
            fault = _fault(kernel, arguments, expected, ops.card.dtype, repeats)
            results.setdefault(f"{name} by {kernel.kind}", []).append(fault is None)
            if fault:
                print(f"  FAILED: {label}, by {kernel.kind}, {fault}", flush=True)
    for version, passed in results.items():
        print(f"  {version}: {sum(passed)} of {len(passed)} cases passed")
    return all(map(all, results.values()))


def _fault(
    kernel: Version,
    arguments: tuple[Any, ...],
    expected: torch.Tensor,
    rounding: torch.dtype,
    repeats: int,
) -> str | None:
    again = partial(_run, kernel, arguments)
    try:
        first = again()
        faults = disagreement(first, expected, rounding), unsteadiness(first, again, repeats)
    except Exception as error:
        return f"raises {first_line(error)}"
    return " and ".join(filter(None, faults)) or None


def _run(version: Version, arguments: tuple[Any, ...]) -> torch.Tensor:
    x, *rest = arguments
    return version.run(x.clone(), *rest)


def _products(ops: CudaBackend, path: Path, tiny: bool) -> Iterator[Case]:
    plan = plan_checkpoint(str(path))
    products = plan.layers[0].products()
    matrices = {name: ops.load_linear([m.load() for m in products[key]]) for key, name in NAMES}
    matrices["head"] = ops.with_float32_outputs(ops.load_linear([plan.head.load()]))
    size, rng = plan.config.hidden_size, np.random.default_rng(0)
    matrices[CODEBOOK] = ops.load_linear([KINDS[CODEBOOK](rng, (size, size))])
    for name, weights in matrices.items():
        for batch in TINY_BATCHES if tiny else CODEBOOK_BATCHES if name == CODEBOOK else BATCHES:
            label = f"{name} {weights.outputs} x {weights.inputs}, batch {batch}"
            yield label, "linear", (_random(ops, batch, weights.inputs), weights)


def _experts(ops: CudaBackend, plan: LoadPlan, tiny: bool) -> Iterator[Case]:
    count, top = plan.config.mixture.experts, plan.config.mixture.top
    gate_up, down = (
        ops.load_grouped([[stack.expert(i).load() for stack in stacks] for i in range(count)])
        for stacks in plan.layers[0].grouped_products().values()
    )
    for batch in TINY_BATCHES if tiny else EXPERTS_BATCHES:
        # Some experts are far more popular than others, as in a real model.
        logits = (_random(ops, batch, count) + _random(ops, count)).float()
        arguments = (
            _random(ops, batch, gate_up.inputs),
            logits,
            Experts(gate_up, down, Routing(top)),
        )
        yield f"{top} of {count} experts, batch {batch}", "mix_experts", (*arguments, None)


def _attention(ops: CudaBackend, heads: Heads, tiny: bool) -> Iterator[Case]:
    for sequences, tokens, length in TINY_STEPS if tiny else STEPS:
        blocks = sequences * -(-length // BLOCK_TOKENS)
        cache = ops.allocate_cache(1, heads, blocks)
        cache.blocks.normal_()
        positions = np.tile(np.arange(length - tokens, length, dtype=np.int32), sequences)
        starts = np.arange(sequences + 1, dtype=np.int32) * tokens
        table = np.random.default_rng(0).permutation(blocks).astype(np.int32)
        batch = Batch(np.zeros_like(positions), positions, starts, (table.reshape(sequences, -1),))
        limits = StepLimits(len(positions), sequences)
        staging = ops.open_executor(lambda staged, _: staged, limits, length, reused=False)
        staged = staging.run(batch, starts[:0], None)
        qkv = _random(ops, len(positions), (heads.query + 2 * heads.kv) * heads.dim)
        arguments = qkv, cache, AttentionSpec(heads, None, 0, 0), staged.plans[0]
        label = f"attention, heads of {heads.dim}, {sequences} x {tokens} of {length} tokens"
        yield label, "paged_attention", arguments


def _random(ops: CudaBackend, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=ops.card.dtype, device=ops.card.device)
