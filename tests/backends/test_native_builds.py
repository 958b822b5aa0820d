"""csrc/tests/kernel_test.cpp under sanitizers, and on processors that are emulated.

On Debian these need qemu-user, g++-aarch64-linux-gnu, libsimde-dev and clang-16.
Warnings are errors.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from halfbyte import _native

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FOR_ARM = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
]
exhaustive = pytest.mark.exhaustive
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulated from x86-64")


def build(name, flags, *definitions, target="all"):
    folder = ROOT / "build" / f"kernel-test-{name}"
    configure = ["cmake", "-S", ROOT, "-B", folder, "-DHALFBYTE_KERNEL_TEST=ON", *definitions]
    subprocess.run([*configure, f"-DCMAKE_CXX_FLAGS=-Werror {flags}"], check=True)
    subprocess.run(["cmake", "--build", folder, "-t", target, f"-j{os.cpu_count()}"], check=True)
    return folder / "kernel_test"


def checked_sets(*command):
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return [line.split()[1] for line in run.stdout.splitlines() if line.startswith("checked ")]


def sample_of(first, *others):
    return [first, *(pytest.param(name, marks=exhaustive) for name in others)]


@pytest.mark.parametrize("name", sample_of(*_native.instruction_sets()))
def test_under_address_and_undefined_behaviour_sanitizers(name):
    flags = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"
    assert checked_sets(build(f"sanitized-{name}", flags, f"-DHALFBYTE_ONLY={name}")) == [name]


# AMX's kernels take fewer than 16 tokens through AVX-512 VNNI, so they stand for both.
@pytest.mark.skipif("avx2" not in _native.instruction_sets(), reason="emulated with AVX2")
@pytest.mark.parametrize("name", sample_of("amx", "avx512_vnni", "avx512", "avx_vnni"))
def test_x86_extensions_by_emulation(name):
    program = build(name, "-O0", f"-DHALFBYTE_ONLY={name}", "-DHALFBYTE_EMULATE=ON")
    assert checked_sets(program) == [name]


CLANG = "-DCMAKE_CXX_COMPILER=clang++-16"  # the oldest that has all the C++20 that we use


def test_the_kernels_compile_with_clang():
    best = _native.instruction_sets()[0]
    build("clang-unoptimized", "-O0", CLANG, target=f"kernels_{best}")


@exhaustive
def test_the_kernels_as_clang_optimizes_them():
    program = build("clang", "-O3", CLANG)
    assert checked_sets(program) == _native.instruction_sets()


@on_x86
def test_the_arm_kernels_compile():
    build("arm-unoptimized", "-O0", "-DCMAKE_BUILD_TYPE=None", *FOR_ARM, target="kernels_neon")


@on_x86
@exhaustive
def test_arm_with_and_without_dot_products():
    program = build("arm", "-O2 -static", *FOR_ARM)
    assert checked_sets("qemu-aarch64", "-cpu", "neoverse-n1", program) == ["neon", "portable"]
    assert checked_sets("qemu-aarch64", "-cpu", "cortex-a72", program) == ["portable"]


@on_x86
@pytest.mark.parametrize(("processor", "chosen"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_the_installed_module_runs_on_older_processors(processor, chosen):
    script = (
        "import numpy as np; from halfbyte.backends.select import open_backend;"
        "from halfbyte.backends.protocol import BackendOptions;"
        "from halfbyte.quant.weight import DenseWeight;"
        "ops = open_backend('cpu', BackendOptions(threads=2));"
        "ones = np.ones((64, 64), np.float32);"
        "head = ops.load_linear([ops.quantize(DenseWeight(ones), 'int8')]);"
        "print(ops.description, round(float(ops.linear(ones, head).mean())))"
    )
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", script]
    env = os.environ | {"OPENBLAS_CORETYPE": processor}  # or NumPy obeys one set for the host
    run = subprocess.run(command, capture_output=True, text=True, env=env)
    assert run.stdout == f"CPU, {chosen} kernels, 2 threads 64\n", run.stderr
