"""Graphs against no graphs: real ones on a GPU, and a strict recorder in the interpreter."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.gpu.checkpoint import TOY, TOY_MIXTURE
from benchmarks.gpu.checkpoint import write as checkpoint_in_awq
from halfbyte import Sampling
from halfbyte.backends.cuda import gemm
from halfbyte.backends.cuda.backend import CudaBackend
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.driver import interpreting
from halfbyte.backends.cuda.gemm_tiles import FEW_TOKENS
from halfbyte.backends.cuda.graphs import Graphs
from halfbyte.backends.cuda.kernels import Kernels
from halfbyte.backends.cuda.triton_layers import TritonLayers
from halfbyte.backends.protocol import AttentionSpec, BackendOptions, Batch, Heads, StepLimits
from tests.support import graph_recorder
from tests.support.adapters import write_each_kind
from tests.support.attention import row_width
from tests.support.cuda import cuda_llm, fallbacks
from tests.support.matrix import exhaustive
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

# They end at different times, and the first one crosses into a new block as it decodes.
PROMPTS = [list(range(3, 32)), [1, 5], [7], [8, 9, 4]]
SAMPLINGS = [Sampling(seed=n, max_tokens=n, ignore_eos=True, logprobs=0) for n in (7, 4, 3, 2)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    layers = 1 if interpreting() else 2
    return write_tiny(tmp_path_factory.mktemp("tiny"), "qwen3", num_hidden_layers=layers, **heads)


@pytest.fixture(scope="module")
def without_graphs(checkpoint):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HALFBYTE_CUDA_GRAPHS", "0")
        with cuda_llm(checkpoint) as llm:
            return llm.generate(PROMPTS, SAMPLINGS)


@pytest.fixture
def replays(monkeypatch):
    """A list that gains each graph that is replayed."""
    if interpreting():
        graph_recorder.install(monkeypatch)
    replayed, replay = [], torch.cuda.CUDAGraph.replay

    def count(graph):
        replayed.append(graph)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", count)
    return replayed


def test_graphs_give_the_same_bits(checkpoint, without_graphs, replays, caplog):
    with cuda_llm(checkpoint) as llm:
        assert llm.generate(PROMPTS, SAMPLINGS) == without_graphs
    assert fallbacks(caplog) == []
    assert len(set(replays)) >= 3
    assert len(replays) >= len(set(replays)) + 3  # beyond trying each one out


def test_graphs_go_on_when_every_kernel_but_attention_has_failed(
    trained_checkpoint, replays, monkeypatch, caplog
):
    def fail(*_, **__):
        raise RuntimeError("broken")

    for name in ("linear", "embed"):
        monkeypatch.setattr(gemm, name, fail)
    for name in ("add_rms_norm", "gated", "sample"):
        monkeypatch.setattr(TritonLayers, name, fail)
    with cuda_llm(trained_checkpoint) as llm:
        llm.generate(PROMPTS[2:3], SAMPLINGS[2])
    assert ["kernel failed" in line for line in fallbacks(caplog)] == [True] * 5
    assert len(replays) > len(set(replays))


@pytest.mark.parametrize("tensor_cores", [True, exhaustive(False)])
def test_a_replayed_mixture_follows_its_new_tokens_to_their_experts(
    tensor_cores, tmp_path, quick_start, replays, monkeypatch, caplog
):
    """Steps are padded, and the second prompt replays the graph that the first one recorded."""
    of = Card.of
    if not tensor_cores:
        monkeypatch.setattr(Card, "of", lambda *args: replace(of(*args), tensor_cores=False))
    path, length = checkpoint_in_awq(tmp_path, TOY_MIXTURE), 3 if tensor_cores else 33
    first, second = (list(range(start, start + length)) for start in (3, 200))
    with cuda_llm(path) as llm:
        llm.generate([first], SAMPLINGS[3])
        replays.clear()
        replayed = llm.generate([second], SAMPLINGS[3])
    assert (len(replays), fallbacks(caplog)) == (2, [])
    monkeypatch.setenv("HALFBYTE_CUDA_GRAPHS", "0")
    with cuda_llm(path) as llm:
        assert llm.generate([second], SAMPLINGS[3]) == replayed


@pytest.mark.exhaustive
@pytest.mark.usefixtures("products_in_one_order")
def test_a_replayed_step_follows_its_new_tokens_to_their_adapters(
    checkpoint, tmp_path, quick_start, replays, caplog
):
    adapters, sampling = write_each_kind(checkpoint, tmp_path), replace(SAMPLINGS[3], max_tokens=1)
    with cuda_llm(checkpoint, adapters=adapters) as llm:
        recorded = llm.generate([[7]] * 3, sampling, adapter=["narrow", "token", None])
        replays.clear()
        replayed = llm.generate([[7]] * 3, sampling, adapter=["token", "narrow", "narrow"])
    assert (len(replays), fallbacks(caplog)) == (2, [])
    assert replayed == [recorded[1], recorded[0], recorded[0]] != [recorded[2]] * 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about a tile's padding
@pytest.mark.usefixtures("products_in_one_order")
@pytest.mark.parametrize(
    "heads", [exhaustive(Heads(2, 1, 32)), Heads(2, 1, 48, latent=32)], ids=str
)
def test_a_replayed_short_run_has_its_own_positions_and_its_lone_tokens_bits(heads, replays):
    """The graph is recorded at a prompt's start, where nothing is split and no query scaled."""
    ops, table = CudaBackend(0, BackendOptions()), np.arange(17, dtype=np.int32)[None]
    ops._run.trust()
    cache = ops.allocate_cache(1, heads, table.size)
    cache.blocks.normal_()
    rows = ops.from_numpy(np.random.default_rng(0).normal(size=(4, row_width(heads))))
    spec = AttentionSpec(heads, None, 0, 0, query_scaling=(0.3, 522))

    def forward(batch, _):
        return ops.paged_attention(ops.take_rows(rows, batch.token_ids), spec, None, cache, batch)

    def step(ids, position):
        ids, count = np.int32(ids), np.arange(len(ids), dtype=np.int32)
        batch = Batch(ids, position + count, np.int32([0, len(ids)]), (table,))
        return executor.run(batch, count, None)[: len(ids)].clone()

    executor = ops.open_executor(forward, StepLimits(4, 1), 544, reused=True)
    step([3, 2, 1, 0], 0)
    replays.clear()
    run = step([0, 1, 2], 520)
    assert len(replays) == 1
    assert torch.equal(step([2], 522), run[2:])


