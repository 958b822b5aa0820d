"""Runs the GPU tests, then times the matrix product and a whole model.

    python -m benchmarks.gpu

It runs offline and needs nothing built or installed but PyTorch, Triton, pytest and the libraries
that read checkpoints. With TRITON_INTERPRET=1 and --tiny it runs without a GPU, to test itself.
"""

import argparse
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTS = ["tests/cuda/test_models.py", "tests/cuda/test_graphs.py"]
TINY_TESTS = ["-k", "test_the_kernels_give and awq-gemm-g128 and not onmt"]
TEST_SECONDS = 270
"""Whatever the tests do, this leaves the benchmark time to end within eight minutes."""

_WORKER_BYTES = 3 << 30


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["tests", "products", "model"], help="one part alone")
    parser.add_argument("--tiny", action="store_true", help="one test, and a toy's sizes")
    options = parser.parse_args()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    sys.path.insert(0, str(ROOT / "src"))
    os.environ["HF_HUB_OFFLINE"] = "1"

    from halfbyte.backends.select import open_budget
    from halfbyte.errors import HalfbyteError

    start = time.perf_counter()
    try:
        budget = open_budget("cuda")
        print(budget.description, flush=True)
        passed = True
        if options.only in (None, "tests"):
            passed = run_tests(budget.free_memory(), tiny=options.tiny)
        if options.only != "tests":
            run_benchmark(options.only, tiny=options.tiny)
    except HalfbyteError as error:
        print(error, file=sys.stderr)
        return 1
    if not passed:
        print("\nThe tests FAILED or did not finish, so trust no figure above.")
    print(f"\nDone in {time.perf_counter() - start:.0f} s.")
    return int(not passed)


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
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, process_group=0) as tests:
        try:
            return tests.wait(TEST_SECONDS) == 0
        except subprocess.TimeoutExpired:
            print(f"\nThe tests were stopped after {TEST_SECONDS} s. Compiled kernels are kept.")
            return False
        finally:
            if tests.poll() is None:
                os.killpg(tests.pid, signal.SIGKILL)


def run_benchmark(only: str | None, *, tiny: bool) -> None:
    from benchmarks.gpu import checkpoint, model, products
    from halfbyte.backends.select import open_backend

    bandwidth = open_backend("cuda").measure_bandwidth()
    print(f"\nMeasured bandwidth: {bandwidth / 1e9:,.0f} GB/s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = checkpoint.write(Path(folder), checkpoint.TOY if tiny else checkpoint.MISTRAL_7B)
        if only != "model":
            products.report(path, bandwidth, tiny=tiny)
        if only != "products":
            model.report(path, bandwidth, tiny=tiny)


if __name__ == "__main__":
    sys.exit(main())
