"""Moves a load plan's matrices into a back end."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from halfbyte.backends.protocol import Backend, Budget, Floats, GroupedLinear, Ints, LowRank, Update
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD, HeadRows
from halfbyte.checkpoint.head_rows import head_count, split_heads, unpacked
from halfbyte.checkpoint.plan import LoadPlan, Lora, Matrix, Stack, TensorPlan, Vector
from halfbyte.errors import CheckpointError
from halfbyte.models.family import Loaded
from halfbyte.models.layers import (
    Embedding,
    GroupedProjection,
    Outliers,
    Projection,
    TableUpdate,
    UpdateTable,
)
from halfbyte.quant.methods import Method
from halfbyte.quant.on_load import quantized_bytes
from halfbyte.quant.weight import Array, DenseWeight, Weight
from halfbyte.runtime.outliers import (
    columns_of,
    large_columns,
    large_inputs,
    table_correction,
    without_columns,
)

_CHECKED_AT_ONCE = 1 << 17  # weights: the second pass over them finds them in the cache


def applicable_method(plan: LoadPlan, method: Method | None) -> Method | None:
    """Returns `method`, or None if a quantizer has already chosen which layers stay dense."""
    return None if plan.quantized else method


def layer_methods(plan: LoadPlan, budget: Budget, method: Method | None) -> list[Method | None]:
    """Returns how each layer's dense matrices are quantized. An MTP head's change no output."""
    method = applicable_method(plan, method)
    return [method] * plan.config.layers + [method or budget.head_method] * plan.config.mtp


class Shared(NamedTuple):
    """Another model's loaded tensors, and the names of those that need no second copy."""

    loaded: Loaded
    names: Collection[str]


_NOTHING = Shared({}, ())


class _Apart(NamedTuple):
    """The input channels that are multiplied apart from the rest, in floating point."""

    channels: Ints
    heavy: Ints  # those of them whose weights are large, and would use up their groups' range
    restores: bool  # their columns stay as stored, though the rest is quantized on load


@dataclass(frozen=True)
class _OnDemand(Sequence[Sequence[Weight]]):
    """Experts' weights, each of which is read when it is asked for."""

    length: int
    read: Callable[[int], Sequence[Weight]]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.read(range(self.length)[index])


