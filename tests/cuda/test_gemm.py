"""Products with packed matrices against NumPy in float64, for every kind of weight."""

import warnings
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from halfbyte import CheckpointError
from halfbyte.backends.cuda import gemm, packing, plain_gemm
from halfbyte.backends.cuda.budget import FORMAT_BITS, PACKING_GROWTH
from halfbyte.backends.cuda.gemm_tiles import FEW_TOKENS, LONG_BATCH, tiles_in_part
from halfbyte.backends.select import open_budget
from halfbyte.quant.gguf import BLOCK_TYPES
from halfbyte.quant.gguf_codebooks import CODEBOOK_TYPES
from halfbyte.quant.weight import BitField, DenseWeight, Factor, QuantizedWeight
from halfbyte.runtime.planner import plan_checkpoint
from halfbyte.runtime.weight_sizes import weight_bytes
from tests.support import corpus, weights
from tests.support.bfloat16 import lend_bfloat16
from tests.support.corpus import relative_error
from tests.support.cuda import card_here
from tests.support.matrix import sampled
from tests.support.packers import InMemory
from tests.support.weights import KINDS

SHAPE = 75, 300
SPLIT_SHAPE = 75, 2200  # 18 tiles, in parts of 5, 5, 5 and 3

# Levels, scales, their products, biases and results may each be rounded to the activations' type.
BOUNDS = {torch.float32: 1e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}

paths = pytest.mark.parametrize("path", [gemm, plain_gemm], ids=["triton", "plain"])


def make(kind, shape=SHAPE, seed=0):
    return KINDS[kind](np.random.default_rng(seed), shape)


def inputs(card, tokens, columns):
    x = np.random.default_rng(1).standard_normal((tokens, columns), np.float32)
    return torch.from_numpy(x).to(card.device, card.dtype)


def on_host(x):
    return x.double().cpu().numpy()


def bias_for(outputs):
    return np.random.default_rng(2).standard_normal(outputs, np.float32)


def assert_right(found, x, weight, bias=0):
    expected = on_host(x) @ weight.dequantize().T + bias
    assert found.dtype == x.dtype
    assert relative_error(on_host(found), expected) < BOUNDS[x.dtype]


@pytest.fixture
def any_card(dtype, monkeypatch):
    card = replace(
        card_here("exact" if dtype == "float32" else "fast"), dtype=getattr(torch, dtype)
    )
    if card.interpreted:
        lend_bfloat16(monkeypatch)
    elif card.capability < 80 and dtype == "bfloat16":
        pytest.skip("This card has no bfloat16")
    return card


def kinds_paths_and_types():
    """Each kind meets the kernel in a card's own type. Only a few meet it in the others too."""
    usual = {"4 bits in groups of 128", "nested 6 bits", "float8 e4m3", "float16"}
    for kind, dtype in product(KINDS, ["float32", "float16", "bfloat16"]):
        yield pytest.param(kind, plain_gemm, dtype, id=f"{kind}-plain-{dtype}")
        rare = (kind not in usual) + (dtype != "bfloat16")
        marks = [pytest.mark.slow, pytest.mark.exhaustive][:rare]
        yield pytest.param(kind, gemm, dtype, id=f"{kind}-triton-{dtype}", marks=marks)


@pytest.mark.parametrize(("kind", "path", "dtype"), list(kinds_paths_and_types()))
def test_product_and_rows_are_right(any_card, kind, path):
    card, weight, bias = any_card, make(kind), bias_for(SHAPE[0])
    packed, x = packing.load_linear([weight], bias, card), inputs(card, 5, SHAPE[1])
    assert_right(path.linear(x, packed, card), x, weight, bias)

    ids = [SHAPE[0] - 1, 0, 33, 33]
    rows = path.embed(packed, torch.tensor([9, *ids], dtype=torch.int32, device=card.device)[1:])
    expected = torch.from_numpy(weight.dequantize()[ids]).to(card.dtype)
    assert rows.dtype == card.dtype
    assert relative_error(on_host(rows), on_host(expected)) < BOUNDS[card.dtype] / 4


@pytest.mark.slow
@paths
@pytest.mark.parametrize(
    "kind", sampled(["nested 6 bits", "table", "8 bits in groups of 16"], ["nested 6 bits"])
)
def test_both_orders_of_codes_are_read(card, kind, path):
    weight, x = make(kind), inputs(card, 3, SHAPE[1])
    for wgmma in (False, True):
        packed = packing.load_linear([weight], None, replace(card, wgmma=wgmma))
        assert_right(path.linear(x, packed, card), x, weight)


