"""The versions that each operation has on a card, best first. The last is plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

from halfbyte.backends.cuda import plain_experts, plain_gemm, updates
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.plain_layers import PlainLayers
from halfbyte.backends.cuda.switches import PLAIN, TRITON, KernelChoice

NO_TENSOR_CORES = "a kernel without tensor cores"

Operation = Callable[..., Any]


@dataclass(frozen=True)
class Version:
    kind: str
    run: Operation


Versions = dict[str, list[Version]]


def plain_versions(card: Card) -> Versions:
    products = _on(card, plain_gemm.linear, plain_experts, updates)
    operations = _operations(PlainLayers(card), **products, embed=plain_gemm.embed)
    return {name: [Version(PLAIN, run)] for name, run in operations.items()}


def all_versions(card: Card, choice: KernelChoice) -> Versions:
    """Imports Triton. The card must have come from `toolchain.set_up`."""
    from halfbyte.backends.cuda import experts, gemm, update_kernels
    from halfbyte.backends.cuda.triton_layers import TritonLayers

    versions = plain_versions(card)

    def prefer(kind: str, **operations: Operation) -> None:
        for name, run in operations.items():
            versions[name].insert(0, Version(kind, run))

    if card.turing:
        spare = replace(card, tensor_cores=False)
        attention = TritonLayers(spare).paged_attention
        products = _on(spare, gemm.linear, experts, update_kernels)
        prefer(NO_TENSOR_CORES, **products, paged_attention=attention)
    prefill: gemm.Prefill = "cublas" if choice == "cublas" else "same bits"
    products = _on(card, partial(gemm.linear, prefill=prefill), experts, update_kernels)
    prefer(TRITON, **_operations(TritonLayers(card), **products, embed=gemm.embed))
    return versions


def _on(
    card: Card, linear: Operation, experts: ModuleType, adapters: ModuleType
) -> dict[str, Operation]:
    """Returns by name the matrix products on this card."""
    return {
        "linear": partial(linear, card=card),
        "grouped_linear": partial(experts.grouped_linear, card=card),
        "mix_experts": partial(experts.mix_experts, card=card),
        "add_updates": partial(adapters.add_updates, card=card),
    }


def _operations(layers: PlainLayers, **products: Operation) -> dict[str, Operation]:
    """Returns by name the products, and the public methods that the layers' own class defines."""
    names = (name for name in vars(type(layers)) if not name.startswith("_"))
    return products | {name: getattr(layers, name) for name in names}
