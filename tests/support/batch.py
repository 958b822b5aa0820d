"""Runs `halfbyte batch` as a process."""

import subprocess
import sys

# A suite that was started in the background hands down an ignored SIGINT.
_START = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"


def command(*arguments, prelude=""):
    """`prelude` is Python that runs first, in the same process."""
    code = f"{_START}\n{prelude}\nfrom halfbyte.cli.main import main; main()"
    return [sys.executable, "-c", code, "batch", *map(str, arguments), "--threads", "1"]


def run_process(*arguments, prelude="", stdin=b""):
    whole = command(*arguments, prelude=prelude)
    return subprocess.run(whole, input=stdin, capture_output=True, timeout=120)
