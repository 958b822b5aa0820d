"""`PlainLayers` by Triton kernels.

What is compiled depends on the card and the model alone, never on a batch or a request. Tables of
cosines, and a tower's attention and LayerNorm, stay with PyTorch, whose own kernels suit them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from halfbyte.backends.cuda import (
    attention_kernel,
    cache_kernel,
    delta_kernels,
    rowwise_kernels,
    sampling_kernel,
    turing,
)
from halfbyte.backends.cuda.attention_plan import JOB_TOKENS, AttentionPlan
from halfbyte.backends.cuda.cache import PagedCache
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.draws import DeviceSampled, Sampler
from halfbyte.backends.cuda.plain_layers import PlainLayers
from halfbyte.backends.cuda.states import LayerStates
from halfbyte.backends.protocol import Activation, AttentionSpec, DeltaRule, Heads
from halfbyte.backends.sampling import Draw

_NO_WINDOW = 2**30
_LARGEST_HEAD = 512
_PROGRAMS_PER_PROCESSOR = 4
_HEADS_AT_ONCE = 8
_STRIP, _RUNS_AT_ONCE = 8, 64  # a warp's columns of a recurrent state, and the grid's depth
_FUSED = {"enable_fp_fusion": True}  # Triton's default differs between its versions
_UNFUSED = {"enable_fp_fusion": False}
"""Queries and keys get the plain version's very bits. Some models' are in the hundreds, where one
rounded the other way could move attention far enough to fail the check at start-up."""


@dataclass(frozen=True)
class HeadTiling:
    rows: int
    keys: int
    stages: int
    warps: int = 4


@cache
def attention_tiling(card: Card, heads: Heads, int8: bool) -> HeadTiling | None:
    """Returns the largest tiling whose two sums fit in registers, or None if none does."""
    if heads.latent:
        return _latent_tiling(card, heads, int8)
    head_bytes, group = _padded(heads.dim) * card.dtype.itemsize, _padded(heads.query // heads.kv)
    if heads.dim > _LARGEST_HEAD or group > JOB_TOKENS:
        return None
    if head_bytes > 512:
        return _wide_tiling(card, head_bytes)
    if not card.tensor_cores and card.dtype != torch.float32 and head_bytes > 256:
        return HeadTiling(max(group, 8), 16, 2)
    if not card.tensor_cores:
        rows, keys = 32 if head_bytes <= 128 else 16, 32 if head_bytes <= 256 else 16
        return HeadTiling(max(group, rows), keys, 2)
    if head_bytes <= 128:
        return HeadTiling(64, 32 if int8 else 64, 3)
    if head_bytes > 256:
        return HeadTiling(max(group, 16), 32, 3)
    if card.wgmma:  # its larger products take 64 rows, straight from shared memory
        return HeadTiling(64, 32, 4)  # 64 keys would spill a few registers
    # Two programs should share a processor, so that one computes while the other waits.
    roomy = card.shared_bytes >= 160 << 10 and not int8
    return HeadTiling(max(group, 32), 64 if roomy else 32, 3)


def _wide_tiling(card: Card, head_bytes: int) -> HeadTiling | None:
    """Eight warps share the columns of the smallest tiles, if those fit in shared memory."""
    rows, keys = 16 if card.tensor_cores else 8, 16
    buffers = (card.shared_bytes // head_bytes - rows) // (2 * keys)  # each for keys and values
    if buffers < 1:
        return None
    return HeadTiling(rows, keys, min(buffers, 2) + 1 if card.tensor_cores else 1, warps=8)


def _latent_tiling(card: Card, heads: Heads, int8: bool) -> HeadTiling | None:
    """A token's heads may take several tiles, whose programs find the latents in the L2 cache."""
    width, rotary_width = _padded(heads.latent), _padded(heads.rotary_dim)
    if heads.latent % 2 or rotary_width > 64 or width * card.dtype.itemsize > 1024:
        return None
    if card.tensor_cores and width <= 256:
        return HeadTiling(16, 32, 3) if int8 else HeadTiling(32, 32, 3, warps=8)
    return HeadTiling(16, 16, 2, warps=8)


