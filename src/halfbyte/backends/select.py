"""Chooses the back end for a `device` setting. PyTorch is imported only to open a GPU."""

import logging
import re
from functools import cache

from halfbyte.backends.cuda import driver
from halfbyte.backends.cuda.budget import CudaBudget
from halfbyte.backends.cuda.installation import obstacle
from halfbyte.backends.protocol import Backend, BackendOptions, Budget
from halfbyte.errors import SettingError

logger = logging.getLogger(__name__)


def usable_gpus() -> int:
    """Counts the GPUs that "cuda:N" may name: those that are visible, if PyTorch can use them."""
    gpus = driver.visible_gpus()
    return len(gpus) if gpus and not obstacle() else 0


def resolve_device(device: str) -> str:
    """Returns "cpu" or "cuda:N". In Triton's interpreter any N will do, and "auto" is the CPU."""
    if device == "auto":
        return _automatic_device()
    if device == "cpu":
        return device
    if not isinstance(device, str) or not (match := re.fullmatch(r"cuda(?::([0-9]+))?", device)):
        raise SettingError(
            f"There is no device {device!r}; use 'auto', 'cpu', 'cuda', or 'cuda:N' for GPU N."
        )
    index = int(match[1] or 0)
    if not driver.interpreting() and index >= (count := len(driver.visible_gpus())):
        raise SettingError(f"Device {device!r} is not available: {_what_is_visible(count)}")
    if problem := obstacle(index):
        raise SettingError(f"Device {device!r} cannot be used: {problem}")
    return f"cuda:{index}"


def open_budget(device: str = "auto", options: BackendOptions | None = None) -> Budget:
    """Opens enough of a back end to plan memory. It is quick, and takes nothing from a GPU."""
    options = options or BackendOptions()
    if (index := _gpu_index(device)) is None:
        return open_backend("cpu", options)
    return CudaBudget(index, options)


def open_backend(device: str = "auto", options: BackendOptions | None = None) -> Backend:
    options = options or BackendOptions()
    if (index := _gpu_index(device)) is None:
        from halfbyte.backends.cpu.backend import CpuBackend

        return CpuBackend(options)
    from halfbyte.backends.cuda.backend import CudaBackend

    return CudaBackend(index, options)


def _gpu_index(device: str) -> int | None:
    _, _, index = resolve_device(device).partition(":")
    return int(index) if index else None


def _automatic_device() -> str:
    if driver.interpreting() or not (gpus := driver.visible_gpus()):
        return "cpu"
    if problem := obstacle():
        _warn_once(f"Running on the CPU, not the {gpus[0].name}: {problem}")
        return "cpu"
    return "cuda:0"


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


def _what_is_visible(count: int) -> str:
    if count == 0:
        return (
            "no NVIDIA GPU is visible. Check the driver with nvidia-smi, and "
            "CUDA_VISIBLE_DEVICES; or use 'cpu'."
        )
    names = ", ".join(f"'cuda:{index}'" for index in range(count))
    return f"the visible GPUs are {names}. Use one of those, or check CUDA_VISIBLE_DEVICES."
