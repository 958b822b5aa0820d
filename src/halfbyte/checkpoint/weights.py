"""Checks each slot's tensors against its declaration, and plans how to load them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, starmap
from typing import TypeVar

from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD, Declaration, Slot, TensorSpec
from halfbyte.checkpoint.names import Modules, NameMap, unexpected
from halfbyte.checkpoint.pieces import find_piece
from halfbyte.checkpoint.plan import Matrix, Stack, TensorPlan, Vector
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
    stacks: dict[Slot, Stack]

    @property
    def quantized(self) -> bool:
        experts = (kind for stack in self.stacks.values() for kind in stack.kinds)
        return any(matrix.quantized for matrix in (*self.matrices.values(), *experts))

    @property
    def tied(self) -> bool:
        head = self.matrices.get(HEAD)
        return head is not None and head.load is self.matrices[EMBEDDING].load

    def copy(self) -> "Weights":
        return Weights(dict(self.matrices), dict(self.vectors), self.stacks)

    def tie_head(self, bias: Vector | None) -> None:
        self.matrices[HEAD] = replace(self.matrices[EMBEDDING], bias=bias, lora=None)

    def gather(self, specs: Sequence[TensorSpec], layer: int | None) -> TensorPlan:
        slots = (Slot(spec.role, layer) for spec in specs)
        found = {
            s.role: self.matrices.get(s) or self.stacks.get(s) or self.vectors[s] for s in slots
        }
        return TensorPlan(specs, found)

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
    planner = _SlotPlanner(modules, names, description)
    kinds = {slot: planner.kinds(slot) for slot in specs}
    for slot in chain.from_iterable(kinds.values()):
        planner.check_present(slot)

    weights = Weights({}, {}, {})
    # Matrices first, since their shapes say more about a config that does not belong.
    for slot in sorted(specs, key=lambda slot: -len(specs[slot].shape)):
        spec = specs[slot]
        if spec.experts:
            weights.stacks[slot] = planner.stack(slot, kinds[slot], notes)
        elif len(spec.shape) == 2:
            weights.matrices[slot] = planner.matrix(slot, notes)
        else:
            weights.vectors[slot] = as_declared(
                plan_norm(modules[slot], spec.sizes[0], spec.unbounded), spec
            )
    if tied:
        rows = weights.matrices[EMBEDDING].shape[0]
        weights.tie_head(plan_vector(head_bias, rows) if head_bias else None)
    return weights


class _SlotPlanner:
    """Plans matrices from the modules that hold them."""

    def __init__(self, modules: Modules, names: NameMap, description: Description) -> None:
        self._modules, self._names, self._description = modules, names, description
        is_local = all(tensor.is_local for parts in modules.values() for tensor in parts.values())
        self._plan_matrix = plan_matrix if is_local else AlikePlanner()

    def kinds(self, slot: Slot) -> dict[Slot, int]:
        """Counts the experts whose tensors have the same types and shapes, under the first of them.

        Only those first ones are examined before loading. Any other slot stands for itself.
        """
        role, layer, _ = slot
        if not (count := self._names.specs[slot].experts):
            return {slot: 1}
        joint = self._names.joints.get(slot)
        roles = (role, joint.whole.role) if joint else (role,)
        alike: dict[Hashable, list[int]] = {}
        for expert in range(count):
            modules = (self._modules.get(Slot(each, layer, expert), {}) for each in roles)
            kind = frozenset((p, t.dtype, t.shape) for parts in modules for p, t in parts.items())
            alike.setdefault(kind, []).append(expert)
        return {Slot(role, layer, experts[0]): len(experts) for experts in alike.values()}

    def check_present(self, slot: Slot) -> None:
        parts = find_piece(self._modules, self._names, slot).parts
        if parts.keys() <= {"bias"}:
            raise _missing(self._description.where, f"{self._spell(slot)}.weight")
        if self._names.spec(slot).biased and "bias" not in parts:
            raise _missing(self._description.where, f"{self._spell(slot)}.bias")

    def matrix(self, slot: Slot, notes: list[str]) -> Matrix:
        spec, piece = self._names.spec(slot), find_piece(self._modules, self._names, slot)
        rows, columns = spec.sizes
        shape, declared = (piece.total_rows or rows, columns), self._description.declared
        matrix, own_notes = plan_module(piece.parts, shape, declared, self._plan_matrix, piece.rows)
        notes += own_notes
        return as_declared(matrix, spec)

    def stack(self, slot: Slot, kinds: Mapping[Slot, int], notes: list[str]) -> Stack:
        def kind(first: Slot, copies: int) -> Matrix:
            matrix = self.matrix(first, notes)
            return replace(matrix, copies=copies, nbytes=copies * matrix.nbytes)

        return Stack(
            tuple(starmap(kind, kinds.items())),
            lambda expert: self.matrix(slot._replace(expert=expert), []),
        )

    def _spell(self, slot: Slot) -> str:
        """Names a missing module as the checkpoint names others of its role."""
        spellings, joint = self._names.spellings, self._names.joints.get(Slot(*slot[:2]))
        holders = {slot.role: slot}
        if joint:
            holders[joint.whole.role] = joint.whole._replace(expert=slot.expert)
        for other, parts in self._modules.items():
            if holder := holders.get(other.role):
                stored = next(iter(parts.values())).name
                for theirs, own in zip(spellings(other), spellings(holder), strict=True):
                    if theirs in stored:
                        return own
        return self._names.spell(slot)


def rows_of(matrix: Matrix, rows: slice) -> Matrix:
    return matrix.take_rows(len(range(matrix.shape[0])[rows]), lambda: rows)


def as_declared(tensor: Planned, spec: TensorSpec) -> Planned:
    """Reorders a stored tensor's rows and columns, and converts its values, for the model."""
    if spec.reorder:
        count = tensor.shape[0] if isinstance(tensor, Matrix) else tensor.size
        tensor = tensor.take_rows(count, partial(spec.reorder, count))
    if isinstance(tensor, Matrix) and (order := spec.reorder_inputs):
        return replace(tensor, load=lambda: tensor.load().take_inputs(order(tensor.shape[1])))
    if isinstance(tensor, Vector) and (convert := spec.convert):
        return replace(tensor, load=lambda: convert(tensor.load()))
    return tensor


def plan_module(
    parts: Mapping[str, Tensor],
    shape: ExpectedShape,
    declared: Declared,
    planner: Callable[..., PlannedMatrix] = plan_matrix,
    rows: slice | None = None,
) -> tuple[Matrix, tuple[str, ...]]:
    """Plans a linear layer or an embedding, or some of its rows, and returns its notes too."""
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
    if rows:
        matrix = rows_of(matrix, rows)
        if planned.load_rows and not rows.step:
            matrix = replace(matrix, load=partial(planned.load_rows, rows))
    return matrix, planned.notes


def plan_norm(parts: Mapping[str, Tensor], size: int | None, unbounded: bool = False) -> Vector:
    for part, tensor in parts.items():
        if part != "weight":
            raise unexpected(tensor)
    return plan_vector(parts["weight"], size, unbounded)


def plan_vector(tensor: Tensor, size: int | None, unbounded: bool = False) -> Vector:
    if tensor.shape != (size,):
        raise CheckpointError(
            f"{tensor.file}: {tensor.name} has shape {list(tensor.shape)}, but the config implies "
            f"[{size}]. Download the config and the weights from the same revision."
        )
    if tensor.is_local:
        read_vector(tensor, unbounded)  # refuses now what loading would refuse later
    return Vector(tensor.name, tensor.shape[0], lambda: read_vector(tensor, unbounded))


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
