"""The same request gives the same tokens and log-probabilities, whatever else is going on."""

import random

import pytest

from halfbyte import LLM, Sampling
from tests.support.matrix import sampled

_rng = random.Random(0)
PROMPTS = [_rng.choices(range(3, 512), k=length) for length in (1, 3, 31, 32, 33, 70)]
PROMPTS.append([*PROMPTS[-1][:64], 7, 8])
COMMON = {"max_tokens": 40, "ignore_eos": True, "logprobs": 2}
SAMPLINGS = [
    Sampling(temperature=0, **COMMON),
    Sampling(temperature=0.9, top_p=0.9, seed=1, **COMMON),
    Sampling(seed=2, repetition_penalty=1.3, frequency_penalty=0.5, prompt_logprobs=1, **COMMON),
]
REQUESTS = [(prompt, SAMPLINGS[0]) for prompt in PROMPTS]
REQUESTS += zip(PROMPTS[3:], SAMPLINGS[1:] * 2, strict=True)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("float32 fast", marks=pytest.mark.exhaustive),
        "float32 exact",
        "4-bit fast",
    ],
)
def load(request, tiny_checkpoint, trained_checkpoint):
    weights, precision = request.param.split()
    path = trained_checkpoint if weights == "4-bit" else tiny_checkpoint
    return lambda threads=1, **options: LLM(path, precision=precision, threads=threads, **options)


@pytest.fixture(scope="module")
def alone(load):
    completions = [load().generate([prompt], sampling)[0] for prompt, sampling in REQUESTS]
    assert all(len(completion.logprobs) == 40 for completion in completions)
    return completions


def together(llm):
    return llm.generate(*zip(*REQUESTS, strict=True))


@pytest.mark.parametrize("budget", sampled([1, 7, 33, 512], [1, 33]))
def test_batched_at_any_chunk_size(load, alone, budget):
    assert together(load(max_num_batched_tokens=budget)) == alone


@pytest.mark.parametrize("threads", sampled([2, 3], [3]))
def test_at_any_thread_count(load, alone, threads):
    assert together(load(threads=threads)) == alone


def test_from_the_cache(load, alone):
    llm = load()
    together(llm)
    again = together(llm)
    assert [completion.cached_tokens for completion in again[:7]] == [0, 0, 0, 0, 32, 64, 64]
    assert again == alone


def test_from_blocks_that_decoding_filled(load):
    llm, greedy = load(), SAMPLINGS[0]
    longer = PROMPTS[2] + llm.generate([PROMPTS[2]], greedy)[0].token_ids
    (warm,) = llm.generate([longer], greedy)
    assert warm.cached_tokens == 64
    assert [warm] == load().generate([longer], greedy)


def test_after_preemption(load, alone):
    with load() as roomy:
        llm = load(kv_cache_memory=6 * roomy._local.engine.runner.memory.block_bytes)
    assert together(llm) == alone
    engine = llm._local.engine
    assert engine.stats().preemptions > 0
    assert engine.stats().blocks_used == 0
    engine.check()
