"""Moves a load plan's matrices into a back end, and says beforehand how much room they take."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from halfbyte.backends.protocol import Backend, Budget, Floats
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD
from halfbyte.checkpoint.plan import LoadPlan, Lora, Matrix, TensorPlan, Vector, VisionPlan
from halfbyte.errors import CheckpointError
from halfbyte.models.family import Loaded
from halfbyte.models.layers import Embedding, LowRank, Outliers, Projection
from halfbyte.quant.methods import Method
from halfbyte.quant.on_load import quantized_bytes
from halfbyte.quant.weight import Array, DenseWeight, QuantizedWeight, Weight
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


def weight_bytes(plan: LoadPlan, budget: Budget, method: Method | None) -> int:
    """Estimates the loaded size: matrices stay as they are stored, and vectors are negligible."""
    embedding = _update_bytes([plan.embedding]) + (0 if plan.tied else plan.embedding.nbytes)
    return step_bytes(plan, budget, method) + embedding


def step_bytes(plan: LoadPlan, budget: Budget, method: Method | None) -> int:
    """Returns the size of the weights that every step reads whole: all but the embedding."""
    method = applicable_method(plan, method)
    layers = sum(_tensors_bytes(layer, method) for layer in plan.layers)
    return layers + _tensors_bytes(plan.outer) + _product_bytes([plan.head], budget.head_method)


def tower_bytes(plan: VisionPlan) -> int:
    return sum(map(_tensors_bytes, (plan.outer, *plan.layers)))


@dataclass(frozen=True)
class WeightLoader:
    """Copies tensors to a device. No view of a file outlives its copy, so its pages are freed."""

    ops: Backend
    advance: Callable[[int], None]  # told the stored bytes of each matrix that is done

    def load(self, tensors: TensorPlan, method: Method | None = None) -> Loaded:
        """Loads the vectors and the fused matrices, quantizing dense ones by `method`."""
        loaded: dict[str, Any] = {}
        for name, matrices in tensors.products().items():
            loaded[name] = self._projection(matrices, method, tensors.norms(name))[0]
        for role, tensor in tensors.by_role.items():
            if isinstance(tensor, Vector):
                loaded[role] = self.ops.load_vector(tensor.load())
        return loaded

    def load_ends(self, plan: LoadPlan) -> Loaded:
        """Loads the embedding and the head, which share one packed matrix if they are tied."""
        # The first layer's norms magnify what rounding does to a tied embedding.
        norms = [*plan.outer.norms(HEAD.role), *(plan.layers[0].norms() if plan.tied else ())]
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
        # NF4 stays as bitsandbytes has it, since adapters were trained against its errors.
        restores = method in ("int4", "int8") and not all(each.quantized for each in matrices)
        outliers = correction = None
        with _naming(matrices):
            kept = (without_columns(weight, heavy) for weight in stored) if restores else stored
            weights = [self._as_run(weight, method) for weight in kept]
            linear = ops.load_linear(weights, _joined_bias(matrices))
            is_rounded = ops.rounds_inputs and any(isinstance(w, QuantizedWeight) for w in weights)
            if len(channels) and (restores or is_rounded):
                sources = stored if restores else weights
                columns = np.concatenate([columns_of(weight, channels) for weight in sources])
                outliers = Outliers(ops.load_indices(channels), ops.load_linear([_finite(columns)]))
                if restores and is_table:
                    errors = columns - columns_of(weights[0], channels)
                    correction = table_correction(ops, channels, errors, matrices[0].shape[1])
        self.advance(sum(matrix.nbytes for matrix in matrices))
        return Projection(linear, self._update(matrices), outliers), correction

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
        names = " or ".join(matrix.name for matrix in matrices)
        raise CheckpointError(f"{names}: {error}") from None


def _tensors_bytes(tensors: TensorPlan, method: Method | None = None) -> int:
    return sum(_product_bytes(matrices, method) for matrices in tensors.products().values())


def _product_bytes(matrices: Sequence[Matrix], method: Method | None) -> int:
    return _update_bytes(matrices) + sum(
        quantized_bytes(matrix.shape, method) if method and not matrix.quantized else matrix.nbytes
        for matrix in matrices
    )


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
        outliers and replace(outliers, columns=wide(outliers.columns)),
    )
