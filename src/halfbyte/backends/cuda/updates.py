"""Adapters' low-rank updates as they lie on the card, and how plain PyTorch applies them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfbyte.backends.cuda.budget import TILE_RANKS
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.layout import aligned
from halfbyte.backends.low_rank import within_float16
from halfbyte.backends.protocol import Floats, LowRank

TILE_INPUTS = TILE_OUTPUTS = 128


class PackedPart(NamedTuple):
    """A `LowRank` whose arrays are padded with zeros to whole tiles."""

    a: Tensor
    b: Tensor
    bias: Tensor | None
    gain: Tensor | None
    first_output: int
    outputs: int
    scale: float

    def descriptor(self) -> list[int]:
        """Returns the words from which a kernel learns all of this. A missing array's is 0."""
        addresses = [0 if array is None else array.data_ptr() for array in self[:4]]
        scale = int(np.float32(self.scale).view(np.int32))
        return [*addresses, len(self.a), self.first_output, self.outputs, scale]


PackedUpdate = tuple[PackedPart, ...]
DESCRIPTOR_WORDS = 8


@dataclass(frozen=True)
class PackedUpdates:
    """Every adapter's update of one product. Kernels find them by address, so none is copied."""

    by_adapter: tuple[PackedUpdate, ...]
    descriptors: Tensor  # int64 [adapters, the most parts, words], with zeros for a missing part
    most_ranks: int  # of any part
    most_outputs: int


@dataclass
class TokenAdapters:
    """Each token's adapter, in one step."""

    numbers: Tensor  # int32 [tokens]
    count: int
    tiles: Any = None  # their `Grouping`, once a kernel has needed it


def load_update(parts: Sequence[LowRank], card: Card) -> PackedUpdate:
    def padded(values: Floats, tiles: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        sizes = zip(values.shape, tiles, strict=True)
        widths = [(0, aligned(size, tile) - size) for size, tile in sizes]
        return torch.from_numpy(np.pad(values, widths)).to(card.device, dtype).contiguous()

    def packed(part: LowRank) -> PackedPart:
        a, b, scale = within_float16(part)
        bias, gain = (
            None if vector is None else padded(vector, (TILE_OUTPUTS,), torch.float32)
            for vector in (part.bias, part.gain)
        )
        first = padded(a, (TILE_RANKS, TILE_INPUTS), card.dtype)
        second = padded(b, (TILE_OUTPUTS, TILE_RANKS), card.dtype)
        return PackedPart(first, second, bias, gain, part.first_output, len(b), scale)

    return tuple(map(packed, parts))


def join_updates(by_adapter: Sequence[PackedUpdate | None], card: Card) -> PackedUpdates:
    updates = tuple(update or () for update in by_adapter)
    words = np.zeros((len(updates), max(map(len, updates)), DESCRIPTOR_WORDS), np.int64)
    for own, update in zip(words, updates, strict=True):
        for index, part in enumerate(update):
            own[index] = part.descriptor()
    parts = [part for update in updates for part in update]
    most = max(len(part.a) for part in parts), max(part.outputs for part in parts)
    return PackedUpdates(updates, torch.from_numpy(words).to(card.device), *most)


def add_updates(
    y: Tensor, x: Tensor, updates: PackedUpdates, rows: TokenAdapters | None, card: Card
) -> Tensor:
    """Computes every adapter's update for every token, so that the host need read nothing."""
    inputs = x.float()
    for number, update in enumerate(updates.by_adapter[: None if rows else 1]):
        for a, b, bias, gain, first, outputs, scale in update:
            own = y[:, first : first + outputs]
            ranks = (inputs @ a[:, : x.shape[1]].float().T * scale).to(card.dtype)
            new = own.float() if gain is None else own * gain[:outputs]
            new = new if bias is None else new + bias[:outputs]
            new = (new + ranks.float() @ b[:outputs].float().T).to(y.dtype)
            own.copy_(new.where(rows.numbers[:, None] == number, own) if rows else new)
    return y
