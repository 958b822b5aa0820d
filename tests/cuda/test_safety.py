"""Kernels that are wrong or missing, overflow, and lack of memory: none is ever served as text."""

import gc
import sys
import weakref
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

from halfbyte import Sampling
from halfbyte.backends.cuda import backend, driver, gemm, kernels, packing, plain_gemm
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.check import disagreement
from halfbyte.backends.cuda.plain_layers import PlainLayers
from halfbyte.backends.cuda.switches import PLAIN, TRITON
from halfbyte.backends.cuda.triton_layers import TritonLayers
from halfbyte.backends.protocol import BackendOptions, Heads
from halfbyte.backends.select import open_backend
from halfbyte.errors import EngineError, SettingError
from halfbyte.quant.weight import DenseWeight
from halfbyte.runtime.warm_up import warm_up
from tests.support import corpus
from tests.support.cuda import card_here, cuda_llm, fallbacks
from tests.support.matrix import slow
from tests.support.seeing import seeing_config, write_seeing
from tests.support.tiny import tiny_config, tiny_tensors, write_checkpoint, write_tiny

CASE = corpus.case("awq-gemm-g128")
GREEDY = Sampling(temperature=0, max_tokens=3, ignore_eos=True)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A checkpoint that the interpreter runs quickly, and its answer by the plain versions."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    path = write_tiny(tmp_path_factory.mktemp("small"), num_hidden_layers=1, **heads)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
        return path, answer(path)[0]


def answer(path):
    """Gives the tokens of a short answer, and what the description says of the kernels."""
    with cuda_llm(path) as llm:
        [completion] = llm.generate([[1, 5]], replace(GREEDY, max_tokens=2))
        return completion.token_ids, llm._local.engine.runner.device.split(", ")[1:-1]


@pytest.fixture
def warning_of_a_correct_run(small, caplog):
    """Takes what the description must say of the kernels, and gives the one warning."""

    def run(*kernels):
        path, expected = small
        assert answer(path) == (expected, list(kernels))
        [line] = fallbacks(caplog)
        assert "\n" not in line
        return line

    return run


@pytest.mark.parametrize(
    ("owner", "name", "spoil", "complaint"),
    [
        slow(gemm, "embed", lambda x: x * 1.1, "embed kernel is off by 10"),
        (gemm, "linear", lambda x: x * torch.nan, "linear kernel is not finite"),
        slow(TritonLayers, "paged_attention", lambda x: x.roll(1, 1), "and no CUDA graphs"),
    ],
    ids=["embed", "linear", "attention"],
)
def test_a_wrong_kernel_is_caught_at_start_up_and_alone_given_up(
    monkeypatch, warning_of_a_correct_run, owner, name, spoil, complaint
):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: spoil(right(*args, **options)))
    assert complaint in warning_of_a_correct_run(TRITON, f"{name} by plain PyTorch")


def test_a_race_that_changes_one_bit_now_and_then_is_caught(card, monkeypatch, caplog):
    calls = count()

    def racing(x, weights, **_):
        out = plain_gemm.linear(x, weights, card)
        out.view(torch.int16)[0, 0] ^= next(calls) == 5
        return out

    monkeypatch.setattr(gemm, "linear", racing)
    run = kernels.Kernels(card, "triton")
    run.repeats = kernels.REPEATS  # as on a card
    weights = packing.load_linear([DenseWeight(np.eye(16, dtype=np.float16))], None, card)
    run("linear", torch.ones((1, 16), dtype=card.dtype, device=card.device), weights)
    assert not run.same_bits
    assert "linear kernel gives other bits in 1 of 8 repeats" in fallbacks(caplog)[0]
    assert run.description.endswith("linear by plain PyTorch")


def test_the_same_bits_are_promised_only_by_our_own_kernels(card, exact_card):
    assert kernels.Kernels(exact_card, "triton").same_bits
    assert not kernels.Kernels(card, "plain").same_bits
    assert not kernels.Kernels(card, "cublas").same_bits
    assert not kernels.Kernels(replace(card, tensor_cores=False), "triton").same_bits


