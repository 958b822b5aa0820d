"""Opens the native kernels, and hands them arrays."""

import os
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _native
from halfbyte.errors import SettingError
from halfbyte.machine import usable_cores

ISA_VARIABLE = "HALFBYTE_ISA"


def open_device(threads: int | None = None) -> _native.Device:
    """The best instruction set that the processor has, unless the environment names another."""
    supported = _native.instruction_sets()
    name = os.environ.get(ISA_VARIABLE) or supported[0]
    if name not in supported:
        raise SettingError(
            f"{ISA_VARIABLE} is {name!r}, but this processor runs {', '.join(supported)}; "
            "name one of those or unset it."
        )
    try:
        return _native.Device(name, usable_cores() if threads is None else threads)
    except PermissionError as error:
        raise SettingError(f"{error}; unset {ISA_VARIABLE}.") from None
    except (RuntimeError, TypeError, ValueError) as error:
        raise SettingError(
            f"Could not start {threads} threads; ask for 1 to {usable_cores()}, "
            "the number of cores here."
        ) from error


def typed(values: NDArray[Any]) -> tuple[NDArray[Any], _native.Type]:
    """A matrix as integers of its size, and its type: NumPy cannot export bfloat16 or float8."""
    integers = values.view(f"u{values.itemsize}")
    return integers if integers.flags.aligned else integers.copy(), _type_of(values.dtype)


@cache  # NumPy works a name out anew each time, and a mixture of experts asks 100,000 times
def _type_of(dtype: np.dtype[Any]) -> _native.Type:
    return _native.Type[dtype.name]
