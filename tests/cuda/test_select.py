"""Which device is chosen, and what is said, on machines whose driver and PyTorch are made up."""

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path

import pytest

from halfbyte.backends import select
from halfbyte.backends.cuda import budget, driver, installation
from halfbyte.backends.protocol import BackendOptions
from halfbyte.backends.select import open_backend, open_budget, resolve_device, usable_gpus
from halfbyte.errors import SettingError
from tests.support.corpus import REPOSITORY

GIB = 1 << 30
REMOVE = "pip uninstall -y torch"
FROM_PYPI = f'{REMOVE} && pip install ".[cuda]"'
CU = "pip install torch --index-url https://download.pytorch.org/whl/cu"

# Compiled against NVIDIA's header, which checks the names, signatures and attribute numbers.
DRIVER = """
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int setting(const char *name) { return atoi(getenv(name)); }
CUresult cuInit(unsigned flags) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return setting("GPUS") && (!visible || *visible) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}
CUresult cuDriverGetVersion(int *version) { *version = setting("DRIVER"); return 0; }
CUresult cuDeviceGetCount(int *count) { *count = setting("GPUS"); return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return 0; }
CUresult cuDeviceGetName(char *out, int n, CUdevice d) { snprintf(out, n, "Card %d", d); return 0; }
CUresult cuDeviceGetPCIBusId(char *out, int n, CUdevice d) { snprintf(out, n, "%d", d); return 0; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { *bytes = 24ull << 30; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = setting("SM") / 10; return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = setting("SM") % 10; return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 101376; return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 82; return 0;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}
struct memory { unsigned long long total, free, used; };
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **handle) {
  *handle = strcmp(id, "1") ? NULL : (void *)(1ull << 40);
  return 0;
}
int nvmlDeviceGetMemoryInfo(void *handle, struct memory *memory) {
  memory->total = 24ull << 30;
  memory->free = handle == (void *)(1ull << 40) ? 6ull << 30 : memory->total;
  return 0;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libdriver.so"
    headers = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "include"
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(path)


@pytest.fixture
def machine(monkeypatch, library, tmp_path):
    """Its second GPU, if it has one, has only 6 of its 24 GiB free."""

    def make(gpus=1, capability=86, cuda=13000, torch="2.11.0", built_for="13.0", triton=True):
        for name, value in {"GPUS": gpus, "SM": capability, "DRIVER": cuda}.items():
            monkeypatch.setenv(name, str(value))
        source = f"__version__ = {torch!r}\ncuda: Optional[str] = {built_for!r}\n"
        (tmp_path / "version.py").write_text(source)
        spec = ModuleSpec("", None, origin=str(tmp_path / "__init__.py"))
        installed = {"torch": spec if torch else None, "triton": spec if triton else None}
        monkeypatch.setattr(installation, "find_spec", installed.get)

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(driver, "CUDA_LIBRARY", library)
    monkeypatch.setattr(driver, "NVML_LIBRARY", library)
    driver.visible_gpus.cache_clear()
    select._warn_once.cache_clear()
    yield make
    driver.visible_gpus.cache_clear()


def test_the_driver_describes_each_card(machine):
    machine(gpus=2, capability=120)
    assert driver.visible_gpus()[1] == driver.Gpu(1, "Card 1", 120, 101_376, 82, 24 * GIB, "1")
    assert usable_gpus() == 2
    resolved = [resolve_device(name) for name in ("auto", "cpu", "cuda", "cuda:1")]
    assert resolved == ["cuda:0", "cpu", "cuda:0", "cuda:1"]


def test_without_a_gpu_auto_is_silent_and_cuda_is_refused(machine, caplog):
    machine(gpus=0)
    assert (resolve_device("auto"), usable_gpus(), caplog.messages) == ("cpu", 0, [])
    with pytest.raises(SettingError, match=r"no NVIDIA GPU is visible.*CUDA_VISIBLE_DEVICES"):
        open_backend("cuda")


def test_a_gpu_past_the_last_is_refused_with_those_there_are(machine):
    machine(gpus=2)
    with pytest.raises(SettingError, match="'cuda:0', 'cuda:1'"):
        resolve_device("cuda:2")


@pytest.mark.parametrize("name", ["gpu", "CUDA", "cuda:", "cuda:-1", "cuda:0,1", "", 0, None])
def test_other_names_are_refused(name):
    with pytest.raises(SettingError, match="use 'auto', 'cpu', 'cuda'"):
        resolve_device(name)


@pytest.mark.parametrize(
    ("setup", "remedy"),
    [
        ({"torch": None}, 'not installed. Run pip install ".[cuda]"'),
        ({"torch": "2.5.1+cu121", "built_for": "12.1"}, f"2.5 is too old. Run {FROM_PYPI}"),
        ({"built_for": None}, f"without CUDA. Run {FROM_PYPI}"),
        ({"cuda": 12040}, f"needs CUDA 13.0, and the driver has 12.4. Run {REMOVE} && {CU}126 &&"),
        ({"cuda": 12040}, "or build the Docker image with --build-arg CUDA=12.6."),
        ({"cuda": 12040, "torch": None}, f"not installed. Run {CU}126 && pip install"),
        ({"cuda": 12080, "built_for": None}, f"{CU}126"),
        ({"cuda": 12080, "capability": 120}, f"{CU}128"),
        ({"cuda": 11080}, "update it to 580 or later"),
        ({"capability": 70}, f"no code for compute capability 7.0. Run {REMOVE} && {CU}126"),
        ({"capability": 120, "built_for": "12.6"}, f"capability 12.0. Run {FROM_PYPI}"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_one_line_with_the_remedy(machine, caplog, setup, remedy):
    machine(**setup)
    assert [resolve_device("auto"), resolve_device("auto"), usable_gpus()] == ["cpu", "cpu", 0]
    [line] = caplog.messages
    assert line.startswith("Running on the CPU, not the Card 0")
    assert remedy in line
    with pytest.raises(SettingError) as refusal:
        resolve_device("cuda")
    assert remedy in str(refusal.value)


@pytest.mark.parametrize(
    ("setup", "precision", "description"),
    [
        ({}, "fast", "Card 0, Triton kernels, bfloat16"),
        ({}, "exact", "Card 0, Triton kernels, float32"),
        ({"capability": 75}, "fast", "Card 0, Triton kernels, float16"),
        ({"capability": 70, "built_for": "12.6"}, "fast", "Card 0, Triton kernels, float16"),
        ({"capability": 61, "built_for": "12.6"}, "fast", "Card 0, plain PyTorch, float16"),
        ({"triton": False}, "fast", "Card 0, plain PyTorch, bfloat16"),
    ],
)
def test_the_description_says_what_will_run(machine, setup, precision, description):
    machine(**setup)
    assert open_budget("auto", BackendOptions(precision)).description == description


def test_the_share_is_of_the_whole_card_and_is_cut_to_what_is_free(machine):
    machine(gpus=2)
    idle, busy = open_budget("cuda:0"), open_budget("cuda:1")
    kept = budget.CONTEXT_BYTES + budget.WORKSPACE_BYTES
    assert idle.usable_memory(0.5) == 12 * GIB - kept
    assert busy.usable_memory(0.125) == 3 * GIB - kept
    assert 4 * GIB < busy.usable_memory(0.9) <= 6 * GIB - kept
    assert idle.usable_memory(0.01) == 0


def test_memory_is_still_planned_without_the_management_library(machine, monkeypatch):
    machine(gpus=2)
    monkeypatch.setattr(driver, "NVML_LIBRARY", "libabsent.so")
    assert open_budget("cuda:1").free_memory() == 24 * GIB - budget.CONTEXT_BYTES


def test_tests_that_are_not_for_the_gpu_never_see_one(machine, library, tmp_path):
    machine(gpus=1)
    (tmp_path / "libcuda.so.1").symlink_to(library)
    source = """
import pytest, subprocess, sys
from halfbyte.backends.cuda import driver

@pytest.fixture(scope="session")
def counts():
    program = "from halfbyte.backends.cuda.driver import *; print(len(visible_gpus()))"
    return len(driver.visible_gpus()), int(subprocess.check_output([sys.executable, "-c", program]))

def test(counts):
    assert counts == (COUNT, COUNT)
"""
    for folder, count in [("before", 0), ("cuda", 1), ("later", 0)]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"test_{folder}.py").write_text(source.replace("COUNT", str(count)))
    variables = {
        "LD_LIBRARY_PATH": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(map(str, [REPOSITORY, REPOSITORY / "src"])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True)


def test_neither_the_cpu_nor_planning_for_a_gpu_imports_pytorch():
    program = """
import os, sys
from halfbyte.backends.select import open_backend, open_budget, usable_gpus
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="")
assert open_backend("auto").description.startswith("CPU") and usable_gpus() == 0
os.environ.update(TRITON_INTERPRET="1")
assert open_backend("auto").description.startswith("CPU")
assert open_budget("cuda").usable_memory(0.9) > 0
assert not {"torch", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
