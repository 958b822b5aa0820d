"""Recurrent layers' states on the card.

A slot of a gated delta net is [heads, key_dim, value_dim], and then the convolution's last inputs,
[taps - 1, channels].
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfbyte.backends.protocol import Indices


class LayerStates(NamedTuple):
    """One layer's slots. Unlike a bare tensor, the check at start-up does not copy them."""

    slots: Tensor


class CardStates:
    """`States` whose memory starts unwritten: a slot is read only after it was written."""

    def __init__(self, values: Sequence[int], slots: int, device: torch.device) -> None:
        self.layers = [torch.empty((slots, n), dtype=torch.float32, device=device) for n in values]

    def release(self, slots: Sequence[int]) -> None:
        """Does nothing: graphs hold the states' address, so they keep their memory for good."""


def previous_rows(x: Tensor, states: Tensor, slots: Indices, positions: Indices) -> Tensor:
    kept = states.index_select(0, slots[:, 0].clamp(min=0)).to(x.dtype)
    return kept.where(slots[:, :1] >= 0, x.roll(1, 0)).masked_fill(positions[:, None] == 0, 0)


def keep_rows(x: Tensor, states: Tensor, slots: Indices) -> None:
    """A graph's shapes are fixed, so a row with no slot repeats the write of one that has."""
    written = slots[:, 1].long()
    rows = torch.arange(len(x), device=x.device).where(written >= 0, written.argmax())
    states.index_copy_(0, written.index_select(0, rows), x.index_select(0, rows).float())
