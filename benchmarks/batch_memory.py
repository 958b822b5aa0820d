"""The peak resident memory of `halfbyte batch`, on 100,000 lines against 10,000.

    python -m benchmarks.batch_memory

The model is tiny, so that anything kept for each line is large beside it. The cache has a fixed
size, and every prompt is new. The longer run may take 1% more, which allows for the
allocator and comes to under 10 bytes a line.
"""

import argparse
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.batch import command

ALLOWED_GROWTH = 0.01
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
# In a process of its own, since a child's peak starts from its parent's size.
_WRITE_MODEL = "import sys; from tests.support.tiny import write_tiny; write_tiny(sys.argv[1])"


def peak_bytes(folder, lines):
    source, output, letters = folder / "in.txt", folder / "out.txt", random.Random(lines)
    with source.open("w") as file:
        for _ in range(lines):
            print("".join(letters.choices(string.ascii_lowercase, k=8)), file=file)
    options = "--max-tokens", 2, "--kv-cache-memory", "8MiB"
    arguments = command(folder / "model", "--src", source, "--output", output, *options)
    started = time.perf_counter()
    process = subprocess.Popen(arguments)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    with output.open("rb") as file:
        if process.returncode or sum(1 for _ in file) != lines:
            sys.exit("The run did not answer every line.")
    peak, seconds = usage.ru_maxrss * _RSS_UNIT, time.perf_counter() - started
    print(f"{lines:>9,} lines: {peak / 2**20:.2f} MiB, {seconds:.0f} s", flush=True)
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lines", type=int, default=100_000, help="in the longer run")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", _WRITE_MODEL, Path(folder, "model")], check=True)
        few, many = (peak_bytes(Path(folder), n) for n in (options.lines // 10, options.lines))
    growth = many / few - 1
    print(f"{growth:+.2%} (at most {ALLOWED_GROWTH:.0%})")
    sys.exit(growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