def test_a_card_without_tensor_cores_has_graphs_of_few_tokens_and_of_many(
    tmp_path, quick_start, replays, monkeypatch, caplog
):
    of = Card.of
    monkeypatch.setattr(Card, "of", lambda *args: replace(of(*args), tensor_cores=False))
    path, prompt = checkpoint_in_awq(tmp_path, TOY), list(range(3, 4 + FEW_TOKENS))
    with cuda_llm(path) as llm:
        first, replayed = (llm.generate([prompt], SAMPLINGS[3]) for _ in range(2))
    assert (replayed, fallbacks(caplog)) == (first, [])
    assert len(set(replays[-2:])) == 2


def test_a_step_that_cannot_be_recorded_runs_without(
    checkpoint, without_graphs, replays, monkeypatch, caplog
):
    gated = CudaBackend.gated

    def waiting(backend, x, activation):
        x[0, 0].item()
        return gated(backend, x, activation)

    monkeypatch.setattr(CudaBackend, "gated", waiting)
    with cuda_llm(checkpoint) as llm:
        assert llm.generate(PROMPTS[1:2], SAMPLINGS[1]) == without_graphs[1:2]
    [line] = fallbacks(caplog)
    assert line.startswith("Running without CUDA graphs, which is slower: recording a step failed")
    assert replays == []


def test_lack_of_memory_for_one_graph_leaves_the_others(card, replays, caplog):
    kernels = Kernels(card, "triton")
    kernels.trust()
    graphs, x, runs = Graphs(kernels, alone=True), torch.ones((1, 4), device=card.device), []

    def step(size):
        runs.append(size)
        if runs == [1024, 1024]:  # while it is recorded
            raise torch.OutOfMemoryError
        return x + size

    for size in (1024, 1, 1024, 1):
        assert graphs.run(size, partial(step, size)).tolist() == [[size + 1] * 4]
    assert (runs, len(replays)) == ([1024, 1024, 1, 1, 1024], 2)
    assert fallbacks(caplog) == ["The largest steps run without CUDA graphs, for lack of memory."]


def test_a_graph_that_replays_wrongly_is_not_used(
    checkpoint, without_graphs, replays, monkeypatch, caplog
):
    gated, capture_begin = CudaBackend.gated, torch.cuda.CUDAGraph.capture_begin

    def begin_and_go_wrong(graph, **options):
        capture_begin(graph, **options)
        monkeypatch.setattr(CudaBackend, "gated", wrong_once)

    def wrong_once(backend, x, activation):
        monkeypatch.setattr(CudaBackend, "gated", gated)
        return gated(backend, x, activation).neg_()

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_and_go_wrong)
    with cuda_llm(checkpoint) as llm:
        assert llm.generate(PROMPTS[1:2], SAMPLINGS[1]) == without_graphs[1:2]
    [line] = fallbacks(caplog)
    assert "a replayed step is off by" in line


@pytest.mark.parametrize(("gibibytes", "largest"), [(24, 256), (80, 1024)])
def test_a_large_card_records_longer_steps(gibibytes, largest):
    ops, warmed_up = CudaBackend(0, BackendOptions()), []
    ops.gpu = replace(ops.gpu, total_bytes=gibibytes << 30)
    steps = ops.open_executor(lambda batch, _: batch, StepLimits(2048, 256), 2048, reused=True)
    steps._graphs = SimpleNamespace(run=lambda shape, _: shape[0])

    def recorded_size(tokens):
        ids = np.arange(tokens, dtype=np.int32)
        batch = Batch(ids, ids, np.array([0, tokens], np.int32), (ids[None, :64],))
        return size if isinstance(size := steps.run(batch, ids[:1], None), int) else None

    assert (recorded_size(largest - 1), recorded_size(largest + 1)) == (largest, None)
    ops.card = replace(ops.card, device=torch.device("meta"))  # as if not interpreted
    ops.warm_up(warmed_up.append)
    assert {recorded_size(tokens) for tokens in range(1, largest, 7)} <= set(warmed_up)


@pytest.mark.skipif(interpreting(), reason="the interpreter compiles nothing")
def test_no_request_compiles_a_kernel_or_records_a_graph(trained_checkpoint, monkeypatch):
    from triton import JITFunction

    late = []
    with cuda_llm(trained_checkpoint, max_model_len=400) as llm:
        monkeypatch.setattr(JITFunction, "_do_compile", lambda fn, key, *_: late.append(key))
        monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *_, **k: late.append(k))
        for count, length in [(1, 1), (1, 300), (3, 16), (60, 5), (200, 7)]:
            prompts = [[3 + index] * length for index in range(count)]
            llm.generate(prompts, Sampling(top_p=0.9, max_tokens=3, logprobs=2))
    assert late == []