@dataclass(frozen=True)
class WeightLoader:
    """Copies tensors to a device. No view of a file outlives its copy, so its pages are freed."""

    ops: Backend
    advance: Callable[[int], None]  # told the stored bytes of each matrix that is done

    def load(
        self, tensors: TensorPlan, method: Method | None = None, shared: Shared = _NOTHING
    ) -> Loaded:
        """Loads the vectors and the fused matrices, quantizing dense ones by `method`."""
        loaded: dict[str, Any] = {}
        for name, matrices in tensors.products().items():
            parts, norms = tensors.by_head(name), tensors.norms(name)
            if parts and name in shared.names:
                loaded |= {part.name: shared.loaded[part.name] for part in parts}
            elif parts:
                loaded |= self._by_head(matrices[0], parts, method, norms)
            elif name in shared.names:
                loaded[name] = replace(shared.loaded[name], updates=self._updates(matrices))
            elif tensors.routes(name):
                router, _ = self._projection(matrices, None, norms)
                loaded[name] = _with_float32_outputs(self.ops, router)
            else:
                loaded[name], _ = self._projection(matrices, method, norms)
        for name, stacks in tensors.grouped_products().items():
            if name in shared.names:
                loaded[name] = shared.loaded[name]
            else:
                loaded[name] = self._grouped(stacks, method, tensors.norms(name))
        for role, tensor in tensors.by_role.items():
            if isinstance(tensor, Vector):
                loaded[role] = self.ops.load_vector(tensor.load())
        return loaded

    def load_ends(self, plan: LoadPlan, shared: Shared = _NOTHING) -> Loaded:
        """Loads the embedding and the head, which share one packed matrix if they are tied."""
        if HEAD.role in shared.names:
            head = replace(shared.loaded[HEAD.role], updates=self._updates([plan.head]))
        else:
            method, norms = self.ops.head_method, plan.head_norms()
            head, correction = self._projection([plan.head], method, norms, plan.tied)
        if EMBEDDING.role in shared.names:
            embedding = shared.loaded[EMBEDDING.role]
        elif plan.tied:
            embedding = Embedding(head.weights, correction=correction)
        else:
            lookup = replace(plan.embedding, lora=None)
            embedding = Embedding(self._projection([lookup], None, [])[0].weights)
        update = plan.embedding.lora and self._table_update(plan.embedding.lora)
        return {
            EMBEDDING.role: replace(embedding, update=update),
            HEAD.role: _with_float32_outputs(self.ops, head),
        }

    def load_update(self, matrices: Sequence[Matrix]) -> Update | None:
        """Loads the adapter of a fused group, if any of its matrices has one."""
        parts = []
        for rows, matrix in _output_rows(matrices):
            if lora := matrix.lora:
                parts.append(_low_rank(lora, rows.start, matrix.bias))
        return self.ops.load_update(parts) if parts else None

    def _projection(
        self,
        matrices: Sequence[Matrix],
        method: Method | None,
        norms: Sequence[Vector],
        is_table: bool = False,
    ) -> tuple[Projection, TableUpdate | None]:
        """For a table, also returns the update that restores its outliers' columns, if needed."""
        ops, stored = self.ops, [matrix.load() for matrix in matrices]
        heavy = large_columns(norms, stored)
        channels = np.union1d(large_inputs(norms), heavy)
        apart = self._apart(matrices, method, channels, heavy)
        outliers = correction = None
        with _naming(matrices):
            weights, columns = self._prepare(stored, method, apart)
            linear = ops.load_linear(weights, _joined_bias(matrices))
            if columns is not None:
                outliers = Outliers(ops.load_indices(channels), ops.load_linear([_finite(columns)]))
                if apart.restores and is_table:
                    errors = columns - columns_of(weights[0], channels)
                    correction = table_correction(ops, channels, errors, matrices[0].shape[1])
        self.advance(sum(matrix.nbytes for matrix in matrices))
        return Projection(linear, self._updates(matrices), outliers), correction

    def _grouped(
        self, stacks: Sequence[Stack], method: Method | None, norms: Sequence[Vector]
    ) -> GroupedProjection:
        """Copies experts one at a time, so that only one of them is in memory twice."""
        ops, kinds = self.ops, [kind for stack in stacks for kind in stack.kinds]
        experts = [[stack.expert(index) for stack in stacks] for index in range(stacks[0].count)]
        heavy = large_columns(norms, [matrix.load() for matrix in experts[0] if norms])
        channels = np.union1d(large_inputs(norms), heavy)
        apart = self._apart(kinds, method, channels, heavy)
        outlying: dict[int, list[Weight]] = {}
        latest = list(experts[0])

        def read(index: int) -> list[Weight]:
            latest[:] = experts[index]
            weights, columns = self._prepare([matrix.load() for matrix in latest], method, apart)
            if columns is not None:
                outlying[index] = [_finite(columns)]
            return weights

        with _naming(latest):
            linear = ops.load_grouped(_OnDemand(len(experts), read), _stacked_bias(experts))
        self.advance(sum(kind.nbytes for kind in kinds))
        if not outlying:
            return GroupedProjection(linear)
        columns = ops.load_grouped([outlying[index] for index in range(len(experts))])
        return GroupedProjection(linear, Outliers(ops.load_indices(channels), columns))

    def _by_head(
        self,
        matrix: Matrix,
        parts: Sequence[HeadRows],
        method: Method | None,
        norms: Sequence[Vector],
    ) -> dict[str, GroupedLinear]:
        """These matrices are small, so one with outlier channels is simply kept in float32."""
        ops, heads, loaded = self.ops, head_count(matrix, parts), {}
        whole = before_splitting(matrix, method, lambda: self._as_run(matrix.load(), method))
        if whole.quantized and ops.rounds_inputs and len(large_inputs(norms)):
            whole = unpacked(whole)
        with _naming([matrix]):
            for name, part in split_heads(whole, parts).items():
                weight, rows, bias = part.load(), part.shape[0] // heads, _joined_bias([part])
                weight, starts = self._as_run(weight, None), range(0, part.shape[0], rows)
                groups = [[weight.take_rows(slice(start, start + rows))] for start in starts]
                biases = None if bias is None else bias.reshape(heads, rows)
                loaded[name] = ops.load_grouped(groups, biases)
        self.advance(matrix.nbytes)
        return loaded

    def _apart(
        self, matrices: Sequence[Matrix], method: Method | None, channels: Ints, heavy: Ints
    ) -> _Apart:
        """Keeps the outlier channels only if quantizing or rounded inputs would harm them."""
        # NF4 stays as bitsandbytes has it, since adapters were trained against its errors.
        restores = method in ("int4", "int8") and not all(each.quantized for each in matrices)
        is_rounded = self.ops.rounds_inputs and (method or any(m.quantized for m in matrices))
        return _Apart(channels if restores or is_rounded else channels[:0], heavy, restores)

    def _prepare(
        self, stored: Sequence[Weight], method: Method | None, apart: _Apart
    ) -> tuple[list[Weight], Floats | None]:
        """Returns the weights as they are run, and their outlier channels' columns, if any."""
        kept = (without_columns(w, apart.heavy) for w in stored) if apart.restores else stored
        weights = [self._as_run(weight, method) for weight in kept]
        if not len(apart.channels):
            return weights, None
        sources = stored if apart.restores else weights
        return weights, np.concatenate([columns_of(weight, apart.channels) for weight in sources])

    def _as_run(self, weight: Weight, method: Method | None) -> Weight:
        if not isinstance(weight, DenseWeight):
            return weight
        return self.ops.quantize(weight, method) if method else _finite(weight.values)

    def _updates(self, matrices: Sequence[Matrix]) -> UpdateTable:
        return UpdateTable(self.ops, self.load_update(matrices))

    def _table_update(self, lora: Lora) -> TableUpdate:
        a, b = _factors(lora)
        tables = DenseWeight(np.ascontiguousarray(a.T)), DenseWeight(b)
        gain = self.ops.load_vector(lora.gain.load()) if lora.gain else None
        return TableUpdate(self.ops.load_linear(tables[:1]), self.ops.load_linear(tables[1:]), gain)


