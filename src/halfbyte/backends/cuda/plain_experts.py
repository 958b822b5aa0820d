"""`experts.py`'s operations in plain PyTorch, a group at a time."""

import torch
from torch import Tensor

from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.layout import PackedGroups
from halfbyte.backends.cuda.plain_gemm import linear
from halfbyte.backends.cuda.plain_layers import gated
from halfbyte.backends.protocol import Experts, Routing


def mix_experts(
    x: Tensor, router_logits: Tensor, experts: Experts, large: Tensor | None, card: Card
) -> Tensor:
    """The host reads the choices, so no graph can hold this."""
    choices, weights = route(router_logits, experts.routing)
    if experts.scales is not None:
        weights *= experts.scales.index_select(0, choices.flatten()).view_as(weights)
    out = x.new_zeros((len(x), experts.down.outputs), dtype=torch.float32)
    for expert in sorted(set(choices.flatten().tolist())):
        tokens, ranks = (choices == expert).nonzero(as_tuple=True)
        gate_up = linear(x[tokens], experts.gate_up.linear(expert), card)
        if experts.outliers is not None and large is not None:
            gate_up += linear(large[tokens], experts.outliers.linear(expert), card)
        down = linear(gated(gate_up, experts.activation), experts.down.linear(expert), card)
        out[tokens] += weights[tokens, ranks, None] * down
    return out.to(x.dtype)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """[tokens, experts] -> each token's experts and their weights, both [tokens, top]."""
    choices = logits.argsort(dim=1, descending=True, stable=True)[:, : routing.top]
    weights = logits.softmax(1).gather(1, choices)
    if routing.renormalize:
        weights /= weights.sum(1, keepdim=True)
    return choices, weights * routing.scale


def grouped_linear(x: Tensor, weights: PackedGroups, card: Card) -> Tensor:
    """[tokens, groups * inputs] -> [tokens, groups * outputs]."""
    by_group = enumerate(x.chunk(weights.count, dim=1))
    return torch.cat([linear(own, weights.linear(group), card) for group, own in by_group], dim=1)
