"""A load plan's tensors as transformers' modules, with its names and its order of rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfbyte.backends.protocol import Floats
from halfbyte.checkpoint.declaration import Slot, TensorSpec
from halfbyte.checkpoint.merging import merged, merged_bias
from halfbyte.checkpoint.names import NameMap, unwrap
from halfbyte.checkpoint.plan import Matrix, Stack, TensorPlan
from halfbyte.errors import CheckpointError
from halfbyte.quant.weight import Array

_PEFT_COPY = re.compile(r"original_module\.|modules_to_save\.(default\.)?")
_CODES = re.compile(r"\.(q?weight|weight_packed)$")


class Part(NamedTuple):
    spec: TensorSpec
    matrix: Matrix


@dataclass(frozen=True)
class Module:
    """A linear layer or an embedding. One that transformers keeps fused has several parts."""

    name: str
    parts: Sequence[Part]
    has_bias: bool = False
    is_table: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.matrix.shape[0] for part in self.parts), self.parts[0].matrix.shape[1]

    def weight(self) -> Array:
        """Returns [outputs, inputs] with any adapter merged, and rows as the model runs them."""
        values = [merged(part.matrix, is_table=self.is_table) for part in self.parts]
        return values[0] if len(values) == 1 else np.vstack(values, dtype=np.float32)

    def bias(self) -> Floats:
        bias = np.hstack([merged_bias(part.matrix) for part in self.parts])
        if bias.any() and not self.has_bias:
            raise CheckpointError(
                f"The adapter gives {self.name} a bias, which this model has no place for; serve "
                "it unmerged, with --adapter."
            )
        return bias

    def in_stored_order(self, values: Array) -> Array:
        """Undoes the model's reordering of rows, for anything that has one row for each output."""
        if not any(spec.reorder for spec, _ in self.parts):
            return values
        stored, start = np.empty_like(values), 0
        for spec, matrix in self.parts:
            rows = matrix.shape[0]
            order = spec.reorder(rows) if spec.reorder else np.arange(rows)
            stored[start + order] = values[start : start + rows]
            start += rows
        return stored


def plain_name(stored: str) -> str:
    """Returns a tensor's name without what training frameworks add to it."""
    return _PEFT_COPY.sub("", unwrap(stored))


def module_name(matrix: Matrix) -> str:
    return _CODES.sub("", plain_name(matrix.name))


def layer_prefix(base: TensorPlan) -> str:
    """Returns what stands before "layers" in the names of a layer's tensors."""
    return module_name(base.matrices[0]).partition("layers.")[0]


def modules_of(tensors: TensorPlan, base: TensorPlan) -> dict[str, list[Module]]:
    """Returns the modules of each product. `base` has the same tensors without the adapter."""
    found: dict[str, dict[str, list[Part]]] = {}
    for spec in tensors.specs:
        if isinstance(matrix := tensors.by_role[spec.role], Matrix):
            parts = found.setdefault(spec.fuse or spec.role, {})
            parts.setdefault(module_name(base.matrix(spec.role)), []).append(Part(spec, matrix))
    return {
        product: [
            Module(name, parts, has_bias(parts[0].spec, base.matrix(parts[0].spec.role)))
            for name, parts in modules.items()
        ]
        for product, modules in found.items()
    }


def has_bias(spec: TensorSpec, stored: Matrix) -> bool:
    """Says whether the model has this bias. GPTQ's writers add zeros where it has none."""
    return spec.biased or (stored.bias is not None and bool(stored.bias.load().any()))


def expert_modules(
    tensors: TensorPlan, product: str, layer: int, names: NameMap, prefix: str, expert: int | None
) -> list[Module]:
    """Returns one expert's share of a product, each matrix as a module of its own."""
    assert expert is not None
    return [
        Module(
            prefix + names.spell(Slot(spec.role, layer, expert)), [Part(spec, one.expert(expert))]
        )
        for spec in tensors.specs
        if isinstance(one := tensors.by_role[spec.role], Stack)
        if product == (spec.fuse or spec.role)
    ]
