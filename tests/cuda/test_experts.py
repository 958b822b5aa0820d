"""Experts and other grouped products against NumPy in float64."""

from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from halfbyte.backends.cuda import experts, gemm, grouped, kernels, packing, plain_experts
from halfbyte.backends.cuda.gemm_tiles import (
    FEW_TOKENS,
    grouped_warm_up_counts,
    tiles_in_part,
    token_tile,
    tokens_in_group,
)
from halfbyte.backends.protocol import Experts, Routing
from tests.support.cuda import fallbacks, typical_card
from tests.support.cuda_layers import relative_error, to_card
from tests.support.matrix import exhaustive, slow
from tests.support.weights import KINDS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN

AWQ = "4 bits in groups of 128"
BOUNDS = {torch.float32: 2e-6, torch.float16: 2**-8, torch.bfloat16: 2**-5}

paths = pytest.mark.parametrize("path", [experts, plain_experts], ids=["triton", "plain"])


def on_host(x):
    return x.double().cpu().numpy()


def random(card, *shape, dtype=None):
    return to_card(np.random.default_rng(shape).standard_normal(shape), card, dtype)


class Groups:
    """Random matrices with biases, on the card and in float64. `kinds` are by group and segment."""

    def __init__(self, card, kinds, shape):
        rng = np.random.default_rng(shape)
        groups = [[KINDS[kind](rng, shape) for kind in segments] for segments in kinds]
        self.values = np.array([np.concatenate([w.dequantize() for w in g]) for g in groups], float)
        self.biases = rng.standard_normal(self.values.shape[:2], np.float32)
        self.packed = packing.load_grouped(groups, self.biases, card)

    def __call__(self, group, x):
        return self.values[group] @ x + self.biases[group]


class Layer:
    def __init__(self, card, kind=AWQ, count=5, hidden=72, inner=40, top=2):
        self.card, self.routing = card, Routing(top)
        self.gate_up = Groups(card, [[kind, kind]] * count, (inner, hidden))
        self.down = Groups(card, [[kind]] * count, (min(hidden, 72), inner))
        self.outliers = Groups(card, [["float32"]] * count, (2 * inner, 3))
        packed = self.gate_up.packed, self.down.packed
        self.experts = Experts(*packed, self.routing, outliers=self.outliers.packed)

    def inputs(self, tokens):
        """Returns hidden states, the router's logits and the large inputs."""
        count, _, hidden = self.gate_up.values.shape
        logits = random(self.card, tokens, count, dtype=torch.float32)
        return random(self.card, tokens, hidden) / 8, logits, random(self.card, tokens, 3)

    def run(self, path, x, logits, large):
        return path.mix_experts(x, logits, self.experts, large, self.card)

    def assert_right(self, found, *inputs):
        expected = np.zeros(found.shape)
        for row, x, logits, large in zip(expected, *map(on_host, inputs), strict=True):
            chosen = np.argsort(-logits)[: self.routing.top]
            for expert in chosen:
                gate, up = np.split(self.gate_up(expert, x) + self.outliers(expert, large), 2)
                weight = np.exp(logits[expert]) / np.exp(logits[chosen]).sum()
                row += weight * self.down(expert, gate / (1 + np.exp(-gate)) * up)
        assert relative_error(found, expected) < BOUNDS[self.card.dtype]


def assert_grouped_linear_is_right(path, card, groups, tokens):
    count, _, inputs = groups.values.shape
    x = random(card, tokens, count * inputs)
    rows = on_host(x).reshape(tokens, count, inputs)
    expected = [np.concatenate([groups(*pair) for pair in enumerate(row)]) for row in rows]
    found = path.grouped_linear(x, groups.packed, card)
    assert relative_error(found, np.array(expected)) < BOUNDS[card.dtype]


@paths
@pytest.mark.parametrize(
    "routing", [Routing(3), Routing(1, False), Routing(6, False, 2.5)], ids=str
)
def test_routing_takes_the_likeliest_and_the_lowest_among_equals(card, path, routing):
    logits = np.array([[0.5, 3, -1, 3, 0.5, 0.5], [-900, -1, -2, -900, -3, 900]])
    best = np.array([[1, 3, 0, 4, 5, 2], [5, 1, 2, 4, 0, 3]])[:, : routing.top]
    shares = np.exp(logits - logits.max(1, keepdims=True))
    chosen = np.take_along_axis(shares, best, 1)
    expected = routing.scale * chosen / (chosen if routing.renormalize else shares).sum(1)[:, None]
    choices, weights = path.route(to_card(logits, card, torch.float32), routing)
    assert choices.tolist() == best.tolist()
    assert on_host(weights) == pytest.approx(expected)


