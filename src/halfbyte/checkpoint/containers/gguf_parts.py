"""A model split by `gguf-split`: whole GGUF files, of which only the first has the metadata."""

import re
from collections.abc import Sequence

from halfbyte.checkpoint.containers.container import Container, Tensor
from halfbyte.errors import CheckpointError

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def gguf_part_names(name: str) -> list[str]:
    """Lists the names of all parts, in order, given any one. A whole file is its only part."""
    part = _PART.fullmatch(name)
    if not part or not 1 <= int(part[2]) <= int(part[3]):
        return [name]
    stem, _, count, suffix = part.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def join_gguf_parts(parts: Sequence[Container]) -> Container:
    """Joins all the parts, given in order, into one container."""
    tensors: dict[str, Tensor] = {}
    for index, part in enumerate(parts):
        if part.kind != "gguf":
            raise CheckpointError(
                f"{part.file} is a {part.kind} file, not GGUF. Give it its proper extension."
            )
        # `gguf-split --merge` leaves a count of 0.
        number, count = _integer(part, "split.no", 0), _integer(part, "split.count", 1) or 1
        if (number, count) != (index, len(parts)):
            raise CheckpointError(
                f"{part.file} holds part {number + 1} of {count}, but its name makes it part "
                f"{index + 1} of {len(parts)}. Keep all parts in one folder, named as published "
                f"(NAME-{number + 1:05}-of-{count:05}.gguf)."
            )
        for name, tensor in part.tensors.items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise CheckpointError(
                    f"{part.file} and {tensors[name].file} both hold {name}. "
                    "Download all parts from the same revision."
                )
    first = parts[0]
    expected = _integer(first, "split.tensors.count", len(tensors))
    if len(parts) > 1 and expected != len(tensors):
        raise CheckpointError(
            f"{first.file} says that its parts hold {expected} tensors, but they hold "
            f"{len(tensors)}. Download all parts from the same revision."
        )
    return Container("gguf", first.file, tensors, first.metadata)


def _integer(part: Container, key: str, default: int) -> int:
    value = part.metadata.get(key, default)
    if not isinstance(value, int):
        raise CheckpointError(f"{part.file} is damaged: {key} is no integer. Download it again.")
    return value
