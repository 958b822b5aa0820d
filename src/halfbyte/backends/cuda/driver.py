"""Asks NVIDIA's driver about the GPUs, without importing PyTorch or making a CUDA context.

A context takes hundreds of megabytes of a GPU, which a process that only plans must not hold.
The driver applies CUDA_VISIBLE_DEVICES, so it numbers the GPUs just as PyTorch will.
"""

import ctypes
import os
from dataclasses import dataclass
from functools import cache

from halfbyte.backends.protocol import Precision

CUDA_LIBRARY = "libcuda.so.1"
NVML_LIBRARY = "libnvidia-ml.so.1"

# From CUdevice_attribute.
_PROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES_OPTIN = 16, 75, 76, 97


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: int  # 86 for sm_86
    shared_bytes: int
    processors: int
    total_bytes: int
    bus_id: str

    def activation_type(self, precision: Precision) -> str:
        if precision == "exact":
            return "float32"
        return "bfloat16" if self.capability >= 80 and self is not INTERPRETER else "float16"


INTERPRETER = Gpu(0, "Triton's interpreter", 86, 101_376, 4, 256 << 20, "")
"""It has few processors, since programs run one after another, but enough to split work."""


class _DriverError(Exception):
    pass


def interpreting() -> bool:
    """Says whether Triton runs kernels on the processor, in its interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@cache
def visible_gpus() -> tuple[Gpu, ...]:
    """Lists the GPUs, or none if no driver works. Like the driver, it looks only once."""
    try:
        cuda = ctypes.CDLL(CUDA_LIBRARY)
        count = ctypes.c_int()
        _check(cuda.cuInit(0))
        _check(cuda.cuDeviceGetCount(ctypes.byref(count)))
        return tuple(_describe(cuda, index) for index in range(count.value))
    except (OSError, AttributeError, _DriverError):
        return ()


def cuda_version() -> tuple[int, int]:
    """Returns the newest CUDA that the driver runs. There must be a visible GPU."""
    version = ctypes.c_int()
    ctypes.CDLL(CUDA_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def free_bytes(gpu: Gpu) -> int:
    """Returns the memory that no process holds, or all of it if the driver will not say."""
    handle, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()  # total, free, used
    try:
        nvml = ctypes.CDLL(NVML_LIBRARY)
        _check(nvml.nvmlInit_v2())
        try:
            _check(nvml.nvmlDeviceGetHandleByPciBusId_v2(gpu.bus_id.encode(), ctypes.byref(handle)))
            _check(nvml.nvmlDeviceGetMemoryInfo(handle, memory))
        finally:
            nvml.nvmlShutdown()
    except (OSError, AttributeError, _DriverError):
        return gpu.total_bytes
    return min(int(memory[1]), gpu.total_bytes)  # a MIG slice has its whole card's address


def _describe(cuda: ctypes.CDLL, index: int) -> Gpu:
    device, total = ctypes.c_int(), ctypes.c_size_t()
    name, bus_id = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    _check(cuda.cuDeviceGet(ctypes.byref(device), index))
    _check(cuda.cuDeviceGetName(name, len(name), device))
    _check(cuda.cuDeviceGetPCIBusId(bus_id, len(bus_id), device))
    _check(cuda.cuDeviceTotalMem_v2(ctypes.byref(total), device))

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        _check(cuda.cuDeviceGetAttribute(ctypes.byref(value), number, device))
        return value.value

    return Gpu(
        index=index,
        name=name.value.decode(),
        capability=10 * attribute(_MAJOR) + attribute(_MINOR),
        shared_bytes=attribute(_SHARED_BYTES_OPTIN),
        processors=attribute(_PROCESSORS),
        total_bytes=total.value,
        bus_id=bus_id.value.decode(),
    )


def _check(status: int) -> None:
    if status != 0:
        raise _DriverError(status)
