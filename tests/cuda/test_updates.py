"""Adapters' updates on the card: each token gets its own, with the same bits among any others."""

import pytest

from halfbyte import LLM, Sampling
from halfbyte.backends.cuda.backend import CudaBackend
from halfbyte.backends.protocol import BackendOptions
from tests.support.adapters import write_each_kind
from tests.support.cuda import cuda_llm, fallbacks
from tests.support.matrix import exhaustive, slow
from tests.support.tiny import write_tiny
from tests.support.updates import check_updates


@pytest.mark.usefixtures("products_in_one_order")
@pytest.mark.parametrize(
    ("precision", "tolerance", "inputs"), [slow("fast", 3e-2, 1100), exhaustive("exact", 1e-5, 7)]
)
def test_the_kernels_are_right_and_independent(precision, tolerance, inputs, caplog):
    check_updates(CudaBackend(0, BackendOptions(precision)), inputs, tolerance)
    assert fallbacks(caplog) == []


def test_plain_operations_mix_adapters_as_the_processor_does(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    base = write_tiny(tmp_path / "base", num_hidden_layers=1)
    adapters, sampling = write_each_kind(base, tmp_path), Sampling(max_tokens=3, logprobs=0)
    options, names = {"adapters": adapters, "precision": "exact"}, [*adapters, None]
    found, expected = (
        llm.generate([[1, 5, 9]] * len(names), sampling, adapter=names)
        for llm in (cuda_llm(base, **options), LLM(base, device="cpu", threads=1, **options))
    )
    for one, other in zip(found, expected, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
