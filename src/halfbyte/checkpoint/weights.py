"""Checks each slot's tensors against its declaration, and plans how to load them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD, Declaration, Slot, TensorSpec
from halfbyte.checkpoint.names import Modules, NameMap, unexpected
from halfbyte.checkpoint.plan import Matrix, TensorPlan, Vector
from halfbyte.errors import CheckpointError
from halfbyte.quant.alike import AlikePlanner
from halfbyte.quant.declared import Declared
from halfbyte.quant.dense import read_vector
from halfbyte.quant.planned import ExpectedShape, PlannedMatrix
from halfbyte.quant.schemes import plan_matrix

Planned = TypeVar("Planned", Matrix, Vector)
_COMPARED_AT_ONCE = 1 << 20


@dataclass
class Weights:
    """Planned tensors by slot. A tied head is a matrix with the embedding's own `load`."""

    matrices: dict[Slot, Matrix]
    vectors: dict[Slot, Vector]

    @property
    def tied(self) -> bool:
        head = self.matrices.get(HEAD)
        return head is not None and head.load is self.matrices[EMBEDDING].load

    def tie_head(self, bias: Vector | None) -> None:
        self.matrices[HEAD] = replace(self.matrices[EMBEDDING], bias=bias, lora=None)

    def gather(self, specs: Sequence[TensorSpec], layer: int | None) -> TensorPlan:
        slots = (Slot(spec.role, layer) for spec in specs)
        return TensorPlan(specs, {s.role: self.matrices.get(s) or self.vectors[s] for s in slots})

    def layers(self, declaration: Declaration) -> tuple[TensorPlan, ...]:
        return tuple(self.gather(specs, index) for index, specs in enumerate(declaration.layers))


def plan_weights(
    modules: Modules, names: NameMap, description: Description, notes: list[str]
) -> Weights:
    """Plans every tensor that is declared, or refuses one that is missing or of another shape."""
    specs, modules = dict(names.specs), dict(modules)
    head_bias = modules.get(HEAD, {}).get("bias")
    if tied := HEAD in specs and _settle_tie(modules, description, notes):
        del specs[HEAD]
    for slot, spec in specs.items():
        parts = modules.get(slot, {})
        if parts.keys() <= {"bias"}:
            raise _missing(description.where, f"{names.spell(slot)}.weight")
        if spec.biased and "bias" not in parts:
            raise _missing(description.where, f"{names.spell(slot)}.bias")

    is_local = all(tensor.is_local for parts in modules.values() for tensor in parts.values())
    planner = plan_matrix if is_local else AlikePlanner()

    def plan(slot: Slot) -> tuple[Matrix | Vector, tuple[str, ...]]:
        rows, *columns = specs[slot].sizes
        if not columns:
            return plan_norm(modules[slot], rows), ()
        return plan_module(modules[slot], (rows, columns[0]), description.declared, planner)

    # Matrices first, since their shapes say more about a config that does not belong.
    slots = sorted(specs, key=lambda slot: -len(specs[slot].shape))
    planned = [plan(slot) for slot in slots]

    weights = Weights({}, {})
    for slot, (tensor, module_notes) in zip(slots, planned, strict=True):
        notes += module_notes
        if isinstance(tensor, Matrix):
            weights.matrices[slot] = as_declared(tensor, specs[slot])
        else:
            weights.vectors[slot] = as_declared(tensor, specs[slot])
    if tied:
        rows = weights.matrices[EMBEDDING].shape[0]
        weights.tie_head(plan_vector(head_bias, rows) if head_bias else None)
    return weights


def as_declared(tensor: Planned, spec: TensorSpec) -> Planned:
    """Reorders a stored tensor's rows, and converts its values, as the model needs them."""
    if spec.reorder:
        count = tensor.shape[0] if isinstance(tensor, Matrix) else tensor.size
        tensor = tensor.take_rows(count, partial(spec.reorder, count))
    if isinstance(tensor, Vector) and (convert := spec.convert):
        return replace(tensor, load=lambda: convert(tensor.load()))
    return tensor


def plan_module(
    parts: Mapping[str, Tensor],
    shape: ExpectedShape,
    declared: Declared,
    planner: Callable[..., PlannedMatrix] = plan_matrix,
) -> tuple[Matrix, tuple[str, ...]]:
    """Plans one linear layer or embedding, and returns its scheme's notes too."""
    planned = planner({k: v for k, v in parts.items() if k != "bias"}, shape, declared)
    details = [planned.scheme]
    if planned.quantized and not planned.scheme.startswith("GGUF"):  # whose names say it all
        if str(planned.bits) not in planned.scheme:
            details[0] += f" {planned.bits}-bit"
        details += [f"groups of {planned.group_size}"] if planned.group_size else []
        details += ["act-order"] if planned.act_order else []
    matrix = Matrix(
        name=planned.codes.name,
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


def plan_norm(parts: Mapping[str, Tensor], size: int | None) -> Vector:
    for part, tensor in parts.items():
        if part != "weight":
            raise unexpected(tensor)
    return plan_vector(parts["weight"], size)


def plan_vector(tensor: Tensor, size: int | None) -> Vector:
    if tensor.shape != (size,):
        raise CheckpointError(
            f"{tensor.file}: {tensor.name} has shape {list(tensor.shape)}, but the config implies "
            f"[{size}]. Download the config and the weights from the same revision."
        )
    if tensor.is_local:
        read_vector(tensor)  # refuses now what loading would refuse later
    return Vector(tensor.name, tensor.shape[0], lambda: read_vector(tensor))


def same_weight(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """Compares two modules bit for bit, or by their first bytes if they are not downloaded."""

    def same(a: Tensor, b: Tensor) -> bool:
        if (a.dtype, a.shape, a.strides, a.nbytes) != (b.dtype, b.shape, b.strides, b.nbytes):
            return False
        length = a.nbytes if a.is_local and b.is_local else min(a.nbytes, 1 << 12)
        steps = range(0, length, _COMPARED_AT_ONCE)
        ranges = ((start, min(_COMPARED_AT_ONCE, length - start)) for start in steps)
        return all(
            a.source.read(a.offset + start, size) == b.source.read(b.offset + start, size)
            for start, size in ranges
        )

    parts = first.keys() - {"bias"}
    return parts == second.keys() - {"bias"} and all(same(first[p], second[p]) for p in parts)


def _settle_tie(modules: Modules, description: Description, notes: list[str]) -> bool:
    """Says whether the head is the embedding, and moves a lone tied head into that slot."""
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


def _missing(where: str, name: str) -> CheckpointError:
    return CheckpointError(
        f"{where} describes a model with {name}, but the weights lack it. "
        "Download the config and all the weights from the same revision."
    )
