"""Tests and times the CUDA back end on this machine's first GPU, and writes a report.

    python -m benchmarks.gpu

It runs offline and needs nothing built or installed but PyTorch, Triton, pytest and the libraries
that read checkpoints. With TRITON_INTERPRET=1 and --tiny it runs without a GPU, to test itself.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu import report

ROOT = Path(__file__).resolve().parents[2]
PARTS = "tests", "repeats", "products", "model", "mixture", "qwen3.5", "gemma4", "gpt-oss"
TESTS = ["tests/cuda/test_models.py", "tests/cuda/test_graphs.py"]
TINY_TESTS = ["-k", "test_the_kernels_give and awq-gemm-g128 and not onmt"]
TEST_SECONDS = 240
"""Whatever the tests do, this leaves the benchmark time to end within fifteen minutes."""

_WORKER_BYTES = 3 << 30
_TEST_CHARACTERS = 20_000  # of their output's end, so that the report fits in a bug report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, help="these parts alone")
    parser.add_argument("--tiny", action="store_true", help="one test, and a toy's sizes")
    parser.add_argument("--report", type=Path, default="gpu-report.md", help="the file to write")
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT / "src"))
    os.environ["HF_HUB_OFFLINE"] = "1"

    start = time.perf_counter()
    with report.writing(options.report), tempfile.TemporaryDirectory() as folder:
        failed = run_parts(options.only or PARTS, Path(folder), options.tiny)
        verdict = f"FAILED: {', '.join(failed)}. Trust no figure above" if failed else "All passed"
        print(f"\n{verdict}. It took {time.perf_counter() - start:.0f} s.")
    print(f"The report is {options.report}, ready to paste into a bug report.")
    return int(bool(failed))


def run_parts(names: Sequence[str], folder: Path, tiny: bool) -> list[str]:
    """Returns the names of those that failed. One failure does not stop the rest."""
    if not succeeds(report.describe_machine):
        return ["opening the GPU"]

    from benchmarks.gpu import checkpoint, model, products, repeats
    from halfbyte.backends.select import open_backend, open_budget

    @cache
    def path() -> Path:
        return checkpoint.write(folder / "dense", checkpoint.TOY if tiny else checkpoint.MISTRAL_7B)

    @cache
    def bandwidth() -> float:
        measured = open_backend("cuda").measure_bandwidth()
        print(f"\nMeasured bandwidth: {measured / 1e9:,.0f} GB/s")
        return measured

    def another_model(name: str) -> bool:
        for earlier in folder.iterdir():  # so that one model's disk suffices
            shutil.rmtree(earlier)
        shape = checkpoint.MORE_MODELS[name][tiny]
        written = checkpoint.write(folder / name, shape)
        title = f"{shape['model_type']} with {shape['num_hidden_layers']} layers"
        steady = repeats.report_layers(written, tiny=tiny)
        model.report_briefly(written, title, bandwidth(), tiny=tiny)
        return steady

    parts = {
        "tests": lambda: run_tests(open_budget("cuda").free_memory(), tiny=tiny),
        "repeats": lambda: repeats.report(path(), tiny=tiny),
        "products": lambda: products.report(path(), bandwidth(), tiny=tiny),
        "model": lambda: model.report(path(), bandwidth(), tiny=tiny),
        **{name: partial(another_model, name) for name in checkpoint.MORE_MODELS},
    }
    return [name for name in PARTS if name in names and not succeeds(parts[name])]


def succeeds(part: Callable[[], bool | None]) -> bool:
    """Runs a part, which fails by returning False or by raising."""
    from halfbyte.errors import HalfbyteError

    try:
        return part() is not False
    except HalfbyteError as error:
        print(error)
    except Exception:
        print(traceback.format_exc())
    return False


def run_tests(free_bytes: int, *, tiny: bool) -> bool:
    """Compiling takes most of their time, so they run side by side where they can."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "slow or not slow", *TESTS]
    workers = min(len(os.sched_getaffinity(0)), free_bytes // _WORKER_BYTES, 16)
    if tiny:
        command += TINY_TESTS
    elif workers > 1 and find_spec("xdist"):
        command += ["--numprocesses", str(workers)]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), os.getenv("PYTHONPATH")])),
        "HALFBYTE_CORPUS": str(ROOT / "tests" / "data" / "checkpoints"),
        "OMP_NUM_THREADS": "1",
    }
    print(f"\nRunning the tests, for up to {TEST_SECONDS} s.")
    with tempfile.TemporaryFile("w+", encoding="utf-8") as log:
        options = {"stdout": log, "stderr": log, "cwd": ROOT, "env": os.environ | variables}
        with subprocess.Popen(command, process_group=0, **options) as tests:
            try:
                tests.wait(TEST_SECONDS)
            except subprocess.TimeoutExpired:
                print("They were stopped unfinished. Compiled kernels are kept for another run.")
            finally:
                if tests.poll() is None:
                    os.killpg(tests.pid, signal.SIGKILL)
        log.seek(0)
        print(log.read()[-_TEST_CHARACTERS:], end="")
    return tests.returncode == 0


if __name__ == "__main__":
    sys.exit(main())
