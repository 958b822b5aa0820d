"""Checks each slot's tensors against the config, and plans how to load them."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte.checkpoint.config import ModelConfig
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.containers.source import FileSource
from halfbyte.checkpoint.files import CONNECTIONS
from halfbyte.checkpoint.names import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    Modules,
    NameMap,
    Slot,
    unexpected,
)
from halfbyte.checkpoint.plan import LayerPlan, Matrix, Vector
from halfbyte.errors import CheckpointError
from halfbyte.quant.declared import Declared
from halfbyte.quant.dense import read_vector
from halfbyte.quant.planned import ExpectedShape
from halfbyte.quant.schemes import plan_matrix

_COMPARED_AT_ONCE = 1 << 20


@dataclass
class Weights:
    """A tied head is a matrix with the embedding's own `load`."""

    matrices: dict[Slot, Matrix]
    vectors: dict[Slot, Vector]

    @property
    def tied(self) -> bool:
        head = self.matrices.get(HEAD)
        return head is not None and head.load is self.matrices[EMBEDDING].load

    def tie_head(self, bias: Vector | None) -> None:
        self.matrices[HEAD] = replace(self.matrices[EMBEDDING], bias=bias, lora=None)

    def layers(self, count: int) -> tuple[LayerPlan, ...]:
        by_layer: list[dict[str, Any]] = [{} for _ in range(count)]
        for slot, planned in (*self.matrices.items(), *self.vectors.items()):
            if slot.layer is not None:
                by_layer[slot.layer][slot.role] = planned
        return tuple(LayerPlan(**fields) for fields in by_layer)


def plan_weights(
    modules: Modules, description: Description, names: NameMap, notes: list[str]
) -> Weights:
    """The language model's."""
    config, where = description.config, description.where
    shapes, sizes = _matrix_shapes(config), _vector_sizes(description)
    modules = dict(modules)
    head_bias = modules.get(HEAD, {}).get("bias")
    tied = _settle_tie(modules, description, notes)
    if tied:
        del shapes[HEAD]
        modules.pop(HEAD, None)
    weights = plan_slots(modules, shapes, sizes, names, where, description.declared, notes)
    unbiased = [slot for slot in shapes if "bias" not in modules[slot]]
    for slot in unbiased:
        if slot.role in description.required_biases:
            raise _missing(where, f"{names.spell(slot)}.bias")
    if any(slot.role in description.biased for slot in unbiased):
        notes.append("The config declares biases that are not stored; they are taken as zero.")
    if tied:
        rows = weights.matrices[EMBEDDING].shape[0]
        weights.tie_head(plan_vector(head_bias, rows) if head_bias else None)
    if description.interleaved:
        split_rotary_pairs(weights, config.head_dim)
    return weights


def plan_slots(
    modules: Modules,
    shapes: Mapping[Slot, ExpectedShape],
    sizes: Mapping[Slot, int],
    names: NameMap,
    where: str,
    declared: Declared,
    notes: list[str],
) -> Weights:
    """The modules must be just the matrices and norms that the config at `where` implies."""
    for slot, parts in modules.items():
        if slot not in shapes and slot not in sizes:
            raise unexpected(next(iter(parts.values())))
    for slot in (*shapes, *sizes):
        if modules.get(slot, {}).keys() <= {"bias"}:
            raise _missing(where, f"{names.spell(slot)}.weight")

    def plan(slot: Slot) -> tuple[Matrix, tuple[str, ...]]:
        return plan_module(modules[slot], shapes[slot], declared)

    if all(_is_local(tensor) for parts in modules.values() for tensor in parts.values()):
        planned = [plan(slot) for slot in shapes]
    else:  # each module may cost a round trip or two
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            planned = list(pool.map(plan, shapes))
    notes.extend(note for _, module_notes in planned for note in module_notes)
    return Weights(
        {slot: matrix for slot, (matrix, _) in zip(shapes, planned, strict=True)},
        {slot: plan_norm(modules[slot], size) for slot, size in sizes.items()},
    )


