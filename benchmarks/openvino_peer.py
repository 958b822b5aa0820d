"""The second peer: OpenVINO GenAI's continuous batching, reading the same GGUF file.

It is installed in a folder of its own, without its telemetry package, and runs in its own process.
"""

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np

from benchmarks.programs import run
from benchmarks.random_models import VOCAB
from halfbyte.frontend.speed import Timing, Workload

VERSION = "2026.4.1"
_PACKAGES = ["openvino", "openvino-tokenizers", "openvino-genai"]
_STEP_TOKENS = 1024


class OpenVino:
    name = "OpenVINO"

    def __init__(self, folder: Path, threads: int) -> None:
        packages = folder / f"openvino-{VERSION}"
        if not (packages / "openvino_genai").exists():
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", packages]
            run(*pip, *(f"{name}=={VERSION}" for name in _PACKAGES))
        self._threads = threads
        self._environment = os.environ | {"PYTHONPATH": str(packages)}

    def time(self, model: Path, workloads: Sequence[Workload]) -> list[Timing]:
        command = [sys.executable, "-m", __name__, model, self._threads]
        output = run(
            *command, json.dumps([*map(astuple, workloads)]), environment=self._environment
        )
        seconds = json.loads(output.splitlines()[-1])
        return [Timing(workload, *pair) for workload, pair in zip(workloads, seconds, strict=True)]


def _measure(model: str, threads: int, workloads: Sequence[Workload]) -> list[tuple[float, float]]:
    """Returns each workload's seconds until every stream's first token, and from then on."""
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2  # GB, so that growing the cache is not timed
    scheduler.max_num_batched_tokens = _STEP_TOKENS
    pipeline = genai.ContinuousBatchingPipeline(
        model, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads}
    )
    rng = np.random.default_rng()

    def seconds(workload: Workload) -> tuple[float, float]:
        config = genai.GenerationConfig(max_new_tokens=workload.decode_steps + 1, ignore_eos=True)
        prompts = rng.integers(VOCAB, size=(workload.streams, 1, workload.prompt_tokens))
        start = time.perf_counter()
        handles = [
            pipeline.add_request(index, openvino.Tensor(prompt), config)
            for index, prompt in enumerate(prompts)
        ]
        while not all(handle.can_read() for handle in handles):
            pipeline.step()
        prefilled = time.perf_counter()
        while pipeline.has_non_finished_requests():
            pipeline.step()
        end = time.perf_counter()
        counts = {len(handle.read_all()[0].generated_ids) for handle in handles}
        if counts != {workload.decode_steps + 1}:
            sys.exit(f"OpenVINO generated {counts} tokens a stream for {workload}.")
        return prefilled - start, end - prefilled

    # It compiles kernels for each number of tokens in a step.
    for workload in workloads:
        seconds(
            replace(
                workload, prompt_tokens=min(workload.prompt_tokens, _STEP_TOKENS), decode_steps=1
            )
        )
    return [seconds(workload) for workload in workloads]


if __name__ == "__main__":
    _, path, thread_count, sizes = sys.argv
    print(json.dumps(_measure(path, int(thread_count), [Workload(*s) for s in json.loads(sizes)])))
