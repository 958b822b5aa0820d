"""Runs `halfbyte batch` as a process."""

import multiprocessing
import os
import signal
import sys

from halfbyte.cli.main import main

# A suite that was started in the background hands down an ignored SIGINT.
_START = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"

THINKS = (
    "{% for m in messages %}{{ m.reasoning_content }}<think></think>{{ m.content }}{% endfor %}"
)
"""A template whose model reasons. With `THOUGHT` as its only choice, any model does."""
THOUGHT = "<think>maybe 5</think>7"


def command(*arguments, prelude=""):
    """`prelude` is Python that runs first, in the same process."""
    code = f"{_START}\n{prelude}\nfrom halfbyte.cli.main import main; main()"
    return [sys.executable, "-c", code, "batch", *map(str, arguments), "--threads", "1"]


def run_forked(*arguments, prelude="", stdin=b""):
    """Returns the exit status of a run in a copy of this process, which has no imports to wait for.

    Its output goes where this process's does. `stdin` must fit in a pipe.
    """

    def run():
        reading, writing = os.pipe()
        os.write(writing, stdin)
        os.close(writing)
        os.dup2(reading, 0)
        exec(prelude, {"signal": signal})
        sys.argv = ["halfbyte", "batch", *map(str, arguments), "--threads", "1"]
        main()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(120)
    status = child.exitcode
    child.kill()
    return status
