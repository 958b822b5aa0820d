"""halfbyte beside llama.cpp and OpenVINO: the same threads, taking turns in one run.

    python -m benchmarks.against_peers [SUITE ...] [--layers 32] [--rounds 3]

Prints Markdown tables. The peers, the models and the chart go in build/benchmarks.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import halfbyte
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.openvino_peer import OpenVino
from benchmarks.programs import run
from benchmarks.random_models import IQ_MODELS, random_model
from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import open_backend
from halfbyte.frontend.speed import CROWD, DECODING, PREFILL, Stopwatch, Timing, Workload
from halfbyte.machine import usable_cores
from halfbyte.native import ISA_VARIABLE
from halfbyte.options import Settings

FOLDER = Path(__file__).parents[1] / "build" / "benchmarks"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Hub ids, and the mixes to which llama.cpp quantizes them.
REAL_MODELS = {"granite-q4_k_m.gguf": ("ibm-granite/granite-3.1-1b-a400m-instruct", "Q4_K_M")}
READ_BY_OPENVINO = {"q4_0.gguf", "q4_k_m.gguf"}

# Linux starts a child's peak memory at its parent's, so a small process stands between them.
_WATCH = """
import resource, subprocess, sys, time
start, quiet = time.perf_counter(), subprocess.DEVNULL
subprocess.run(sys.argv[1:], stdout=quiet, stderr=quiet, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

Figures = dict[str, float]
Timer = Callable[[Sequence[Workload]], list[Timing]]
Measure = Callable[[Timer], Figures]
Entries = dict[str, Callable[[], Figures]]


def three_kinds_of_work(timer: Timer) -> Figures:
    decoding, prefill, crowd = timer([DECODING, PREFILL, CROWD])
    return {
        "Decoding": decoding.decode_rate,
        "Prefill": prefill.prefill_rate,
        "60 prompts": crowd.total_rate,
    }


def one_stream(timer: Timer) -> Figures:
    decoding, prefill = timer([DECODING, PREFILL])
    return {"Decoding": decoding.decode_rate, "Prefill": prefill.prefill_rate}


def long_context(timer: Timer) -> Figures:
    (timing,) = timer([Workload(1, 8192, 32)])
    return {"Decoding at 8,192": timing.decode_rate, "Prefill of 8,192": timing.prefill_rate}


def long_decoding(timer: Timer) -> Figures:
    (timing,) = timer([Workload(1, 16, 128)])
    return {"Decoding": timing.decode_rate}


def step_times(timer: Timer) -> Figures:
    timings = timer([Workload(streams, 1, 8) for streams in range(1, 9)])
    return {str(t.workload.streams): 1000 * t.workload.streams / t.decode_rate for t in timings}


def start_up(command: Sequence[object], model: Path) -> Figures:
    """Time and peak resident memory, mapped files included, with the model in the page cache."""
    files = list(model.iterdir()) if model.is_dir() else [model]
    subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)
    seconds, kibibytes = map(float, run(sys.executable, "-S", "-c", _WATCH, *command).split())
    size = sum(file.stat().st_size for file in files)
    return {
        "Seconds to the first token": seconds,
        "Peak memory / file": 1024 * kibibytes / size,
    }


