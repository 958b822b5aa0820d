"""The blocks that families share. State arrives as arguments; the back end does the arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from halfbyte.backends.protocol import (
    SILU,
    Activation,
    AttentionSpec,
    Backend,
    GroupedLinear,
    Indices,
    Linear,
    Tensor,
    Update,
)
from halfbyte.models.rope import Rotary
from halfbyte.models.step import Step


@dataclass(frozen=True)
class TableUpdate:
    """A low-rank term of an embedding: a token's row of the table `a`, multiplied by `b`."""

    a: Linear
    b: Linear
    gain: Tensor | None = None  # DoRA's, which multiplies each column of the whole embedding


class UpdateTable:
    """Adapters' unmerged updates of one product, by their numbers. 0 is the model's own adapter."""

    def __init__(self, ops: Backend, own: Update | None) -> None:
        self.by_adapter = {} if own is None else {0: own}
        self.join(ops, [0])

    def join(self, ops: Backend, numbers: Sequence[int]) -> None:
        """Takes up changes to `by_adapter`. Steps then name adapters by their places here."""
        updates = [self.by_adapter.get(number) for number in numbers]
        self._joined = ops.join_updates(updates) if self.by_adapter else None
        self._count = len(numbers)

    def __call__(self, ops: Backend, step: Step | None, x: Tensor, y: Tensor) -> Tensor:
        """Updates the product `y` of `x`, each token by its own adapter."""
        rows = step.adapter_rows(ops, self._count) if step else None
        if rows is None and 0 not in self.by_adapter:
            return y
        return ops.add_updates(y, x, self._joined, rows)


class Outliers(NamedTuple):
    """A matrix's columns for a few large inputs, which bypass its quantized product."""

    channels: Indices
    columns: Linear | GroupedLinear


@dataclass(frozen=True)
class Projection:
    weights: Linear
    updates: UpdateTable
    outliers: Outliers | None = None
    scale: float = 1.0
    softcap: float | None = None  # of a head: its outputs stay within this of zero

    def __call__(self, ops: Backend, step: Step | None, x: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]. A vision tower has no step."""
        if self.outliers is None:
            y = ops.linear(x, self.weights)
        else:
            rest, large = ops.split_columns(x, self.outliers.channels)
            y = ops.add(ops.linear(rest, self.weights), ops.linear(large, self.outliers.columns))
        if self.updates.by_adapter:
            y = self.updates(ops, step, x, y)
        y = y if self.scale == 1 else ops.scale(y, self.scale)
        return y if self.softcap is None else ops.softcap(y, self.softcap)


@dataclass(frozen=True)
class GroupedProjection:
    """A matrix for each of a layer's experts."""

    weights: GroupedLinear
    outliers: Outliers | None = None


@dataclass(frozen=True)
class Embedding:
    table: Linear
    update: TableUpdate | None = None  # an adapter's
    correction: TableUpdate | None = None  # restores the outlier channels of a quantized table
    scale: float = 1.0

    def __call__(self, ops: Backend, step: Step) -> Tensor:
        """Looks up the step's tokens: -> [tokens, hidden]."""
        token_ids = step.batch.token_ids
        x = ops.embed(self.table, token_ids)
        for update in filter(None, (self.update, self.correction)):
            x = ops.add(x, ops.linear(ops.embed(update.a, token_ids), update.b))
        if self.update and self.update.gain is not None:
            x = ops.scale(x, self.update.gain)
        return x if self.scale == 1 else ops.scale(x, self.scale)


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, ops: Backend, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds `x` to the residual stream: -> (the stream normalized, the stream)."""
        return ops.add_rms_norm(x, residual, self.weight, self.eps)


@dataclass(frozen=True)
class HeadNorms:
    query: Tensor
    key: Tensor
    eps: float
    values: bool = False  # they are normalized too, with no weight


@dataclass(frozen=True)
class Attention:
    qkv: Callable[[Backend, Step, Tensor], Tensor]
    spec: AttentionSpec
    rotary: Rotary
    norms: HeadNorms | None = None

    def __call__(self, ops: Backend, step: Step, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, query heads * dim], leaving keys and values in the cache."""
        return self.attend(ops, step, self.qkv(ops, step, x))

    def attend(self, ops: Backend, step: Step, qkv: Tensor) -> Tensor:
        spec, norms = self.spec, self.norms
        if norms is not None:
            qkv = ops.norm_heads(qkv, spec.heads, norms.query, norms.key, norms.eps, norms.values)
        rotation = step.rotation(ops, self.rotary)
        return ops.paged_attention(qkv, spec, rotation, step.caches[spec.group], step.batch)


@dataclass(frozen=True)
class FeedForward:
    gate_up: Projection
    down: Projection
    activation: Activation = SILU

    def __call__(self, ops: Backend, step: Step | None, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden], not yet summed over ranks."""
        return self.down(ops, step, ops.gated(self.gate_up(ops, step, x), self.activation))