@paths
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (16, 128), (130, 129)])
@pytest.mark.parametrize("kind", ["3 bits in groups of 32", "float16"])
def test_small_and_odd_shapes(card, kind, shape, path):
    weight, x = make(kind, shape), inputs(card, 18, shape[1])[1:]
    packed = packing.load_linear([weight], None, card)
    assert_right(path.linear(x, packed, card), x, weight)
    assert path.linear(x[:0], packed, card).shape == (0, shape[0])


@pytest.mark.parametrize(
    "kind", sampled(["4 bits in groups of 128", "bfloat16"], ["4 bits in groups of 128"])
)
@pytest.mark.slow
def test_bits_do_not_depend_on_the_batch(card, kind, products_in_one_order):
    weight, bias = make(kind, SPLIT_SHAPE), bias_for(SPLIT_SHAPE[0])
    packed, x = packing.load_linear([weight], bias, card), inputs(card, 260, SPLIT_SHAPE[1])
    (matrix,) = packed.matrices
    assert tiles_in_part(matrix, card) == 5
    together = gemm.linear(x, packed, card)
    assert_right(together, x, weight, bias)
    apart = [gemm.linear(some, packed, card) for some in x.split([1, 17, 60, 182])]
    assert torch.equal(torch.cat(apart), together)
    assert not matrix.arrivals.any()


@pytest.mark.parametrize("prefill", [pytest.param("fused", marks=pytest.mark.slow), "cublas"])
def test_other_ways_with_long_batches(card, prefill, monkeypatch):
    monkeypatch.setattr(gemm, "_SLAB_BYTES", 2200)
    segments = [make("uneven act-order", (20, 1100)), make("float16", (270, 1100))]
    bias, x = bias_for(290), inputs(card, LONG_BATCH + 1, 1100)
    found = gemm.linear(x, packing.load_linear(segments, bias, card), card, prefill)
    assert_right(found[:, :20], x, segments[0], bias[:20])
    assert_right(found[:, 20:], x, segments[1], bias[20:])


@pytest.mark.parametrize("tokens", [1, 7, FEW_TOKENS + 1])
@pytest.mark.parametrize("kind", sampled(KINDS, ["4 bits in groups of 128", "uneven act-order"]))
def test_a_card_without_tensor_cores_multiplies_rightly(card, kind, tokens):
    card, shape = replace(card, tensor_cores=False), (130, 1100)  # in two parts
    weight, bias, x = make(kind, shape), bias_for(shape[0]), inputs(card, tokens, shape[1])
    assert_right(gemm.linear(x, packing.load_linear([weight], bias, card), card), x, weight, bias)


@pytest.mark.parametrize(
    ("path", "tensor_cores", "tokens"),
    [(gemm, True, 2), (gemm, False, 2), (gemm, False, FEW_TOKENS + 1), (plain_gemm, True, 2)],
)
def test_float32_outputs_are_never_rounded_to_16_bits(card, path, tensor_cores, tokens):
    card = replace(card, tensor_cores=tensor_cores and card.tensor_cores)
    weight = DenseWeight(on_host(inputs(card, *SHAPE)).astype(np.float32))
    packed = replace(packing.load_linear([weight], None, card), float32_outputs=True)
    x = inputs(card, tokens, SHAPE[1])
    found = on_host(path.linear(x, packed, card))
    assert relative_error(found, on_host(x) @ weight.values.T) < 1e-5


@paths
def test_segments_lie_side_by_side_and_like_ones_share_a_launch(card, path):
    kinds = ["symmetric"] * 3 + ["uneven act-order"] * 3 + ["float16"] * 2 + ["table"]
    seeds = [0, 1, 2, 3, 3, 4, 5, 6, 7]  # the third act-order has an order of its own
    segments = [make(kind, (21, 200), seed) for kind, seed in zip(kinds, seeds, strict=True)]
    bias, x = bias_for(21 * len(kinds)), inputs(card, 3, 200)
    packed = packing.load_linear(segments, bias, card)
    assert [matrix.outputs for matrix in packed.matrices] == [63, 42, 21, 42, 21]
    found = path.linear(x, packed, card).split(21, dim=1)
    for some, weight, own in zip(found, segments, bias.reshape(-1, 21), strict=True):
        assert_right(some, x, weight, own)


