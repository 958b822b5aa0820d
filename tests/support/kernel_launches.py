"""Launches for `compile_launches`: a sample of every kernel, and the rest of their tilings."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from halfbyte.backends.cuda import packing, updates
from halfbyte.backends.cuda.attention_plan import AttentionPlan
from halfbyte.backends.cuda.cache import PagedCache
from halfbyte.backends.cuda.gemm_tiles import grouped_warm_up_counts, warm_up_counts
from halfbyte.backends.cuda.states import LayerStates
from halfbyte.backends.protocol import (
    GELU,
    SILU,
    Activation,
    AttentionSpec,
    DeltaRule,
    Experts,
    Heads,
    LowRank,
    Routing,
)
from halfbyte.backends.sampling import Draw
from tests.support.attention import row_width
from tests.support.weights import KINDS

AWQ = "4 bits in groups of 128"
# Between them: one plane and two, each kind of level, the most factors, and the most bytes.
AT_EVERY_SIZE = (AWQ, "8 bits in groups of 16", "bfloat16")
WHEN_DECODING = ("nested 6 bits", "table", "float8 e4m3", "MXFP4")
CODEBOOKS = ("IQ3_S", "IQ1_M", "IQ2_XXS")  # both widths, with signs and high bits and without
SCALED = "queries scaled by position"
SPLIT, WHOLE = 4096, 512  # inputs that are summed in several parts, and in one

MISTRAL, MISTRAL_4 = Heads(32, 8, 128), Heads(32, 1, 320, latent=256)
GEMMA_4, GPT_OSS = Heads(16, 2, 512), Heads(64, 8, 64)
# Between them they reach every tiling, with padded heads and groups that divide no tile.
OTHER_HEADS = {
    torch.float32: [(Heads(4, 2, 32), True), (Heads(9, 3, 64), False), (Heads(16, 4, 256), False)],
    None: [
        (Heads(28, 4, 128), True),
        (Heads(9, 3, 64), False),
        (Heads(32, 8, 64), True),
        (Heads(32, 8, 160), False),
        (Heads(8, 4, 256), True),
        (Heads(16, 1, 512), True),
    ],
}


class Label(NamedTuple):
    what: object = None  # the kind of weight, or the heads
    tokens: int = 1
    inputs: int = 0
    spare: bool = False  # of a version that serves only if the first one fails
    grouped: bool = False


def sample(card, versions):
    """Launches every kernel."""
    yield from with_dot(card, versions)
    versions["embed"][0].run(_packed(card, AWQ, SPLIT), torch.zeros(1, dtype=torch.int32))
    yield Label("rows")
    yield from _products(card, versions, CODEBOOKS[0], SPLIT, [1])
    yield from _rows(card, versions)
    yield from _delta_net(card, versions)
    yield from _updates(card, versions, card.dtype)
    yield from _attention(card, versions, MISTRAL_4, True)
    if card.dtype != torch.float32 or card.capability != 75:  # which lacks the shared memory
        yield from _attention(card, versions, GEMMA_4, sinks=torch.empty(16))


def with_dot(card, versions):
    """Launches products and attention. Hopper's race depends on the tiling, so it gets them all."""
    counts = warm_up_counts(4096) if card.wgmma else [1, 2, 60, 257]
    yield from _products(card, versions, AWQ, SPLIT, counts)
    yield from _products(card, versions, "uneven act-order", WHOLE, [1], float32_outputs=True)
    yield from _experts(card, versions, AWQ, [1])
    yield from _grouped(card, versions, [AWQ], [2, 257])
    yield from _attention(card, versions, MISTRAL)


def other_tilings(card, versions):
    exact = card.dtype == torch.float32
    for kind in ("float32",) if exact else AT_EVERY_SIZE:
        yield from _products(card, versions, kind, SPLIT, warm_up_counts(4096))
    yield from _products(card, versions, "bfloat16", SPLIT, [1, 60], float32_outputs=True)
    for kind in (*WHEN_DECODING, *CODEBOOKS):
        yield from _products(card, versions, kind, SPLIT, [1, 60])
    yield from _products(card, versions, CODEBOOKS[0], SPLIT, warm_up_counts(4096))
    yield from _updates(card, versions, torch.float32)
    yield from _experts(card, versions, AWQ, grouped_warm_up_counts())
    unlike = ["uneven act-order", "nested factors", "bfloat16"]
    yield from _grouped(card, versions, unlike, [1, 2, 257])
    yield from _grouped(card, versions, CODEBOOKS[:1], [2])
    yield from _products(card, versions, AWQ, WHOLE, warm_up_counts(4096))
    for heads, int8 in OTHER_HEADS[card.dtype if exact else None]:
        yield from _attention(card, versions, heads, int8)
    for heads in MISTRAL, MISTRAL_4:
        yield from _attention(card, versions, heads, query_scaling=(0.1, 8192))
    yield from _attention(card, versions, Heads(8, 4, 256), both_ways=True)
    sinks = torch.empty(32)
    yield from _attention(card, versions, MISTRAL, heads=Heads(32, 0, 128), scale=1.0, sinks=sinks)
    yield from _attention(card, versions, GPT_OSS, sinks=torch.empty(64))
    versions["gated"][0].run(torch.empty((1, 5120), dtype=card.dtype), GELU)
    yield Label()


