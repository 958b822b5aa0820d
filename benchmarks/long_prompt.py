"""A prompt of 92,500 tokens costs only its keys and values, and holds up no other stream.

    python -m benchmarks.long_prompt

The model is tiny, so that anything else that grew with the prompt would be large beside its cache.
Peak memory may grow by the cache and `ALLOWED_BYTES_A_TOKEN`, which is for the prompt's own ids. A
second stream is read throughout. It must get a token for each chunk of the prompt, and never wait
longer than `ALLOWED_GAP` average chunks take.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import get_args

import numpy as np

from benchmarks.resident import peak_resident, resident
from halfbyte import LLM, Sampling
from halfbyte.backends.protocol import BackendOptions, CacheType
from halfbyte.backends.select import open_backend
from halfbyte.runtime.memory import MemoryLimits, divide_memory, format_bytes
from halfbyte.runtime.planner import plan_checkpoint
from tests.support.tiny import write_tiny

ALLOWED_BYTES_A_TOKEN = 100
ALLOWED_FIXED_BYTES = 8 << 20  # huge pages that are partly used
CHUNK_TOKENS = 512
ALLOWED_GAP = 4  # average chunks; the last attends to twice as much as those


def beside_a_stream(llm: LLM, prompt: list[int]) -> list[float]:
    """The times of the prompt's start, of each of the stream's tokens, and of the prompt's end."""
    letter = llm.tokenize("a")[-1]  # so that each token is a piece of text
    stream = llm.stream("a", Sampling(temperature=0, allowed_token_ids=[letter], ignore_eos=True))
    next(stream)
    times = [time.perf_counter()]
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(llm.generate, [prompt], Sampling(temperature=0, max_tokens=1))
        while not answer.done():
            next(stream)
            times.append(time.perf_counter())
    answer.result()
    return [*times, time.perf_counter()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=92_500)
    parser.add_argument("--kv-cache-dtype", choices=get_args(CacheType), default="auto")
    options = parser.parse_args()
    tokens, cache_type = options.tokens, options.kv_cache_dtype
    chunks = tokens // CHUNK_TOKENS
    if chunks < 4 * ALLOWED_GAP:
        parser.error(f"with under {4 * ALLOWED_GAP * CHUNK_TOKENS} tokens, a stall could pass")
    prompt = np.random.default_rng(0).integers(3, 512, tokens).tolist()

    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny(folder, "mistral", max_position_embeddings=131_072, rope_theta=1e9)
        backend = open_backend("cpu", BackendOptions(threads=1, cache_type=cache_type))
        cache = divide_memory(plan_checkpoint(model), backend, None, MemoryLimits()).bytes_for(
            tokens
        )
        limits = {"max_model_len": tokens + 1, "max_num_batched_tokens": CHUNK_TOKENS}
        with LLM(model, device="cpu", draft="off", kv_cache_dtype=cache_type, **limits) as llm:
            # A whole chunk's activations are not growth.
            beside_a_stream(llm, prompt[-2 * CHUNK_TOKENS :])
            before = resident()
            times = beside_a_stream(llm, prompt)
            growth = peak_resident() - before

    gaps = [later - earlier for earlier, later in pairwise(times)]
    seconds = times[-1] - times[0]
    received, longest = len(gaps) - 1, max(gaps) / seconds * chunks
    print(f"{tokens:,} prompt tokens in {seconds:.1f} s")
    print(f"Peak memory grew by {format_bytes(growth)}; their cache takes {format_bytes(cache)}")
    print(
        f"The other stream got {received} tokens during {chunks} chunks; its longest gap was "
        f"{max(gaps):.2f} s, or {longest:.1f} average chunks"
    )
    allowed = cache + ALLOWED_BYTES_A_TOKEN * tokens + ALLOWED_FIXED_BYTES
    return int(growth > allowed or received < chunks or longest > ALLOWED_GAP)


if __name__ == "__main__":
    sys.exit(main())
