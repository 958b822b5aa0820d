"""safetensors: a uint64 length, that many bytes of JSON, then the tensors, with no gaps.

The JSON maps each name to `dtype`, `shape` and `data_offsets`, which count from its own end.
"""

import json
from math import prod
from typing import Any

from halfbyte.checkpoint.containers.container import (
    LARGEST_HEADER,
    Container,
    Tensor,
    is_count,
    is_shape,
)
from halfbyte.checkpoint.containers.faults import check_layout, damaged, truncated
from halfbyte.checkpoint.containers.source import ByteSource
from halfbyte.errors import CheckpointError
from halfbyte.quant.stored import DTYPES


def read_safetensors(source: ByteSource) -> Container:
    length = int.from_bytes(source.read(0, 8), "little")
    start = 8 + length
    if length > LARGEST_HEADER:
        raise damaged(source, f"its header claims to be {length} bytes long")
    if start > source.size:
        raise truncated(source, start, at_least=True)
    try:
        header = json.loads(source.read(8, length).decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(source, f"its header is not valid JSON ({error})") from error
    metadata = header.pop("__metadata__", None)
    tensors = {name: _tensor(source, start, name, entry) for name, entry in header.items()}
    end = check_layout(source, tensors.values(), start)
    if end != source.size:
        raise damaged(source, f"it should have {end} bytes but has {source.size}")
    metadata = metadata if isinstance(metadata, dict) else {}
    return Container("safetensors", source.name, tensors, metadata)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a key is repeated")
    return entries


def _tensor(source: ByteSource, start: int, name: str, entry: object) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [begin, end]} if (
            is_shape(shape) and is_count(begin) and is_count(end)
        ):
            if dtype not in DTYPES:
                raise CheckpointError(
                    f"{source.name}: {name} has type {dtype}, which is not supported. "
                    "Use another quantization of this model."
                )
            nbytes = prod(shape) * DTYPES[dtype].itemsize
            if end - begin != nbytes:
                raise damaged(source, f"{name} is {dtype} {shape} but has {end - begin} bytes")
            return Tensor(name, dtype, tuple(shape), source, start + begin, nbytes)
    raise damaged(source, f"the header's entry for {name} does not describe a tensor")
