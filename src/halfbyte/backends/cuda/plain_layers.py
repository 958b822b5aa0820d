"""All of a layer but its matrix products, and sampling, in plain PyTorch; see `Backend`.

Arithmetic is float32, rounded once to the activations' type. The residual stream stays float32.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from halfbyte.backends.cuda import plain_attention, plain_delta, plain_sampling
from halfbyte.backends.cuda.attention_plan import AttentionPlan
from halfbyte.backends.cuda.cache import PagedCache
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.draws import DeviceSampled, Sampler
from halfbyte.backends.cuda.states import LayerStates
from halfbyte.backends.protocol import Activation, AttentionSpec, DeltaRule, Heads
from halfbyte.backends.sampling import Draw


class PlainLayers:
    def __init__(self, card: Card) -> None:
        self.card = card
        self._sampler = Sampler(plain_sampling.draw_rows, card)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        stream = x.float() if residual is None else x.float() + residual
        return _rms_norm(stream, weight, eps).to(self.card.dtype), stream

    def add_layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        stream = x.float() if residual is None else x.float() + residual
        normed = torch.nn.functional.layer_norm(stream, weight.shape, weight, bias, eps)
        return normed.to(self.card.dtype), stream

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _rms_norm(x.float().view(-1, len(weight)), weight, eps).view(x.shape)

    def softcap(self, x: Tensor, limit: float) -> Tensor:
        return (x / limit).tanh_().mul_(limit).masked_fill_(x.isinf(), torch.nan)

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return gated(gate_up, activation)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x.mul_(gate[:, : x.shape[1]].float().sigmoid())

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _activate(x.float(), activation).to(x.dtype)

    def norm_heads(
        self,
        qkv: Tensor,
        heads: Heads,
        query_weight: Tensor,
        key_weight: Tensor,
        eps: float,
        values: bool = False,
    ) -> Tensor:
        split = qkv.view(len(qkv), -1, heads.dim)
        q, k, v = split.split_with_sizes([heads.query, heads.kv, heads.kv], dim=1)
        q.copy_(_rms_norm(q.float(), query_weight, eps))
        k.copy_(_rms_norm(k.float(), key_weight, eps))
        if values:
            v.copy_(_rms_norm(v.float(), 1.0, eps))
        return qkv

    def rotation(self, frequencies: Tensor, magnitudes: Tensor, positions: Tensor) -> Tensor:
        """float32 [tokens, 2, frequencies]: cosines, then sines."""
        angles = (positions.view(len(positions), -1, 1) * frequencies).sum(1)
        return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(magnitudes)

    def rope(self, qkv: Tensor, heads: Heads, rotation: Tensor) -> Tensor:
        count = heads.query + heads.kv
        turned = qkv[:, count * heads.latent : count * heads.dim].view(len(qkv), count, -1)
        x, y = turned.float().chunk(2, dim=2)
        cos, sin = rotation.chunk(2, dim=1)
        turned.copy_(torch.cat([x * cos - y * sin, y * cos + x * sin], dim=2))
        return qkv

    def paged_attention(
        self,
        qkv: Tensor,
        cache: PagedCache,
        spec: AttentionSpec,
        plan: AttentionPlan,
        rotation: Tensor | None = None,
    ) -> Tensor:
        """Given a `rotation`, does `rope` first. Padding stores nothing, and gets zeros."""
        if rotation is not None:
            qkv = self.rope(qkv, spec.heads, rotation)
        return plain_attention.paged_attention(qkv, cache, spec, plan)

    def delta_net(
        self,
        qkvz: Tensor,
        ba: Tensor,
        rule: DeltaRule,
        states: LayerStates,
        slots: Tensor,
        positions: Tensor,
    ) -> Tensor:
        """A row of padding is a run of its own, which keeps no state."""
        qkv, z = qkvz.tensor_split([-rule.heads * rule.value_dim], dim=1)
        read = plain_delta.recur(qkv, ba, rule, states.slots, slots, positions)
        normed = _rms_norm(read, rule.norm, rule.eps).flatten(1)
        return (normed * torch.nn.functional.silu(z.float())).to(qkvz.dtype)

    def full_attention(self, qkv: Tensor, heads: Heads) -> Tensor:
        return plain_attention.full_attention(qkv, heads)

    def sample(self, parts: Iterable[tuple[Tensor, Sequence[Draw]]]) -> DeviceSampled:
        return self._sampler(parts)


def gated(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    if (limit := activation.limit) < torch.inf or activation.shift:
        up = up.clamp(-limit, limit) + activation.shift
    return (_activate(gate, activation) * up).to(gate_up.dtype)


def _activate(x: Tensor, activation: Activation) -> Tensor:
    slope, cubic, _, limit, erf = activation
    x = x.clamp(max=limit) if limit < torch.inf else x
    if erf:
        return x * 0.5 * (1 + torch.erf(x * 0.5**0.5))
    return x / (1 + (x * -(slope + cubic * x * x if cubic else slope)).exp())


def _rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    mean_square = x.square().mean(-1, keepdim=True)
    # If that overflowed, scaling by 0 would hide it.
    return x * (mean_square + eps).rsqrt().masked_fill_(mean_square.isinf(), torch.nan) * weight
