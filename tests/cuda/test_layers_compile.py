"""The layers' kernels compile for real cards, fit them, and never compile again for a request."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from halfbyte.backends.cuda.attention_plan import AttentionPlan
from halfbyte.backends.cuda.cache import PagedCache
from halfbyte.backends.protocol import GELU, SILU, Activation, AttentionSpec, Heads
from tests.support.ahead_of_time import CAPABILITIES, SHARED_BYTES, compile_launches
from tests.support.cuda import typical_card
from tests.support.matrix import exhaustive, sampled

pytestmark = pytest.mark.slow

MISTRAL = Heads(32, 8, 128)

# Between them they reach every tiling, with padded heads and groups that divide no tile.
ATTENTION = [
    (MISTRAL, "fast", False),
    (Heads(28, 4, 128), "fast", True),
    (Heads(9, 3, 64), "fast", False),
    (Heads(32, 8, 64), "fast", True),
    (Heads(32, 8, 160), "fast", False),
    (Heads(8, 4, 256), "fast", True),
    (Heads(4, 2, 32), "exact", True),
    (Heads(9, 3, 64), "exact", False),
    (MISTRAL, "exact", False),
]
SAMPLE = ATTENTION[::3]


def layers_for(capability, precision="fast"):
    from halfbyte.backends.cuda.triton_layers import TritonLayers

    return TritonLayers(replace(typical_card(capability, precision), device=torch.device("meta")))


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def attend(layers, heads, int8, /, tokens=1, layer=0, window=None, **more):
    dtype = layers.card.dtype
    cache = PagedCache(2, heads, 3, dtype, int8, layers.card.device)
    spec = replace(AttentionSpec(heads, window, 0, layer), **more)
    qkv = empty(tokens, (heads.query + 2 * spec.heads.kv) * heads.dim, dtype=dtype)
    plan = AttentionPlan(empty(99, dtype=torch.int32), 1, None)
    layers.paged_attention(qkv, cache, spec, plan, empty(tokens, 2, heads.dim // 2))
    return qkv


def attention_launches(capability, cases):
    for heads, precision, int8 in cases:
        attend(layers_for(capability, precision), heads, int8)
        yield f"{precision} {heads} {int8=}"


def step_launches(capability):
    from halfbyte.backends.cuda.triton_layers import draw_rows

    layers = layers_for(capability)
    for tokens, layer, window, listed in [(1, 0, None, 0), (16, 1, 1, 1), (777, 1, 4097, 16)]:
        qkv = attend(layers, MISTRAL, False, tokens, layer, window)
        layers.norm_heads(qkv, MISTRAL, empty(128), empty(128), 1e-6)
        layers.rope(qkv, MISTRAL, empty(tokens, 2, 64))
        x = empty(tokens, 5120, dtype=layers.card.dtype)
        layers.add_rms_norm(x, layers.add_rms_norm(x, None, empty(5120), 1.0)[1], empty(5120), 1e-5)
        layers.gated(x, SILU)
        layers.gated(x, GELU)
        layers.gated(x, Activation(slope=1.702, shift=1.0, limit=7.0))
        layers.gelu(x)
        attend(layers, MISTRAL, False, tokens, heads=Heads(32, 0, 128), scale=1.0, sinks=empty(32))
        answers = empty(tokens, 4 + 2 * listed, dtype=torch.int32)
        draw_rows(empty(tokens, 131_072), [], empty(99, dtype=torch.int32), answers)
        yield f"{tokens} tokens"


def assert_fit(kernels):
    assert not [(k, k.shared_bytes) for k in kernels if k.shared_bytes > SHARED_BYTES[k.capability]]
    assert not [(k, k.spilled_bytes) for k in kernels if k.spilled_bytes]


@pytest.mark.parametrize(
    ("capability", "cases"), [(86, SAMPLE), *(exhaustive(card, ATTENTION) for card in CAPABILITIES)]
)
def test_attention_fits_and_uses_tensor_cores(capability, cases):
    kernels = compile_launches(attention_launches, cases, capabilities=[capability])
    assert [kernel.name for kernel in kernels] == ["store", "attend"] * len(cases)
    assert_fit(kernels)
    for kernel in kernels[1::2]:
        assert kernel.uses_tensor_cores == kernel.label.startswith("fast"), kernel  # so no TF32
    # The interpreter never fuses, so only this shows that keys are rounded as the plain ones are.
    assert not [kernel for kernel in kernels[::2] if "fma." in kernel.ptx]
    assert ("wgmma" in kernels[1].ptx) == (capability == 90)


@pytest.mark.parametrize("capability", sampled(CAPABILITIES, [86]))
def test_one_step_compiles_all_that_any_step_needs(capability):
    kernels = compile_launches(step_launches, capabilities=[capability])
    assert_fit(kernels)
    first, *later = np.reshape([kernel.key for kernel in kernels], (3, -1)).tolist()
    assert later == [first, first]
