"""Gemma's and Qwen3.5's images on the CUDA back end."""

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from halfbyte.backends.cuda.driver import interpreting
from tests.support import graph_recorder, towers
from tests.support.corpus import ERROR_BOUNDS, relative_error
from tests.support.cuda import cuda_llm, fallbacks
from tests.support.images import noise
from tests.support.matrix import exhaustive, slow

MESSAGES = [{"role": "user", "content": [{"type": "image", "image": noise(32, 16)}]}]


@pytest.mark.parametrize(
    ("name", "kernels", "precision"),
    [
        slow("gemma3", "plain", "fast"),
        *(exhaustive(name, "plain", "fast") for name in ("gemma4_e", "qwen3_5")),
        *(exhaustive(name, "plain", "exact") for name in towers.KINDS),
        *(exhaustive(name, "triton", "exact") for name in ("gemma3", "gemma4", "qwen3_5")),
    ],
)
def test_an_image_gives_what_it_does_on_the_cpu(
    tmp_path_factory, monkeypatch, caplog, name, kernels, precision
):
    folder = towers.shared(tmp_path_factory, name)
    sampling = Sampling(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0)
    with LLM(folder, device="cpu", precision="exact", threads=1) as llm:
        logits, expected = llm.logits(MESSAGES), llm.chat(MESSAGES, sampling)
    if kernels == "plain":
        monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    elif interpreting():
        graph_recorder.install(monkeypatch)
    with cuda_llm(folder, precision=precision, max_num_batched_tokens=32) as llm:
        found = llm.chat(MESSAGES, sampling)
        if kernels == "plain":
            assert relative_error(llm.logits(MESSAGES), logits) < ERROR_BOUNDS[precision]
    assert fallbacks(caplog) == []
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=ERROR_BOUNDS[precision])
