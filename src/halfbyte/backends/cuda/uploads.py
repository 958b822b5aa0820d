"""Copies from the host to the device, in stream order, that nobody waits for."""

from collections import defaultdict, deque

import numpy as np
import torch
from numpy.typing import NDArray

from halfbyte.backends.protocol import Ints


def upload(values: NDArray[np.generic], device: torch.device) -> torch.Tensor:
    """Returns a copy on the device. PyTorch reuses the pinned block only once that is made."""
    dtype = getattr(torch, values.dtype.name)
    pinned = torch.empty(values.shape, dtype=dtype, pin_memory=device.type == "cuda")
    pinned.numpy()[...] = values
    return pinned.to(device, non_blocking=True)


class UploadBuffer:
    """Words at a fixed address on the device, for what every step sends anew.

    They are overwritten in stream order, after the step before has read them. All tensors are
    kept, since making one costs the host more than the copy does.
    """

    def __init__(self, device: torch.device, capacity: int) -> None:
        self.capacity = capacity
        self.words = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._blocks = defaultdict[int, deque[_PinnedBlock]](deque)  # by size, oldest first

    def send(self, values: Ints) -> None:
        """Puts the values at the start. The words after them may change too."""
        size = min(1 << len(values).bit_length(), self.capacity)
        blocks = self._blocks[size]
        block = blocks.popleft() if blocks and blocks[0].idle() else _PinnedBlock(self.words[:size])
        block.send(values)
        blocks.append(block)


class _PinnedBlock:
    def __init__(self, target: torch.Tensor) -> None:
        self._target = target
        self._source = torch.zeros(target.shape, dtype=target.dtype, pin_memory=target.is_cuda)
        self._values = self._source.numpy()
        self._sent = torch.cuda.Event() if target.is_cuda else None  # type: ignore[no-untyped-call]

    def idle(self) -> bool:
        """Says whether the device has read what was last sent, so that it may be overwritten."""
        return self._sent is None or self._sent.query()  # type: ignore[no-untyped-call]

    def send(self, values: Ints) -> None:
        self._values[: len(values)] = values
        self._target.copy_(self._source, non_blocking=True)
        if self._sent is not None:
            self._sent.record(torch.cuda.current_stream(self._target.device))