@pytest.fixture
def on_a_t4(monkeypatch):
    of = Card.of
    monkeypatch.setattr(Card, "of", lambda *args: replace(of(*args), capability=75))


@pytest.mark.slow
@pytest.mark.skipif(not driver.interpreting(), reason="the card is not a T4")
@pytest.mark.parametrize("name", ["linear", "paged_attention"])
def test_a_t4_whose_tensor_cores_fail_goes_on_without_them(
    on_a_t4, monkeypatch, warning_of_a_correct_run, name
):
    owner = gemm if name == "linear" else TritonLayers
    right = getattr(owner, name)

    def wrong_on_tensor_cores(first, *rest, **options):
        card = options.get("card") or first.card
        return right(first, *rest, **options) * (2 if card.tensor_cores else 1)

    monkeypatch.setattr(owner, name, wrong_on_tensor_cores)
    line = warning_of_a_correct_run(TRITON, f"{name} by a kernel without tensor cores")
    assert "graphs" not in line


@pytest.mark.slow
@pytest.mark.skipif(not driver.interpreting(), reason="the card is not a T4")
def test_a_kernel_that_takes_over_late_is_checked_from_the_start(on_a_t4, small, monkeypatch):
    def linear(x, weights, card, **_):
        """The first fails only on the head, which comes last, the spare only on the others."""
        wrong = weights.float32_outputs == card.tensor_cores
        return plain_gemm.linear(x, weights, card) * (2 if wrong else 1)

    monkeypatch.setattr(gemm, "linear", linear)
    path, expected = small
    assert answer(path) == (expected, [TRITON, "linear by plain PyTorch"])


@pytest.mark.slow
def test_a_wrong_sampler_is_caught_at_start_up(monkeypatch, warning_of_a_correct_run):
    right = TritonLayers.sample

    def wrong(layers, parts):
        return right(layers, [(logits.roll(1, 1), draws) for logits, draws in parts])

    monkeypatch.setattr(TritonLayers, "sample", wrong)
    assert "sample kernel draws" in warning_of_a_correct_run(TRITON, "sample by plain PyTorch")


