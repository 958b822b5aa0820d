"""What the layers know of the step that they compute, and where each one's keys and values are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from halfbyte.backends.protocol import (
    AttentionSpec,
    Backend,
    Batch,
    Heads,
    Indices,
    KVCache,
    Rotation,
    States,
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
    states: States | None = None  # if any layer is recurrent
    _rotations: dict[Rotary, Rotation] = field(default_factory=dict)

    def rotation(self, ops: Backend, rotary: Rotary) -> Rotation:
        """Returns the tokens' cosines and sines, computed once for all layers that share them."""
        if rotary not in self._rotations:
            frequencies, positions = rotary.frequencies, self.batch.rotary_positions
            if positions is None:
                positions = self.batch.positions
            elif rotary.short_and_long is not None:
                frequencies = rotary.short_and_long
            self._rotations[rotary] = ops.rotation(frequencies, rotary.magnitudes, positions)
        return self._rotations[rotary]

    def of_rows(self, ops: Backend) -> "Step":
        """Returns the step as the last layer's second half sees it, with only the wanted rows."""
        if (adapters := self.batch.adapters) is None:
            return self
        return replace(self, batch=replace(self.batch, adapters=ops.take_rows(adapters, self.rows)))


def attention_specs(config: ModelConfig) -> dict[int, AttentionSpec]:
    """Gives each layer that has keys a place in the cache group of those with the same heads."""
    specs, groups = dict[int, AttentionSpec](), Counter[Heads]()
    for index, layer in enumerate(config.attention):
        heads = Heads(layer.heads, layer.kv_heads, layer.head_dim, layer.latent)
        if layer.keys_from is not None:
            source, heads = specs[layer.keys_from], heads._replace(kv=0)
            place = source.group, source.layer
        elif layer.recurrent:
            continue
        else:
            groups[heads] += 1
            place = list(groups).index(heads), groups[heads] - 1
        specs[index] = AttentionSpec(
            heads, layer.window, *place, layer.scale, query_scaling=layer.query_scaling
        )
    return specs


def cache_groups(config: ModelConfig) -> dict[Heads, int]:
    """Returns each cache group's heads and its number of layers."""
    return Counter(spec.heads for spec in attention_specs(config).values() if spec.heads.kv)
