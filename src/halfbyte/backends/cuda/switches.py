"""Environment variables that turn parts of the back end off, to measure them or to avoid them."""

import os
from typing import Literal, cast, get_args

from halfbyte.errors import SettingError

KernelChoice = Literal["triton", "cublas", "plain"]
PLAIN, TRITON = "plain PyTorch", "Triton kernels"  # as people are told


def kernel_choice() -> KernelChoice:
    return cast(KernelChoice, _read("HALFBYTE_CUDA_KERNELS", get_args(KernelChoice)))


def graphs_wanted() -> bool:
    return _read("HALFBYTE_CUDA_GRAPHS", ("1", "0")) == "1"


def _read(name: str, choices: tuple[str, ...]) -> str:
    """Reads an environment variable that must be one of the choices, the first by default."""
    value = os.environ.get(name, "").strip().lower() or choices[0]
    if value in choices:
        return value
    raise SettingError(f"{name} is {value!r}; set it to {' or '.join(choices)}, or unset it.")
