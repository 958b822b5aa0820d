"""What model code may ask of a device. Tensors are opaque to it; it does no arithmetic itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.sampling import Draw, Drawn
from halfbyte.quant.on_load import Method
from halfbyte.quant.weight import DenseWeight, QuantizedWeight, Weight

Tensor = Any
Linear = Any
Rotation = Any
Precision = Literal["fast", "exact"]

BLOCK_TOKENS = 32
"""How many tokens' keys and values one block of the cache holds."""


@dataclass(frozen=True)
class Heads:
    """How a row of a fused q/k/v tensor divides: `query` heads, then `kv` keys, `kv` values."""

    query: int
    kv: int
    dim: int


@dataclass(frozen=True)
class Batch:
    """One step's tokens: a run of consecutive positions from each sequence, laid end to end."""

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    starts: NDArray[np.int32]  # [sequences + 1]: where each sequence's run begins
    block_tables: NDArray[np.int32]  # [sequences, blocks]; entry b holds positions 32b to 32b + 31


class KVCache(Protocol):
    """Keys and values of every layer, in numbered blocks."""

    def release(self, blocks: Sequence[int]) -> None:
        """Forgets these blocks' contents, giving their memory back where the device can."""


class Backend(Protocol):
    """A row of any result depends on that row's own inputs alone, bit for bit.

    Several threads may quantize and load weights at once.
    """

    @property
    def description(self) -> str:
        """Device, kernels and threads, for people: "CPU, avx2 kernels, 8 threads"."""

    @property
    def head_method(self) -> Method | None:
        """How a dense output head is quantized, if the precision allows that at all."""

    def free_memory(self) -> int:
        """Bytes that weights and cache may still take."""

    def measure_bandwidth(self) -> float:
        """Bytes a second that the device reads from its memory, which bounds one stream's speed."""

    def quantize(self, weight: DenseWeight, method: Method) -> QuantizedWeight: ...

    def load_linear(
        self, segments: Sequence[Weight], bias: NDArray[np.float32] | None = None
    ) -> Linear:
        """Copies matrices that share their inputs; their outputs are laid side by side."""

    def load_vector(self, values: NDArray[np.float32]) -> Tensor: ...

    def cache_block_bytes(self, layers: int, heads: Heads) -> int: ...

    def allocate_cache(self, layers: int, heads: Heads, blocks: int) -> KVCache: ...

    def embed(self, table: Linear, token_ids: NDArray[np.int32]) -> Tensor:
        """[tokens] -> [tokens, hidden]: rows of a one-segment matrix, which may be the head."""

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """(rms_norm(x + residual) * weight, x + residual). May overwrite `x` and `residual`."""

    def linear(self, x: Tensor, weights: Linear) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """x + y. May overwrite `x`."""

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """[tokens, 2 * inner] -> [tokens, inner]: silu(first half) * second half."""

    def norm_heads(
        self, qkv: Tensor, heads: Heads, query_weight: Tensor, key_weight: Tensor, eps: float
    ) -> Tensor:
        """RMS-normalizes each query head and each key head. May overwrite `qkv`."""

    def rotation(
        self, frequencies: NDArray[np.float32], magnitude: float, positions: NDArray[np.int32]
    ) -> Rotation:
        """cos and sin of each float32 position * frequency, times `magnitude`."""

    def rope(self, qkv: Tensor, heads: Heads, rotation: Rotation) -> Tensor:
        """Rotates queries and keys, pairing element i with i + dim / 2. May overwrite `qkv`."""

    def paged_attention(
        self, qkv: Tensor, cache: KVCache, layer: int, batch: Batch, window: int | None
    ) -> Tensor:
        """Stores the batch's keys and values, then attends: -> [tokens, query heads * dim].

        Position p sees positions p - window + 1 to p, with scores scaled by dim ** -0.5.
        """

    def take_rows(self, x: Tensor, rows: NDArray[np.int32]) -> Tensor: ...

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Drawn]:
        """One draw for each row of [rows, vocab]. Leaves `logits` as they are."""

    def to_numpy(self, x: Tensor) -> NDArray[np.float32]: ...
