"""A gated delta net layer in plain PyTorch, a token at a time; see `DeltaRule`."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from halfbyte.backends.protocol import DeltaRule


def recur(
    qkv: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, slots: Tensor, positions: Tensor
) -> Tensor:
    """Does all but the gated norm: -> float32 [tokens, heads, value_dim]."""
    heads, key_heads, key_dim, value_dim, taps = rule[:5]
    keys, matrices = key_heads * key_dim, heads * key_dim * value_dim
    parts = zip(rule.convolution.tensor_split([2 * keys * taps]), (key_dim, value_dim), strict=True)
    weights = torch.cat([w.view(-1, taps, dim).transpose(0, 1).flatten(1) for w, dim in parts], 1)
    b, a = ba[:, :, None, None].chunk(2, dim=1)
    rates, biases = rule.log_decay[:, None, None], rule.time_bias[:, None, None]
    betas, decays = b.sigmoid(), (rates * softplus(a + biases)).exp()

    def of_length(x: Tensor, length: float) -> Tensor:
        x = x.view(len(x), key_heads, 1, key_dim).repeat_interleave(heads // key_heads, dim=1)
        return x * (length * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt())

    out = qkv.new_empty((len(qkv), heads, 1, value_dim), dtype=torch.float32)
    sources, targets = slots.T.tolist()
    firsts = [row for row, at in enumerate(positions.tolist()) if sources[row] >= 0 or at == 0]
    for first, end in pairwise([*firsts, len(qkv)]):
        before = states[sources[first]] if sources[first] >= 0 else torch.zeros_like(states[0])
        state = before[:matrices].view(heads, key_dim, value_dim)
        inputs = torch.cat([before[matrices:].view(taps - 1, qkv.shape[1]), qkv[first:end].float()])
        mixed = silu((inputs.unfold(0, taps, 1) * weights.T).sum(-1))
        q, k, v = mixed.tensor_split([keys, 2 * keys], dim=1)
        q, k = of_length(q, key_dim**-0.5), of_length(k, 1)
        for t, row in enumerate(range(first, end)):
            state = state * decays[row]
            change = (v[t].view(heads, 1, value_dim) - k[t] @ state) * betas[row]
            state.addcmul_(k[t].mT, change)
            out[row] = q[t] @ state
            if targets[row] >= 0:
                states[targets[row]] = torch.cat([state.ravel(), inputs[t + 1 : t + taps].ravel()])
    return out.squeeze(2)
