"""Moves a load plan's matrices into a back end, and says beforehand how much room they take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from halfbyte.backends.protocol import Backend, Budget, Floats, GroupedLinear, Ints
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD, HeadRows
from halfbyte.checkpoint.head_rows import head_count, split_heads, unpacked
from halfbyte.checkpoint.plan import LoadPlan, Lora, Matrix, Stack, TensorPlan, Vector, VisionPlan
from halfbyte.errors import CheckpointError
from halfbyte.models.family import Loaded
from halfbyte.models.layers import Embedding, GroupedProjection, LowRank, Outliers, Projection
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


def weight_bytes(plan: LoadPlan, budget: Budget, method: Method | None) -> int:
    """Estimates the loaded size: matrices stay as they are stored, and vectors are negligible."""
    embedding = _update_bytes([plan.embedding]) + (
        0 if plan.tied else _held(plan.embedding, budget)
    )
    return _computed_bytes(plan, budget, method, 1) + embedding


def step_bytes(plan: LoadPlan, budget: Budget, method: Method | None) -> int:
    """Returns the size of the weights that one token reads: no embedding, and few experts."""
    mixture = plan.config.mixture
    share = mixture.top / mixture.experts if mixture else 1
    tables = sum(_held(table, budget) for table in plan.outer.tables.values())
    unaided = replace(plan, layers=plan.layers[: plan.config.layers])
    return _computed_bytes(unaided, budget, method, share) - tables


def tower_bytes(plan: VisionPlan, budget: Budget) -> int:
    return sum(_tensors_bytes(tensors, budget) for tensors in (plan.outer, *plan.layers))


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

    def load(self, tensors: TensorPlan, method: Method | None = None) -> Loaded:
        """Loads the vectors and the fused matrices, quantizing dense ones by `method`."""
        loaded: dict[str, Any] = {}
        for name, matrices in tensors.products().items():
            if parts := tensors.by_head(name):
                loaded |= self._by_head(matrices[0], parts, method, tensors.norms(name))
                continue
            routes = tensors.routes(name)
            product, _ = self._projection(matrices, None if routes else method, tensors.norms(name))
            loaded[name] = _with_float32_outputs(self.ops, product) if routes else product
        for name, stacks in tensors.grouped_products().items():
            loaded[name] = self._grouped(stacks, method, tensors.norms(name))
        for role, tensor in tensors.by_role.items():
            if isinstance(tensor, Vector):
                loaded[role] = self.ops.load_vector(tensor.load())
        return loaded

    def load_ends(self, plan: LoadPlan) -> Loaded:
        """Loads the embedding and the head, which share one packed matrix if they are tied."""
        # The first layer's norms magnify what quantizing on load does to a tied embedding.
        magnifying = plan.layers[0].norms() if plan.tied and not plan.head.quantized else ()
        norms = [*plan.outer.norms(HEAD.role), *magnifying]
        norms = [norm for norm in norms if norm.size == plan.config.hidden_size]
        head, correction = self._projection([plan.head], self.ops.head_method, norms, plan.tied)
        lookup = replace(plan.embedding, lora=None)
        updates = [self._table_update(plan.embedding.lora)] if plan.embedding.lora else []
        updates += [correction] if correction else []
        table = head if plan.tied else self._projection([lookup], None, [])[0]
        head = _with_float32_outputs(self.ops, head)
        return {EMBEDDING.role: Embedding(table.weights, tuple(updates)), HEAD.role: head}

    def _projection(
        self,
        matrices: Sequence[Matrix],
        method: Method | None,
        norms: Sequence[Vector],
        is_table: bool = False,
    ) -> tuple[Projection, LowRank | None]:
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
        return Projection(linear, self._update(matrices), outliers), correction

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
        whole = _before_splitting(matrix, method, lambda: self._as_run(matrix.load(), method))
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

    def _update(self, matrices: Sequence[Matrix]) -> LowRank | None:
        """Fuses a group's adapters: their `a` stacked, and their `b` along a diagonal."""
        loras = [matrix.lora for matrix in matrices if matrix.lora]
        if not loras:
            return None
        a = np.concatenate([lora.a.load().dequantize() for lora in loras])
        b = np.zeros((_outputs(matrices), len(a)), dtype=np.float32)
        bias = np.zeros(len(b), dtype=np.float32)
        column = 0
        for rows, matrix in _output_rows(matrices):
            if lora := matrix.lora:
                rank = lora.a.shape[0]
                b[rows, column : column + rank] = lora.scale * lora.b.load().dequantize()
                if lora.b.bias:
                    bias[rows] = lora.scale * lora.b.bias.load()
                column += rank
        return self._low_rank(loras, a, b, bias if bias.any() else None)

    def _table_update(self, lora: Lora) -> LowRank:
        a = np.ascontiguousarray(lora.a.load().dequantize().T)
        return self._low_rank([lora], a, lora.scale * lora.b.load().dequantize(), None)

    def _low_rank(self, loras: list[Lora], a: Floats, b: Floats, bias: Floats | None) -> LowRank:
        load = self.ops.load_linear
        with _naming([factor for lora in loras for factor in (lora.a, lora.b)]):
            return LowRank(load([_finite(a)]), load([_finite(b)], bias))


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


