"""What the layers know of the step that they compute, and where each one's keys and values are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from halfbyte.backends.protocol import (
    AttentionSpec,
    Backend,
    Batch,
    Heads,
    Indices,
    KVCache,
    Rotation,
)
from halfbyte.checkpoint.config import ModelConfig
from halfbyte.models.rope import Rotary


@dataclass(frozen=True)
class Step:
    """One forward pass over a batch.

    A GPU may record the pass and replay it on other tokens at the same addresses. So a layer hands
    these arrays to the back end, and never reads their values.
    """

    batch: Batch
    rows: Indices  # the tokens whose hidden states are wanted
    caches: Sequence[KVCache]  # one for each cache group
    _rotations: dict[Rotary, Rotation] = field(default_factory=dict)

    def rotation(self, ops: Backend, rotary: Rotary) -> Rotation:
        """Returns the tokens' cosines and sines, computed once for all layers that share them."""
        if rotary not in self._rotations:
            positions = self.batch.positions
            self._rotations[rotary] = ops.rotation(rotary.frequencies, rotary.magnitude, positions)
        return self._rotations[rotary]


def attention_specs(config: ModelConfig) -> list[AttentionSpec]:
    """Gives each layer a place in the cache group of the layers that have the same heads."""
    specs, groups = [], Counter[Heads]()
    for layer in config.attention:
        heads = Heads(layer.heads, layer.kv_heads, layer.head_dim)
        place = groups[heads]
        groups[heads] += 1
        specs.append(AttentionSpec(heads, layer.window, list(groups).index(heads), place))
    return specs


def cache_groups(config: ModelConfig) -> dict[Heads, int]:
    """Returns each cache group's heads and its number of layers. One block spans all the groups."""
    return Counter(spec.heads for spec in attention_specs(config))
