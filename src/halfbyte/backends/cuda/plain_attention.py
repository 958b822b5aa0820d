"""Attention in plain PyTorch. No matrix of scores grows with the square of the context."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from halfbyte.backends.cuda.attention_plan import HEADER, AttentionPlan
from halfbyte.backends.cuda.cache import LARGEST_CODE, LEAST_SCALE, PagedCache, spread
from halfbyte.backends.protocol import BLOCK_TOKENS, AttentionSpec, Heads, Indices

_QUERIES = 512
_KEYS = 512
_SEQUENCES = 16
_FULL_QUERIES = 1024


def paged_attention(
    qkv: Tensor, cache: PagedCache, spec: AttentionSpec, plan: AttentionPlan
) -> Tensor:
    heads, batch = cache.heads, plan.host
    split, tokens = _by_head(qkv, heads), len(batch.positions)
    if spec.heads.kv:
        store = _store_latents if heads.latent else _store
        store(split[:tokens, heads.query :], plan.words[HEADER:][:tokens], cache, spec.layer)

    out = qkv.new_zeros((len(qkv), heads.query, heads.value_dim))
    newest = batch.positions.copy()  # the last position that each token sees
    for start, stop in batch.spans if spec.both_ways and batch.spans is not None else ():
        newest[start:stop] = newest[stop - 1]
    for sequences, rows in _groups(batch.starts):
        where = batch.positions[rows], newest[rows], batch.block_tables[0][sequences]
        index = torch.from_numpy(rows).to(qkv.device)
        queries = split[index, : heads.query]
        out[index] = _attend(queries, *where, cache, spec).to(out.dtype)
    return out.flatten(1)


def full_attention(qkv: Tensor, heads: Heads) -> Tensor:
    split = qkv.view(1, len(qkv), -1, heads.dim).transpose(1, 2)
    q, k, v = split.split_with_sizes([heads.query, heads.kv, heads.kv], dim=1)
    if heads.query != heads.kv:
        k, v = (x.repeat_interleave(heads.query // heads.kv, dim=1) for x in (k, v))
    # In pieces, since PyTorch builds the scores whole where none of its fused kernels applies.
    pieces = [
        scaled_dot_product_attention(some, k, v) for some in torch.split(q, _FULL_QUERIES, dim=2)
    ]
    out = torch.cat([piece[0].transpose(0, 1) for piece in pieces]).flatten(1)
    # A score of minus infinity would pass for a masked one.
    return out.masked_fill_(~qkv.isfinite().all(), torch.nan)


def _by_head(qkv: Tensor, heads: Heads) -> Tensor:
    """[tokens, width] -> [tokens, heads, dim]."""
    if not heads.latent:
        return qkv.view(len(qkv), -1, heads.dim)
    count = heads.query + 1
    parts = qkv.tensor_split([count * heads.latent], dim=1)
    return torch.cat([part.view(len(qkv), count, -1) for part in parts], dim=2)


def _spread(x: Tensor, heads: Heads) -> Tensor:
    parts = x.float().tensor_split([heads.latent] if heads.latent else [], dim=-1)
    return torch.cat([spread(part) for part in parts], dim=-1)


def _quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Float32 [..., dim] -> its codes, and their scales: [...]."""
    scale = (x.abs().amax(-1) * (1 / LARGEST_CODE)).clamp(min=LEAST_SCALE).to(dtype).float()
    return (x / scale[..., None] + 0.5).floor().clamp(-LARGEST_CODE, LARGEST_CODE), scale


def _store_latents(keys: Tensor, slots: Tensor, cache: PagedCache, layer: int) -> None:
    (blocks, scales), latent = cache.layer(layer), cache.heads.latent
    key = keys[:, 0] if scales is None else _spread(keys[:, 0], cache.heads)
    spoiled = ~key.isfinite().all(1)
    key = key.masked_fill(spoiled[:, None], 0)
    block, offset = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS
    if scales is None:
        key[:, latent:].masked_fill_(spoiled[:, None], torch.nan)
    else:
        for index, part in enumerate(key.tensor_split([latent], dim=1)):
            part[:], scale = _quantize(part, keys.dtype)
            scales[block, 0, index, offset] = scale.masked_fill(spoiled & (index == 1), torch.nan)
    blocks[block, 0, 0, offset] = key.to(blocks.dtype)


