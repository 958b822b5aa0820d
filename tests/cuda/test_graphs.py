"""Graphs against no graphs: real ones on a GPU, and a strict recorder in the interpreter."""

import pytest
import torch

from halfbyte import Sampling
from halfbyte.backends.cuda.backend import CudaBackend
from halfbyte.backends.cuda.driver import interpreting
from tests.support import graph_recorder
from tests.support.cuda import cuda_llm, fallbacks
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
