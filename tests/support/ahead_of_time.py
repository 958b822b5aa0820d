"""Compiles Triton kernels for cards that are not here, just as start-up and a launch would.

    def launches(card, versions):  # at the top level of a module
        versions["activate"][0].run(torch.empty((1, 4096), dtype=card.dtype), GELU)
        yield "one token"  # labels the launches since the last label

    for kernel in compile_launches(launches, Machine(86, "3.8.0")):
        assert not kernel.spilled_bytes

The product's own code sets up the compiler and launches, so arguments are specialized as they would
be on the card, but no kernel runs. Each machine has a process of its own, with its own Triton.
"""

import fcntl
import os
import pickle
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from tests.support.corpus import REPOSITORY
from tests.support.cuda import compiling_environment, typical_card
from tests.support.environments import environment
from tests.support.machine_code import instructions


class Machine(NamedTuple):
    capability: int
    triton: str
    driver: tuple[int, int] = (13, 0)  # the newest CUDA that it runs
    precision: str = "fast"

    def __str__(self):
        cuda = ".".join(map(str, self.driver))
        return f"sm_{self.capability}-triton{self.triton}-cuda{cuda}-{self.precision}"


@dataclass(frozen=True, repr=False)
class Compiled:
    label: object
    name: str
    key: str  # equal for launches that share one compilation
    assembler: tuple[int, int]
    shared_bytes: int
    ir: str  # Triton's own, with layouts
    ptx: str
    cubin: bytes
    lowerings: tuple[str, str] | None  # for a T4: its LLVM IR, and Ampere's from the same plan

    @property
    def uses_tensor_cores(self):
        return bool(re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", self.ptx))

    @cached_property
    def spilled_bytes(self):
        """A thread's stack and local memory."""
        usage = dict(re.findall(r"(\w+):(\d+)", _dump(self.cubin, "-res-usage")))
        return int(usage["STACK"]) + int(usage["LOCAL"])

    @cached_property
    def code(self):
        return disassemble(self.cubin)

    def __repr__(self):
        return f"{self.name} ({self.label})"


def compile_launches(launches, machine):
    """A `Compiled` for each launch that `launches(card, versions)` makes."""
    python = _python_with(machine.triton)
    paths = filter(None, [str(REPOSITORY / "src"), os.getenv("PYTHONPATH")])
    variables = compiling_environment() | {"PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange"
        exchange.write_bytes(pickle.dumps((launches, machine)))
        program = f"from {__name__} import _serve; _serve({str(exchange)!r})"
        subprocess.run([python, "-c", program], env=variables, cwd=REPOSITORY, check=True)
        return pickle.loads(exchange.read_bytes())


def disassemble(cubin):
    return instructions(_dump(cubin, "-sass"))


def pretend_to_have(capability, cuda):
    """Gives this process a made-up card and driver for good."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from halfbyte.backends.cuda import driver
    from halfbyte.backends.cuda.card import Card

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    patch.object(driver, "cuda_version", lambda: cuda).start()
    patch.object(Card, "interpreted", False).start()
    torch.set_num_threads(1)


def _python_with(triton):
    if triton == version("triton"):
        return sys.executable
    with Path(__file__).open() as lock:  # or pytest's workers would each make it
        fcntl.flock(lock, fcntl.LOCK_EX)
        return environment("triton", f"triton=={triton}", inherit=True)


def _serve(exchange):
    import torch
    import triton

    from halfbyte.backends.cuda import toolchain
    from halfbyte.backends.cuda.kernels import Kernels

    launches, machine = pickle.loads(Path(exchange).read_bytes())
    assert triton.__version__ == machine.triton
    pretend_to_have(machine.capability, machine.driver)
    card = typical_card(machine.capability, machine.precision)
    started = Kernels(replace(card, device=torch.device("cpu")), "triton")
    assert not started.plain
    assembler = toolchain.release(toolchain.assembler(machine.capability))

    # No kernel fills its outputs, which PyTorch may then take as indices.
    patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros).start()
    found, kernels, run = [], [], triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernels.append(run(self, *arguments, **options | {"warmup": True}))

    with patch.object(triton.JITFunction, "run", compile_only):
        for label in launches(started.card, started._versions):
            for kernel in kernels:
                stages = (kernel.asm[stage] for stage in ("ttgir", "ptx", "cubin"))
                facts = kernel.name, kernel.hash, assembler, kernel.metadata.shared
                found.append(Compiled(label, *facts, *stages, _lowerings(kernel)))
            kernels.clear()
    assert not kernels, "The last launches have no label"
    Path(exchange).write_bytes(pickle.dumps(found))


def _lowerings(kernel):
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    plan = kernel.asm["ttgir"]
    if "versionMinor = 1" not in plan:
        return None
    backend, context = make_backend(kernel.metadata.target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_text(plan.replace("versionMinor = 1", "versionMinor = 0"))
        module = ir.parse_mlir_module(file.name, context)
    module.context = context
    return kernel.asm["llir"], backend.make_llir(module, {}, backend.parse_options({}), 75)


def _dump(cubin, option):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