@pytest.mark.parametrize("tile", [4, 16])
def test_every_pair_is_in_one_tile_of_its_group_however_uneven_the_choices(card, tile, monkeypatch):
    monkeypatch.setattr(grouped, "_PAIRS_SORTED_TOGETHER", 16)
    for sizes in [(0, 0, 37, 0), (1, 1, 0, 1), (17, 17, 17, 1), (16, 0, 0, 32)]:
        choices = np.random.default_rng(0).permutation(np.repeat(range(4), sizes))
        tiles = grouped.sort_into_tiles(to_card(choices[:, None], card, torch.int32), 4, tile)
        rows = zip(*(table.tolist() for table in tiles[:3]), strict=True)
        found = [(pair, group) for group, count, pairs in rows for pair in pairs[: max(count, 0)]]
        assert sorted(found) == list(enumerate(choices))


def kinds_and_paths():
    for kind in KINDS:
        yield pytest.param(kind, plain_experts, id=f"{kind}-plain")
        sample = kind in ("uneven act-order", "IQ3_S", "float8 e4m3")
        yield (slow if sample else exhaustive)(kind, experts)._replace(id=f"{kind}-triton")


@pytest.mark.parametrize(("kind", "path"), list(kinds_and_paths()))
def test_every_kind_of_weight_can_be_grouped(card, kind, path):
    assert_grouped_linear_is_right(path, card, Groups(card, [[kind]] * 3, (20, 200)), tokens=2)


@pytest.mark.parametrize(
    ("path", "tokens"), [(plain_experts, 9), slow(experts, 1), slow(experts, 3)]
)
def test_experts_are_mixed_rightly(card, path, tokens):
    layer = Layer(card)
    inputs = layer.inputs(tokens)
    layer.assert_right(layer.run(path, *inputs), *inputs)


@pytest.mark.slow
def test_experts_are_mixed_rightly_in_float32(exact_card):
    layer = Layer(exact_card, "nested factors", count=3)
    inputs = layer.inputs(3)
    layer.assert_right(layer.run(experts, *inputs), *inputs)


UNLIKE = [
    ["symmetric", "symmetric"],
    ["float16", "uneven act-order"],
    ["4 bits in groups of 32", "4 bits in groups of 32"],
    ["uneven act-order", "4 bits in groups of 32"],
    ["symmetric", "symmetric"],
]


@pytest.mark.parametrize(
    ("path", "tensor_cores", "tokens"),
    [
        (plain_experts, True, 2),
        slow(experts, True, 2),
        slow(experts, False, 1),
        exhaustive(experts, False, 5),
        slow(experts, False, 2 * FEW_TOKENS + 1),
    ],
)
def test_groups_may_differ_in_scheme_and_order(card, path, tensor_cores, tokens, monkeypatch):
    monkeypatch.setattr(gemm, "_SLAB_BYTES", 40_000)
    card = replace(card, tensor_cores=tensor_cores and card.tensor_cores)
    assert_grouped_linear_is_right(path, card, Groups(card, UNLIKE, (20, 100)), tokens)


@pytest.mark.parametrize("tensor_cores", [True, False])
def test_a_split_product_has_a_counter_for_every_tile(card, tensor_cores, monkeypatch):
    """Each stack is launched over the tiles of all groups, however few of them it has."""
    card, kernel = replace(card, tensor_cores=tensor_cores and card.tensor_cores), MagicMock()
    monkeypatch.setattr(gemm.gemm_kernels, "multiply", kernel)
    monkeypatch.setattr(grouped.routing_kernels, "sort_into_tiles", MagicMock())
    packed = Groups(card, [["symmetric"]] * 8 + [[AWQ]], (16, 1024)).packed
    experts.grouped_linear(random(card, FEW_TOKENS, 9 * 1024), packed, card)
    for stack, launch in zip(packed.stacks, kernel.__getitem__.call_args_list, strict=True):
        tiles, _, parts = launch.args[0]
        assert parts > 1
        assert tiles <= len(stack.matrices.arrivals)


def test_like_experts_take_one_launch_whatever_their_orders(card):
    rng, shape = np.random.default_rng(0), (16, 200)
    kinds = "uneven act-order", "4 bits in groups of 32", "uneven act-order"
    groups = [[KINDS[kind](rng, shape)] * 2 for kind in kinds]
    assert len({group[0].stored_columns for group in groups}) == 3
    assert len(packing.load_grouped(groups, None, card).stacks) == 1


