"""The refusals that all containers share."""

from collections.abc import Iterable

from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.containers.source import ByteSource
from halfbyte.errors import CheckpointError


def damaged(source: ByteSource, problem: str) -> CheckpointError:
    return CheckpointError(f"{source.name} is damaged: {problem}. Download it again.")


def truncated(source: ByteSource, expected: int, at_least: bool = False) -> CheckpointError:
    return CheckpointError(
        f"{source.name} is truncated: it should have {'at least ' * at_least}{expected} bytes "
        f"but has {source.size}. Download it again."
    )


def check_layout(
    source: ByteSource, tensors: Iterable[Tensor], start: int, alignment: int = 1
) -> int:
    """Checks that tensors follow one another from `start`, and returns where they end.

    Writers leave no gaps, so one means that an offset, a shape or a type has changed.
    """
    end = start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        expected = end + -end % alignment
        if tensor.offset != expected:
            raise damaged(source, f"{tensor.name} starts at byte {tensor.offset}, not {expected}")
        end = tensor.offset + tensor.nbytes
    if end > source.size:
        raise truncated(source, end)
    return end
