"""GGUF, versions 2 and 3, little-endian.

"GGUF", uint32 version, uint64 tensor count, uint64 key count
each key     string, uint32 type, value
each tensor  string, uint32 rank, uint64 sizes (fastest axis first), uint32 type, uint64 offset
the tensors, each starting at a multiple of `general.alignment`

A string is a uint64 length and UTF-8; an array is a uint32 type, a uint64 count and the values.
"""

import struct
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from halfbyte.checkpoint.containers.container import LARGEST_HEADER, Container, Tensor, is_shape
from halfbyte.checkpoint.containers.faults import check_layout, damaged, truncated
from halfbyte.checkpoint.containers.source import ByteSource
from halfbyte.errors import CheckpointError

# Importing the gguf package for this table would take longer than reading a header.
TENSOR_TYPES = {  # number: name, elements in a block, bytes in a block
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
}
_UNSIZED_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    9: "Q8_1",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    43: "F8_E4M3",
}

_STRING, _ARRAY = 8, 9
_NUMBER_CODES = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_MOST_ENTRIES = 1 << 17  # keys, or tensors
_MOST_STRINGS = 1 << 22


def read_gguf(source: ByteSource) -> Container:
    header = _Header(source)
    header.take(4)
    version = header.integer(4)
    if version not in (2, 3):
        kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
        raise CheckpointError(
            f"{source.name} is a {kind} GGUF file, but only little-endian versions 2 and 3 "
            "can be read. Download a current conversion of this model."
        )
    tensor_count = header.count("tensors", _MOST_ENTRIES)
    key_count = header.count("keys", _MOST_ENTRIES)
    metadata = {header.string(): header.value() for _ in range(key_count)}
    listed = [_tensor(header) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise damaged(source, "general.alignment is not a power of two")
    start = header.position + -header.position % alignment
    tensors = {tensor.name: replace(tensor, offset=start + tensor.offset) for tensor in listed}
    if len(metadata) != key_count or len(tensors) != tensor_count:
        raise damaged(source, "it has two keys or two tensors of the same name")
    if tensors:  # a part that holds only metadata need not be padded
        check_layout(source, tensors.values(), start, alignment)
    return Container("gguf", source.name, tensors, metadata)


class _Header:
    """Reads forward through a header whose length is known only at its end."""

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.position = 0
        self._data = b""

    def take(self, length: int) -> bytes:
        start, self.position = self.position, self.position + length
        if self.position > len(self._data):
            self._fetch(self.position)
        return self._data[start : self.position]

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def count(self, what: str, most: int) -> int:
        count = self.integer(8)
        if count > most:
            raise damaged(self.source, f"its header claims {count} {what}")
        return count

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self._numbers(kind, 1).item()
        kind = self.integer(4)
        if kind == _STRING:
            return self._strings(self.count("strings in an array", _MOST_STRINGS))
        return self._numbers(kind, self.integer(8))

    def _numbers(self, kind: int, count: int) -> Any:
        if kind not in _NUMBER_CODES:
            raise damaged(self.source, f"a value in its header has the unknown type {kind}")
        dtype = np.dtype(_NUMBER_CODES[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> list[str]:
        """`string()` many times over, inlined: a vocabulary and its merges are 400,000 strings."""
        strings: list[str] = []
        append, length_at = strings.append, struct.Struct("<Q").unpack_from
        data, end = self._data, self.position
        available = len(data)
        for _ in range(count):
            start = end + 8
            if start > available:
                data, available = self._fetch(start)
            end = start + length_at(data, end)[0]
            if end > available:
                data, available = self._fetch(end)
            append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def _fetch(self, end: int) -> tuple[bytes, int]:
        if end > LARGEST_HEADER:
            raise damaged(self.source, f"its header claims to be over {end} bytes long")
        if end > self.source.size:
            raise truncated(self.source, end, at_least=True)
        have = len(self._data)
        target = min(max(end, 2 * have, 1 << 20), self.source.size, LARGEST_HEADER)
        self._data += self.source.read(have, target - have)
        return self._data, target


def _tensor(header: _Header) -> Tensor:
    source, name, rank = header.source, header.string(), header.integer(4)
    if len(name) > 256:
        raise damaged(source, f"a tensor's name is {len(name)} characters long")
    if not 1 <= rank <= 4:
        raise damaged(source, f"{name!r} has {rank} dimensions")
    shape = tuple(header.integer(8) for _ in range(rank))[::-1]
    number, offset = header.integer(4), header.integer(8)
    if number not in TENSOR_TYPES:
        known_as = _UNSIZED_TYPES.get(number, "unknown")
        raise CheckpointError(
            f"{source.name}: {name} has GGUF type {number} ({known_as}), which is not supported. "
            "Use another quantization of this model, such as Q4_K_M."
        )
    dtype, block, block_bytes = TENSOR_TYPES[number]
    if not is_shape(shape) or 0 in shape or shape[-1] % block:
        raise damaged(source, f"{name} cannot be {dtype} with shape {list(shape)}")
    return Tensor(name, dtype, shape, source, offset, prod(shape) // block * block_bytes)
