"""A card's start-up has asked for every compilation that requests will.

Triton's own cache keys decide that, so it runs in a process that does not interpret. The card is
made up, its tensors are the processor's, and each launch stops where compiling would start.
"""

import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest

from halfbyte import LLM, Sampling
from halfbyte.backends.cuda import driver
from tests.support import corpus
from tests.support.ahead_of_time import pretend_to_have
from tests.support.cuda import compiling_environment, cuda_llm, typical_card
from tests.support.images import SEER, image_part, noise, text_part
from tests.support.matrix import sampled
from tests.support.mixtures import write_mixture

# With so many experts, tiles still grow beyond the batches that a dense model warms up with.
MIXTURE = {"num_experts": 24, "moe_intermediate_size": 32, "num_hidden_layers": 1}


@pytest.mark.slow
@pytest.mark.parametrize("capability", sampled([70, 75, 86, 90], [90]))
def test_no_request_needs_a_kernel_that_the_start_up_did_not(capability, tmp_path):
    arguments = capability, str(write_mixture(tmp_path, "qwen2_moe", **MIXTURE))
    program = f"import runpy; runpy.run_path({__file__!r})['serve_without_a_card']{arguments}"
    command = [sys.executable, "-c", program]
    subprocess.run(command, env=compiling_environment(), cwd=corpus.REPOSITORY, check=True)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_num_batched_tokens": 1},
        {"max_model_len": 2, "max_num_seqs": 3},
        {"max_model_len": 40, "max_num_batched_tokens": 100},
        {"kv_cache_memory": "70KiB"},
    ],
    ids=str,
)
def test_warming_up_keeps_within_tight_limits(tiny_checkpoint, limits, monkeypatch):
    from halfbyte.runtime.warm_up import warm_up

    monkeypatch.setenv("HALFBYTE_CUDA_KERNELS", "plain")
    llm = cuda_llm(tiny_checkpoint, **limits)
    runner = llm._local.engine.runner
    memory, batches, forward = runner.memory, [], runner.forward
    monkeypatch.setattr(runner, "forward", lambda b, rows: batches.append(b) or forward(b, rows))
    warm_up(runner, runner._adapters, 300)
    assert len(batches) == 2
    for batch in batches:
        assert 1 <= len(batch.token_ids) <= memory.step_tokens
        assert len(batch.block_tables[0]) <= memory.step_sequences
        assert batch.positions.max() < memory.max_model_len
        assert batch.block_tables[0].max() < memory.blocks


def serve_without_a_card(capability, mixture):
    asked, seer = compilations_on(capability), corpus.case(SEER).path
    for path, options in [
        (corpus.case("gptq-4bit-g32-act-order").path, {}),
        (
            corpus.case("gguf-q4-k-m").path,
            {"kv_cache_dtype": "int8", "max_num_batched_tokens": 100},
        ),
        (seer, {"max_num_batched_tokens": 40}),
        (mixture, {}),
    ]:
        asked.clear()
        with cuda_llm(path, **options) as llm:
            assert llm._local.engine.runner.device.split(", ")[1:-1] == ["Triton kernels"]
            warmed = set(asked)
            assert len(warmed) > 10
            make_requests(llm, with_images=path == seer)
            assert asked == warmed, asked - warmed


def make_requests(llm: LLM, *, with_images):
    samplings = [
        Sampling(temperature=0, max_tokens=2),
        Sampling(top_p=0.9, top_k=5, repetition_penalty=1.2, max_tokens=2, logprobs=6),
    ]
    for count, length in [(1, 1), (1, 16), (1, 33), (3, 21), (17, 2), (70, 5), (1, 130), (2, 200)]:
        for sampling in samplings:
            llm.generate([[3 + index] * length for index in range(count)], sampling)
    llm.logits([5] * 19)
    for size in [(8, 8), (30, 70), (64, 64), (100, 50), (300, 300)] if with_images else []:
        content = [image_part(noise(*size)), text_part("What is it?")]
        llm.chat([{"role": "user", "content": content}], samplings[0])


def compilations_on(capability):
    """Gives a set that gains the key of each compilation that is asked for."""
    import torch
    import triton

    from halfbyte.backends.cuda import backend, kernels
    from halfbyte.backends.cuda.card import Card

    asked = set()
    pretend_to_have(capability, (13, 0))
    card = replace(typical_card(capability), device=torch.device("cpu"))
    for owner, name, value in [
        (triton.JITFunction, "_do_compile", lambda fn, key, *_: asked.add((fn.__name__, key))),
        (driver, "interpreting", lambda: True),
        (Card, "of", lambda *_: card),
        (backend.CudaBackend, "free_memory", lambda _: 1 << 30),
        (backend, "graphs_wanted", lambda: False),
        # No kernel runs, so every result is zeros.
        (kernels, "disagreement", lambda *_: None),
        (kernels, "REPEATS", 0),
        (torch, "empty", torch.zeros),
        (torch, "empty_like", torch.zeros_like),
        (torch.Tensor, "new_empty", torch.Tensor.new_zeros),
    ]:
        patch.object(owner, name, value).start()
    return asked
