"""Which inputs share a scale: consecutive runs, or whatever an act-order index says."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halfbyte.quant.module import Module, check_shape, refusal
from halfbyte.quant.packing import ceil_div
from halfbyte.quant.stored import StoredTensor
from halfbyte.quant.weight import QuantizedWeight

_INDEX_TYPES = ("I32", "I64", "I16")
_UNEVEN_SPAN = 32


@dataclass(frozen=True)
class Groups:
    count: int
    span: int  # stored columns in a group; the last may have fewer
    index: NDArray[np.int32] | None = None  # each input's group, unless it is input // span

    @property
    def size(self) -> int | None:
        """The group size to show people, or None if a whole row is one group."""
        if self.index is not None:
            return int(np.bincount(self.index).max())
        return self.span if self.count > 1 else None

    @property
    def act_order(self) -> bool:
        return self.index is not None

    def apply(self, weight: QuantizedWeight) -> QuantizedWeight:
        return weight if self.index is None else weight.regroup(self.index, self.span)


def consecutive_size(
    scales: StoredTensor, length: int, count: int, declared: Sequence[int], axis: str = "inputs"
) -> int:
    """Returns the size at which `length` inputs make `count` groups; the last may be short."""
    if count == 1:
        return length

    def fitting(sizes: Sequence[int]) -> set[int]:
        return {size for size in sizes if size > 0 and ceil_div(length, size) == count}

    even = [length // count] if length % count == 0 else []
    usual = [1 << power for power in range(3, 16)] + [size for size in even if size % 32 == 0]
    sizes = fitting(declared) or fitting(usual) or fitting(even)
    if len(sizes) == 1:
        return sizes.pop()
    reading = " or ".join(map(str, sorted(sizes)))
    meaning = f"could mean group size {reading}" if sizes else "fits no usual group size"
    said = " or ".join(map(str, declared)) or "nothing"
    raise refusal(
        scales,
        f"has {count} groups for {length} {axis}, which {meaning}, but the config says {said}",
        "Set group_size in the config to the value that the model was quantized with.",
    )


def find_groups(
    module: Module, scales: StoredTensor, inputs: int, count: int, index_part: str
) -> Groups:
    """Reads the module's group index if it has one, and otherwise goes by the shapes."""
    declared = module.declared
    tensor = module.take_optional(index_part, _INDEX_TYPES)
    index = None if tensor is None else _read_index(tensor, inputs, count)
    if count == 1:
        return Groups(1, inputs)
    if index is None:
        if declared.act_order:
            raise refusal(
                scales,
                f"has no {index_part} to order its groups, though the config says act-order",
                "Download the model again, or correct the config if it has no act-order.",
            )
        if tensor is not None:
            module.notes.append(f"{index_part} was never filled in; groups are consecutive.")
        return Groups(count, consecutive_size(scales, inputs, count, declared.group_sizes))

    sizes = np.bincount(index, minlength=count)
    largest = int(sizes.max())
    if sizes[-1] and np.array_equal(index, np.arange(inputs) // largest):
        return Groups(count, largest)
    if declared.act_order is False:
        module.notes.append(f"The config says no act-order, but {index_part} has it; following it.")
    # Uneven groups are padded, so cut them into short spans rather than pad all to the largest.
    uneven = np.count_nonzero(sizes != largest) > 1
    return Groups(count, min(largest, _UNEVEN_SPAN) if uneven else largest, index)


def _read_index(tensor: StoredTensor, inputs: int, count: int) -> NDArray[np.int32] | None:
    check_shape(tensor, (inputs,))
    index = tensor.read()
    low, high = int(index.min()), int(index.max())
    if low == high and low in (0, -1):  # as tools allocate it, before any ordering
        return None
    if low < 0 or high >= count:
        raise refusal(
            tensor,
            f"names group {low if low < 0 else high}, but the scales have groups 0 to {count - 1}",
            "The file is damaged: download it again.",
        )
    return index.astype(np.int32)
