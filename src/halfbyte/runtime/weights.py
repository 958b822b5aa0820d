"""Moves a load plan's matrices into a back end, and says beforehand how much room they take."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from halfbyte.backends.protocol import Backend, Budget, Floats, Linear
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD
from halfbyte.checkpoint.plan import LoadPlan, Lora, Matrix, TensorPlan, Vector, VisionPlan
from halfbyte.errors import CheckpointError
from halfbyte.models.family import Loaded
from halfbyte.models.layers import Embedding, LowRank, Projection
from halfbyte.quant.methods import Method
from halfbyte.quant.on_load import quantized_bytes
from halfbyte.quant.weight import DenseWeight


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
        loaded: dict[str, Any] = {
            name: Projection(self._linear(matrices, method), self._update(matrices))
            for name, matrices in tensors.products().items()
        }
        for role, tensor in tensors.by_role.items():
            if isinstance(tensor, Vector):
                loaded[role] = self.ops.load_vector(tensor.load())
        return loaded

    def load_ends(self, plan: LoadPlan) -> Loaded:
        """Loads the embedding and the head, which share one packed matrix if they are tied."""
        head = self._linear([plan.head], self.ops.head_method)
        table = head if plan.tied else self._linear([plan.embedding], None)
        return {
            EMBEDDING.role: Embedding(table, self._table_update(plan.embedding.lora)),
            HEAD.role: Projection(head, self._update([plan.head])),
        }

    def _linear(self, matrices: Sequence[Matrix], method: Method | None) -> Linear:
        weights = [matrix.load() for matrix in matrices]
        bias = _joined_bias(matrices)
        try:
            for index, weight in enumerate(weights):
                if method and isinstance(weight, DenseWeight):
                    weights[index] = self.ops.quantize(weight, method)
            linear = self.ops.load_linear(weights, bias)
        except CheckpointError as error:  # a back end knows no names
            names = " or ".join(matrix.name for matrix in matrices)
            raise CheckpointError(f"{names}: {error}") from None
        self.advance(sum(matrix.nbytes for matrix in matrices))
        return linear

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
        load = self.ops.load_linear
        return LowRank(load([DenseWeight(a)]), load([DenseWeight(b)], bias if bias.any() else None))

    def _table_update(self, lora: Lora | None) -> LowRank | None:
        if lora is None:
            return None
        a = np.ascontiguousarray(lora.a.load().dequantize().T)
        b = lora.scale * lora.b.load().dequantize()
        load = self.ops.load_linear
        return LowRank(load([DenseWeight(a)]), load([DenseWeight(b)]))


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