@pytest.mark.parametrize("kind", [AWQ, "IQ2_XS"])
def test_experts_in_one_tensor_are_uploaded_once_and_several_at_a_time(card, kind, monkeypatch):
    stacked, sizes, upload = (
        KINDS[kind](np.random.default_rng(0), (7 * 16, 2048)),
        [],
        packing._upload,
    )
    monkeypatch.setattr(packing, "SLAB_WEIGHTS", 3 * 16 * 2048)

    def count(values, device):
        sizes.extend([len(values)] if values.ndim == 1 and values.dtype == np.uint8 else [])
        return upload(values, device)

    monkeypatch.setattr(packing, "_upload", count)
    groups = [[stacked.take_rows(slice(start, start + 16))] for start in range(0, 7 * 16, 16)]
    packed = packing.load_grouped(groups, None, card)
    assert len(sizes) == 3
    assert sum(sizes) <= len(stacked.fields[0].data)
    x = random(card, 1, 2048)
    found = plain_experts.grouped_linear(x.repeat(1, 7), packed, card)
    assert relative_error(found, on_host(x) @ stacked.dequantize().T) < BOUNDS[card.dtype]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["float16", "8 bits in groups of 128"])
def test_a_stack_may_have_more_elements_than_32_bits_count(card, kind):
    """Only its last matrix is written, so without a GPU the rest takes no memory."""
    groups = Groups(card, [[kind]], (16, 256))
    [stack] = groups.packed.stacks
    last, parts = 2**31 // stack.matrices.low.numel() + 1, {}
    for name in ("low", "records"):
        if (one := getattr(stack.matrices, name)) is not None:
            parts[name] = one.new_empty((last + 1, *one.shape[1:]))
            parts[name][last] = one[0]
    places = to_card([last], card, torch.int32)
    far = replace(stack, matrices=replace(stack.matrices, **parts), places=places)
    groups.packed = replace(groups.packed, stacks=(far,))
    assert_grouped_linear_is_right(experts, card, groups, tokens=1)


@pytest.mark.slow
def test_bits_do_not_depend_on_the_batch(card, products_in_one_order):
    layer = Layer(card, count=3, hidden=1000, inner=16)
    [stack] = layer.gate_up.packed.stacks
    assert tiles_in_part(stack.matrices, card, top=2) < stack.matrices.tiles
    inputs = layer.inputs(FEW_TOKENS + 1)
    together = layer.run(experts, *inputs)
    layer.assert_right(together, *inputs)
    for some in slice(0, 1), slice(4, 6):
        assert torch.equal(layer.run(experts, *(x[some] for x in inputs)), together[some])
    assert not stack.matrices.arrivals.any()


@pytest.mark.parametrize("path", [slow(experts), plain_experts], ids=["triton", "plain"])
def test_a_row_that_is_not_finite_spoils_itself_alone(card, path):
    layer = Layer(card, count=3)
    x, logits, large = layer.inputs(5)
    x[0], logits[1, 2], logits[2], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    found = layer.run(path, x, logits, large)
    assert not found[:4].isfinite().any()
    layer.assert_right(found[4:], x[4:], logits[4:], large[4:])


@pytest.mark.slow
def test_a_wrong_kernel_is_caught_and_graphs_are_given_up_with_it(card, monkeypatch, caplog):
    monkeypatch.setattr(experts, "route", lambda x, how, route=experts.route: route(-x, how))
    run, layer = kernels.Kernels(card, "triton"), Layer(card)
    x, logits, large = layer.inputs(1)
    layer.assert_right(run("mix_experts", x, logits, layer.experts, large), x, logits, large)
    run.trust()
    [line] = fallbacks(caplog)
    assert "mix_experts kernel is off" in line
    assert "no CUDA graphs" in line
    assert not run.recordable
    assert run.description == "Triton kernels, mix_experts by plain PyTorch"


@pytest.mark.parametrize(("top", "groups"), [(8, 128), (2, 8), (4, 60), (1, 512), (32, 32)])
def test_the_start_up_meets_every_tiling(top, groups):
    card = replace(typical_card(90), wgmma=True)

    def tilings(counts):
        widths = (token_tile(tokens_in_group(count, top, groups), card) for count in counts)
        return {(n == 1, n <= FEW_TOKENS, width) for n, width in zip(counts, widths, strict=True)}

    assert tilings(grouped_warm_up_counts()) == tilings(range(1, 9000))
