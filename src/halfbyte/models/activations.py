"""Activations by the names that transformers' configs give them."""

from halfbyte.backends.protocol import GELU, GELU_TANH, SILU, Activation
from halfbyte.checkpoint.raw_config import RawConfig

_ACTIVATIONS = {"gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH, "gelu": GELU, "silu": SILU}


def read_activation(raw: RawConfig, key: str) -> Activation:
    """Returns the activation that a key names, which by default is GELU by tanh."""
    raw.require({key: tuple(_ACTIVATIONS)})
    return _ACTIVATIONS[raw.get(key, "gelu_pytorch_tanh")]
