"""What kernels and their configurations may depend on: the card, and the activations' type."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch

from halfbyte.backends.cuda.driver import INTERPRETER, Gpu
from halfbyte.backends.protocol import Precision

TURING, AMPERE, HOPPER = 75, 80, 90


@dataclass(frozen=True)
class Card:
    name: str
    device: torch.device
    capability: int  # 86 for sm_86
    shared_bytes: int  # the most that one block may have
    processors: int  # streaming multiprocessors
    dtype: torch.dtype  # of activations; float32 means exact, so no TF32 either
    tensor_cores: bool  # whether `tl.dot` uses them
    wgmma: bool = False  # whether it does so with Hopper's own instruction; see `toolchain`

    @property
    def turing(self) -> bool:
        """Whether `tl.dot` gets its tensor cores by way of `turing.py`."""
        return self.tensor_cores and self.capability == TURING

    @property
    def interpreted(self) -> bool:
        """Whether tensors are in the processor's memory, and kernels run in the interpreter."""
        return self.device.type == "cpu"

    def current(self) -> AbstractContextManager[Any]:
        """Makes this card the calling thread's current device, on which Triton launches."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def release_memory(self) -> None:
        """Gives the driver what PyTorch keeps of freed tensors."""
        with self.current():
            torch.cuda.empty_cache()

    @classmethod
    def of(cls, gpu: Gpu, precision: Precision = "fast") -> Self:
        device = torch.device("cpu") if gpu is INTERPRETER else torch.device("cuda", gpu.index)
        dtype = getattr(torch, gpu.activation_type(precision))
        sizes = gpu.shared_bytes, gpu.processors
        tensor_cores = gpu.capability >= TURING and dtype != torch.float32
        return cls(gpu.name, device, gpu.capability, *sizes, dtype, tensor_cores)
