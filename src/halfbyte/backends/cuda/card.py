"""What kernels and their configurations may depend on: the card, and the activations' type."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch

from halfbyte.backends.cuda.driver import INTERPRETER, Gpu
from halfbyte.backends.protocol import Precision

TYPICAL = {
    75: ("T4", 65_536, 40),
    80: ("A100", 166_912, 108),
    86: ("RTX 3090", 101_376, 82),
    89: ("RTX 4090", 101_376, 128),
    90: ("H100", 232_448, 132),
    120: ("RTX 5090", 101_376, 170),
}
"""By compute capability: a card, the shared memory that one block may have, and its processors."""


@dataclass(frozen=True)
class Card:
    name: str
    device: torch.device
    capability: int  # 86 for sm_86
    shared_bytes: int  # the most that one block may have
    processors: int  # streaming multiprocessors
    dtype: torch.dtype  # of activations; float32 means exact, so no TF32 either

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
        return cls(gpu.name, device, gpu.capability, gpu.shared_bytes, gpu.processors, dtype)

    @classmethod
    def typical(cls, capability: int, precision: Precision = "fast") -> Self:
        """A card that need not be present, to choose configurations for and compile them."""
        name, shared_bytes, processors = TYPICAL[capability]
        return cls.of(Gpu(0, name, capability, shared_bytes, processors, 0, ""), precision)

    @classmethod
    def interpreter(cls, precision: Precision = "fast") -> Self:
        return cls.of(INTERPRETER, precision)