class TritonLayers(PlainLayers):
    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self._sampler = Sampler(sampling_kernel.Launcher(card), card)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        rows, hidden = x.shape
        out = torch.empty_like(x, dtype=self.card.dtype)
        stream = torch.empty_like(x, dtype=torch.float32)
        width = _padded(hidden)
        rowwise_kernels.add_rms_norm[(rows,)](
            x, residual, weight, out, stream, eps, hidden, width, num_warps=_warps(width), **_FUSED
        )
        return out, stream

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, run = torch.empty_like(x, dtype=torch.float32), len(weight)
        width = _padded(run)
        rowwise_kernels.add_rms_norm[(x.numel() // run,)](
            x, None, weight, out, None, eps, run, width, num_warps=_warps(width), **_FUSED
        )
        return out

    def softcap(self, x: Tensor, limit: float) -> Tensor:
        rows, count = x.shape
        rowwise_kernels.softcap[rows, -(-count // 1024)](x, count, 1024, limit, **_FUSED)
        return x

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return activate(gate_up, activation, gated=True)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        rows, hidden = x.shape
        width = _padded(hidden)
        rowwise_kernels.sigmoid_gate[(rows,)](
            x, gate, hidden, gate.shape[1], width, num_warps=_warps(width), **_FUSED
        )
        return x

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(x, activation, gated=False)

    def norm_heads(
        self,
        qkv: Tensor,
        heads: Heads,
        query_weight: Tensor,
        key_weight: Tensor,
        eps: float,
        values: bool = False,
    ) -> Tensor:
        count = heads.query + heads.kv * (1 + values)
        grid, width = (len(qkv), _head_programs(count)), _padded(heads.dim)
        rowwise_kernels.norm_heads[grid](
            qkv, query_weight, key_weight, eps, *heads[:3], count, _HEADS_AT_ONCE, width, **_FUSED
        )
        return qkv

    def rope(self, qkv: Tensor, heads: Heads, rotation: Tensor) -> Tensor:
        grid, half = (len(qkv), _head_programs(heads.query + heads.kv)), _padded(heads.dim // 2)
        rowwise_kernels.rope[grid](
            qkv, rotation, *heads[:3], _HEADS_AT_ONCE, half, num_warps=2, **_UNFUSED
        )
        return qkv

    def paged_attention(
        self,
        qkv: Tensor,
        cache: PagedCache,
        spec: AttentionSpec,
        plan: AttentionPlan,
        rotation: Tensor | None = None,
    ) -> Tensor:
        heads, tokens = cache.heads, len(qkv)
        blocks, scales = cache.layer(spec.layer)
        tiling = attention_tiling(self.card, heads, scales is not None)
        if tiling is None:
            return super().paged_attention(qkv, cache, spec, plan, rotation)

        out = qkv.new_empty((tokens, heads.query * heads.value_dim))
        own, positions = spec.heads, plan.positions if spec.query_scaling else None
        scaling = spec.query_scaling or (0, 1)
        arguments = qkv, rotation, plan.words, blocks, scales, out, positions, *scaling
        half, rotary_half = _padded(heads.value_dim // 2), _padded(heads.rotary_dim // 2)
        grid = tokens, _head_programs(own.query) + _head_programs(own.kv)
        if heads.latent:
            sizes = own.query, own.latent, own.rotary_dim, _HEADS_AT_ONCE, half, rotary_half
            cache_kernel.store_latent[grid](*arguments, *sizes, **_UNFUSED)
        else:
            cache_kernel.store[grid](
                *arguments, *own[:3], _HEADS_AT_ONCE, half, num_warps=2, **_UNFUSED
            )

        # A program for each tile of a prompt, and never too few for a lone token's spans.
        group = heads.query // heads.kv
        tiles = plan.sequences + (tokens - min(plan.sequences, tokens)) * group // tiling.rows
        programs = max(tiles, _PROGRAMS_PER_PROCESSOR * self.card.processors // heads.kv, 1)
        attention_kernel.attend[(heads.kv, min(programs, 2**16 - 1))](
            qkv,
            plan.words,
            blocks,
            scales,
            cache.partial_sums,
            cache.partial_weights,
            cache.arrivals,
            spec.sinks,
            out,
            tokens,
            min(spec.window or _NO_WINDOW, _NO_WINDOW),
            *heads,
            ROW_WIDTH=qkv.shape[1],
            SCALE=spec.scale or heads.dim**-0.5,
            WIDTH=max(_padded(heads.value_dim), 16),
            ROTARY_WIDTH=max(_padded(heads.rotary_dim), 16),
            LONE_ROWS=_padded(group),
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            BOTH_WAYS=spec.both_ways,
            num_stages=tiling.stages,
            num_warps=tiling.warps,
            maxnreg=255,  # or ptxas spills a little, to fit one more program on a processor
            **_FUSED,
            **turing.OPTIONS if self.card.turing else {},
        )
        if heads.latent and scales is not None:
            cache_kernel.spread_heads[(tokens, _head_programs(heads.query))](
                out, heads.query, heads.latent, _HEADS_AT_ONCE, half, **_UNFUSED
            )
        return out

    def delta_net(
        self,
        qkvz: Tensor,
        ba: Tensor,
        rule: DeltaRule,
        states: LayerStates,
        slots: Tensor,
        positions: Tensor,
    ) -> Tensor:
        heads, key_heads, key_dim, value_dim, _ = shape = rule[:5]
        tokens, values = len(qkvz), heads * value_dim
        channels, where = qkvz.shape[1] - values, (states.slots, slots, positions)
        qkv, read = ba.new_empty((tokens, channels)), ba.new_empty((tokens, values))
        gates, out = torch.empty_like(ba), qkvz.new_empty((tokens, values))
        options = {"num_warps": 1, **_FUSED}

        vectors = rule.convolution, rule.log_decay, rule.time_bias
        delta_kernels.convolve[(tokens, 2 * key_heads + heads)](
            qkvz,
            ba,
            *vectors,
            *where,
            qkv,
            gates,
            *shape,
            _padded(max(key_dim, value_dim)),
            **options,
        )
        strip = _padded(value_dim) if self.card.interpreted else _STRIP
        delta_kernels.recur[(-(-value_dim // strip), heads, min(tokens, _RUNS_AT_ONCE))](
            qkv,
            gates,
            *where,
            read,
            tokens,
            *shape,
            _padded(key_dim),
            strip,
            _RUNS_AT_ONCE,
            **options,
        )
        delta_kernels.gated_norm[(tokens, heads)](
            read,
            qkvz,
            rule.norm,
            out,
            rule.eps,
            heads,
            value_dim,
            channels,
            _padded(value_dim),
            **options,
        )
        return out

    def sample(self, parts: Iterable[tuple[Tensor, Sequence[Draw]]]) -> DeviceSampled:
        return self._sampler(parts)


def activate(x: Tensor, activation: Activation, *, gated: bool) -> Tensor:
    inner = x.shape[1] // 2 if gated else x.shape[1]
    out, width = x.new_empty((len(x), inner)), min(_padded(inner), 1024)
    rowwise_kernels.activate[(len(x), -(-inner // width))](
        x, out, inner, gated, width, *activation, **_FUSED
    )
    return out


def _padded(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _warps(width: int) -> int:
    """Returns enough warps to give each thread eight elements, up to a limit."""
    return min(max(width // 256, 1), 16)


def _head_programs(count: int) -> int:
    return -(-count // _HEADS_AT_ONCE)
