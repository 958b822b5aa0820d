"""What model code may ask of a device. Tensors are opaque to it; it does no arithmetic itself."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.sampling import Draw, Sampled
from halfbyte.image import PlacedImage
from halfbyte.quant.methods import Method
from halfbyte.quant.weight import DenseWeight, QuantizedWeight, Weight

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Tensor = Any
Linear = Any
GroupedLinear = Any
Rotation = Any
Update = Any
Updates = Any
AdapterRows = Any
Indices = Any
"""int32: a NumPy array, or the device's own copy that `Executor.run` hands to the forward pass."""

Precision = Literal["fast", "exact"]
CacheType = Literal["auto", "int8"]

BLOCK_TOKENS = 32
"""How many tokens' keys and values one block of the cache holds."""


class Heads(NamedTuple):
    """How a row of a fused q/k/v tensor divides: `query` heads, then `kv` keys, `kv` values.

    With a `latent` there is one key, and so many of its elements are the value too. A row then has
    that part of each query and of the key, followed by the rest of each, which alone rotates.
    """

    query: int
    kv: int
    dim: int
    latent: int = 0

    @property
    def value_dim(self) -> int:
        return self.latent or self.dim

    @property
    def rotary_dim(self) -> int:
        return self.dim - self.latent


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention, in which position p sees positions p - window + 1 to p."""

    heads: Heads  # with no `kv` heads, it reads what an earlier layer stored in the same place
    window: int | None
    group: int  # which of the model's caches holds its keys and values
    layer: int  # its place in that cache
    scale: float | None = None  # of the scores; by default dim ** -0.5
    sinks: Tensor | None = None  # [query heads]: one more score each, which has no value
    query_scaling: tuple[float, int] | None = None  # (b, n): scores gain 1 + b * ln(1 + p // n)
    both_ways: bool = False  # a token in one of the batch's `spans` sees the rest of it too


class Activation(NamedTuple):
    """gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + shift): SiLU, GELU by tanh, others.

    Before that, the gate is cut to at most `limit`, and `up` to within `limit` of zero.
    """

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float = math.inf
    erf: bool = False  # the normal distribution's integral replaces the sigmoid, for exact GELU


SILU, GELU = Activation(), Activation(erf=True)
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class Routing(NamedTuple):
    """A token takes the `top` experts by softmax of its router's logits, the first of equals."""

    top: int
    renormalize: bool = True  # their weights are divided by their sum
    scale: float = 1.0  # and then multiplied by this


class Experts(NamedTuple):
    """A layer's experts, each of which is down(activation(gate_up(x)))."""

    gate_up: GroupedLinear
    down: GroupedLinear
    routing: Routing
    activation: Activation = SILU
    outliers: GroupedLinear | None = None  # the columns of `gate_up` for a few large inputs
    scales: Tensor | None = None  # [experts]: each multiplies its expert's weight, after routing


class LowRank(NamedTuple):
    """An adapter's update of one matrix, whose outputs y become y * gain + bias + x @ a.T @ b.T."""

    first_output: int  # among those of the matrices that it was loaded with
    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank]
    bias: Floats | None = None
    gain: Floats | None = None


MOST_TAPS = 16


class DeltaRule(NamedTuple):
    """A gated delta net layer, in which value head h has key head h // (heads / key_heads).

    q, k and v pass a causal convolution and SiLU; then k gets length 1, and q key_dim ** -0.5.
    A head's state S, [key_dim, value_dim], gives each token's output:

        S *= exp(log_decay * softplus(a + time_bias))
        S += outer(k, v - k @ S) * sigmoid(b)
        output = rms_norm(q @ S) * norm * silu(z)
    """

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    convolution: Tensor  # [taps, dim] for each head of q, k and v in turn, the oldest tap first
    log_decay: Tensor  # [heads]
    time_bias: Tensor  # [heads]
    norm: Tensor  # [value_dim]


@dataclass(frozen=True)
class BackendOptions:
    precision: Precision = "fast"
    threads: int | None = None
    cache_type: CacheType = "auto"  # "auto" follows the precision
    all_reduce: Callable[[Tensor], Tensor] | None = None  # sums over ranks, if there are several


@dataclass(frozen=True)
class StepLimits:
    """The most that one batch holds."""

    tokens: int
    sequences: int


