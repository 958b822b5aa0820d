"""`Backend` on the processor. Tensors are float32 NumPy arrays; see the protocol for meanings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from halfbyte import _native, machine
from halfbyte.backends.cpu.packing import pack
from halfbyte.backends.protocol import Batch, Heads, KVCache, Precision
from halfbyte.backends.sampling import Draw, Drawn
from halfbyte.native import open_device
from halfbyte.quant.on_load import Method, quantize
from halfbyte.quant.weight import DenseWeight, QuantizedWeight, Weight

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]


@dataclass(frozen=True)
class _Cache:
    blocks: _native.Cache
    output_width: int

    def release(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self.blocks.release(block)


@cache
def _native_heads(heads: Heads) -> _native.Heads:
    return _native.Heads(heads.query, heads.kv, heads.dim)


class CpuBackend:
    def __init__(self, precision: Precision, threads: int | None = None) -> None:
        self._exact = precision == "exact"
        self._device = open_device(threads)

    @property
    def description(self) -> str:
        threads = self._device.threads
        return f"CPU, {self._device.instruction_set} kernels, {threads} thread{'s' * (threads > 1)}"

    @property
    def head_method(self) -> Method | None:
        return None if self._exact else "int8"

    def free_memory(self) -> int:
        return machine.free_memory()

    def measure_bandwidth(self) -> float:
        return self._device.measure_bandwidth(min(1 << 30, self.free_memory() // 2))

    def quantize(self, weight: DenseWeight, method: Method) -> QuantizedWeight:
        return quantize(weight, method, self._device)

    def load_linear(self, segments: Sequence[Weight], bias: Floats | None = None) -> _native.Linear:
        matrices = [pack(self._device, weight) for weight in segments]
        return _native.Linear(matrices, [] if bias is None else bias.tolist(), self._exact)

    def load_vector(self, values: Floats) -> Floats:
        return np.array(values, np.float32, order="C")

    def cache_block_bytes(self, layers: int, heads: Heads) -> int:
        return _native.Cache.block_bytes(layers, _native_heads(heads), self._exact)

    def allocate_cache(self, layers: int, heads: Heads, blocks: int) -> KVCache:
        native = _native.Cache(layers, _native_heads(heads), blocks, self._exact)
        return _Cache(native, heads.query * heads.dim)

    def embed(self, table: _native.Linear, token_ids: Indices) -> Floats:
        out = np.empty((len(token_ids), table.inputs), np.float32)
        _native.embed(self._device, table, token_ids, out)
        return out

    def add_rms_norm(
        self, x: Floats, residual: Floats | None, weight: Floats, eps: float
    ) -> tuple[Floats, Floats]:
        if residual is None:
            out = np.empty_like(x)
            _native.add_rms_norm(self._device, None, weight, eps, x, out)
            return out, x
        _native.add_rms_norm(self._device, x, weight, eps, residual, x)
        return x, residual

    def linear(self, x: Floats, weights: _native.Linear) -> Floats:
        out = np.empty((len(x), weights.outputs), np.float32)
        _native.linear(self._device, weights, x, out)
        return out

    def add(self, x: Floats, y: Floats) -> Floats:
        x += y
        return x

    def swiglu(self, gate_up: Floats) -> Floats:
        out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        _native.swiglu(self._device, gate_up, out)
        return out

    def norm_heads(
        self, qkv: Floats, heads: Heads, query_weight: Floats, key_weight: Floats, eps: float
    ) -> Floats:
        _native.norm_heads(self._device, _native_heads(heads), query_weight, key_weight, eps, qkv)
        return qkv

    def rotation(
        self, frequencies: Floats, magnitude: float, positions: Indices
    ) -> tuple[Floats, Floats]:
        angles = positions.astype(np.float32)[:, None] * frequencies
        return np.cos(angles) * np.float32(magnitude), np.sin(angles) * np.float32(magnitude)

    def rope(self, qkv: Floats, heads: Heads, rotation: tuple[Floats, Floats]) -> Floats:
        _native.rope(self._device, _native_heads(heads), *rotation, qkv)
        return qkv

    def paged_attention(
        self, qkv: Floats, cache: KVCache, layer: int, batch: Batch, window: int | None
    ) -> Floats:
        assert isinstance(cache, _Cache)
        out = np.empty((len(qkv), cache.output_width), np.float32)
        _native.attend(
            self._device,
            cache.blocks,
            layer,
            batch.positions,
            batch.starts,
            batch.block_tables,
            min(window or 0, 2**31 - 1),
            qkv,
            out,
        )
        return out

    def take_rows(self, x: Floats, rows: Indices) -> Floats:
        return x.take(rows, axis=0)

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[Drawn]:
        return [Drawn(*row) for row in _native.sample(self._device, logits, tuple(draws))]

    def to_numpy(self, x: Floats) -> Floats:
        return x