def split_rotary_pairs(weights: Weights, head_dim: int) -> None:
    """Reorders the rows of q and k, from pairs of neighbours to pairs half a head apart."""
    for slot, matrix in weights.matrices.items():
        if slot.role in ("q", "k"):
            rows_by_pair = np.arange(matrix.shape[0]).reshape(-1, head_dim // 2, 2)
            weights.matrices[slot] = take_rows(matrix, rows_by_pair.swapaxes(1, 2).ravel())


def layer_shapes(
    layers: int, hidden: int, inner: int, queries: int, keys: int
) -> dict[Slot, ExpectedShape]:
    in_layer = {
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
        "gate": (inner, hidden),
        "up": (inner, hidden),
        "down": (hidden, inner),
    }
    return {Slot(role, i): shape for i in range(layers) for role, shape in in_layer.items()}


def plan_module(
    parts: Mapping[str, Tensor], shape: ExpectedShape, declared: Declared
) -> tuple[Matrix, tuple[str, ...]]:
    """One linear layer or embedding, with its scheme's notes."""
    planned = plan_matrix({k: v for k, v in parts.items() if k != "bias"}, shape, declared)
    details = [planned.scheme]
    if planned.quantized and not planned.scheme.startswith("GGUF"):  # whose names say it all
        if str(planned.bits) not in planned.scheme:
            details[0] += f" {planned.bits}-bit"
        details += [f"groups of {planned.group_size}"] if planned.group_size else []
        details += ["act-order"] if planned.act_order else []
    matrix = Matrix(
        name=planned.tensors[0].name,
        shape=planned.shape,
        format=", ".join(details),
        quantized=planned.quantized,
        nbytes=planned.nbytes,
        load=planned.load,
        group_size=planned.group_size,
        act_order=planned.act_order,
        bias=plan_vector(parts["bias"], planned.shape[0]) if "bias" in parts else None,
    )
    return matrix, planned.notes


def plan_norm(parts: Mapping[str, Tensor], size: int) -> Vector:
    for part, tensor in parts.items():
        if part != "weight":
            raise unexpected(tensor)
    return plan_vector(parts["weight"], size)


def plan_vector(tensor: Tensor, size: int) -> Vector:
    if tensor.shape != (size,):
        raise CheckpointError(
            f"{tensor.file}: {tensor.name} has shape {list(tensor.shape)}, but the config implies "
            f"[{size}]. Download the config and the weights from the same revision."
        )
    if _is_local(tensor):
        read_vector(tensor)  # refuses now what loading would refuse later
    return Vector(tensor.name, size, lambda: read_vector(tensor))


def take_rows(matrix: Matrix, rows: NDArray[np.intp]) -> Matrix:
    bias = matrix.bias
    return replace(
        matrix,
        shape=(len(rows), matrix.shape[1]),
        load=lambda: matrix.load().take_rows(rows),
        bias=Vector(bias.name, len(rows), lambda: bias.load()[rows]) if bias else None,
    )


def same_weight(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """Compares two modules bit for bit, or by their first bytes if they are not downloaded."""

    def same(a: Tensor, b: Tensor) -> bool:
        if (a.dtype, a.shape, a.strides, a.nbytes) != (b.dtype, b.shape, b.strides, b.nbytes):
            return False
        length = a.nbytes if _is_local(a) and _is_local(b) else min(a.nbytes, 1 << 12)
        steps = range(0, length, _COMPARED_AT_ONCE)
        ranges = ((start, min(_COMPARED_AT_ONCE, length - start)) for start in steps)
        return all(
            a.source.read(a.offset + start, size) == b.source.read(b.offset + start, size)
            for start, size in ranges
        )

    parts = first.keys() - {"bias"}
    return parts == second.keys() - {"bias"} and all(same(first[p], second[p]) for p in parts)


def _settle_tie(modules: Modules, description: Description, notes: list[str]) -> bool:
    """Whether the head is the embedding. Moves a lone tied head into the embedding's slot."""
    head = {part: tensor for part, tensor in modules.get(HEAD, {}).items() if part != "bias"}
    if not head:
        return description.tied is not False
    if not description.tied:
        return False
    if EMBEDDING not in modules:
        modules[EMBEDDING] = head
    elif not same_weight(modules[EMBEDDING], head):
        notes.append(
            "The config ties the head to the embedding, but the stored head "
            f"({next(iter(head.values())).name}) differs; the stored head is used."
        )
        return False
    return True


def _matrix_shapes(config: ModelConfig) -> dict[Slot, ExpectedShape]:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    layers = layer_shapes(config.layers, hidden, inner, queries, keys)
    return {EMBEDDING: (None, hidden), **layers, HEAD: (None, hidden)}


def _vector_sizes(description: Description) -> dict[Slot, int]:
    config = description.config
    in_layer = dict.fromkeys(("attention_norm", "mlp_norm"), config.hidden_size)
    if description.head_norms:
        in_layer |= dict.fromkeys(("q_norm", "k_norm"), config.head_dim)
    layers = {Slot(r, i): size for i in range(config.layers) for r, size in in_layer.items()}
    return layers | {FINAL_NORM: config.hidden_size}


def _is_local(tensor: Tensor) -> bool:
    return isinstance(tensor.source, FileSource)


def _missing(where: str, name: str) -> CheckpointError:
    return CheckpointError(
        f"{where} describes a model with {name}, but the weights lack it. "
        "Download the config and all the weights from the same revision."
    )