def test_reordered_rows_still_share_a_launch(card):
    weight = make("symmetric")
    packed = packing.load_linear([weight.take_rows(np.arange(75)[::-1]), weight], None, card)
    assert len(packed.matrices) == 1


@pytest.mark.parametrize("case", corpus.cases(), ids=corpus.name_of)
def test_real_files_are_repacked_without_loss(exact_card, case):
    layer = plan_checkpoint(case.path).layers[0]
    for weight in (layer.matrix("q").load(), layer.matrix("down").load()):
        packed = packing.load_linear([weight], None, exact_card)
        rows = plain_gemm.embed(packed, torch.arange(weight.shape[0], device=exact_card.device))
        assert np.array_equal(on_host(rows), weight.dequantize())


@paths
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_infinite_input_reaches_its_own_row_only(card, path):
    weight, x = make("uneven act-order"), inputs(card, 3, SHAPE[1])
    x[1, 0] = torch.inf
    found = path.linear(x, packing.load_linear([weight], None, card), card)
    assert not found[1].isfinite().any()
    assert_right(found[::2], x[::2], weight)


def test_slabs_of_a_read_only_transposed_file_are_joined_rightly(exact_card, monkeypatch):
    monkeypatch.setattr(packing, "SLAB_WEIGHTS", 4000)
    monkeypatch.setattr(plain_gemm, "SLAB_WEIGHTS", 5000)
    rng, (rows, columns) = np.random.default_rng(0), SHAPE
    data = np.frombuffer(rng.bytes(rows * columns // 2 + 1), np.uint8)[1:]
    field = BitField(data, 4 * rng.permutation(rows), 4 * rows * np.arange(columns), 4, flip=8)
    weight = QuantizedWeight((field,), Factor(rng.standard_normal((10, rows), np.float32).T, 32))
    with warnings.catch_warnings(action="error"):
        packed = packing.load_linear([weight], None, exact_card)
    x = inputs(exact_card, 2, columns)
    assert_right(plain_gemm.linear(x, packed, exact_card), x, weight)


def test_float8_nan_is_refused(card):
    weight = weights.float8(np.random.default_rng(0), SHAPE)
    weight.fields[0].data[1234] = 0xFF
    with pytest.raises(CheckpointError, match="75 x 300 float8 weights holds NaN"):
        packing.load_linear([weight], None, card)


PADDED_OR_SPLIT_GROUPS = {"groups of 24", "groups of 96", "uneven act-order"}


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in PADDED_OR_SPLIT_GROUPS])
def test_weights_stay_packed(card, kind):
    weight = make(kind, (64, 3072))
    if isinstance(weight, QuantizedWeight):
        size = 64 * 3072 * weight.bits // 8 + sum(f.values.nbytes for f in weight.factors.values())
    else:
        size = weight.values.nbytes
    assert packing.load_linear([weight], None, card).nbytes < 1.1 * size


def codes_and_factors(weight, card):
    [matrix] = packing.load_linear([weight], None, card).matrices
    return sum(x.nbytes for x in (matrix.low, matrix.high, matrix.records) if x is not None)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_gguf_types_take_what_the_memory_plan_expects(card, name):
    kind, shape = BLOCK_TYPES[name], (16, 1024)
    block_bytes = kind.block_bytes if name in CODEBOOK_TYPES else kind.dtype.itemsize
    raw = np.zeros((shape[0], shape[1] // kind.weights * block_bytes), np.uint8)
    weight = kind.load(InMemory("weight", raw, name, shape))
    size = codes_and_factors(weight, card)
    if bits := FORMAT_BITS.get(f"GGUF {name}"):
        assert size == bits * shape[0] * shape[1] / 8 < 1.15 * raw.nbytes
    else:
        assert size < PACKING_GROWTH * kind.nbytes(shape)


def test_the_memory_plan_counts_a_codebook_format_as_the_card_holds_it(card):
    plan, budget = plan_checkpoint(corpus.case("llama-gguf-iq1-m").path), open_budget("cuda")
    planned = weight_bytes(plan, budget, None)
    budget.format_bits = {}
    grown = [m for layer in plan.layers for m in layer.matrices if m.format in FORMAT_BITS]
    held = sum(codes_and_factors(m.load(), card) for m in grown)
    assert planned - weight_bytes(plan, budget, None) == held - sum(m.nbytes for m in grown) > 0
