"""Times the whole model, through the same path that requests take."""

import time
from pathlib import Path

from halfbyte.frontend.speed import Stopwatch, Timing, Workload
from halfbyte.options import Settings
from halfbyte.sampling import Sampling

# One stream, a crowd, and a long prompt.
WORKLOADS = Workload(1, 32, 255), Workload(60, 32, 255), Workload(1, 2048, 0)
TINY_WORKLOADS = Workload(1, 2, 1), Workload(2, 2, 1), Workload(1, 8, 0)
H100_TARGETS = 350, 10_000
SAMPLINGS = {
    "greedy": Sampling(temperature=0),
    "temperature": Sampling(temperature=0.7),
    "temperature, penalty": Sampling(temperature=0.7, repetition_penalty=1.05),
}
_ENOUGH_SECONDS = 4  # a slow card times each workload once


def report(path: Path, bandwidth: float, *, tiny: bool) -> None:
    start, (*decoding, long) = time.perf_counter(), TINY_WORKLOADS if tiny else WORKLOADS
    with Stopwatch(Settings(str(path), device="cuda")) as stopwatch:
        started, most_steps = time.perf_counter() - start, bandwidth / stopwatch.bytes_per_step
        print(f"\nWhole model on {stopwatch.device}; started in {started:.0f} s")
        print(f"The bandwidth allows {most_steps:,.0f} readings of the weights a second.")
        print(f"{'workload':26}{'sampling':22}{'tokens/s':>9}{'of bandwidth':>14}", end="")
        print(f"{'H100 target':>13}{'of that':>9}")

        for work, target in zip(decoding, H100_TARGETS, strict=True):
            for name, sampling in list(SAMPLINGS.items())[-1 if tiny else 0 :]:
                rate = _generated_rate(_median(stopwatch, work, sampling, tiny))
                share = rate / work.streams / most_steps
                print(
                    f"{_label(work):26}{name:22}{rate:9,.0f}{share:14.0%}"
                    f"{target:13,}{rate / target:9.0%}"
                )
        _report_prompt(stopwatch, long, tiny)


def report_briefly(path: Path, title: str, bandwidth: float, *, tiny: bool) -> None:
    """A crowd reads more experts than one stream, so only that is held against the bandwidth."""
    start, (one, crowd, long) = time.perf_counter(), TINY_WORKLOADS if tiny else WORKLOADS
    with Stopwatch(Settings(str(path), device="cuda")) as stopwatch:
        started, most_steps = time.perf_counter() - start, bandwidth / stopwatch.bytes_per_step
        print(f"\n{title} on {stopwatch.device}; started in {started:.0f} s")
        for work in (one,) if tiny else (one, crowd):
            rate = _generated_rate(_median(stopwatch, work, SAMPLINGS["greedy"], tiny))
            share = f", {rate / most_steps:.0%} of bandwidth" if work is one else ""
            print(f"{_label(work)}: {rate:,.0f} tokens/s{share}")
        _report_prompt(stopwatch, long, tiny)


def _report_prompt(stopwatch: Stopwatch, work: Workload, tiny: bool) -> None:
    rate = _median(stopwatch, work, SAMPLINGS["greedy"], tiny).prefill_rate
    print(f"One prompt of {work.prompt_tokens:,}: {rate:,.0f} prompt tokens/s")


def _median(stopwatch: Stopwatch, work: Workload, sampling: Sampling, tiny: bool) -> Timing:
    timings, end = [], time.perf_counter() + (0 if tiny else _ENOUGH_SECONDS)
    while not timings or (len(timings) < 3 and time.perf_counter() < end):
        timings.append(stopwatch.time(work, sampling))
    return sorted(timings, key=lambda timing: timing.total_rate)[(len(timings) - 1) // 2]


def _label(work: Workload) -> str:
    return f"{work.streams} x ({work.prompt_tokens} in, {work.decode_steps + 1} out)"


def _generated_rate(timing: Timing) -> float:
    """The time includes reading the prompts."""
    tokens = timing.workload.streams * (timing.workload.decode_steps + 1)
    return tokens / (timing.prefill_seconds + timing.decode_seconds)
