"""Random matrices of every kind that a back end must take, with unequal scales."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from halfbyte.quant.gguf_codebooks import CODEBOOK_TYPES
from halfbyte.quant.nvfp4 import E2M1
from halfbyte.quant.on_load import NF4
from halfbyte.quant.weight import BitField, DenseWeight, Factor, QuantizedWeight
from tests.support.packers import InMemory


def factor(rng, shape, span, dtype, low, high):
    return Factor(rng.uniform(low, high, (shape[0], -(-shape[1] // span))).astype(dtype), span)


def uniform(rng, shape, bits=4, span=128):
    return QuantizedWeight(
        (BitField.from_codes(rng.integers(0, 1 << bits, shape, np.uint8), bits),),
        scale=factor(rng, shape, span, np.float16, -0.1, 0.1),
        zero=factor(rng, shape, span, np.uint8, (1 << bits) * 0.4, (1 << bits) * 0.7),
    )


def symmetric(rng, shape, bits=4, span=32):
    return replace(uniform(rng, shape, bits, span), zero=Factor.constant(1 << bits - 1, shape))


def nested(rng, shape, bits=4, span=32):
    """Like GGUF's K-quants."""
    return replace(
        uniform(rng, shape, bits, 256),
        zero=None,
        subscale=factor(rng, shape, span, np.int8, -32, 32),
        offset=factor(rng, shape, 256, ml_dtypes.bfloat16, 0, 0.1),
        suboffset=factor(rng, shape, span, np.uint8, 0, 64),
    )


def tabled(rng, shape):
    """Like NVFP4."""
    subscale = factor(rng, shape, 16, ml_dtypes.float8_e4m3fn, -3, 3)
    return replace(uniform(rng, shape, 4, shape[1]), zero=None, table=NF4, subscale=subscale)


def float8(rng, shape, dtype=ml_dtypes.float8_e4m3fn):
    table = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    codes = rng.choice(np.flatnonzero(np.isfinite(table)), shape).astype(np.uint8)
    peak = float(ml_dtypes.finfo(dtype).max)
    scale = factor(rng, shape, 128, np.float32, 0.5 / peak, 2 / peak)
    return QuantizedWeight((BitField.from_codes(codes, 8),), scale, table=table)


def mxfp4(rng, shape):
    scale = factor(rng, shape, 32, ml_dtypes.float8_e8m0fnu, 0.001, 0.1)
    return replace(uniform(rng, shape), scale=scale, zero=None, table=E2M1)


def with_codebook(rng, shape, name):
    """Random blocks of a GGUF type, cut to any number of inputs."""
    kind = CODEBOOK_TYPES[name]
    blocks = -(-shape[1] // kind.weights)
    raw = rng.integers(0, 256, (shape[0], blocks, kind.block_bytes), np.uint8)
    raw[..., (kind.d.starts[-1] + kind.d.width - 1) // 8] &= 0xBF  # so that d is finite
    whole = shape[0], blocks * kind.weights
    weight = kind.load(InMemory("weight", raw.reshape(shape[0], -1), name, whole))
    scale = factor(rng, whole, kind.weights, np.float16, -0.01, 0.01)
    return replace(weight, scale=scale).take_inputs(slice(shape[1]))


def act_order(rng, shape):
    """Its groups are uneven, so it has padding."""
    return uniform(rng, shape, 4, 32).regroup(rng.integers(0, -(-shape[1] // 32), shape[1]), 32)


def dense(rng, shape, dtype=np.float16):
    return DenseWeight(rng.standard_normal(shape).astype(dtype))


def _kind(make, *arguments):
    return lambda rng, shape: make(rng, shape, *arguments)


KINDS = {
    **{
        f"{bits} bits in groups of {span}": _kind(uniform, bits, span)
        for bits in (2, 3, 4, 5, 6, 8)
        for span in (16, 32, 128)
    },
    **{f"groups of {span}": _kind(uniform, 4, span) for span in (8, 24, 96, 384)},
    "per channel": lambda rng, shape: uniform(rng, shape, 4, shape[1]),
    "fractional zeros": lambda rng, shape: replace(
        uniform(rng, shape), zero=factor(rng, shape, 64, np.float16, 6, 10)
    ),
    "symmetric": symmetric,
    "symmetric 8 bits": _kind(symmetric, 8),
    "uneven act-order": act_order,
    "nested factors": nested,
    "nested 2 bits": _kind(nested, 2, 16),
    "nested 6 bits": _kind(nested, 6, 16),
    "table": tabled,
    "table with zeros": lambda rng, shape: replace(uniform(rng, shape), table=NF4 * 20),
    "table of 256": lambda rng, shape: replace(
        uniform(rng, shape, 8), zero=None, table=rng.standard_normal(256, np.float32)
    ),
    "MXFP4": mxfp4,
    **{name: _kind(with_codebook, name) for name in CODEBOOK_TYPES},
    "float8 e4m3": float8,
    "float8 e4m3fnuz": _kind(float8, ml_dtypes.float8_e4m3fnuz),
    "float8 e5m2": _kind(float8, ml_dtypes.float8_e5m2),
    "float32": _kind(dense, np.float32),
    "float16": dense,
    "bfloat16": _kind(dense, ml_dtypes.bfloat16),
}
"""By name: a function of a random generator and a shape."""
