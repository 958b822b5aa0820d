"""Container limits, instruction sets and threads."""

import multiprocessing
import os

import numpy as np
import pytest

from halfbyte import machine
from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import open_backend
from halfbyte.errors import SettingError
from halfbyte.quant.weight import DenseWeight

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "9000",
    "sys/fs/cgroup/pod/memory.current": "5000",
    "sys/fs/cgroup/pod/memory.stat": "anon 4700\nactive_file 100\ninactive_file 200",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "350000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.fixture
def eight_processors(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_cgroup_limits_count(tmp_path, eight_processors, files):
    write(tmp_path, files)
    assert machine.free_memory(tmp_path) == 4300
    assert machine.usable_cores(tmp_path) == 3


def test_hardware_threads_of_one_core_count_once(tmp_path, eight_processors):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write(tmp_path, {siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})
    assert machine.usable_cores(tmp_path) == 4


def test_the_environment_picks_the_instruction_set(monkeypatch):
    monkeypatch.setenv("HALFBYTE_ISA", "portable")
    assert (
        open_backend("cpu", BackendOptions(threads=1)).description
        == "CPU, portable kernels, 1 thread"
    )
    monkeypatch.setenv("HALFBYTE_ISA", "mmx")
    with pytest.raises(SettingError, match=r"'mmx'.*portable"):
        open_backend()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_survive_a_fork():
    ops, x = open_backend("cpu", BackendOptions(threads=3)), np.ones((2, 64), np.float32)
    linear = ops.load_linear([DenseWeight(np.ones((4096, 64), np.float32))])

    def check():
        assert (ops.linear(x, linear) == 64).all()

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
