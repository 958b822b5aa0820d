"""Fixtures for the whole suite. Nothing here may import PyTorch, which takes seconds."""

import os

import pytest

from tests.support import corpus
from tests.support.tiny import write_tiny

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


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
