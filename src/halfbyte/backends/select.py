"""Chooses the back end for a `device` setting."""

from typing import get_args

from halfbyte.backends.cpu.backend import CpuBackend
from halfbyte.backends.protocol import Backend, BackendOptions, Precision
from halfbyte.errors import SettingError


def open_backend(device: str = "auto", options: BackendOptions | None = None) -> Backend:
    options = options or BackendOptions()
    if device not in ("auto", "cpu"):
        raise SettingError(
            f"Device {device!r} is not available, since this release runs on the CPU only; "
            "use 'auto' or 'cpu'."
        )
    if options.precision not in get_args(Precision):
        raise SettingError(f"There is no precision {options.precision!r}; use 'fast' or 'exact'.")
    return CpuBackend(options)