def _low_rank(lora: Lora, first_output: int, own_bias: Vector | None) -> LowRank:
    (a, b), bias = _factors(lora), lora.scale * lora.b.bias.load() if lora.b.bias else None
    if lora.gain is None:
        return LowRank(first_output, a, b, bias)
    gain = lora.gain.load()
    bias = (1 - gain) * own_bias.load() if own_bias else None  # which the gain must leave alone
    return LowRank(first_output, a, gain[:, None] * b, bias, gain)


def _factors(lora: Lora) -> tuple[Floats, Floats]:
    """Reads `a`, and `b` with the scale folded in."""
    a, b = lora.a.load().dequantize(), lora.scale * lora.b.load().dequantize()
    with _naming([lora.a, lora.b]):
        _finite(a), _finite(b)
    return a, b


def _finite(values: Array) -> DenseWeight:
    """Refuses NaN and infinity. Their bits are the largest integers, which is far faster to see."""
    signed, unsigned = f"i{values.itemsize}", f"u{values.itemsize}"
    infinity, minus_infinity = np.array([np.inf, -np.inf]).astype(values.dtype).view(unsigned)
    rows = max(1, _CHECKED_AT_ONCE // values.shape[1])
    for part in (values[start : start + rows] for start in range(0, len(values), rows)):
        if part.view(signed).max() >= infinity or part.view(unsigned).max() >= minus_infinity:
            raise CheckpointError(
                "A weight is NaN or infinity, so the checkpoint is damaged or its training "
                "diverged; download it again, or use an earlier save."
            )
    return DenseWeight(values)


@contextmanager
def _naming(matrices: Sequence[Matrix]) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:  # a weight or a back end knows no names
        if any(f"{matrix.name.rpartition('.')[0]}." in str(error) for matrix in matrices):
            raise  # a scheme has named one of the module's tensors
        names = " or ".join(dict.fromkeys(matrix.name for matrix in matrices))
        raise CheckpointError(f"{names}: {error}") from None


def before_splitting(matrix: Matrix, method: Method | None, load: Callable[[], Weight]) -> Matrix:
    """Quantizing saves a matrix of heads nothing, so only NF4 does it, to match bitsandbytes."""
    if method != "nf4" or matrix.quantized:
        return matrix
    return replace(matrix, quantized=True, nbytes=quantized_bytes(matrix.shape, method), load=load)


def _joined_bias(matrices: Sequence[Matrix]) -> Floats | None:
    """Joins the matrices' biases, or gives None for all zeros, as GPTQ's writers add."""
    joined = np.zeros(_outputs(matrices), dtype=np.float32)
    for rows, matrix in _output_rows(matrices):
        if matrix.bias:
            joined[rows] = matrix.bias.load()
    return joined if joined.any() else None


def _stacked_bias(experts: Sequence[Sequence[Matrix]]) -> Floats | None:
    """Returns the experts' joined biases, [experts, outputs], or None for all zeros."""
    biases = [_joined_bias(matrices) for matrices in experts]
    if all(bias is None for bias in biases):
        return None
    zeros = np.zeros(_outputs(experts[0]), np.float32)
    return np.stack([zeros if bias is None else bias for bias in biases])


def _outputs(matrices: Sequence[Matrix]) -> int:
    return sum(matrix.shape[0] for matrix in matrices)


def _output_rows(matrices: Sequence[Matrix]) -> Iterator[tuple[slice, Matrix]]:
    """Yields each matrix of a fused group, with the group's outputs that are its own."""
    start = 0
    for matrix in matrices:
        yield slice(start, start + matrix.shape[0]), matrix
        start += matrix.shape[0]


def _with_float32_outputs(ops: Backend, head: Projection) -> Projection:
    """Keeps every term of the logits in float32. In bfloat16, close candidates would tie."""
    wide, outliers = ops.with_float32_outputs, head.outliers
    outliers = outliers and outliers._replace(columns=wide(outliers.columns))
    return replace(head, weights=wide(head.weights), outliers=outliers)
