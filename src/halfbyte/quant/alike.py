"""Plans modules that are not downloaded yet, without a request or two for each of them."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from halfbyte.quant.declared import Declared
from halfbyte.quant.planned import ExpectedShape, PlannedMatrix
from halfbyte.quant.schemes import plan_matrix
from halfbyte.quant.stored import StoredTensor


class AlikePlanner:
    """A `plan_matrix` that examines one module of each kind, and takes the others to be like it.

    Modules are of one kind if their tensors have the same types and shapes. They could still
    differ in the values that planning reads, such as a group index, so loading examines each.
    """

    def __init__(self) -> None:
        self._examined: dict[Hashable, tuple[PlannedMatrix, str]] = {}

    def __call__(
        self, parts: Mapping[str, StoredTensor], expected: ExpectedShape, declared: Declared
    ) -> PlannedMatrix:
        kind = expected, declared, frozenset((p, t.dtype, t.shape) for p, t in parts.items())
        if kind not in self._examined:
            planned = plan_matrix(parts, expected, declared)
            codes = next(part for part, tensor in parts.items() if tensor is planned.codes)
            self._examined[kind] = planned, codes
        planned, codes = self._examined[kind]
        return replace(
            planned,
            codes=parts[codes],
            load=lambda: plan_matrix(parts, expected, declared).load(),
            load_rows=None,
        )
