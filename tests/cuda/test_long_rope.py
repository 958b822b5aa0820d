"""LongRoPE, partial rotation and fused tensors on the CUDA back end."""

import numpy as np
import pytest

from halfbyte import LLM, Sampling
from tests.models.reference import random_ids
from tests.models.test_phi3 import MINI
from tests.support.cuda import cuda_llm, fallbacks
from tests.support.tiny import write_tiny


@pytest.mark.slow
def test_a_sequence_outgrows_the_short_factors_as_on_the_cpu(tmp_path, caplog):
    folder = write_tiny(tmp_path, "phi3", **MINI | {"original_max_position_embeddings": 8})
    prompts = [random_ids(7), random_ids(3)]
    sampling = Sampling(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    with cuda_llm(folder, precision="exact") as llm:
        found = llm.generate(prompts, sampling)
    assert fallbacks(caplog) == []
    with LLM(folder, device="cpu", precision="exact") as llm:
        for one, expected in zip(found, llm.generate(prompts, sampling), strict=True):
            assert one.token_ids == expected.token_ids
            np.testing.assert_allclose(one.logprobs, expected.logprobs, atol=1e-3)
