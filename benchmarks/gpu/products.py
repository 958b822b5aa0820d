"""Times a layer's four matrix products beside cuBLAS in 16 bits and PyTorch's int4 kernel."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.checkpoint import GROUP
from halfbyte.backends.cuda import gemm
from halfbyte.backends.cuda.backend import CudaBackend
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.check import first_line
from halfbyte.backends.cuda.gemm_tiles import LONG_BATCH
from halfbyte.backends.cuda.layout import PackedLinear
from halfbyte.backends.protocol import BackendOptions
from halfbyte.runtime.planner import plan_checkpoint

BATCHES, TINY_BATCHES = (1, 16, 60, 2048), (1, LONG_BATCH + 1)
NAMES = ("qkv", "q/k/v"), ("o", "output"), ("gate_up", "gate/up"), ("down", "down")
COLD_BYTES = 256 << 20
"""Copies of a matrix take turns until they fill this much, so that none is in the L2 cache."""

Product = Callable[[torch.Tensor], torch.Tensor]
Contender = tuple[list[Product], int]  # a product for each copy, and the bytes that one reads


def report(path: Path, bandwidth: float, *, tiny: bool) -> None:
    ops, plan = CudaBackend(0, BackendOptions()), plan_checkpoint(str(path))
    print("\nMatrix products. The two of ours marked * let a row's bits depend on the batch.")
    print(f"{'matrix':24}{'batch':>6}  {'kernel':24}{'µs':>10}{'/ ours':>8}", end="")
    print(f"{'of bandwidth':>14}{'TFLOP/s':>9}")
    for product, name in NAMES[:1] if tiny else NAMES:
        packed: list[PackedLinear] = []
        for layer in plan.layers:
            if sum(weights.nbytes for weights in packed) < COLD_BYTES:
                packed.append(ops.load_linear([m.load() for m in layer.products()[product]]))
        outputs, inputs = packed[0].outputs, packed[0].inputs
        others = _other_kernels(ops.card, outputs, inputs, len(packed))
        for batch in TINY_BATCHES if tiny else BATCHES:
            x = torch.randn(batch, inputs, dtype=ops.card.dtype, device=ops.card.device)
            ours = None
            for kernel, (products, read) in (_ours(ops.card, packed, batch) | others).items():
                seconds = _seconds(ops.card, products, x)
                ours = ours or seconds
                print(
                    f"{f'{name} {outputs} x {inputs}':24}{batch:6}  {kernel:24}"
                    f"{seconds * 1e6:10.1f}{seconds / ours:8.2f}{read / seconds / bandwidth:14.0%}"
                    f"{2 * batch * inputs * outputs / seconds / 1e12:9.1f}",
                    flush=True,
                )


def _ours(card: Card, packed: list[PackedLinear], batch: int) -> dict[str, Contender]:
    ways = {"ours": "same bits"}
    if batch > LONG_BATCH and card.tensor_cores:
        ways |= {"ours, one sum a row *": "fused", "dequantize + cuBLAS *": "cublas"}
    return {
        label: (
            [partial(gemm.linear, weights=weights, card=card, prefill=way) for weights in packed],
            packed[0].nbytes,
        )
        for label, way in ways.items()
    }


def _other_kernels(card: Card, outputs: int, inputs: int, copies: int) -> dict[str, Contender]:
    def random(*shape: int) -> torch.Tensor:
        return 0.02 * torch.randn(shape, dtype=card.dtype, device=card.device)

    def int4() -> Product:
        factors = random(inputs // GROUP, outputs, 2)
        if card.interpreted:
            codes = torch.randint(16, (outputs, inputs), dtype=torch.int32)
            packed = torch._convert_weight_to_int4pack_for_cpu(codes, 8)
            return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, GROUP, factors)
        pairs = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=card.device)
        packed = torch._convert_weight_to_int4pack(pairs, 8)
        return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, factors)

    linear, weights = torch.nn.functional.linear, outputs * inputs
    dense = [partial(linear, weight=random(outputs, inputs)) for _ in range(copies)]
    kernels = {f"cuBLAS {str(card.dtype).removeprefix('torch.')}": (dense, 2 * weights)}
    try:
        products = [int4() for _ in range(copies)]
        products[0](random(1, inputs))
    except RuntimeError as error:
        print(f"PyTorch's int4 kernel does not run here ({first_line(error)})")
        return kernels
    return kernels | {"PyTorch int4": (products, weights // 2 + 4 * weights // GROUP)}


def _seconds(card: Card, products: list[Product], x: torch.Tensor) -> float:
    """The median for one product. From a graph, as in decoding, so that Python's time is out."""

    def each() -> None:
        for product in products:
            product(x)

    start = time.perf_counter()
    each()
    if card.interpreted:
        return (time.perf_counter() - start) / len(products)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        each()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))
    return milliseconds / 1e3 / len(products)
