"""The CUDA back end on two ranks: over NCCL with two GPUs, and with none, interpreted over gloo."""

from dataclasses import replace

import numpy as np
import pytest

from halfbyte import Sampling
from halfbyte.backends.cuda import driver
from halfbyte.backends.protocol import BackendOptions, StepLimits
from halfbyte.errors import EngineError
from halfbyte.runtime.runner import Runner
from tests.parallel.models import GREEDY, outputs, shape, write_gptq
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


def test_a_failed_draw_with_a_step_ahead_spares_the_ranks(tmp_path, thread_ranks, monkeypatch):
    def fail_once(*_):
        patch.undo()
        raise MemoryError("no room for logits")

    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    folder = write_gptq(tmp_path, 32, **shape(2, 1, 32, 64), num_hidden_layers=1)
    prompts = [[1, token] for token in range(50, 54)]
    with cuda_llm(folder, precision="exact", tensor_parallel_size=2) as llm:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Runner, "draw", fail_once)
            with pytest.raises(EngineError, match="no room for logits"):
                llm.generate(prompts, GREEDY)
        assert llm.generate(prompts, GREEDY)[0].token_ids == outputs(folder, 1, prompts[0])[1]


def test_large_and_small_cards_warm_up_alike():
    """Each warm-up run sums over the ranks, so one more on any card would wait for ever."""
    import torch

    from halfbyte.backends.cuda.backend import CudaBackend

    def warmed_up(gibibytes):
        ops, sizes = CudaBackend(0, BackendOptions(all_reduce=lambda x: x)), []
        ops.open_executor(None, StepLimits(2048, 256), 64, reused=True)
        ops.gpu = replace(ops.gpu, total_bytes=gibibytes << 30)
        ops.card = replace(ops.card, device=torch.device("meta"))  # as if not interpreted
        ops.warm_up(sizes.append)
        return sizes

    assert 2048 in warmed_up(24)
    assert warmed_up(24) == warmed_up(80)


def test_exact_sums_on_many_gpus_keep_their_order_in_bounded_memory(monkeypatch):
    import torch

    from halfbyte.runtime.ranks import collective

    def all_gather(terms, own):
        assert sum(term.nbytes for term in terms) <= 1000
        for term, factor in zip(terms, (1, 1e4, -1e4), strict=True):
            term.copy_(own * factor)

    monkeypatch.setattr(collective, "_GATHERED_BYTES", 1000)
    monkeypatch.setattr(collective.dist, "get_world_size", lambda: 3)
    monkeypatch.setattr(collective.dist, "all_gather", all_gather)
    x = torch.randn(7, 96)
    assert torch.equal(collective._gathered_sum(x.clone()), x + x * 1e4 + x * -1e4)
