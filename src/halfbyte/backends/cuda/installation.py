"""Whether the installed PyTorch can drive a GPU, found out without the seconds it takes to load."""

import re
from importlib.util import find_spec
from pathlib import Path

from halfbyte.backends.cuda import driver

INSTALL = 'pip install ".[cuda]"'
OLDEST_TORCH = (2, 11)
OLDEST_CAPABILITY = 80
"""Before Ampere, Triton uses no tensor cores."""


def obstacle(index: int = 0) -> str | None:
    """Returns what keeps the back end from running on a visible GPU, and the remedy."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return f"PyTorch is not installed. Run {INSTALL} in halfbyte's folder."
    versions = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    release, cuda = _version(versions, "__version__"), _version(versions, "cuda")
    if release and release < OLDEST_TORCH:
        return f"PyTorch {_dotted(release)} is too old. Run {INSTALL} in halfbyte's folder."
    if driver.interpreting():
        return None
    if cuda is None:
        return (
            "this PyTorch was built without CUDA. "
            f"Run pip uninstall torch, then {INSTALL} in halfbyte's folder."
        )
    # Within a major version, an older driver runs a newer runtime.
    if cuda[0] > (newest := driver.cuda_version())[0]:
        return (
            f"this PyTorch needs CUDA {_dotted(cuda)}, and the driver has {_dotted(newest)}. "
            f"Update the driver, or install a PyTorch for CUDA {newest[0]} from pytorch.org."
        )
    gpu = driver.visible_gpus()[index]
    if gpu.capability < 75 and cuda >= (12, 8):
        return (
            f"this PyTorch has no code for compute capability {gpu.capability / 10}. "
            "Install a PyTorch for CUDA 12.6 from pytorch.org."
        )
    return None


def kernel_obstacle(capability: int) -> str | None:
    """Returns what rules out the Triton kernels before they are tried."""
    if capability < OLDEST_CAPABILITY:
        return (
            f"the Triton kernels need compute capability {OLDEST_CAPABILITY / 10}, "
            f"and this card has {capability / 10}"
        )
    if find_spec("triton") is None:
        return f"Triton is not installed; run {INSTALL} in halfbyte's folder"
    return None


def _version(source: str, name: str) -> tuple[int, int] | None:
    match = re.search(rf"""^{name}\b[^=\n]*= *['"](\d+)\.(\d+)""", source, re.MULTILINE)
    return (int(match[1]), int(match[2])) if match else None


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
