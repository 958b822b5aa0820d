"""A layer's experts, and a matrix for each head, through Triton. Nothing here synchronizes."""

import torch
from torch import Tensor

from halfbyte.backends.cuda import routing_kernels
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.gemm import well_aligned
from halfbyte.backends.cuda.grouped import GroupedProduct
from halfbyte.backends.cuda.layout import PackedGroups
from halfbyte.backends.cuda.triton_layers import activate
from halfbyte.backends.protocol import Experts, Routing

_COLUMNS_ADDED_TOGETHER = 512


def mix_experts(
    x: Tensor, router_logits: Tensor, experts: Experts, large: Tensor | None, card: Card
) -> Tensor:
    """See `Backend.mix_experts`. A token's experts are added in order, the likeliest first."""
    choices, weights = route(router_logits, experts.routing)
    if experts.scales is not None:
        weights *= experts.scales.index_select(0, choices.flatten()).view_as(weights)
    product = GroupedProduct(choices, experts.gate_up.count, card)
    by_pair = product(x, experts.gate_up)
    if experts.outliers is not None and large is not None:
        by_pair += product(large, experts.outliers)
    by_pair = activate(by_pair, experts.activation, gated=True)
    by_pair = product(by_pair, experts.down)
    hidden = experts.down.outputs
    out = x.new_empty((len(x), hidden))
    routing_kernels.add_chosen[len(x), -(-hidden // _COLUMNS_ADDED_TOGETHER)](
        by_pair,
        weights,
        out,
        hidden,
        _COLUMNS_ADDED_TOGETHER,
        experts.routing.top,
        num_warps=2,
        enable_fp_fusion=True,
    )
    return out


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """[tokens, experts] -> each token's experts and their weights, both [tokens, top]."""
    tokens, count = logits.shape
    width = 1 << (count - 1).bit_length()
    weights = logits.new_empty((tokens, routing.top), dtype=torch.float32)
    choices = torch.empty_like(weights, dtype=torch.int32)
    routing_kernels.route[(tokens,)](
        well_aligned(logits),
        choices,
        weights,
        count,
        width,
        *routing,
        num_warps=1,
        enable_fp_fusion=False,
    )
    return choices, weights


def grouped_linear(x: Tensor, weights: PackedGroups, card: Card) -> Tensor:
    """[tokens, groups * inputs] -> [tokens, groups * outputs]: each token chooses every group."""
    every = torch.arange(weights.count, dtype=torch.int32, device=x.device)
    product = GroupedProduct(every.expand(len(x), -1).contiguous(), weights.count, card)
    return product(x.reshape(-1, weights.inputs), weights).view(len(x), -1)