def _store(keys_values: Tensor, slots: Tensor, cache: PagedCache, layer: int) -> None:
    blocks, scales = cache.layer(layer)
    pairs = torch.unflatten(keys_values, 1, (2, -1)).transpose(1, 2)  # [tokens, kv, 2, dim]
    if scales is not None:
        pairs = torch.stack([spread(pairs[:, :, 0].float()), pairs[:, :, 1].float()], dim=2)
    spoiled = ~pairs.isfinite().flatten(2).all(2)
    pairs = pairs.masked_fill(spoiled[..., None, None], 0)
    block, offset = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS
    if scales is None:
        pairs[:, :, 0].masked_fill_(spoiled[..., None], torch.nan)
    else:
        pairs, scale = _quantize(pairs, keys_values.dtype)
        scale[:, :, 0].masked_fill_(spoiled, torch.nan)
        scales[block, :, :, offset] = scale
    blocks[block, :, :, offset] = pairs.to(blocks.dtype)


def _groups(starts: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Sequences that are done together, and their rows: [sequences], [sequences, tokens]."""
    counts = np.diff(starts)
    lone = np.flatnonzero(counts == 1)
    groups = [
        (some, starts[some, None].astype(np.int64))
        for some in (lone[at : at + _SEQUENCES] for at in range(0, len(lone), _SEQUENCES))
    ]
    for sequence in np.flatnonzero(counts > 1):
        rows = np.arange(starts[sequence], starts[sequence + 1], dtype=np.int64)
        groups += [
            (np.array([sequence]), rows[None, at : at + _QUERIES])
            for at in range(0, len(rows), _QUERIES)
        ]
    return groups


def _attend(
    queries: Tensor,
    positions: Indices,
    newest: Indices,
    tables: Indices,
    cache: PagedCache,
    spec: AttentionSpec,
) -> Tensor:
    """[sequences, tokens, query heads, dim] -> float32 [sequences, tokens, query heads, values]."""
    heads, device = cache.heads, queries.device
    blocks, scales = cache.layer(spec.layer)
    end = int(newest.max()) + 1
    window = min(spec.window or end, end)
    position, last, table = (torch.from_numpy(x).to(device) for x in (positions, newest, tables))

    q = queries if scales is None else _spread(queries, heads)
    if spec.query_scaling:
        beta, length = spec.query_scaling
        q = q * (1 + beta * (position[..., None, None] // length + 1).float().log())
    q = torch.unflatten(q.to(queries.dtype).float(), 2, (heads.kv, -1)) * (
        spec.scale or heads.dim**-0.5
    )
    peak = q.new_full((*q.shape[:-1], 1), torch.finfo(torch.float32).min)
    weight, total = torch.zeros_like(peak), torch.zeros_like(q[..., : heads.value_dim])
    first = max(int(positions.min()) - window + 1, 0) // _KEYS * _KEYS
    for start in range(first, end, _KEYS):
        keys = torch.arange(start, min(start + _KEYS, end), device=device)
        age = position[..., None] - keys
        seen = (keys <= last[..., None]) & (age < window)  # [sequences, tokens, keys]
        unread = ~seen.any(1)
        block, offset = table[:, keys // BLOCK_TOKENS].masked_fill(unread, 0), keys % BLOCK_TOKENS
        pairs = blocks[block, :, :, offset].float()  # [sequences, keys, kv, 2, dim]
        if scales is not None:
            parts = (
                pairs[:, :, :, 0].tensor_split([heads.latent], dim=3)
                if heads.latent
                else pairs.unbind(3)
            )
            for part, scale in zip(parts, scales[block, :, :, offset].unbind(3), strict=True):
                part.mul_(scale[..., None])
        pairs.masked_fill_(unread[..., None, None, None], 0)
        k, v = pairs[:, :, :, 0], pairs[:, :, :, -1, : heads.value_dim]

        scores = torch.einsum("sthgd,skhd->sthgk", q, k)
        scores.masked_fill_(~seen[:, :, None, None], -torch.inf)
        higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
        fade, shares = (peak - higher).exp(), scores.sub_(higher).exp_()
        weight = weight * fade + shares.sum(-1, keepdim=True)
        total = total * fade + torch.einsum("sthgk,skhd->sthgd", shares, v)
        peak = higher
    if spec.sinks is not None:
        weight += (spec.sinks.view(heads.kv, -1, 1) - peak).exp()
    mean = (total / weight).flatten(2, 3)
    return spread(mean) if heads.latent and scales is not None else mean
