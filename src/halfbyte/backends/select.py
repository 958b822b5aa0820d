"""Chooses the back end for a `device` setting."""

from typing import get_args

from halfbyte.backends.cpu.backend import CpuBackend
from halfbyte.backends.protocol import Backend, Precision
from halfbyte.errors import SettingError


def open_backend(
    device: str = "auto", precision: Precision = "fast", threads: int | None = None
) -> Backend:
    if device not in ("auto", "cpu"):
        raise SettingError(
            f"Device {device!r} is not available, since this release runs on the CPU only; "
            "use 'auto' or 'cpu'."
        )
    if precision not in get_args(Precision):
        raise SettingError(f"There is no precision {precision!r}; use 'fast' or 'exact'.")
    return CpuBackend(precision, threads)