@dataclass(frozen=True)
class ImageRows:
    """Tokens of a batch whose embeddings are consecutive rows of an image's features."""

    key: bytes
    first_feature: int
    rows: Ints

    @classmethod
    def within(
        cls, images: Iterable[PlacedImage], position: int, count: int, first_row: int
    ) -> tuple[Self, ...]:
        """Finds the image tokens among `count` from `position`, which start at row `first_row`."""
        found = []
        for placed in images:
            start = bisect_left(placed.positions, position)
            if some := placed.positions[start : bisect_left(placed.positions, position + count)]:
                rows = np.array(some, np.int32) + np.int32(first_row - position)
                found.append(cls(placed.image.key, start, rows))
        return tuple(found)

    @staticmethod
    def spans(images: Sequence["ImageRows"]) -> Ints | None:
        """Returns `Batch.spans` for images that are whole."""
        edges = [(image.rows[0], image.rows[-1] + 1) for image in images]
        return np.array(edges, np.int32) if edges else None


@dataclass(frozen=True)
class Batch:
    """One step's tokens: a run of consecutive positions from each sequence, laid end to end.

    A table's entry b holds positions 32b to 32b + 31, or is -1 if they lie before the run's window.
    """

    token_ids: Indices  # [tokens]
    positions: Indices  # [tokens]
    starts: Indices  # [sequences + 1]: where each sequence's run begins
    block_tables: tuple[Indices, ...]  # [sequences, blocks] for each cache group, or one for all
    images: tuple[ImageRows, ...] = ()
    # For models that need them. Rows that a device adds as padding hold -1.
    rotary_positions: Indices | None = None  # [tokens, axes], in place of `positions` in RoPE
    adapters: Indices | None = None  # [tokens]: each one's number; None if all have 0
    # [tokens, 2]: at a run's first token the slot to read (-1 at position 0), and else -1; then the
    # slot that takes the state after the token, or -1. No step both reads and writes a slot.
    state_slots: Indices | None = None
    # [images, 2], rising and always on the host: the first row of each image whose tokens see each
    # other, and the row after its last.
    spans: Ints | None = None
    variant: int = 0  # which of a runner's transformers computes it; only the runner sets it

    def of_runs(self, chosen: NDArray[np.bool_]) -> tuple["Batch", Ints]:
        """Returns the batch of some sequences alone, and the rows that its tokens had in this."""
        lengths = np.diff(self.starts)
        is_kept = np.repeat(chosen, lengths)
        rows, places = np.flatnonzero(is_kept), np.cumsum(is_kept, dtype=np.int32) - np.int32(1)
        by_token = ("token_ids", "positions", "rotary_positions", "adapters", "state_slots")
        kept = (image for image in self.images if is_kept[image.rows[0]])
        part = replace(
            self,
            starts=np.cumsum([0, *lengths[chosen]], dtype=np.int32),
            block_tables=tuple(table[chosen] for table in self.block_tables),
            images=tuple(replace(image, rows=places[image.rows]) for image in kept),
            **{name: held[rows] for name in by_token if (held := getattr(self, name)) is not None},
        )
        if self.spans is not None:
            own = self.spans[is_kept[self.spans[:, 0]]]
            moved = own + (places[own[:, :1]] - own[:, :1])
            part = replace(part, spans=moved if len(own) else None)
        return part, rows.astype(np.int32)


Forward = Callable[[Batch, Indices], Tensor | None]
"""Caches a batch's tokens, and gives the head's input for the given rows of it, if any."""


class Executor(Protocol):
    """Runs a forward pass in the device's own way: staged, padded, or from a recording."""

    def run(self, batch: Batch, rows: Ints, previous: Sampled | None) -> Tensor | None:
        """Runs the pass. Its result lasts until the next run, and may have padding after its rows.

        The batch holds NumPy arrays. On a back end that `overlaps`, token id `~i` stands for the
        token of `previous`'s draw i.
        """


class KVCache(Protocol):
    """Keys and values of every layer, in numbered blocks."""

    def release(self, blocks: Sequence[int]) -> None:
        """Forgets these blocks' contents, giving their memory back where the device can."""

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies whole blocks, in every layer."""


class States(Protocol):
    """What every recurrent layer remembers of a sequence, in numbered slots."""

    @property
    def layers(self) -> Sequence[Tensor]:
        """float32 [slots, values] for each part of a state."""

    def release(self, slots: Sequence[int]) -> None:
        """Forgets these slots' contents, giving their memory back where the device can."""


