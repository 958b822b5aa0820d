"""`Backend` on the processor. Tensors are float32 NumPy arrays; see the protocol for meanings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from halfbyte import _native, machine
from halfbyte.backends.cpu.packing import pack, pack_update
from halfbyte.backends.cpu.states import MappedStates
from halfbyte.backends.protocol import (
    BLOCK_TOKENS,
    Activation,
    AttentionSpec,
    BackendOptions,
    Batch,
    CacheType,
    DeltaRule,
    Executor,
    Experts,
    Floats,
    Forward,
    Heads,
    Ints,
    KVCache,
    LowRank,
    States,
    StepLimits,
)
from halfbyte.backends.sampling import Draw, Drawn, Finished, Sampled, from_fields
from halfbyte.native import open_device
from halfbyte.quant.methods import Method
from halfbyte.quant.on_load import quantize
from halfbyte.quant.weight import DenseWeight, QuantizedWeight, Weight


@dataclass(frozen=True)
class _Executor:
    forward: Forward

    def run(self, batch: Batch, rows: Ints, previous: Sampled | None) -> Floats | None:
        return self.forward(batch, rows)


class CpuBackend:
    overlaps = False
    same_bits = True
    # A longer step reads prompts no faster, and streams wait for the whole of it.
    usual_limits = StepLimits(tokens=512, sequences=128)

    def __init__(self, options: BackendOptions) -> None:
        self._exact = options.precision == "exact"
        self.rounds_inputs = not self._exact
        self._entry_bytes = {"auto": 4 if self._exact else 2, "int8": 1}
        self._cache_type = options.cache_type
        self._all_reduce = options.all_reduce
        self._device = open_device(options.threads)

    @property
    def description(self) -> str:
        threads = self._device.threads
        return f"CPU, {self._device.instruction_set} kernels, {threads} thread{'s' * (threads > 1)}"

    @property
    def head_method(self) -> Method | None:
        return None if self._exact else "int8"

    @property
    def format_bits(self) -> Mapping[str, float]:
        return {}

    def free_memory(self) -> int:
        return machine.free_memory()

    def usable_memory(self, fraction: float) -> int:
        return int(self.free_memory() * fraction)

    def warm_up(self, run: Callable[[int], None]) -> None:
        """Does nothing, since the kernels were compiled at installation."""

    def measure_bandwidth(self) -> float:
        return self._device.measure_bandwidth(min(1 << 30, self.free_memory() // 2))

    def quantize(self, weight: DenseWeight, method: Method) -> QuantizedWeight:
        return quantize(weight, method, self._device)

    def load_linear(self, segments: Sequence[Weight], bias: Floats | None = None) -> _native.Linear:
        matrices = [pack(self._device, weight) for weight in segments]
        return _native.Linear(matrices, [] if bias is None else bias.tolist(), self._exact)

    def load_grouped(
        self, groups: Sequence[Sequence[Weight]], biases: Floats | None = None
    ) -> _native.GroupedLinear:
        each = [None] * len(groups) if biases is None else biases
        return _native.GroupedLinear(
            [self.load_linear(segments, bias) for segments, bias in zip(groups, each, strict=True)]
        )

    def load_update(self, parts: Sequence[LowRank]) -> _native.Update:
        return pack_update(self._device, parts, exact=self._exact)

    def join_updates(self, by_adapter: Sequence[_native.Update | None]) -> _native.Updates:
        return _native.Updates(by_adapter)

    def with_float32_outputs(self, weights: _native.Linear) -> _native.Linear:
        return weights

    def load_vector(self, values: Floats) -> Floats:
        return np.array(values, np.float32, order="C")

    def load_indices(self, values: Ints) -> Ints:
        return values

    def from_numpy(self, x: Floats) -> Floats:
        return np.array(x, np.float32, order="C")

    def update_bytes(self, rank: int, inputs: int, outputs: int) -> int:
        return rank * (inputs + outputs) * (4 if self._exact else 2)

    def cache_block_bytes(
        self, layers: int, heads: Heads, cache_type: CacheType | None = None
    ) -> int:
        entry_bytes = self._entry_bytes[cache_type or self._cache_type]
        return _native.Cache.block_bytes(layers, heads, entry_bytes)

    def allocate_cache(self, layers: int, heads: Heads, blocks: int) -> KVCache:
        return _native.Cache(layers, heads, blocks, self._entry_bytes[self._cache_type])

    def allocate_states(self, values: Sequence[int], slots: int) -> States:
        return MappedStates(values, slots)

    def open_executor(
        self, forward: Forward, limits: StepLimits, context: int, *, reused: bool
    ) -> Executor:
        return _Executor(forward)

    def embed(self, table: _native.Linear, token_ids: Ints) -> Floats:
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

    def add_layer_norm(
        self, x: Floats, residual: Floats | None, weight: Floats, bias: Floats, eps: float
    ) -> tuple[Floats, Floats]:
        stream, out = (x, np.empty_like(x)) if residual is None else (self.add(residual, x), x)
        _native.layer_norm(self._device, stream, weight, bias, eps, out)
        return out, stream

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        runs = x.reshape(-1, len(weight))
        _native.add_rms_norm(self._device, None, weight, eps, runs, runs)
        return runs.reshape(x.shape)

    def linear(self, x: Floats, weights: _native.Linear) -> Floats:
        out = np.empty((len(x), weights.outputs), np.float32)
        _native.linear(self._device, weights, x, out)
        return out

    def grouped_linear(self, x: Floats, weights: _native.GroupedLinear) -> Floats:
        out = np.empty((len(x), weights.groups * weights.outputs), np.float32)
        _native.grouped_linear(self._device, weights, x, out)
        return out

    def sort_by_adapter(self, adapters: Ints, count: int) -> _native.AdapterRows:
        return _native.AdapterRows(adapters)

    def add_updates(
        self, y: Floats, x: Floats, updates: _native.Updates, rows: _native.AdapterRows | None
    ) -> Floats:
        rows = rows or _native.AdapterRows(np.zeros(len(x), np.int32))
        _native.add_updates(self._device, updates, rows, x, y)
        return y

    def mix_experts(
        self, x: Floats, router_logits: Floats, experts: Experts, large: Floats | None = None
    ) -> Floats:
        out = np.empty((len(x), experts.down.outputs), np.float32)
        _native.mix_experts(self._device, *experts, x, router_logits, large, out)
        return out

    def add(self, x: Floats, y: Floats) -> Floats:
        x += y
        return x

    def scale(self, x: Floats, factor: float | Floats) -> Floats:
        x *= factor
        return x

    def clamp(self, x: Floats, least: Floats, most: Floats) -> Floats:
        return x.clip(least[0], most[0])

    def softcap(self, x: Floats, limit: float) -> Floats:
        _native.softcap(self._device, limit, x)
        return x

    def sigmoid_gate(self, x: Floats, gate: Floats) -> Floats:
        _native.sigmoid_gate(self._device, gate, x)
        return x

    def gated(self, gate_up: Floats, activation: Activation) -> Floats:
        out = np.empty((len(gate_up), gate_up.shape[1] // 2), np.float32)
        _native.activate(self._device, activation, gate_up, out)
        return out

    def activate(self, x: Floats, activation: Activation) -> Floats:
        _native.activate(self._device, activation, x, x)
        return x

    def all_reduce(self, x: Floats) -> Floats:
        return x if self._all_reduce is None else self._all_reduce(x)

    def norm_heads(
        self,
        qkv: Floats,
        heads: Heads,
        query_weight: Floats,
        key_weight: Floats,
        eps: float,
        values: bool = False,
    ) -> Floats:
        _native.norm_heads(self._device, heads, query_weight, key_weight, eps, values, qkv)
        return qkv

    def rotation(
        self, frequencies: Floats, magnitudes: Floats, positions: Ints
    ) -> tuple[Floats, Floats]:
        angles = (positions.astype(np.float32).reshape(len(positions), -1, 1) * frequencies).sum(1)
        return np.cos(angles) * magnitudes, np.sin(angles) * magnitudes

    def rope(self, qkv: Floats, heads: Heads, rotation: tuple[Floats, Floats]) -> Floats:
        _native.rope(self._device, heads, *rotation, qkv)
        return qkv

    def paged_attention(
        self,
        qkv: Floats,
        spec: AttentionSpec,
        rotation: tuple[Floats, Floats] | None,
        cache: KVCache,
        batch: Batch,
    ) -> Floats:
        assert isinstance(cache, _native.Cache)
        if rotation is not None:
            self.rope(qkv, spec.heads, rotation)
        return self._attend(qkv, cache, spec, batch)

    def delta_net(
        self, qkvz: Floats, ba: Floats, rule: DeltaRule, states: Floats, batch: Batch
    ) -> Floats:
        assert batch.state_slots is not None
        out = np.empty((len(qkvz), rule.heads * rule.value_dim), np.float32)
        where = states, batch.starts, batch.state_slots
        _native.delta_net(self._device, *rule, *where, qkvz, ba, out)
        return out

    def previous_rows(self, x: Floats, states: Floats, batch: Batch) -> Floats:
        assert batch.state_slots is not None
        rows, firsts = np.roll(x, 1, axis=0), batch.starts[:-1]
        slots = batch.state_slots[firsts, :1]
        rows[firsts] = np.where(slots < 0, 0, states[slots[:, 0].clip(0)])
        return rows

    def keep_rows(self, x: Floats, states: Floats, batch: Batch) -> None:
        assert batch.state_slots is not None
        slots = batch.state_slots[:, 1]
        states[slots[slots >= 0]] = x[slots >= 0]

    def full_attention(self, qkv: Floats, heads: Heads) -> Floats:
        positions = np.arange(len(qkv), dtype=np.int32)
        table = np.arange(-(-len(qkv) // BLOCK_TOKENS), dtype=np.int32)
        cache = _native.Cache(1, heads, len(table), self._entry_bytes["auto"])
        ends = np.array([0, len(qkv)], np.int32)
        batch = Batch(positions, positions, ends, (table[None],), spans=ends[None])
        return self._attend(qkv, cache, AttentionSpec(heads, None, 0, 0, both_ways=True), batch)

    def take_rows(self, x: Floats, rows: Ints) -> Floats:
        return x.take(rows, axis=0)

    def slice_rows(self, x: Floats, start: int, stop: int) -> Floats:
        return x[start:stop]

    def take_columns(self, *parts: tuple[Floats, slice]) -> Floats:
        return np.concatenate([x[:, columns] for x, columns in parts], axis=1)

    def split_columns(self, x: Floats, columns: Ints) -> tuple[Floats, Floats]:
        rest = x.copy()
        rest[:, columns] = 0
        return rest, x.take(columns, axis=1)

    def put_rows(self, x: Floats, rows: Ints, values: Floats) -> Floats:
        x[rows] = values
        return x

    def merge_rows(self, x: Floats, count: int) -> Floats:
        groups = x.reshape(-1, count, x.shape[1])
        return np.ascontiguousarray(groups.transpose(0, 2, 1)).reshape(len(groups), -1)

    def sample(self, parts: Iterable[tuple[Floats, Sequence[Draw]]]) -> Sampled:
        sampled = (_native.sample(self._device, logits, tuple(draws)) for logits, draws in parts)
        return Finished([from_fields(Drawn, row) for rows in sampled for row in rows])

    def to_numpy(self, x: Floats) -> Floats:
        return x

    def _attend(
        self, qkv: Floats, cache: _native.Cache, spec: AttentionSpec, batch: Batch
    ) -> Floats:
        out = np.empty((len(qkv), spec.heads.query * spec.heads.value_dim), np.float32)
        table = batch.block_tables[spec.group % len(batch.block_tables)]
        where = cache, spec.layer, batch.positions, batch.starts, table
        how = min(spec.window or 0, 2**31 - 1), spec.scale or 0, spec.query_scaling or (0, 1)
        spans = batch.spans if spec.both_ways else None
        _native.attend(self._device, *where, *how, spec.sinks, spans, qkv, out)
        return out
