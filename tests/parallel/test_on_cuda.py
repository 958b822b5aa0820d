"""The CUDA back end on two ranks: over NCCL with two GPUs, and with none, interpreted over gloo."""

import numpy as np
import pytest

from halfbyte import Sampling
from halfbyte.backends.cuda import driver
from tests.parallel.models import outputs, shape, write_gptq
from tests.support.cuda import cuda_llm, fallbacks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(len(driver.visible_gpus()) == 1, reason="each rank needs a GPU"),
]


def test_ranks_that_run_ahead_say_what_the_cpu_says(tmp_path, caplog):
    sizes = shape(3, 1, 32, 96) | {"num_hidden_layers": 1}
    folder, prompt = write_gptq(tmp_path, 32, act_order=True, **sizes), [1, 50, 60]
    logits, ids = outputs(folder, 1, prompt)
    with cuda_llm(folder, precision="exact", tensor_parallel_size=2) as llm:
        np.testing.assert_allclose(llm.logits(prompt), logits, rtol=0, atol=1e-4)
        [found] = llm.generate([prompt], Sampling(temperature=0, max_tokens=4, ignore_eos=True))
    assert found.token_ids == ids
    assert fallbacks(caplog) == []
