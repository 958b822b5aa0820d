"""Starts and stops child processes, such as the engine's, and explains their deaths and hangs.

Each child runs this module, which calls `main()` in the module that does the work. So every child
leaves signals to its parent, and exits when its parent does, however that ends.
"""

import importlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

CHECK_SECONDS = 1.0
"""The time between two checks of a `Watchdog`."""

_IDLE_SHARE = 0.01  # of a core; threads that only poll use less
_WATCH_SECONDS = 0.25
_EXIT_SECONDS = 5.0


class ChildProcess:
    """A Python process that runs `module.main()`, with `descriptors` and `arguments` in sys.argv.

    Args:
        name: Begins the sentence that explains its death.
        scratch: A folder that the child removes if it outlives its parent.
    """

    def __init__(
        self,
        name: str,
        module: str,
        descriptors: Sequence[int],
        arguments: Sequence[object] = (),
        scratch: str = "",
    ) -> None:
        words = map(str, (os.getpid(), scratch, module, *descriptors, *arguments))
        self._process = subprocess.Popen(
            # -P: the working directory may be a checkpoint, and none of it is imported.
            [sys.executable, "-P", "-m", __name__, *words],
            env=os.environ | {"PYTHONPATH": _search_path()},
            stdin=subprocess.DEVNULL,
            stdout=2,  # what libraries print is no result
            pass_fds=descriptors,
            process_group=0,  # Ctrl-C is for the parent
        )
        self.pid = self._process.pid
        self.name = f"{name} (process {self.pid})"

    def kill(self) -> None:
        """Returns at once. A child holds nothing that needs saving, so it gets no warning."""
        self._process.kill()

    def stop(self) -> None:
        """Kills it and waits. A finalizer or a signal handler may call this."""
        self.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)

    def cause_of_death(self) -> str:
        """Returns a sentence for the user, once the child's socket has closed."""
        try:
            status = self._process.wait(timeout=1)
        except subprocess.TimeoutExpired:
            return f"{self.name} stopped answering."
        if status == -signal.SIGKILL:
            return (
                f"{self.name} was killed (SIGKILL), most often for lack of memory; if so, lower "
                "--kv-cache-memory or --max-model-len."
            )
        how = (
            f"on a signal ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
        )
        return f"{self.name} ended {how}; stderr has what it last said."


class _Usage(NamedTuple):
    cpu_seconds: float
    suspended: bool


class Watchdog:
    """Tells a hang from a long step by the CPU time that children and their descendants use.

    It counts checks and not seconds, so a pause of the whole machine or container is no hang.
    """

    def __init__(self, children: Sequence[ChildProcess], checks: int = 15) -> None:
        self._children = children
        self._samples: deque[dict[int, _Usage]] = deque(maxlen=checks)

    def reset(self) -> None:
        """Starts counting afresh. Call it when the children answer, or owe no answer."""
        self._samples.clear()

    def check(self) -> str | None:
        """Returns a sentence for the user if the children hang. Call it while an answer is owed."""
        samples = self._samples
        samples.append(latest := self._sample())
        if len(samples) != samples.maxlen:
            return None
        seconds, before = len(samples) * CHECK_SECONDS, samples[0]
        working = {
            pid
            for pid, usage in latest.items()
            if pid not in before
            or usage.cpu_seconds - before[pid].cpu_seconds > _IDLE_SHARE * seconds
        }
        no_progress = f"has made no progress for {seconds:g} s"
        for child in self._children:  # a GPU's rank spins while it waits for a suspended one
            usages = (sample.get(child.pid) for sample in samples)
            if child.pid not in working and all(each and each.suspended for each in usages):
                return f"{child.name} {no_progress}: it is suspended."
        if working:
            return None
        names = " or ".join(child.name for child in self._children)
        return f"{names.capitalize()} {no_progress}, and uses no CPU time."

    def _sample(self) -> dict[int, _Usage]:
        import psutil  # every child imports this module, and most never need it

        usages = {}
        for child in self._children:
            with suppress(psutil.Error):  # a death is noticed by the closing of a socket
                root = psutil.Process(child.pid)
                for process in (root, *root.children(recursive=True)):
                    stopped = process.status() in (
                        psutil.STATUS_STOPPED,
                        psutil.STATUS_TRACING_STOP,
                    )
                    usages[process.pid] = _Usage(sum(process.cpu_times()[:4]), stopped)
        return usages


def _search_path() -> str:
    """Returns ours, to which a notebook may have added the folder that has halfbyte or PyTorch.

    Unless PYTHONPATH names them, it leaves out the working folder and the script's, where a
    `profile.py` would stand in for Python's own.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "<none>"
    own = {_real_path("."), str(Path(_real_path(script)).parent)}
    own -= set(map(_real_path, filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))))
    folders = (entry for entry in sys.path if isinstance(entry, str))
    return os.pathsep.join(entry for entry in folders if _real_path(entry) not in {*own, ""})


def _real_path(path: str) -> str:
    """Returns "" for a relative path if the working folder has been deleted."""
    try:
        return os.path.realpath(path)
    except FileNotFoundError:
        return ""


def _exit_with(parent: int, scratch: str) -> NoReturn:
    """Polls for the parent's end. A busy child reads no socket, and a fork would keep one open."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _run_child() -> NoReturn:
    # A service manager may signal every process at once, and a drain needs them all.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _, parent, scratch, *sys.argv = sys.argv
    threading.Thread(target=_exit_with, args=(int(parent), scratch), daemon=True).start()
    # No orderly end of the interpreter, which would wait for other ranks or report false leaks.
    try:
        importlib.import_module(sys.argv[0]).main()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _run_child()
