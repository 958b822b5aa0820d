"""halfbyte beside llama.cpp: the same threads, taking turns in one run, medians of a few rounds.

    python -m benchmarks.against_llama_cpp [SUITE ...] [--layers 32] [--rounds 3]

Prints Markdown tables. The peer's build, the models and the chart go in build/benchmarks.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import halfbyte
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.random_models import random_model
from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import open_backend
from halfbyte.frontend.speed import CROWD, DECODING, PREFILL, Stopwatch, Timing, Workload
from halfbyte.machine import usable_cores
from halfbyte.options import Settings

FOLDER = Path(__file__).parents[1] / "build" / "benchmarks"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Figures = dict[str, float]
Timer = Callable[[Workload], Timing]
Measure = Callable[[Timer], Figures]


def three_kinds_of_work(timer: Timer) -> Figures:
    return {
        "Decoding": timer(DECODING).decode_rate,
        "Prefill": timer(PREFILL).prefill_rate,
        "60 prompts": timer(CROWD).total_rate,
    }


def long_context(timer: Timer) -> Figures:
    timing = timer(Workload(1, 8192, 32))
    return {"Decoding at 8,192": timing.decode_rate, "Prefill of 8,192": timing.prefill_rate}


def long_decoding(timer: Timer) -> Figures:
    return {"Decoding": timer(Workload(1, 16, 128)).decode_rate}


def step_times(timer: Timer) -> Figures:
    timings = [timer(Workload(streams, 1, 8)) for streams in range(1, 9)]
    return {str(t.workload.streams): 1000 * t.workload.streams / t.decode_rate for t in timings}


def start_up(command: Sequence[object], model: Path) -> Figures:
    """Time and peak resident memory, mapped files included, with the model in the page cache."""
    files = list(model.iterdir()) if model.is_dir() else [model]
    subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)
    quiet = subprocess.DEVNULL
    start = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), stdin=quiet, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    size = sum(file.stat().st_size for file in files)
    return {
        "Seconds to the first token": seconds,
        "Peak memory / file": 1024 * usage.ru_maxrss / size,
    }


@dataclass(frozen=True)
class Arena:
    peer: LlamaCpp
    layers: int
    rounds: int
    threads: int

    def model(self, name: str) -> Path:
        return random_model(FOLDER, name, self.layers)

    def ours(self, measure: Measure, model: Path | str, quantize: str | None = None) -> Figures:
        with Stopwatch(Settings(str(model), quantize=quantize, threads=self.threads)) as stopwatch:
            return measure(stopwatch.time)

    def theirs(self, measure: Measure, model: Path) -> Figures:
        return measure(partial(self.peer.time, model))

    def entries(
        self, measure: Measure, theirs: str | None, *ours: str
    ) -> dict[str, Callable[[], Figures]]:
        peer = (
            {f"llama.cpp, {theirs}": partial(self.theirs, measure, self.model(theirs))}
            if theirs
            else {}
        )
        return peer | {
            f"halfbyte, {name}": partial(self.ours, measure, self.model(name)) for name in ours
        }

    def start_ups(self, *names: str) -> dict[str, Callable[[], Figures]]:
        """llama.cpp on the first model, then `halfbyte generate` on each."""
        compileall.compile_dir(Path(halfbyte.__file__).parent, quiet=1)  # as installing does
        generate = [Path(sys.executable).with_name("halfbyte"), "generate", "--raw"]
        generate += ["--max-tokens", 1, "--threads", self.threads]
        models = list(map(self.model, names))
        theirs = partial(start_up, self.peer.first_token_command(models[0]), models[0])
        return {f"llama.cpp, {names[0]}": theirs} | {
            f"halfbyte, {name}": partial(start_up, [*generate, model, "Hello"], model)
            for name, model in zip(names, models, strict=True)
        }

    def compare(
        self, title: str, entries: Mapping[str, Callable[[], Figures]]
    ) -> dict[str, Figures]:
        """Prints each entry's medians, and their ratios to the first entry's."""
        results: dict[str, list[Figures]] = {name: [] for name in entries}
        for _ in range(self.rounds):
            for name, run in entries.items():
                results[name].append(run())
                print(name, {k: round(v, 2) for k, v in results[name][-1].items()}, file=sys.stderr)
        medians = {
            name: {key: statistics.median(r[key] for r in rounds) for key in rounds[0]}
            for name, rounds in results.items()
        }
        base = next(iter(medians.values()))
        print(f"\n| {title} | {' | '.join(base)} |\n{'| --- ' * (len(base) + 1)}|")
        for name, figures in medians.items():
            cells = [
                f"{value:.3g}" + ("" if figures is base else f" ({value / base[key]:.2f}x)")
                for key, value in figures.items()
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        return medians


def headline(arena: Arena) -> None:
    from benchmarks.chart import draw_chart

    entries = arena.entries(three_kinds_of_work, "q4_0.gguf", "q4_0.gguf", "gptq-g128")
    draw_chart(arena.compare("Tokens/s", entries), FOLDER / "speed.svg")


def formats(arena: Arena) -> None:
    names = ["gptq-g128", "awq-g128", "gptq-g32-act-order", "bnb-nf4", "q4_k_m.gguf"]
    arena.compare("Tokens/s", arena.entries(three_kinds_of_work, None, *names))


def gguf(arena: Arena) -> None:
    for name in ["q4_k_m.gguf", "q6_k.gguf", "q8_0.gguf"]:
        arena.compare("Tokens/s", arena.entries(three_kinds_of_work, name, name))


def batches(arena: Arena) -> None:
    arena.compare("Milliseconds a step, by streams", arena.entries(step_times, None, "gptq-g128"))


def context(arena: Arena) -> None:
    arena.compare("Tokens/s", arena.entries(long_context, "q4_0.gguf", "q4_0.gguf"))


def small(arena: Arena) -> None:
    q4_0 = arena.peer.q4_0_of(SMALL_MODEL)
    entries = {
        "llama.cpp, Q4_0": partial(arena.theirs, long_decoding, q4_0),
        "halfbyte, the same file": partial(arena.ours, long_decoding, q4_0),
        "halfbyte, `--quantize int4`": partial(arena.ours, long_decoding, SMALL_MODEL, "int4"),
    }
    arena.compare("SmolLM2-135M, tokens/s", entries)


def start(arena: Arena) -> None:
    arena.compare("Start-up", arena.start_ups("q4_0.gguf", "gptq-g128"))


def memory(arena: Arena) -> None:
    names = ["q4_k_m.gguf", "gptq-g32-act-order", "awq-g128", "bnb-nf4", "ct-w4a16"]
    arena.compare("Start-up", arena.start_ups(*names))


SUITES = {s.__name__: s for s in (headline, formats, gguf, batches, context, small, start, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; or all")
    parser.add_argument("--layers", type=int, default=8, help="Mistral-7B has 32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {min(unknown)}; choose from {', '.join(SUITES)}")

    arena = Arena(
        LlamaCpp(FOLDER, options.threads), options.layers, options.rounds, options.threads
    )
    backend = open_backend("cpu", BackendOptions(threads=options.threads))
    print(f"halfbyte: {backend.description}; memory: {backend.measure_bandwidth() / 1e9:.1f} GB/s")
    print(f"llama.cpp: {' '.join(arena.peer.features(random_model(FOLDER, 'q4_0.gguf', 1)))}")
    print(f"{options.layers} layers; medians of {options.rounds} rounds")
    for name in options.suites or SUITES:
        SUITES[name](arena)


if __name__ == "__main__":
    main()
