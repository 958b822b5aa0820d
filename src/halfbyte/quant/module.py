"""One module's tensors while a scheme examines them, and the checks that all schemes make."""

from collections.abc import Callable, Mapping, Sequence

from halfbyte.errors import CheckpointError
from halfbyte.quant.declared import PER_CHANNEL, Declared
from halfbyte.quant.planned import ExpectedShape, PlannedMatrix, Shape
from halfbyte.quant.stored import StoredTensor
from halfbyte.quant.weight import Weight

SAME_REVISION = "Download the config and the weights again, from the same revision."


def refusal(tensor: StoredTensor, problem: str, remedy: str = SAME_REVISION) -> CheckpointError:
    return CheckpointError(f"{tensor.file}: {tensor.name} {problem}. {remedy}")


def check_shape(tensor: StoredTensor, *allowed: tuple[int, ...]) -> None:
    if tensor.shape not in allowed:
        raise refusal(tensor, f"has shape {list(tensor.shape)}, but should have {list(allowed[0])}")


def matrix_shape(tensor: StoredTensor) -> Shape:
    if len(tensor.shape) != 2 or 0 in tensor.shape:
        raise refusal(tensor, f"has shape {list(tensor.shape)}, but should be a matrix")
    return tensor.shape[0], tensor.shape[1]


class Module:
    """Remembers which parts a scheme has taken, and what it has to report."""

    def __init__(
        self, parts: Mapping[str, StoredTensor], expected: ExpectedShape, declared: Declared
    ) -> None:
        self.parts = parts
        self.expected = expected
        self.declared = declared
        self.taken: dict[str, StoredTensor] = {}
        self.notes: list[str] = []

    def take(self, part: str, dtypes: Sequence[str] | None = None) -> StoredTensor:
        if part not in self.parts:
            present, tensor = next(iter(self.parts.items()))
            missing = tensor.name.removesuffix(present) + part
            raise refusal(tensor, f"needs {missing}, which is missing", "Download the model again.")
        tensor = self.taken[part] = self.parts[part]
        if dtypes is not None and tensor.dtype not in dtypes:
            raise refusal(
                tensor,
                f"has type {tensor.dtype}, but should have {' or '.join(dtypes)}",
                "Use the files as their quantizer wrote them, with no cast.",
            )
        return tensor

    def take_optional(self, part: str, dtypes: Sequence[str] | None = None) -> StoredTensor | None:
        return self.take(part, dtypes) if part in self.parts else None

    def check_expected(self, tensor: StoredTensor, shape: Shape) -> None:
        """Checks the shape of the matrix that `tensor` encodes against the model's config."""
        wanted = [
            found if size is None else size
            for size, found in zip(self.expected, shape, strict=True)
        ]
        if wanted != list(shape):
            raise refusal(tensor, f"holds a {list(shape)} matrix, but the config implies {wanted}")

    def compare(self, setting: str, declared: Sequence[object], found: object) -> None:
        if declared and found not in declared:
            said = " or ".join(map(str, declared))
            self.notes.append(
                f"The config says {setting} {said}, but the tensors have {found}; "
                "following the tensors."
            )

    def compare_method(self, found: str, *also_written_by: str) -> None:
        if self.declared.method not in (None, *also_written_by):
            self.compare("quant_method", [self.declared.method], found)

    def compare_sizes(self, bits: int, group_size: int | None, inputs: int) -> None:
        self.compare("bits", self.declared.bits, bits)
        sizes = self.declared.group_sizes
        if group_size is not None or all(size < inputs for size in sizes):
            self.compare("group_size", sizes, group_size or PER_CHANNEL)

    def planned(
        self,
        scheme: str,
        shape: Shape,
        bits: int,
        group_size: int | None,
        load: Callable[[], Weight],
        *,
        factor_bytes: int = 0,
        act_order: bool = False,
    ) -> PlannedMatrix:
        nbytes = shape[0] * shape[1] * bits // 8 + factor_bytes
        codes, notes = next(iter(self.taken.values())), tuple(self.notes)
        return PlannedMatrix(scheme, shape, bits, group_size, nbytes, codes, load, act_order, notes)
