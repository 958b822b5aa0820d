"""The one file that holds all that the command prints, and what it says of the machine."""

import io
import logging
import os
import platform
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TextIO

_PROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"
_FENCE = "````\n"


class _Copy(io.TextIOBase):
    """Writes to the terminal and, without the user's home folder, to the report."""

    def __init__(self, terminal: TextIO, file: TextIO) -> None:
        self._terminal, self._file = terminal, file

    def write(self, text: str) -> int:
        print(text, end="", file=self._terminal, flush=True)
        print(text.replace(f"{Path.home()}/", "~/"), end="", file=self._file, flush=True)
        return len(text)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Copies output and warnings to a Markdown file as they come, so that a crash loses none."""
    with path.open("w", encoding="utf-8") as file, redirect_stdout(_Copy(sys.stdout, file)):
        file.write(_FENCE)
        logging.basicConfig(format="%(levelname)s: %(message)s", stream=sys.stdout)
        try:
            yield
        finally:
            file.write(_FENCE)
            logging.root.handlers.clear()


def describe_machine() -> None:
    from halfbyte.backends.select import resolve_device

    cores = len(os.sched_getaffinity(0))
    print(f"Python {platform.python_version()} on {platform.platform()}, {cores} cores")
    resolve_device("cuda")  # or it says what to install

    import torch
    import triton

    from halfbyte.backends.cuda import driver, toolchain
    from halfbyte.backends.cuda.backend import CudaBackend
    from halfbyte.backends.protocol import BackendOptions

    ops = CudaBackend(0, BackendOptions())
    release = tomllib.loads(_PROJECT.read_text(encoding="utf-8"))["project"]["version"]
    print(f"halfbyte {release}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    print(ops.description)
    if not ops.card.interpreted:
        gpu, cuda = ops.gpu, ".".join(map(str, driver.cuda_version()))
        print(f"sm_{gpu.capability}, {gpu.processors} processors, {gpu.total_bytes >> 20:,} MiB")
        assembler = toolchain.assembler(gpu.capability).version
        print(
            f"Driver for CUDA {cuda}, ptxas {assembler}, wgmma {'on' if ops.card.wgmma else 'off'}"
        )
    for name, value in sorted(os.environ.items()):
        if name.startswith("HALFBYTE_CUDA_"):
            print(f"{name}={value}")