def _packed(card, kind, inputs):
    """Outputs only decide the number of parts, which is not compiled in, so few will do."""
    return packing.load_linear([KINDS[kind](np.random.default_rng(0), (16, inputs))], None, card)


def _products(card, versions, kind, inputs, counts, **changes):
    packed = replace(_packed(card, kind, inputs), **changes)
    for spare, version in enumerate(versions["linear"][:-1]):
        for tokens in counts:
            version.run(torch.zeros((tokens, inputs), dtype=card.dtype), packed)
            yield Label(kind, tokens, inputs, bool(spare))


def _groups(card, kinds, shape):
    """Unlike groups have biases too."""
    rng, biases = np.random.default_rng(0), np.zeros((len(kinds), shape[0]), np.float32)
    groups = [[KINDS[kind](rng, shape)] for kind in kinds]
    return packing.load_grouped(groups, biases if len(set(kinds)) > 1 else None, card)


def _experts(card, versions, kind, counts):
    gate_up, down = (_groups(card, [kind] * 8, shape) for shape in [(32, SPLIT), (SPLIT, 16)])
    for spare, version in enumerate(versions["mix_experts"][:-1]):
        for tokens in counts:
            x, logits = torch.zeros((tokens, SPLIT), dtype=card.dtype), torch.zeros((tokens, 8))
            version.run(x, logits, Experts(gate_up, down, Routing(2)), None)
            yield Label(kind, tokens, SPLIT, bool(spare), grouped=True)


def _grouped(card, versions, kinds, counts):
    packed = _groups(card, kinds, (16, SPLIT))
    for tokens in counts:
        x = torch.zeros((tokens, len(kinds) * SPLIT), dtype=card.dtype)
        versions["grouped_linear"][0].run(x, packed)
        yield Label(" and ".join(kinds), tokens, SPLIT, grouped=True)


def _updates(card, versions, output_type):
    part = LowRank(0, np.ones((16, SPLIT), np.float32), np.ones((16, 16), np.float32))
    joined = updates.join_updates([updates.load_update([part], card)], card)
    x, y = torch.zeros((2, SPLIT), dtype=card.dtype), torch.zeros((2, 16), dtype=output_type)
    for rows in None, updates.TokenAdapters(torch.zeros(2, dtype=torch.int32), 1):
        versions["add_updates"][0].run(y, x, joined, rows)
    yield Label("updates")


def _attention(card, versions, stored, int8=False, /, **changes):
    cache = PagedCache(2, stored, 3, card.dtype, int8, card.device)
    spec = replace(AttentionSpec(stored, None, 0, 0), **changes)
    qkv = torch.empty((1, row_width(spec.heads)), dtype=card.dtype)
    words = torch.empty(99, dtype=torch.int32)
    plan = AttentionPlan(words, 1, None, words)
    for spare, version in enumerate(versions["paged_attention"][:-1]):
        version.run(qkv, cache, spec, plan, torch.empty((1, 2, stored.rotary_dim // 2)))
        yield Label(SCALED if spec.query_scaling else stored, spare=bool(spare))


def _delta_net(card, versions):
    qkvz, floats = torch.empty((1, 12288), dtype=card.dtype), torch.empty((1, 64))
    rule, indices = DeltaRule(32, 16, 128, 128, 4, 1e-6, *[floats] * 4), floats.int()
    versions["delta_net"][0].run(qkvz, floats, rule, LayerStates(floats), indices, indices)
    versions["sigmoid_gate"][0].run(qkvz[:, :4096], qkvz)
    yield Label()


def _rows(card, versions):
    def run(name, *arguments):
        return versions[name][0].run(*arguments)

    x, vector = torch.empty((1, 6144), dtype=card.dtype), torch.empty(6144)
    run("norm_heads", x, MISTRAL, vector, vector, 1e-6, True)
    run("rope", x, MISTRAL, torch.empty((1, 2, 64)))
    run("add_rms_norm", x, x.float(), vector, 1e-5)
    run("rms_norm", x, vector, 1e-6)
    run("softcap", x.float(), 30.0)
    run("gated", x, SILU)
    run("gated", x, Activation(slope=1.702, shift=1.0, limit=7.0))
    run("sigmoid_gate", x, torch.empty((1, 1)))
    run("sample", [(torch.empty((1, 131_072)), [Draw(temperature=1, top_p=0.9)])])
    yield Label()
