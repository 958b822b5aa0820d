import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Heads: TypeAlias = tuple[int, int, int, int]
_Activation: TypeAlias = tuple[float, float, float, float, bool]
_Indices: TypeAlias = NDArray[np.int32]
_Typed: TypeAlias = tuple[NDArray[Any], Type]
_Field: TypeAlias = tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.int64], int, int]
_Drawn: TypeAlias = tuple[int, float | None, int | None, tuple[tuple[int, float], ...], str | None]

MIN_GROUP: int

class Type(enum.Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    float8_e4m3fn = ...
    float8_e8m0fnu = ...
    uint8 = ...
    int8 = ...

class Method(enum.Enum):
    int4 = ...
    int8 = ...
    nf4 = ...

class Device:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    @property
    def instruction_set(self) -> str: ...
    @property
    def threads(self) -> int: ...
    def measure_bandwidth(self, size: int, /) -> float: ...

class Codebook:
    def __init__(
        self, entries: NDArray[np.uint8], even_signs: bool, shared_top_bit: bool, /
    ) -> None: ...

class Matrix:
    @property
    def nbytes(self) -> int: ...
    @property
    def has_nan(self) -> bool: ...

class Linear:
    def __init__(
        self, segments: Sequence[Matrix], bias: Sequence[float], exact: bool, /
    ) -> None: ...
    @property
    def inputs(self) -> int: ...
    @property
    def outputs(self) -> int: ...

class GroupedLinear:
    def __init__(self, groups: Sequence[Linear], /) -> None: ...
    @property
    def groups(self) -> int: ...
    @property
    def outputs(self) -> int: ...

class Update:
    def __init__(
        self,
        device: Device,
        parts: Sequence[tuple[int, _Typed, _Typed, float, _Floats | None, _Floats | None]],
        /,
    ) -> None: ...

class Updates:
    def __init__(self, by_adapter: Sequence[Update | None], /) -> None: ...

class AdapterRows:
    def __init__(self, adapters: _Indices, /) -> None: ...

class Cache:
    def __init__(self, layers: int, heads: _Heads, blocks: int, entry_bytes: int, /) -> None: ...
    @staticmethod
    def block_bytes(layers: int, heads: _Heads, entry_bytes: int, /) -> int: ...
    def release(self, blocks: Sequence[int]) -> None: ...
    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None: ...

def instruction_sets() -> list[str]: ...
def pack_dense(device: Device, values: _Typed, /) -> Matrix: ...
def pack_quantized(
    device: Device,
    fields: Sequence[_Field],
    factors: Sequence[tuple[_Typed, int] | None],
    table: _Floats | None,
    input_index: _Indices | None,
    codebook: Codebook | None = None,
    signs: _Field | None = None,
) -> Matrix: ...
def quantize(
    device: Device,
    values: _Typed,
    method: Method,
    group: int,
    table: _Floats,
    codes: NDArray[np.uint8],
    scales: _Floats,
    offsets: _Floats,
) -> None: ...
def linear(device: Device, weights: Linear, x: _Floats, out: _Floats) -> None: ...
def grouped_linear(device: Device, weights: GroupedLinear, x: _Floats, out: _Floats) -> None: ...
def mix_experts(
    device: Device,
    gate_up: GroupedLinear,
    down: GroupedLinear,
    routing: tuple[int, bool, float],
    activation: _Activation,
    outliers: GroupedLinear | None,
    scales: _Floats | None,
    x: _Floats,
    logits: _Floats,
    large: _Floats | None,
    out: _Floats,
) -> None: ...
def add_updates(
    device: Device, updates: Updates, rows: AdapterRows, x: _Floats, y: _Floats
) -> None: ...
def embed(device: Device, table: Linear, ids: _Indices, out: _Floats) -> None: ...
def add_rms_norm(
    device: Device, x: _Floats | None, weight: _Floats, eps: float, residual: _Floats, out: _Floats
) -> None: ...
def layer_norm(
    device: Device, x: _Floats, weight: _Floats, bias: _Floats, eps: float, out: _Floats
) -> None: ...
def activate(device: Device, activation: _Activation, x: _Floats, out: _Floats) -> None: ...
def sigmoid_gate(device: Device, gate: _Floats, x: _Floats) -> None: ...
def delta_net(
    device: Device,
    heads: int,
    key_heads: int,
    key_dim: int,
    value_dim: int,
    taps: int,
    eps: float,
    convolution: _Floats,
    log_decay: _Floats,
    time_bias: _Floats,
    norm: _Floats,
    states: _Floats,
    starts: _Indices,
    slots: _Indices,
    qkvz: _Floats,
    gates: _Floats,
    out: _Floats,
) -> None: ...
def softcap(device: Device, limit: float, x: _Floats) -> None: ...
def norm_heads(
    device: Device,
    heads: _Heads,
    query_weight: _Floats,
    key_weight: _Floats,
    eps: float,
    values: bool,
    qkv: _Floats,
) -> None: ...
def rope(device: Device, heads: _Heads, cos: _Floats, sin: _Floats, qkv: _Floats) -> None: ...
def attend(
    device: Device,
    cache: Cache,
    layer: int,
    positions: _Indices,
    starts: _Indices,
    block_tables: _Indices,
    window: int,
    scale: float,
    query_scaling: tuple[float, int],
    sinks: _Floats | None,
    spans: _Indices | None,
    qkv: _Floats,
    out: _Floats,
) -> None: ...
def sample(device: Device, logits: _Floats, draws: tuple[object, ...], /) -> list[_Drawn]: ...