@dataclass(frozen=True)
class Arena:
    llama_cpp: LlamaCpp
    layers: int
    rounds: int
    threads: int

    def model(self, name: str) -> Path:
        if name in REAL_MODELS:
            return self.llama_cpp.quantized(*REAL_MODELS[name])
        return random_model(FOLDER, name, self.layers)

    def ours(self, measure: Measure, model: Path | str, quantize: str | None = None) -> Figures:
        with Stopwatch(Settings(str(model), quantize=quantize, threads=self.threads)) as stopwatch:
            return measure(lambda workloads: [*map(stopwatch.time, workloads)])

    def bandwidth_share(self, name: str) -> Figures:
        with Stopwatch(Settings(str(self.model(name)), threads=self.threads)) as stopwatch:
            read = stopwatch.time(DECODING).decode_rate * stopwatch.bytes_per_step
            most = stopwatch.measure_bandwidth()
        return {"Decoding, GB/s": read / 1e9, "Memory, GB/s": most / 1e9, "Share": read / most}

    def entries(self, measure: Measure, *names: str) -> Entries:
        return {
            f"halfbyte, {name}": partial(self.ours, measure, self.model(name)) for name in names
        }

    def peer_entries(self, measure: Measure, name: str) -> Entries:
        """Returns an entry for each peer that reads the file. OpenVINO cannot be held to AVX2."""
        peers: list[LlamaCpp | OpenVino] = [self.llama_cpp]
        if name in READ_BY_OPENVINO and ISA_VARIABLE not in os.environ:
            peers.append(OpenVino(FOLDER, self.threads))
        return {
            f"{peer.name}, {name}": partial(measure, partial(peer.time, self.model(name)))
            for peer in peers
        }

    def start_ups(self, *names: str) -> tuple[Entries, Entries]:
        """Returns entries for `halfbyte generate` on each model, and for llama.cpp on the first."""
        compileall.compile_dir(Path(halfbyte.__file__).parent, quiet=1)  # as installing does
        generate = [Path(sys.executable).with_name("halfbyte"), "generate", "--raw"]
        generate += ["--max-tokens", 1, "--threads", self.threads]
        models = list(map(self.model, names))
        theirs = partial(start_up, self.llama_cpp.first_token_command(models[0]), models[0])
        ours = {
            f"halfbyte, {name}": partial(start_up, [*generate, model, "Hello"], model)
            for name, model in zip(names, models, strict=True)
        }
        return ours, {f"llama.cpp, {names[0]}": theirs}

    def compare(self, title: str, entries: Entries, beside: Entries) -> dict[str, Figures]:
        """Prints the median figures, and the median of each round's ratio to those `beside`."""
        results: dict[str, list[Figures]] = {name: [] for name in beside | entries}
        for _ in range(self.rounds):
            for name, measure in (beside | entries).items():
                results[name].append(measure())
                print(name, {k: round(v, 2) for k, v in results[name][-1].items()}, file=sys.stderr)
        medians = {
            name: {key: statistics.median(r[key] for r in rounds) for key in rounds[0]}
            for name, rounds in results.items()
        }

        def cell(name: str, key: str) -> str:
            ratios = [
                statistics.median(a[key] / b[key] for a, b in zip(*pair, strict=True))
                for pair in ((results[name], results[other]) for other in beside if name in entries)
            ]
            shown = ", ".join(f"{ratio:.2f}x" for ratio in ratios)
            return f"{medians[name][key]:.3g}" + (f" ({shown})" if shown else "")

        keys = list(next(iter(medians.values())))
        print(f"\n| {title} | {' | '.join(keys)} |\n{'| --- ' * (len(keys) + 1)}|")
        for name in results:
            print(f"| {name} | {' | '.join(cell(name, key) for key in keys)} |", flush=True)
        return medians

    def against_peers(self, measure: Measure, gguf: str, *others: str) -> dict[str, Figures]:
        """Compares halfbyte, on a GGUF file and on other checkpoints, with peers on that file."""
        ours = self.entries(measure, gguf, *others)
        return self.compare("Tokens/s", ours, self.peer_entries(measure, gguf))

    def in_full(self, gguf: str) -> None:
        """Compares a model's speed, start and memory, and gives its share of the bandwidth."""
        self.against_peers(three_kinds_of_work, gguf)
        self.compare("Bandwidth", {f"halfbyte, {gguf}": partial(self.bandwidth_share, gguf)}, {})
        self.compare("Start-up", *self.start_ups(gguf))


