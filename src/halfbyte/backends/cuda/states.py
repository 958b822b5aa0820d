"""Recurrent layers' states on the card."""

from collections.abc import Sequence

import torch


class CardStates:
    """`States` whose memory starts unwritten: a slot is read only after it was written."""

    def __init__(self, values: Sequence[int], slots: int, device: torch.device) -> None:
        self.layers = [torch.empty((slots, n), dtype=torch.float32, device=device) for n in values]

    def release(self, slots: Sequence[int]) -> None:
        """Does nothing: graphs hold the states' address, so they keep their memory for good."""
