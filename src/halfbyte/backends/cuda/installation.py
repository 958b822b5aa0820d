"""Whether the installed PyTorch can drive a GPU, found out without the seconds it takes to load."""

import re
from importlib.util import find_spec
from pathlib import Path

from halfbyte.backends.cuda import driver

INSTALL = 'pip install ".[cuda]"'
OLDEST_TORCH = (2, 11)
OLDEST_CAPABILITY = 70
"""Programs that share a sum order their writes in ways that came with Volta."""

_BLACKWELL = 100
_PYTORCH_INDEX = "https://download.pytorch.org/whl/cu"


def obstacle(index: int = 0) -> str | None:
    """Returns what keeps the back end from running on a visible GPU, and the remedy."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return f"PyTorch is not installed. {_remedy(index, installed=False)}"
    problem = _problem(Path(spec.origin).with_name("version.py").read_text("utf-8"), index)
    return problem and f"{problem}. {_remedy(index, installed=True)}"


def _problem(versions: str, index: int) -> str | None:
    """Says what is wrong with the PyTorch whose `version.py` this is, if anything."""
    release, cuda = _version(versions, "__version__"), _version(versions, "cuda")
    if release and release < OLDEST_TORCH:
        return f"PyTorch {_dotted(release)} is too old"
    if driver.interpreting():
        return None
    if cuda is None:
        return "this PyTorch was built without CUDA"
    # Within a major version, an older driver runs a newer runtime.
    if cuda[0] > (newest := driver.cuda_version())[0]:
        return f"this PyTorch needs CUDA {_dotted(cuda)}, and the driver has {_dotted(newest)}"
    capability = driver.visible_gpus()[index].capability
    if capability < 75 if cuda >= (12, 8) else capability >= _BLACKWELL:
        return f"this PyTorch has no code for compute capability {capability / 10}"
    return None


def _remedy(index: int, *, installed: bool) -> str:
    """Names the commands that install a PyTorch for this card and its driver."""
    steps = ["pip uninstall -y torch"] if installed else []
    build = None
    if not driver.interpreting():
        major, capability = driver.cuda_version()[0], driver.visible_gpus()[index].capability
        if major < 12:
            return "No supported PyTorch runs on this driver: update it to 580 or later."
        if major == 12 or capability < 75:  # PyPI's is for CUDA 13, which starts at Turing
            build = "12.8" if capability >= _BLACKWELL else "12.6"
            steps.append(f"pip install torch --index-url {_PYTORCH_INDEX}{build.replace('.', '')}")
    docker = f", or build the Docker image with --build-arg CUDA={build}" if build else ""
    return f"Run {' && '.join([*steps, INSTALL])} in halfbyte's folder{docker}."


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
