"""Times the whole model, through the same path that requests take."""

import time
from pathlib import Path

from halfbyte.frontend.speed import Stopwatch, Timing, Workload
from halfbyte.options import Settings

# One stream, a crowd, and a long prompt.
WORKLOADS = Workload(1, 32, 255), Workload(60, 32, 255), Workload(1, 2048, 0)
TINY_WORKLOADS = Workload(1, 2, 1), Workload(2, 2, 1), Workload(1, 8, 0)
H100_TARGETS = 300, 8000


def report(path: Path, bandwidth: float, *, tiny: bool) -> None:
    start = time.perf_counter()
    with Stopwatch(Settings(str(path), device="cuda")) as stopwatch:
        print(
            f"\nWhole model on {stopwatch.device}; started in {time.perf_counter() - start:.0f} s"
        )

        def median(workload: Workload) -> Timing:
            timings = [stopwatch.time(workload) for _ in range(1 if tiny else 3)]
            return sorted(timings, key=lambda timing: timing.total_rate)[len(timings) // 2]

        one, crowd, long = map(median, TINY_WORKLOADS if tiny else WORKLOADS)
        most_steps = bandwidth / stopwatch.bytes_per_step

    print(f"At the measured bandwidth, the weights can be read {most_steps:,.0f} times a second.")
    for timing, target in zip((one, crowd), H100_TARGETS, strict=True):
        work, rate = timing.workload, _generated_rate(timing)
        print(
            f"{work.streams:3} x ({work.prompt_tokens} in, {work.decode_steps + 1} out): "
            f"{rate:8,.0f} generated tokens/s, {rate / work.streams / most_steps:4.0%} of "
            f"bandwidth (the aim on an H100 is {target:,})"
        )
    print(f"  1 x ({long.workload.prompt_tokens} in): {long.prefill_rate:,.0f} prompt tokens/s")


def _generated_rate(timing: Timing) -> float:
    """The time includes reading the prompts."""
    tokens = timing.workload.streams * (timing.workload.decode_steps + 1)
    return tokens / (timing.prefill_seconds + timing.decode_seconds)
