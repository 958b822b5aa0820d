"""What the layers know of the step that they compute, and where each one's keys and values are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from halfbyte.backends.protocol import (
    AdapterRows,
    AttentionSpec,
    Backend,
    Batch,
    Heads,
    Indices,
    KVCache,
    Rotation,
    States,
)
from halfbyte.checkpoint.config import AttentionConfig, ModelConfig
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
    _adapter_rows: dict[int, AdapterRows] = field(default_factory=dict)

    def rotation(self, ops: Backend, rotary: Rotary) -> Rotation:
        """Returns the tokens' cosines and sines, computed once for all layers that share them."""
        if rotary not in self._rotations:
            frequencies, positions = rotary.frequencies, self.batch.rotary_positions
            if positions is None:
                positions = self.batch.positions
            elif rotary.by_axis is not None:
                frequencies = rotary.by_axis
            self._rotations[rotary] = ops.rotation(frequencies, rotary.magnitudes, positions)
        return self._rotations[rotary]

    def adapter_rows(self, ops: Backend, count: int) -> AdapterRows | None:
        """Returns the tokens grouped among `count` adapters, if they have any. Layers share it."""
        if self.batch.adapters is not None and count not in self._adapter_rows:
            self._adapter_rows[count] = ops.sort_by_adapter(self.batch.adapters, count)
        return self._adapter_rows.get(count)

    def of_rows(self, ops: Backend) -> "Step":
        """Returns the step as the last layer's second half sees it, with only the wanted rows."""
        if (adapters := self.batch.adapters) is None:
            return self
        batch = replace(self.batch, adapters=ops.take_rows(adapters, self.rows))
        return replace(self, batch=batch, _adapter_rows={})


class CacheGroup(NamedTuple):
    """What the layers that share one cache have in common."""

    heads: Heads
    pool: int  # its place in `pool_windows`


def pool_windows(config: ModelConfig) -> tuple[int | None, ...]:
    """Returns the window behind which each pool of blocks frees them.

    Layers with a window have a second pool to themselves, unless all layers have one.
    """
    windows = _kept_tokens(config).values()
    widest = max(filter(None, windows), default=None)
    return (None, widest) if widest and not all(windows) else (widest,)


def attention_specs(config: ModelConfig) -> dict[int, AttentionSpec]:
    """Gives each layer that has keys a place in its cache group."""
    specs, groups = dict[int, AttentionSpec](), Counter[CacheGroup]()
    group_of = _groups_by_layer(config)
    for index, layer in enumerate(config.attention):
        if layer.keys_from is not None:
            source = specs[layer.keys_from]
            heads, place = _heads(layer)._replace(kv=0), (source.group, source.layer)
        elif group := group_of.get(index):
            groups[group] += 1
            heads, place = group.heads, (list(groups).index(group), groups[group] - 1)
        else:
            continue
        specs[index] = AttentionSpec(
            heads,
            layer.window,
            *place,
            layer.scale,
            query_scaling=layer.query_scaling,
            both_ways=layer.both_ways,
        )
    return specs


def cache_groups(config: ModelConfig) -> dict[CacheGroup, int]:
    """Returns each cache group's number of layers."""
    return Counter(_groups_by_layer(config).values())


def _groups_by_layer(config: ModelConfig) -> dict[int, CacheGroup]:
    last_pool = len(pool_windows(config)) - 1
    return {
        index: CacheGroup(_heads(config.attention[index]), last_pool if window else 0)
        for index, window in _kept_tokens(config).items()
    }


def _kept_tokens(config: ModelConfig) -> dict[int, int | None]:
    """Returns, for each layer that stores keys, the widest window of those that read them."""
    kept: dict[int, int | None] = {}
    for index, layer in enumerate(config.attention):
        if not layer.recurrent:
            owner = index if layer.keys_from is None else layer.keys_from
            so_far = kept.get(owner, layer.window)
            kept[owner] = so_far and layer.window and max(so_far, layer.window)
    return kept


def _heads(layer: AttentionConfig) -> Heads:
    return Heads(layer.heads, layer.kv_heads, layer.head_dim, layer.latent)
