"""For tests that hold the Triton and the plain version of an operation to one standard."""

import numpy as np
import pytest
import torch

from halfbyte.backends.cuda.plain_layers import PlainLayers

BOTH = pytest.mark.parametrize("kind", ["triton", "plain"])

ROUNDING = {torch.float32: 2e-6, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
"""Of one rounding to 16 bits, or of a short computation in float32."""


def open_layers(kind, card):
    if kind == "plain":
        return PlainLayers(card)
    from halfbyte.backends.cuda.triton_layers import TritonLayers

    return TritonLayers(card)


def to_card(values, card, dtype=None):
    return torch.tensor(np.asarray(values)).to(card.device, dtype or card.dtype)


def relative_error(found, expected):
    """Of the worst row; NaN if any is, which passes no bound."""
    errors = np.linalg.norm(found.double().cpu().numpy() - expected, axis=1)
    return np.max(errors / np.linalg.norm(expected, axis=1))
