"""Environment variables that turn parts of the back end off, to measure them or to avoid them."""

import os
from typing import Literal, TypeVar, get_args

from halfbyte.errors import SettingError

KernelChoice = Literal["triton", "cublas", "plain"]
_Choice = TypeVar("_Choice", bound=str)


def kernel_choice() -> KernelChoice:
    choices: tuple[KernelChoice, ...] = get_args(KernelChoice)
    return _read("HALFBYTE_CUDA_KERNELS", choices)


def graphs_wanted() -> bool:
    return _read("HALFBYTE_CUDA_GRAPHS", ("1", "0")) == "1"


def _read(name: str, choices: tuple[_Choice, ...]) -> _Choice:
    """Reads an environment variable that must be one of the choices, the first by default."""
    value = os.environ.get(name, "").strip().lower() or choices[0]
    for choice in choices:
        if choice == value:
            return choice
    raise SettingError(f"{name} is {value!r}; set it to {' or '.join(choices)}, or unset it.")
