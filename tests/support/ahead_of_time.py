"""Compiles Triton kernels for cards that are not here, just as a real launch would.

    def launches(capability):  # at the top level of its file
        my_operation(torch.empty((1, 4096), device="meta"), card_of(capability))
        yield "one token"  # labels the launches since the last label

    for kernel in compile_launches(launches):
        assert kernel.shared_bytes <= SHARED_BYTES[kernel.capability]

The product's own launch code runs, so arguments are specialized as they would be on the card, but
no kernel does. It all happens in a new process, since Triton cannot both interpret and compile.
"""

import inspect
import os
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

REPOSITORY = Path(__file__).resolve().parents[2]

# The most that one block may ask for, from the CUDA programming guide's table.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
# Those of the A100, RTX 3090, RTX 4090, H100 and RTX 5090.
MULTIPROCESSORS = {80: 108, 86: 82, 89: 128, 90: 132, 120: 170}
CAPABILITIES = tuple(SHARED_BYTES)


@dataclass(frozen=True)
class Compiled:
    label: str
    name: str
    capability: int
    key: str  # equal for launches that share one compilation
    shared_bytes: int
    registers: int
    spilled_bytes: int  # a thread's stack and local memory
    ir: str  # Triton's own, with layouts
    ptx: str
    cubin: bytes

    @property
    def uses_tensor_cores(self):
        return bool(re.search(r"\b(mma\.sync|wgmma\.mma_async)", self.ptx))

    @property
    def sass(self):
        return _dump(self.cubin, "-sass")

    def __repr__(self):
        return f"{self.name} for sm_{self.capability} ({self.label})"


def compile_launches(launches, *arguments, capabilities=CAPABILITIES):
    """A `Compiled` for each launch that `launches(capability, *arguments)` makes on each card."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    job = inspect.getfile(launches), launches.__name__, arguments, capabilities
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange"
        exchange.write_bytes(pickle.dumps(job))
        program = f"from {__name__} import _serve; _serve({str(exchange)!r})"
        subprocess.run([sys.executable, "-c", program], env=environment, cwd=REPOSITORY, check=True)
        return pickle.loads(exchange.read_bytes())


def _serve(exchange):
    file, name, arguments, capabilities = pickle.loads(Path(exchange).read_bytes())
    launches = runpy.run_path(file)[name]
    found = []
    for capability in capabilities:
        with compiling_for(capability) as kernels:
            for label in launches(capability, *arguments):
                found += [describe(kernel, label, capability) for kernel in kernels]
                kernels.clear()
            assert not kernels, "The last launches have no label"
    Path(exchange).write_bytes(pickle.dumps(found))


@contextmanager
def compiling_for(capability):
    """Launches compile and stop there. Yields the list that Triton's kernels are added to."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver
    from triton.runtime.jit import JITFunction

    kernels, run = [], JITFunction.run

    def compile_only(self, *arguments, **options):
        kernels.append(run(self, *arguments, **options | {"warmup": True}))

    absent_card = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        patch.object(driver, "_active", absent_card),
        patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels


def describe(kernel, label, capability):
    cubin = kernel.asm["cubin"]
    usage = {name: int(n) for name, n in re.findall(r"(\w+):(\d+)", _dump(cubin, "-res-usage"))}
    return Compiled(
        label,
        kernel.name,
        capability,
        kernel.hash,
        kernel.metadata.shared,
        usage["REG"],
        usage["STACK"] + usage["LOCAL"],
        kernel.asm["ttgir"],
        kernel.asm["ptx"],
        cubin,
    )


def _dump(cubin, option):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, option, file.name], text=True)