def _computed_bytes(plan: LoadPlan, budget: Budget, method: Method | None, share: float) -> int:
    """Returns the size of all matrices but the embedding, counting this share of the experts."""
    each = zip(plan.layers, layer_methods(plan, budget, method), strict=False)
    layers = sum(_tensors_bytes(layer, budget, its_method, share) for layer, its_method in each)
    head = _product_bytes([plan.head], budget, budget.head_method)
    return layers + _tensors_bytes(plan.outer, budget) + head


def _tensors_bytes(
    tensors: TensorPlan, budget: Budget, method: Method | None = None, share: float = 1
) -> int:
    stacks = (stack for fused in tensors.grouped_products().values() for stack in fused)
    experts = sum(_product_bytes(stack.kinds, budget, method) for stack in stacks)
    size = round(share * experts)
    for name, matrices in tensors.products().items():
        if parts := tensors.by_head(name):
            whole = _before_splitting(matrices[0], method, matrices[0].load)
            size += sum(part.nbytes for part in split_heads(whole, parts).values())
        else:
            size += _product_bytes(matrices, budget, None if tensors.routes(name) else method)
    return size


def _before_splitting(matrix: Matrix, method: Method | None, load: Callable[[], Weight]) -> Matrix:
    """Quantizing saves a matrix of heads nothing, so only NF4 does it, to match bitsandbytes."""
    if method != "nf4" or matrix.quantized:
        return matrix
    return replace(matrix, quantized=True, nbytes=quantized_bytes(matrix.shape, method), load=load)


def _product_bytes(matrices: Sequence[Matrix], budget: Budget, method: Method | None) -> int:
    return _update_bytes(matrices) + sum(
        m.copies * quantized_bytes(m.shape, method)
        if method and not m.quantized
        else _held(m, budget)
        for m in matrices
    )


def _held(matrix: Matrix, budget: Budget) -> int:
    """Returns what a matrix takes on the device, in the format that it is stored in."""
    bits = budget.format_bits.get(matrix.format)
    return matrix.nbytes if bits is None else int(matrix.parameters * bits / 8)


def _update_bytes(matrices: Sequence[Matrix]) -> int:
    rank = sum(matrix.lora.a.shape[0] for matrix in matrices if matrix.lora)
    return rank * (matrices[0].shape[1] + _outputs(matrices)) * np.dtype(np.float32).itemsize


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
    wide, update, outliers = ops.with_float32_outputs, head.update, head.outliers
    return Projection(
        wide(head.weights),
        update and replace(update, b=wide(update.b)),
        outliers and outliers._replace(columns=wide(outliers.columns)),
    )
