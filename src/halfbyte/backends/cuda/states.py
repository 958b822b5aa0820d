"""Recurrent layers' states on the card.

A slot of a gated delta net is [heads, key_dim, value_dim], and then the convolution's last inputs,
[taps - 1, channels].
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class LayerStates(NamedTuple):
    """One layer's slots. Unlike a bare tensor, the check at start-up does not copy them."""

    slots: torch.Tensor


class CardStates:
    """`States` whose memory starts unwritten: a slot is read only after it was written."""

    def __init__(self, values: Sequence[int], slots: int, device: torch.device) -> None:
        self.layers = [torch.empty((slots, n), dtype=torch.float32, device=device) for n in values]

    def release(self, slots: Sequence[int]) -> None:
        """Does nothing: graphs hold the states' address, so they keep their memory for good."""