@pytest.mark.slow
def test_a_wrong_kernel_that_only_images_use_is_caught_at_start_up(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(TritonLayers, "activate", lambda *given: 2 * PlainLayers.activate(*given))
    cuda_llm(write_seeing(tmp_path)).close()
    [line] = fallbacks(caplog)
    assert "activate kernel is off" in line


def test_products_get_only_the_type_that_their_tilings_fit(tmp_path, monkeypatch):
    """Pixtral's projector takes the float32 stream, with no norm between."""
    types, linear = set(), plain_gemm.linear
    monkeypatch.setattr(
        plain_gemm, "linear", lambda x, *rest, card: types.add(x.dtype) or linear(x, *rest, card)
    )
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    with cuda_llm(write_seeing(tmp_path, seeing_config("pixtral"))) as llm:
        runner = llm._local.engine.runner
        assert runner.sees_images
        warm_up(runner, runner._adapters, 2)
    assert types == {card_here().dtype}


def test_a_kernel_that_does_not_compile_is_replaced(monkeypatch, warning_of_a_correct_run):
    from triton.runtime.errors import OutOfResources

    def fail(*_, **__):
        raise OutOfResources(200_000, 101_376, "shared memory")

    monkeypatch.setattr(gemm, "linear", fail)
    line = warning_of_a_correct_run(TRITON, "linear by plain PyTorch")
    assert "linear kernel failed (OutOfResources: out of resource: shared memory" in line


def test_a_triton_that_does_not_load_is_done_without(monkeypatch, warning_of_a_correct_run):
    monkeypatch.setitem(sys.modules, "halfbyte.backends.cuda.triton_layers", None)
    assert "Triton does not load" in warning_of_a_correct_run(PLAIN)


def test_an_old_card_takes_the_plain_path(monkeypatch, warning_of_a_correct_run):
    of = Card.of
    monkeypatch.setattr(Card, "of", lambda *args: replace(of(*args), capability=61))
    assert "this card has 6.1" in warning_of_a_correct_run(PLAIN)


@pytest.mark.parametrize("choice", ["plain", slow("triton")])
def test_logits_are_not_rounded_to_16_bits(small, quick_start, monkeypatch, choice):
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", choice)
    with cuda_llm(small[0]) as llm:
        logits = llm.logits([1])
    assert np.mean(logits == logits.astype(np.float16)) < 0.05


def test_the_check_sees_one_wrong_row_but_not_rounding_or_overflow():
    expected = torch.randn(300, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    found = expected * (1 + 2**-7)
    expected[5, 0] = torch.inf
    assert disagreement(found, expected) is None
    found[200, :16] = 0
    assert disagreement(found, expected).startswith("is off by")


@pytest.mark.slow
def test_the_check_ends_with_the_start_up(tmp_path, monkeypatch):
    with cuda_llm(write_tiny(tmp_path, num_hidden_layers=1)) as llm:
        monkeypatch.setattr(kernels, "disagreement", lambda *_: pytest.fail("still checking"))
        assert len(llm.generate([[1, 2, 3]], replace(GREEDY, max_tokens=1))[0].token_ids) == 1


@pytest.mark.parametrize("choice", ["plain", pytest.param("triton", marks=pytest.mark.slow)])
def test_overflow_in_float16_fails_its_own_request_alone(tmp_path, monkeypatch, caplog, choice):
    config = tiny_config(num_hidden_layers=1)
    tensors = tiny_tensors(config)
    # Token 9 alone has this feature, which the first projections of the MLP then blow up.
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][9, 0] = 100
    tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
    for name in ("gate", "up"):
        tensors[f"model.layers.0.mlp.{name}_proj.weight"][:, 0] = 100
    path = write_checkpoint(tmp_path, config, tensors)
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", choice)
    with cuda_llm(path, precision="exact") as llm:
        expected, _ = llm.generate([[1, 8], [1, 9]], GREEDY)

    monkeypatch.setattr(driver.Gpu, "activation_type", lambda *_: "float16")
    with cuda_llm(path) as llm:
        with pytest.raises(EngineError, match=r"not finite.*--precision exact"):
            llm.generate([[1, 9]], GREEDY)
        assert llm.generate([[1, 8]], GREEDY)[0].token_ids == expected.token_ids
    assert fallbacks(caplog) == []


@pytest.mark.parametrize(
    ("cause", "error", "remedy"),
    [
        (torch.OutOfMemoryError, SettingError, "--gpu-memory-utilization"),
        (torch.AcceleratorError, EngineError, "HALFBYTE_CUDA_KERNELS=plain"),
    ],
)
def test_a_failure_of_the_card_names_a_remedy(monkeypatch, cause, error, remedy):
    def fail(*_):
        raise cause

    monkeypatch.setattr(backend, "PagedCache", fail)
    with pytest.raises(error, match=f"making the cache.*{remedy}"):
        cuda_llm(CASE.path)


@pytest.mark.parametrize("cache_type", ["auto", "int8"])
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_a_block_takes_what_was_planned(precision, cache_type):
    ops, heads = open_backend("cuda", BackendOptions(precision, 1, cache_type)), Heads(6, 2, 48)
    cache = ops.allocate_cache(3, heads, blocks=5)
    taken = cache.blocks.nbytes + (0 if cache.scales is None else cache.scales.nbytes)
    assert taken == 5 * ops.cache_block_bytes(3, heads)


def test_closing_gives_the_card_its_memory_back_without_the_garbage_collector(monkeypatch):
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    gc.disable()
    try:
        with cuda_llm(CASE.path) as llm:
            runner, alive = llm._local.engine.runner, []
            held = [weakref.ref(runner._caches[0]), weakref.ref(runner._adapters)]
            del runner
            monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive.extend(r() for r in held))
        assert alive == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["HALFBYTE_CUDA_KERNELS", "HALFBYTE_CUDA_GRAPHS"])
def test_a_switch_with_an_unknown_value_is_refused(monkeypatch, name):
    monkeypatch.setenv(name, "off")
    with pytest.raises(SettingError, match=f"{name} is 'off'"):
        open_backend("cuda")