def headline(arena: Arena) -> None:
    from benchmarks.chart import draw_chart

    rates = arena.against_peers(three_kinds_of_work, "q4_0.gguf", "gptq-g128")
    draw_chart(rates, FOLDER / "speed.svg")


def q4_k_m(arena: Arena) -> None:
    arena.against_peers(three_kinds_of_work, "q4_k_m.gguf")


def wide(arena: Arena) -> None:
    arena.against_peers(three_kinds_of_work, "q6_k.gguf")
    arena.against_peers(three_kinds_of_work, "q8_0.gguf")
    arena.against_peers(three_kinds_of_work, "bf16.gguf", "ct-fp8")


def iq(arena: Arena) -> None:
    for name in IQ_MODELS:
        arena.against_peers(one_stream, name)


def iq_memory(arena: Arena) -> None:
    arena.compare("Start-up", arena.start_ups(*IQ_MODELS)[0], {})


def experts(arena: Arena) -> None:
    arena.in_full("moe-q4_k_m.gguf")
    arena.in_full("granite-q4_k_m.gguf")


def qwen3_5(arena: Arena) -> None:
    arena.in_full("qwen3.5-q4_k_m.gguf")


def gemma4(arena: Arena) -> None:
    arena.in_full("gemma4-q4_k_m.gguf")


def gpt_oss(arena: Arena) -> None:
    arena.in_full("gpt-oss-mxfp4.gguf")


def formats(arena: Arena) -> None:
    others = arena.entries(three_kinds_of_work, "awq-g128", "gptq-g32-act-order", "bnb-nf4")
    arena.compare("Tokens/s", others, arena.entries(three_kinds_of_work, "gptq-g128"))


def batches(arena: Arena) -> None:
    arena.compare("Milliseconds a step, by streams", arena.entries(step_times, "gptq-g128"), {})


def context(arena: Arena) -> None:
    arena.against_peers(long_context, "q4_0.gguf")


def small(arena: Arena) -> None:
    q4_0 = arena.llama_cpp.quantized(SMALL_MODEL, "Q4_0")
    ours = {
        "halfbyte, the same file": partial(arena.ours, long_decoding, q4_0),
        "halfbyte, `--quantize int4`": partial(arena.ours, long_decoding, SMALL_MODEL, "int4"),
    }
    theirs = {"llama.cpp, Q4_0": partial(long_decoding, partial(arena.llama_cpp.time, q4_0))}
    arena.compare("SmolLM2-135M, tokens/s", ours, theirs)


def start(arena: Arena) -> None:
    arena.compare("Start-up", *arena.start_ups("q4_0.gguf", "gptq-g128"))


def memory(arena: Arena) -> None:
    names = ["q4_k_m.gguf", "gptq-g32-act-order", "awq-g128", "bnb-nf4", "ct-w4a16"]
    arena.compare("Start-up", *arena.start_ups(*names))


SUITES = {
    suite.__name__: suite
    for suite in (
        headline,
        q4_k_m,
        wide,
        iq,
        iq_memory,
        experts,
        qwen3_5,
        gemma4,
        gpt_oss,
        formats,
        batches,
        context,
        small,
        start,
        memory,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; or all")
    parser.add_argument("--layers", type=int, default=8, help="rounded up to a model's period")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {min(unknown)}; choose from {', '.join(SUITES)}")

    llama_cpp = LlamaCpp(FOLDER, options.threads)
    arena = Arena(llama_cpp, options.layers, options.rounds, options.threads)
    backend = open_backend("cpu", BackendOptions(threads=options.threads))
    print(f"halfbyte: {backend.description}; memory: {backend.measure_bandwidth() / 1e9:.1f} GB/s")
    print(f"llama.cpp: {' '.join(arena.llama_cpp.features(random_model(FOLDER, 'q4_0.gguf', 1)))}")
    print(f"{options.layers} layers; medians of {options.rounds} rounds")
    for name in options.suites or SUITES:
        SUITES[name](arena)


if __name__ == "__main__":
    main()
