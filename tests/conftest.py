"""Fixtures for the whole suite. Nothing here may import PyTorch, which takes seconds."""

import gc
import os
import signal
from contextlib import nullcontext

import pytest

from tests.support import corpus
from tests.support.cuda import gpus_hidden, interpret_unless_gpu
from tests.support.tiny import write_tiny

# A shell starts a background job with Ctrl-C ignored, which tests and their children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Tests share the cores, and matrices this small only lose by threads that spin.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
interpret_unless_gpu()  # before anything can import Triton


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only tests/cuda and test_on_cuda.py may take a GPU. A fixture would miss wider fixtures."""
    on_cuda = item.path.parent.name == "cuda" or item.path.name == "test_on_cuda.py"
    with nullcontext() if on_cuda else gpus_hidden():
        return (yield)


def pytest_runtest_teardown(item, nextitem):
    """Spares later collections the millions of objects that PyTorch and transformers define."""
    if nextitem and nextitem.path != item.path:
        gc.collect()
        gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks at exit


def pytest_terminal_summary(terminalreporter):
    if absent := " and ".join(root.name for root in corpus.absent()):
        terminalreporter.write_line(
            f"Of {absent}, only the bundled cases were tested: set HALFBYTE_CORPUS to test all."
        )


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A random two-layer Llama with a context of 2,048. Shared: never write to it."""
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def trained_checkpoint():
    """A 4-bit Mistral whose answer to "What is the capital of France?" is known, and then ends."""
    return corpus.case("gptq-4bit-g32-act-order").path


@pytest.fixture
def copy_case(tmp_path):
    """`copy_case("awq-gemm-g128")` -> a writable copy of that case of the corpus."""
    return lambda name: corpus.case(name).copy_to(tmp_path)


@pytest.fixture
def backend_class():
    """The class of the default back end, for patching."""
    from halfbyte.backends.cpu.backend import CpuBackend

    return CpuBackend


@pytest.fixture
def set_free_memory(monkeypatch, backend_class):
    """`set_free_memory(n)`: for this test, the machine has n bytes free."""
    return lambda count: monkeypatch.setattr(backend_class, "free_memory", lambda _: count)


@pytest.fixture
def spy_on_backend(monkeypatch, backend_class):
    """`spy_on_backend("linear")` -> a list that gains the arguments of each call of that method."""

    def spy(name):
        calls, method = [], getattr(backend_class, name)

        def record(backend, *arguments):
            calls.append(arguments)
            return method(backend, *arguments)

        monkeypatch.setattr(backend_class, name, record)
        return calls

    return spy


@pytest.fixture
def thread_ranks(monkeypatch):
    """For this test, `tensor_parallel_size` starts threads instead of processes."""
    from tests.support.ranks import ThreadRanks

    monkeypatch.setattr("halfbyte.runtime.ranks.model.RankProcesses", ThreadRanks)
