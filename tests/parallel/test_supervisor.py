"""What every child process has in common."""

import os
import signal
import socket

import psutil
import pytest

from halfbyte.runtime.supervisor import ChildProcess, Watchdog
from tests.support.server import is_gone, wait_until

CHILD = """
import os, signal, socket, sys
def main():
    with socket.socket(fileno=int(sys.argv[1])) as parent:
        parent.send(b"!")
        exec(parent.recv(100))
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    """A child from the working folder, and a socket on which it takes one line to run."""
    (tmp_path / "obedient.py").write_text(CHILD)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")
    ours, theirs = socket.socketpair()
    with theirs:
        process = ChildProcess("The child", "obedient", [theirs.fileno()])
    with ours:
        assert ours.recv(1) == b"!"
        yield process, ours
    process.stop()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 / 0", "ended with status 1; stderr has"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed (SIGKILL), most often for lack of"),
        ("os.kill(os.getpid(), signal.SIGUSR1)", "ended on a signal (User defined signal 1"),
    ],
)
def test_a_death_is_explained(child, line, cause):
    process, connection = child
    connection.send(line.encode())
    assert connection.recv(1) == b""
    assert process.cause_of_death().startswith(f"The child (process {process.pid}) {cause}")


def test_a_child_leaves_signals_to_its_parent(child):
    process, connection = child
    os.kill(process.pid, signal.SIGTERM)
    os.kill(process.pid, signal.SIGINT)
    connection.send(b"parent.send(b'alive')")
    assert connection.recv(5) == b"alive"


def test_a_child_that_waits_for_nothing_hangs(child):
    process, _ = child
    watchdog = Watchdog([process])
    assert [watchdog.check() for _ in range(14)] == [None] * 14
    assert watchdog.check().startswith(f"The child (process {process.pid}) has made no progress")
    watchdog.reset()
    assert watchdog.check() is None


@pytest.mark.parametrize("worker", ["", "os.fork() and os.wait()\n"], ids=["itself", "its child"])
def test_a_long_computation_is_no_hang_until_the_child_is_suspended(child, worker):
    process, connection = child
    spin = "p = os.getppid(); parent.send(b'!')\nwhile os.getppid() == p: pass"
    connection.send((worker + spin).encode())
    assert connection.recv(1) == b"!"
    root = psutil.Process(process.pid)
    (spinner,) = root.children() or [root]
    watchdog = Watchdog([process], checks=2)

    def check_after_more_work():
        before = sum(spinner.cpu_times()[:2])
        wait_until(lambda: sum(spinner.cpu_times()[:2]) > before + 0.03, "more CPU time")
        return watchdog.check()

    assert [check_after_more_work() for _ in range(3)] == [None] * 3
    root.suspend()
    wait_until(lambda: root.status() == psutil.STATUS_STOPPED, "the suspension")
    watchdog.check()
    assert watchdog.check().endswith("it is suspended.")
    root.resume()
    assert check_after_more_work() is None


def test_a_child_starts_after_the_working_folder_was_deleted(tmp_path, monkeypatch):
    (tmp_path / "quiet.py").write_text("def main(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend("relative")
    monkeypatch.setenv("PYTHONPATH", ".")
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    process = ChildProcess("The child", "quiet", [])
    wait_until(lambda: is_gone(psutil.Process(process.pid)), "its end")
    assert "with status 0" in process.cause_of_death()
