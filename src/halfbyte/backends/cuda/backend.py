"""`Backend` on an NVIDIA GPU. Tensors are PyTorch's; see the protocol for meanings."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from halfbyte.backends.cuda import packing
from halfbyte.backends.cuda.budget import CudaBudget
from halfbyte.backends.cuda.cache import PagedCache
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.check import first_line
from halfbyte.backends.cuda.gemm_tiles import grouped_warm_up_counts, warm_up_counts
from halfbyte.backends.cuda.graphs import Graphs
from halfbyte.backends.cuda.kernels import Kernels
from halfbyte.backends.cuda.layout import PackedGroups, PackedLinear
from halfbyte.backends.cuda.staging import StagedBatch
from halfbyte.backends.cuda.states import CardStates, LayerStates, keep_rows, previous_rows
from halfbyte.backends.cuda.steps import CudaExecutor, padded_sizes
from halfbyte.backends.cuda.switches import graphs_wanted, kernel_choice
from halfbyte.backends.cuda.updates import (
    PackedUpdate,
    PackedUpdates,
    TokenAdapters,
    join_updates,
    load_update,
)
from halfbyte.backends.cuda.uploads import upload
from halfbyte.backends.protocol import (
    Activation,
    AttentionSpec,
    BackendOptions,
    Batch,
    DeltaRule,
    Executor,
    Experts,
    Floats,
    Forward,
    Heads,
    Indices,
    Ints,
    KVCache,
    LowRank,
    States,
    StepLimits,
    Tensor,
)
from halfbyte.backends.sampling import Draw, Sampled
from halfbyte.errors import EngineError, SettingError
from halfbyte.quant.methods import Method
from halfbyte.quant.on_load import quantize
from halfbyte.quant.weight import DenseWeight, QuantizedWeight, Weight

_INTERPRETED_CHECK_TOKENS = 2
_SPLIT_CONTEXT = 600  # long enough that several programs share one token's attention
_ANY_CARDS_LIMITS = StepLimits(2048, 256)  # not this card's own: ranks' cards may differ in size


class CudaBackend(CudaBudget):
    overlaps = True
    rounds_inputs = False

    def __init__(self, index: int, options: BackendOptions) -> None:
        super().__init__(index, options)
        card = Card.of(self.gpu, options.precision)
        _try_out(card)
        self._run = Kernels(card, kernel_choice())
        self.card = self._run.card
        self._records = graphs_wanted() and Graphs.exist_on(self.card)
        self._limits = self.usual_limits
        self._has_groups = False
        self._constants: dict[tuple[int, bytes], torch.Tensor] = {}
        # Or a closed model's memory would stay PyTorch's, and the next one be refused for it.
        weakref.finalize(self, self.card.release_memory).atexit = False

    @property
    def description(self) -> str:
        return self._describe(self._run.description)

    @property
    def same_bits(self) -> bool:
        # Two terms have one sum. NCCL chooses the order of more, except in float32.
        if self._options.all_reduce and self.card.dtype != torch.float32:
            return self._run.same_bits and torch.distributed.get_world_size() <= 2
        return self._run.same_bits

    def free_memory(self) -> int:
        if self.card.interpreted:
            return super().free_memory()
        self.card.release_memory()
        return torch.cuda.mem_get_info(self.card.device)[0]

    def measure_bandwidth(self) -> float:
        size = min(1 << 30, self.free_memory() // 2)
        values = torch.arange(size // 4, dtype=torch.float32, device=self.card.device)

        def seconds(passes: int = 8) -> float:
            start = time.perf_counter()
            sums = [values.sum() for _ in range(passes)]
            sums[-1].item()
            return (time.perf_counter() - start) / passes

        return values.nbytes / min(seconds() for _ in range(3))

    def quantize(self, weight: DenseWeight, method: Method) -> QuantizedWeight:
        """Quantizes on the processor, so that a model has the same codes on every device."""
        from halfbyte.native import open_device

        return quantize(weight, method, open_device(self._options.threads))

    def load_linear(self, segments: Sequence[Weight], bias: Floats | None = None) -> PackedLinear:
        with self._starting("loading the weights"):
            return packing.load_linear(segments, bias, self.card)

    def load_grouped(
        self, groups: Sequence[Sequence[Weight]], biases: Floats | None = None
    ) -> PackedGroups:
        self._has_groups = True
        with self._starting("loading the weights"):
            return packing.load_grouped(groups, biases, self.card)

    def load_update(self, parts: Sequence[LowRank]) -> PackedUpdate:
        with self._starting("loading an adapter"):
            return load_update(parts, self.card)

    def join_updates(self, by_adapter: Sequence[PackedUpdate | None]) -> PackedUpdates:
        return join_updates(by_adapter, self.card)

    def with_float32_outputs(self, weights: PackedLinear) -> PackedLinear:
        return replace(weights, float32_outputs=True)

    def load_vector(self, values: Floats) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.card.device)

    def load_indices(self, values: Ints) -> Indices:
        return torch.tensor(values, dtype=torch.int64, device=self.card.device)

    def from_numpy(self, x: Floats) -> Tensor:
        return upload(x, self.card.device).to(self.card.dtype)

    def allocate_cache(self, layers: int, heads: Heads, blocks: int) -> KVCache:
        self._run.prepare_attention(heads)
        int8 = self._options.cache_type == "int8"
        with self._starting("making the cache"):
            return PagedCache(layers, heads, blocks, self.card.dtype, int8, self.card.device)

    def allocate_states(self, values: Sequence[int], slots: int) -> States:
        with self._starting("making the cache"):
            return CardStates(values, slots, self.card.device)

    def open_executor(
        self, forward: Forward, limits: StepLimits, context: int, *, reused: bool
    ) -> Executor:
        graphs = None
        if reused:
            self._limits = limits
            if self._records:
                graphs = Graphs(self._run, alone=self._options.all_reduce is None)
        return CudaExecutor(self.card, forward, limits, context, graphs, large=self._large)

    def warm_up(self, run: Callable[[int], None]) -> None:
        """Every rank warms up at the same sizes, whatever has become of its kernels."""
        if self.card.interpreted:  # nothing compiles, and each token takes long
            checked, trusted = [_INTERPRETED_CHECK_TOKENS], []
        else:
            # The limits bound text alone: an image has all its sizes whatever they are.
            both = self._limits, _ANY_CARDS_LIMITS
            checked = [*warm_up_counts(_ANY_CARDS_LIMITS.tokens), _SPLIT_CONTEXT]
            if self._has_groups:
                checked = sorted({*checked, *grouped_warm_up_counts()})
            counts = {limits.tokens for limits in both}
            counts.update(*(padded_sizes(limits, large=self._large) for limits in both))
            # The longest shows that memory suffices, and the largest graph sizes the shared pool.
            trusted = sorted(counts, reverse=True)

        def run_each(counts: list[int]) -> None:
            for tokens in counts:
                if not self._run.plain or self._options.all_reduce:
                    run(tokens)

        with self._starting("warming up"):
            run_each(checked)
            # A kernel that took over part of the way is checked from the start. No rank knows
            # whether another has such a one.
            if self._run.settle() or (self._options.all_reduce and not self.card.interpreted):
                run_each(checked)
            self._run.trust()
            run_each(trusted)

    def embed(self, table: PackedLinear, token_ids: Indices) -> Tensor:
        return self._run("embed", table, self._on_device(token_ids))

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return tuple(self._run("add_rms_norm", x, residual, weight, eps))

    def add_layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return tuple(self._run("add_layer_norm", x, residual, weight, bias, eps))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._run("rms_norm", x, weight, eps)

    def linear(self, x: Tensor, weights: PackedLinear) -> Tensor:
        return self._run("linear", self._narrowed(x), weights)

    def grouped_linear(self, x: Tensor, weights: PackedGroups) -> Tensor:
        return self._run("grouped_linear", self._narrowed(x), weights)

    def sort_by_adapter(self, adapters: Indices, count: int) -> TokenAdapters:
        return TokenAdapters(self._on_device(adapters), count)

    def add_updates(
        self, y: Tensor, x: Tensor, updates: PackedUpdates, rows: TokenAdapters | None
    ) -> Tensor:
        return self._run("add_updates", y, self._narrowed(x), updates, rows)

    def mix_experts(
        self, x: Tensor, router_logits: Tensor, experts: Experts, large: Tensor | None = None
    ) -> Tensor:
        large = None if large is None else self._narrowed(large)
        return self._run("mix_experts", self._narrowed(x), router_logits, experts, large)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x.add_(y)

    def scale(self, x: Tensor, factor: float | Tensor) -> Tensor:
        return x.mul_(factor)

    def clamp(self, x: Tensor, least: Tensor, most: Tensor) -> Tensor:
        return x.clamp(least.to(x.dtype), most.to(x.dtype))

    def softcap(self, x: Tensor, limit: float) -> Tensor:
        return self._run("softcap", x, limit)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._run("sigmoid_gate", x, gate)

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return self._run("gated", gate_up, activation)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return self._run("activate", x, activation)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self._options.all_reduce is None else self._options.all_reduce(x)

    def norm_heads(
        self,
        qkv: Tensor,
        heads: Heads,
        query_weight: Tensor,
        key_weight: Tensor,
        eps: float,
        values: bool = False,
    ) -> Tensor:
        return self._run("norm_heads", qkv, heads, query_weight, key_weight, eps, values)

    def rotation(self, frequencies: Floats, magnitudes: Floats, positions: Indices) -> Tensor:
        constants = map(self._constant, (frequencies, magnitudes))
        return self._run("rotation", *constants, self._on_device(positions))

    def rope(self, qkv: Tensor, heads: Heads, rotation: Tensor) -> Tensor:
        return self._run("rope", qkv, heads, rotation)

    def paged_attention(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        rotation: Tensor | None,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        assert isinstance(batch, StagedBatch)
        plan = batch.plans[spec.group % len(batch.plans)]
        return self._run("paged_attention", qkv, cache, spec, plan, rotation)

    def delta_net(
        self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, batch: Batch
    ) -> Tensor:
        where = LayerStates(states), batch.state_slots, batch.positions
        return self._run("delta_net", qkvz, ba, rule, *where)

    def previous_rows(self, x: Tensor, states: Tensor, batch: Batch) -> Tensor:
        return previous_rows(x, states, batch.state_slots, batch.positions)

    def keep_rows(self, x: Tensor, states: Tensor, batch: Batch) -> None:
        keep_rows(x, states, batch.state_slots)

    def full_attention(self, qkv: Tensor, heads: Heads) -> Tensor:
        return self._run("full_attention", qkv, heads)

    def take_rows(self, x: Tensor, rows: Indices) -> Tensor:
        return x.index_select(0, self._on_device(rows))

    def slice_rows(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[start:stop]

    def take_columns(self, *parts: tuple[Tensor, slice]) -> Tensor:
        return torch.cat([x[:, columns] for x, columns in parts], dim=1)

    def split_columns(self, x: Tensor, columns: Indices) -> tuple[Tensor, Tensor]:
        return x.index_fill(1, columns, 0), x.index_select(1, columns)

    def put_rows(self, x: Tensor, rows: Ints, values: Tensor) -> Tensor:
        x[self._on_device(rows)] = values.to(x.dtype)
        return x

    def merge_rows(self, x: Tensor, count: int) -> Tensor:
        return x.unflatten(0, (-1, count)).transpose(1, 2).flatten(1).contiguous()

    def sample(self, parts: Iterable[tuple[Tensor, Sequence[Draw]]]) -> Sampled:
        sampled: Sampled = self._run.sample(parts)
        return sampled

    def to_numpy(self, x: Tensor) -> Floats:
        values: Floats = x.to("cpu", torch.float32, copy=True).numpy()
        return values

    @property
    def _large(self) -> bool:
        """Whether the card is large. Ranks must pad alike, so they go by their common limits."""
        limits = self._limits if self._options.all_reduce else self.usual_limits
        return limits.tokens > _ANY_CARDS_LIMITS.tokens

    def _narrowed(self, x: Tensor) -> Tensor:
        """The float32 stream may reach a product with no norm between, and fits no tiling."""
        return x if x.dtype == self.card.dtype else x.to(self.card.dtype)

    def _constant(self, values: Floats) -> Tensor:
        """Uploads each array once, since a graph cannot copy from the host."""
        if (key := (len(values), values.tobytes())) not in self._constants:
            self._constants[key] = self.load_vector(values)
        return self._constants[key]

    def _on_device(self, indices: Indices) -> Any:
        return indices if isinstance(indices, torch.Tensor) else upload(indices, self.card.device)

    @contextmanager
    def _starting(self, doing: str) -> Iterator[None]:
        try:
            with self.card.current():
                yield
        except torch.OutOfMemoryError:
            raise SettingError(
                f"The {self.card.name} ran out of memory while {doing}. Stop other programs that "
                "use it, or lower --gpu-memory-utilization or --max-num-batched-tokens."
            ) from None
        except torch.AcceleratorError as error:  # it spoils the context, so nothing can take over
            raise EngineError(
                f"The {self.card.name} failed while {doing} ({first_line(error)}). "
                "Start again with HALFBYTE_CUDA_KERNELS=plain, or use the device 'cpu'."
            ) from error


def _try_out(card: Card) -> None:
    """Refuses a card that the driver lists but PyTorch cannot use: busy, full or unsupported."""
    try:
        torch.ones(1, device=card.device).item()
    except RuntimeError as error:
        raise SettingError(
            f"PyTorch cannot use the {card.name} ({first_line(error)}). "
            "Check the card with nvidia-smi, or use the device 'cpu'."
        ) from None
