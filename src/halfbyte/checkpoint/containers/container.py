"""A file of tensors, after its header has been read and checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Literal

import numpy as np

from halfbyte.checkpoint.containers.source import ByteSource
from halfbyte.quant.stored import DTYPES
from halfbyte.quant.weight import Array

LARGEST_HEADER = 100_000_000
"""In bytes. The largest real ones, with a vocabulary, are a tenth of this."""


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 48


def is_shape(sizes: object) -> bool:
    """Says whether NumPy can describe an array of these sizes, even an empty one."""
    return (
        isinstance(sizes, list | tuple)
        and len(sizes) <= 8
        and all(map(is_count, sizes))
        and is_count(prod(size or 1 for size in sizes))
    )


@dataclass(frozen=True)
class Tensor:
    """A `StoredTensor`: a range of a file that is known to lie inside it."""

    name: str
    dtype: str  # a key of DTYPES, or a GGUF block type such as "Q4_K"
    shape: tuple[int, ...]  # slowest axis first, in GGUF too
    source: ByteSource = field(repr=False)
    offset: int
    nbytes: int
    strides: tuple[int, ...] | None = None  # in bytes, unless it is contiguous

    @property
    def file(self) -> str:
        return self.source.name

    @property
    def is_local(self) -> bool:
        return self.source.is_local

    def read(self) -> Array:
        """Maps this tensor alone. A block type comes as uint8 [..., bytes in a row]."""
        data = self.source.map(self.offset, self.nbytes)
        if self.dtype not in DTYPES:
            return data.reshape(*self.shape[:-1], -1)
        return np.ndarray(self.shape, DTYPES[self.dtype], data, strides=self.strides)

    def first_row(self) -> Array:
        """`read()[0]`, without fetching the other rows."""
        if self.strides is not None:
            return np.asarray(self.read()[0])
        return replace(self, shape=self.shape[1:], nbytes=self.nbytes // self.shape[0]).read()


@dataclass(frozen=True)
class Container:
    """A file's tensors and its metadata, which is, by kind:

    safetensors  the header's `__metadata__`
    gguf         its keys, with Python scalars, lists of str, and NumPy arrays of numbers
    torch        the saved dict without its tensors, whose names are their keys joined by dots;
                 a Namespace has become a dict
    """

    kind: Literal["safetensors", "gguf", "torch"]
    file: str
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, Any]
