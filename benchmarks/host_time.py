"""Measures the CPU time that Python takes for each step on a GPU. It needs no GPU.

    python -m benchmarks.host_time

All that runs on the host is real: the engine, the runner, the executor, the staging of indices and
the packing of draws. Replaying a graph and launching a kernel cost nothing, so launches are counted
instead. To compare with another version, run this file with that version's Python.
"""

import argparse
import ctypes
import os
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.gpu import checkpoint
from halfbyte import LLM, Sampling
from halfbyte.engine.engine import Engine

VOCAB = 32_000
PROMPT_TOKENS, OUTPUT_TOKENS = 32, 256
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "1 stream": (1, {"temperature": 0}),
    "60 streams, greedy": (60, {"temperature": 0}),
    "60 streams, temperature": (60, {"temperature": 0.8}),
    "60 streams, penalty": (60, {"temperature": 0.8, "repetition_penalty": 1.1}),
}


class Cost(NamedTuple):
    """The means of a decoding step."""

    engine_seconds: float  # alone, as it is in a process of `serve`
    seconds: float  # with the decoding of text, which `LLM` does in the same thread
    launches: float


class FreeGraph:
    """A CUDA graph that records and replays nothing."""

    def capture_begin(self, **_: object) -> None: ...

    def capture_end(self) -> None: ...

    def replay(self) -> None: ...


class FreeKernels:
    """Stands in for every kernel. The sampler's answers are random tokens."""

    def __init__(self) -> None:
        self.launches = 0
        self._answers = np.zeros((1 << 16, 4), np.int32)  # a token, no failure, and no scores
        self._answers[:, 0] = np.random.default_rng(0).integers(3, VOCAB, 1 << 16)
        self._address = self._answers.ctypes.data

    def launch(self, kernel: Any, *arguments: Any, **_: object) -> None:
        self.launches += 1
        if "answers" in kernel.arg_names:
            answers = arguments[kernel.arg_names.index("answers")]
            source = self._address + self.launches * 61 % 60_000 * self._answers.strides[0]
            ctypes.memmove(answers.data_ptr(), source, answers.nbytes)  # the cheapest way to write


def pretend_to_have_a_card() -> FreeKernels:
    os.environ["TRITON_INTERPRET"] = "1"
    import torch
    from triton.runtime.interpreter import InterpretedFunction

    from halfbyte.backends.cuda import backend, graphs

    kernels = FreeKernels()
    torch.set_num_threads(1)
    for owner, name, value in [
        (InterpretedFunction, "run", lambda *given, **named: kernels.launch(*given, **named)),
        (backend.CudaBackend, "warm_up", lambda ops, _: ops._run.trust()),
        (graphs.Graphs, "exist_on", staticmethod(lambda _: True)),
        (graphs, "disagreement", lambda *_: None),
        (torch.cuda, "CUDAGraph", FreeGraph),
        (torch.cuda, "graph_pool_handle", list),
        (torch.cuda, "Stream", lambda _: None),
        (torch.cuda, "stream", nullcontext),
        (torch.cuda, "synchronize", lambda _: None),
    ]:
        patch.object(owner, name, value).start()
    return kernels


def measure(llm: LLM, kernels: FreeKernels, streams: int, settings: dict[str, Any]) -> Cost:
    """Generates with `LLM`, and then gives the same requests to its engine alone."""
    marks: list[tuple[float, int]] = []
    added: list[Any] = []
    add, step = Engine.add, Engine.step

    def noting(engine: Engine, request: Any) -> None:
        added.append((engine, request))
        add(engine, request)

    def marking(*arguments: Any) -> Any:
        marks.append((time.thread_time(), kernels.launches))
        return step(*arguments)

    def means() -> Any:
        steps = np.diff(marks[4:-4], axis=0)  # the others read prompts, or end requests
        marks.clear()
        return steps.mean(axis=0)

    prompts = np.random.default_rng().integers(3, VOCAB, (streams, PROMPT_TOKENS)).tolist()
    with patch.object(Engine, "add", noting), patch.object(Engine, "step", marking):
        llm.generate(prompts, Sampling(max_tokens=OUTPUT_TOKENS, ignore_eos=True, **settings))
    whole_seconds, _ = means()
    for engine, request in added:
        engine.add(request)
    while engine.busy:
        marking(engine)
    engine_seconds, launches = means()
    return Cost(engine_seconds, whole_seconds, launches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5, help="the median of these is printed")
    rounds = parser.parse_args().rounds
    kernels = pretend_to_have_a_card()
    with tempfile.TemporaryDirectory() as folder:
        path = checkpoint.write(Path(folder), checkpoint.TOY | {"vocab_size": VOCAB})
        with LLM(path, device="cuda", threads=1, kv_cache_memory="32MiB") as llm:
            costs = [
                [measure(llm, kernels, *case) for case in CASES.values()] for _ in range(rounds)
            ]
    print(f"{'CPU time a step':24} {'engine':>9} {'with text':>10} {'launches':>9}")
    for name, own in zip(CASES, zip(*costs, strict=True), strict=True):
        engine, whole, launches = map(statistics.median, zip(*own, strict=True))
        print(f"{name:24} {engine * 1e6:6.0f} µs {whole * 1e6:7.0f} µs {launches:9.0f}")


if __name__ == "__main__":
    main()
