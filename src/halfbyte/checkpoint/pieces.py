"""Finds a declared matrix inside what a checkpoint stores: alone, joined to others, or stacked.

Stacked experts have one more axis, the first, in each of their tensors, except that bitsandbytes
quantizes a stack as one matrix. Joined matrices are cut apart in the file where each is one run of
bytes, and otherwise once their scheme has read them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.declaration import Slot, TensorSpec
from halfbyte.checkpoint.names import Modules, NameMap, twice
from halfbyte.quant.module import refusal


class Piece(NamedTuple):
    """The tensors of a module that is a matrix, or that has it among its rows."""

    parts: Mapping[str, Tensor]
    rows: slice | None = None
    total_rows: int | None = None


def find_piece(modules: Modules, names: NameMap, slot: Slot) -> Piece:
    """Returns what is stored for a slot, which may be nothing."""
    spec, joint = names.spec(slot), names.joints.get(slot._replace(expert=None))
    own = _stored(modules, slot, spec, spec.sizes[0])
    if joint is None:
        return own
    whole = joint.whole._replace(expert=slot.expert)
    parts, rows, total_rows = _stored(modules, whole, spec, joint.total_rows)
    if not parts:
        return own
    is_run = not spec.alternates and not any(tensor.strides for tensor in parts.values())
    if is_run and parts.keys() <= {"weight", "bias"}:
        for part in own.parts.keys() & parts.keys():
            raise twice(own.parts[part], parts[part])
        cut = {part: _rows(tensor, joint.rows, joint.total_rows) for part, tensor in parts.items()}
        return Piece({**own.parts, **cut})
    if own.parts:
        raise twice(next(iter(own.parts.values())), next(iter(parts.values())))
    first = rows.start if rows else 0
    within = slice(first + joint.rows.start, first + joint.rows.stop, joint.rows.step)
    return Piece(parts, within, total_rows or joint.total_rows)


def _stored(modules: Modules, slot: Slot, spec: TensorSpec, rows: int | None) -> Piece:
    """Returns a module's own tensors, or for an expert its share of the stacked ones."""
    own, experts = modules.get(slot, {}), spec.experts
    if slot.expert is None or not (stacked := modules.get(slot._replace(expert=None))):
        return Piece(own)
    if own:
        raise twice(next(iter(own.values())), next(iter(stacked.values())))
    if rows and "weight.absmax" in stacked:
        return Piece(stacked, slice(slot.expert * rows, (slot.expert + 1) * rows), experts * rows)
    if spec.inputs_first and "weight" in stacked and not stacked["weight"].name.endswith(".weight"):
        stacked = {part: _transposed(tensor) for part, tensor in stacked.items()}
    return Piece(
        {
            part: tensor if tensor.shape in ((), (1,)) else _expert(tensor, slot.expert, experts)
            for part, tensor in stacked.items()
            if (part, len(tensor.shape)) != ("weight_shape", 1)  # the whole stack's
        }
    )


def _expert(tensor: Tensor, index: int, count: int) -> Tensor:
    if tensor.shape[0] != count:
        raise refusal(
            tensor, f"has shape {list(tensor.shape)}, but the config implies {count} experts"
        )
    step = tensor.strides[0] if tensor.strides else tensor.nbytes // count
    return replace(
        tensor,
        shape=tensor.shape[1:],
        offset=tensor.offset + index * step,
        nbytes=tensor.nbytes - (count - 1) * step,
        strides=tensor.strides and tensor.strides[1:],
    )


def _transposed(tensor: Tensor) -> Tensor:
    """Swaps the axes of each matrix in a stack. A stack of vectors or numbers stays as it is."""
    if len(tensor.shape) != 3 or 0 in tensor.shape:
        return tensor
    count, rows, columns = tensor.shape
    size = tensor.nbytes // (count * rows * columns)
    expert, row, column = tensor.strides or (rows * columns * size, columns * size, size)
    return replace(tensor, shape=(count, columns, rows), strides=(expert, column, row))


def _rows(tensor: Tensor, rows: slice, total: int) -> Tensor:
    if tensor.shape[:1] != (total,):
        raise refusal(
            tensor, f"has shape {list(tensor.shape)}, but the config implies {total} rows"
        )
    count, step = rows.stop - rows.start, tensor.nbytes // total
    offset = tensor.offset + rows.start * step
    return replace(tensor, shape=(count, *tensor.shape[1:]), offset=offset, nbytes=count * step)