class Budget(Protocol):
    """As much of a back end as it takes to plan a model's memory."""

    @property
    def description(self) -> str:
        """Device, kernels and threads, for people: "CPU, avx2 kernels, 8 threads"."""

    @property
    def head_method(self) -> Method | None:
        """How a dense output head is quantized, if the precision allows that at all."""

    @property
    def format_bits(self) -> Mapping[str, float]:
        """What a weight takes here, by format, where that is much more than the plan counts."""

    @property
    def usual_limits(self) -> StepLimits:
        """What suits this device, where the user does not say."""

    def free_memory(self) -> int: ...

    def usable_memory(self, fraction: float) -> int:
        """Bytes for weights, activations and cache, given the user's share of the memory."""

    def update_bytes(self, rank: int, inputs: int, outputs: int) -> int:
        """Returns the size of an adapter's update of one matrix."""

    def cache_block_bytes(
        self, layers: int, heads: Heads, cache_type: CacheType | None = None
    ) -> int:
        """Returns a block's size in the back end's own type of cache, unless another is named."""


class Backend(Budget, Protocol):
    """A device's operations. A row of any result depends on its own inputs alone, bit for bit.

    Several threads may quantize and load weights at once.
    """

    @property
    def overlaps(self) -> bool:
        """Whether operations return before they are done, so that the caller can plan ahead."""

    @property
    def rounds_inputs(self) -> bool:
        """Whether a quantized matrix takes its inputs in 8 bits, a block of them to one scale."""

    @property
    def same_bits(self) -> bool:
        """Whether a token's results are promised not to depend on its batch, once warmed up."""

    def warm_up(self, run: Callable[[int], None]) -> None:
        """Compiles and records what it must. `run(n)` does all that a request of n tokens may."""

    def measure_bandwidth(self) -> float:
        """Bytes a second that the device reads from its memory, which bounds one stream's speed."""

    def quantize(self, weight: DenseWeight, method: Method) -> QuantizedWeight: ...

    def load_linear(self, segments: Sequence[Weight], bias: Floats | None = None) -> Linear:
        """Copies matrices that share their inputs; their outputs are laid side by side."""

    def load_grouped(
        self, groups: Sequence[Sequence[Weight]], biases: Floats | None = None
    ) -> GroupedLinear:
        """Copies one `load_linear`'s segments for each group. `biases` is [groups, outputs].

        A segment has the same shape and scheme in every group, but its own order of the inputs.
        Reading a group may map its file, so take each once and keep none.
        """

    def load_update(self, parts: Sequence[LowRank]) -> Update:
        """Copies one adapter's updates of some of a `Linear`'s segments, given in their order."""

    def join_updates(self, by_adapter: Sequence[Update | None]) -> Updates:
        """Numbers adapters' updates of one `Linear`, at least one, and copies none of them."""

    def with_float32_outputs(self, weights: Linear) -> Linear:
        """Returns the same matrices, whose products are then never rounded to 16 bits."""

    def load_vector(self, values: Floats) -> Tensor: ...

    def load_indices(self, values: Ints) -> Indices: ...

    def from_numpy(self, x: Floats) -> Tensor:
        """[rows, width] -> an activation, which later operations may overwrite."""

    def allocate_cache(self, layers: int, heads: Heads, blocks: int) -> KVCache: ...

    def allocate_states(self, values: Sequence[int], slots: int) -> States:
        """`values` is a config's `state_values`."""

    def open_executor(
        self, forward: Forward, limits: StepLimits, context: int, *, reused: bool
    ) -> Executor:
        """Serves sequences of up to `context` tokens. If `reused`, steps are worth recording."""

    def embed(self, table: Linear, token_ids: Indices) -> Tensor:
        """[tokens] -> [tokens, hidden]: rows of a one-segment matrix, which may be the head."""

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """(rms_norm(x + residual) * weight, x + residual). May overwrite `x` and `residual`."""

    def add_layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Does `add_rms_norm`, but subtracts each row's mean before, and adds `bias` after."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalizes each run of len(weight) columns, into float32. May overwrite `x`."""

    def linear(self, x: Tensor, weights: Linear) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]."""

    def grouped_linear(self, x: Tensor, weights: GroupedLinear) -> Tensor:
        """[tokens, groups * inputs] -> [tokens, groups * outputs]: each group has its own part."""

    def sort_by_adapter(self, adapters: Indices, count: int) -> AdapterRows:
        """Groups tokens by their adapters' numbers, which are below `count`, or -1 for none."""

    def add_updates(
        self, y: Tensor, x: Tensor, updates: Updates, rows: AdapterRows | None
    ) -> Tensor:
        """Applies to y = linear(x) the update of each token's adapter. May overwrite `y`.

        Without `rows`, every token has adapter 0. A token's bits depend on no other adapter.
        """

    def mix_experts(
        self, x: Tensor, router_logits: Tensor, experts: Experts, large: Tensor | None = None
    ) -> Tensor:
        """Routes each token, and adds up its experts' weighted outputs in a fixed order.

        [tokens, hidden], float32 [tokens, experts] -> [tokens, hidden]. `large` is the input of
        `experts.outliers`, whose outputs are added to those of `gate_up`.
        """

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """x + y, which may be a vector. May overwrite `x`."""

    def scale(self, x: Tensor, factor: float | Tensor) -> Tensor:
        """x * factor, which may be a vector or a column. May overwrite `x`."""

    def clamp(self, x: Tensor, least: Tensor, most: Tensor) -> Tensor:
        """Returns a copy of `x` within two bounds, each a vector of one element. NaN stays."""

    def softcap(self, x: Tensor, limit: float) -> Tensor:
        """limit * tanh(x / limit), or NaN where float32 `x` is infinite. May overwrite `x`."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate), by its one column or by as many as `x` has. May overwrite `x`."""

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """[tokens, 2 * inner] -> [tokens, inner]. The first half is the gate."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Treats all of `x` as a gate, with nothing to multiply. May overwrite `x`."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of every rank's `x`. May overwrite `x`."""

    def norm_heads(
        self,
        qkv: Tensor,
        heads: Heads,
        query_weight: Tensor,
        key_weight: Tensor,
        eps: float,
        values: bool = False,
    ) -> Tensor:
        """RMS-normalizes each query head and each key head. May overwrite `qkv`.

        With `values` it does the same to each value head, which has no weight.
        """

    def rotation(self, frequencies: Floats, magnitudes: Floats, positions: Indices) -> Rotation:
        """cos and sin of float32 positions @ frequencies, times `magnitudes`.

        Those are [tokens, axes] and [axes, dim / 2]. A single axis may be left out of either.
        """

    def rope(self, qkv: Tensor, heads: Heads, rotation: Rotation) -> Tensor:
        """Rotates queries and keys, pairing element i with i + dim / 2. May overwrite `qkv`."""

    def paged_attention(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        rotation: Rotation | None,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        """Applies `rope`, caches the keys and values, and attends. May overwrite `qkv`.

        The result is [tokens, query heads * value_dim].
        """

    def delta_net(
        self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, batch: Batch
    ) -> Tensor:
        """Takes each run from the slot of `states` that it reads to those that it writes.

        q, k, v and z side by side, and float32 [tokens, 2 * heads] -> [tokens, heads * value_dim].
        """

    def previous_rows(self, x: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """Gives each token the row before it: a run's first gets its slot's, or zeros if none."""

    def keep_rows(self, x: Tensor, states: Tensor, batch: Batch) -> None:
        """Copies each token's row to the slot that it writes, if it has one."""

    def full_attention(self, qkv: Tensor, heads: Heads) -> Tensor:
        """Every token sees every token, and nothing is kept: -> [tokens, query heads * dim]."""

    def take_rows(self, x: Tensor, rows: Indices) -> Tensor: ...

    def slice_rows(self, x: Tensor, start: int, stop: int) -> Tensor:
        """Returns a view of these rows."""

    def take_columns(self, *parts: tuple[Tensor, slice]) -> Tensor:
        """Returns a copy of some columns of each tensor, side by side."""

    def split_columns(self, x: Tensor, columns: Indices) -> tuple[Tensor, Tensor]:
        """Returns a copy of `x` with zeros in these columns, and the columns."""

    def put_rows(self, x: Tensor, rows: Ints, values: Tensor) -> Tensor:
        """Replaces row `rows[i]` of `x` by `values[i]`. May overwrite `x`."""

    def merge_rows(self, x: Tensor, count: int) -> Tensor:
        """[rows * count, width] -> [rows, width * count]; x[j, c] goes to column c * count + j."""

    def sample(self, parts: Iterable[tuple[Tensor, Sequence[Draw]]]) -> Sampled:
        """Makes one draw from each row of each [rows, vocab], and leaves the logits unchanged."""

    def to_numpy(self, x: Tensor) -> Floats: ...
