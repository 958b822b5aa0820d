import pytest

from halfbyte import LLM


@pytest.fixture(scope="module")
def llm(tiny_checkpoint):
    with LLM(tiny_checkpoint, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def trained(trained_checkpoint):
    with LLM(trained_checkpoint, threads=1) as llm:
        yield llm
