"""Attention by the textbook formula, in float64."""

import numpy as np


def row_width(heads):
    return (heads.query + (1 if heads.latent else 2) * heads.kv) * heads.dim


def reference(qkv, heads, window, start=0, images=(), scale=None, sinks=None, query_scaling=None):
    """Returns the results of the rows from `start` on. Each of `images` is (start, stop)."""
    qkv, stop = np.asarray(qkv, np.float64), len(qkv)
    if heads.latent:
        parts = np.split(qkv, [(heads.query + 1) * heads.latent], axis=1)
        split = np.concatenate([part.reshape(stop, heads.query + 1, -1) for part in parts], axis=2)
        q, k = np.split(split.transpose(1, 0, 2), [heads.query])
        v = k[..., : heads.latent]
    else:
        split = qkv.reshape(stop, -1, heads.dim).transpose(1, 0, 2)
        q, k, v = np.split(split, [heads.query, heads.query + heads.kv])
        k, v = (np.repeat(x, heads.query // heads.kv, axis=0) for x in (k, v))
    positions, (beta, length) = np.arange(start, stop)[:, None], query_scaling or (0, 1)
    scores = q[:, start:] @ k.transpose(0, 2, 1) * (scale or heads.dim**-0.5)
    scores *= 1 + beta * np.log1p(positions // length)
    age = positions - np.arange(stop)
    hidden = age < 0
    for first, end in images:
        hidden[(first <= positions[:, 0]) & (positions[:, 0] < end), :end] = False
    scores[:, hidden | (age >= (window or stop))] = -np.inf
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - peak)
    sunk = 0 if sinks is None else np.exp(sinks[:, None, None] - peak)
    found = weights / (weights.sum(-1, keepdims=True) + sunk) @ v
    return found.transpose(1, 0, 2).reshape(stop - start, -1)
