"""`torch.save`: an uncompressed zip of `NAME/data.pkl` and one `NAME/data/KEY` for each storage.

In the pickle a tensor is a call of `_rebuild_tensor_v2` on a storage, an offset, a shape and
strides, all counted in elements. Several tensors may share a storage.
"""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte.checkpoint.containers.container import (
    LARGEST_HEADER,
    Container,
    Tensor,
    is_count,
    is_shape,
)
from halfbyte.checkpoint.containers.faults import damaged, truncated
from halfbyte.checkpoint.containers.source import ByteSource
from halfbyte.checkpoint.containers.unpickle import (
    ForbiddenGlobalError,
    MalformedPickleError,
    unpickle,
)
from halfbyte.errors import CheckpointError
from halfbyte.quant.stored import DTYPES

_STORAGE_TYPES = {
    "torch.DoubleStorage": "F64",
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
    "torch.storage.UntypedStorage": "U8",
}
_ELEMENT_TYPES = {f"torch.{dtype.name}": name for name, dtype in DTYPES.items()}
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of a name and of padding
_LONGEST_NAME = 512


def read_torch_zip(source: ByteSource) -> Container:
    members = _members(source)
    if "data.pkl" not in members:
        raise CheckpointError(
            f"{source.name} is a zip archive, but not one that `torch.save` wrote. "
            "Unpack it, and load the folder."
        )
    if "byteorder" in members and members["byteorder"].contents() != b"little":
        raise CheckpointError(f"{source.name} is big-endian. Save it again as safetensors.")

    def storage(reference: Any) -> _Storage:
        match reference:
            case ("storage", str(dtype), str(key), _, _) if dtype in DTYPES and len(key) < 100:
                if f"data/{key}" not in members:
                    raise damaged(source, f"its storage {key[:40]!r} is missing")
                return _Storage(members[f"data/{key}"], dtype)
        raise MalformedPickleError("it refers to something other than a storage")

    try:
        saved = unpickle(members["data.pkl"].contents(), _ALLOWED, storage)
    except MalformedPickleError as error:
        raise damaged(source, f"its pickle cannot be read ({error})") from error
    except ForbiddenGlobalError as error:
        raise CheckpointError(
            f"{source.name} is a pickle that needs {error}, and halfbyte never runs code from a "
            "checkpoint. Save the weights alone, as safetensors or a plain state dict."
        ) from error
    if not isinstance(saved, dict):
        raise CheckpointError(f"{source.name} holds no state dict. Load the model's weights file.")
    tensors: dict[str, Tensor] = {}
    _move_tensors(source, saved, "", tensors)
    return Container("torch", source.name, tensors, saved)


def _move_tensors(
    source: ByteSource, tree: dict[Any, Any], prefix: str, tensors: dict[str, Tensor]
) -> None:
    for key, value in list(tree.items()):
        if not isinstance(value, dict | Tensor):
            continue
        name = f"{prefix}{key}"
        if len(name) > _LONGEST_NAME or name in tensors:
            raise damaged(source, f"the name {name[:80]!r} is repeated or too long")
        if isinstance(value, dict):
            _move_tensors(source, value, f"{name}.", tensors)
        else:
            tensors[name] = replace(tree.pop(key), name=name)


@dataclass(frozen=True)
class _Storage:
    member: _Member
    dtype: str


def _rebuild_tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    if not (is_count(offset) and is_shape(shape) and len(strides) == len(shape)):
        raise MalformedPickleError("a tensor has an impossible offset or shape")
    if not all(map(is_count, strides)):
        raise MalformedPickleError("a tensor has impossible strides")
    width, count = DTYPES[storage.dtype].itemsize, prod(shape)
    steps = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    extent = 1 + sum((size - 1) * stride for size, stride in steps) if count else 0
    # More elements than it spans would let a small file ask for any amount of memory.
    if count > extent or (offset + extent) * width > storage.member.size:
        raise MalformedPickleError(f"a tensor of shape {list(shape)} does not fit its storage")
    contiguous = count == 0 or all(
        stride == prod(size for size, _ in steps[axis + 1 :])
        for axis, (_, stride) in enumerate(steps)
    )
    byte_strides = None if contiguous else tuple(stride * width for stride in strides)
    return Tensor(
        "",
        storage.dtype,
        tuple(shape),
        storage.member,
        offset * width,
        extent * width,
        byte_strides,
    )


def _rebuild_typed_tensor(storage: _Storage, *arguments: Any) -> Tensor:
    """Types newer than the storage classes, such as float8, come as the seventh argument."""
    dtype = arguments[5]
    if not isinstance(dtype, str):
        raise MalformedPickleError("a tensor has no type")
    return _rebuild_tensor(_Storage(storage.member, dtype), *arguments[:3])


_ALLOWED: dict[str, object] = {
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_typed_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch.Size": lambda sizes: sizes,
    "torch.device": lambda kind, *_: kind,
    **_STORAGE_TYPES,
    **_ELEMENT_TYPES,
}


class _Member:
    """A `ByteSource` for one file of the archive. Finding its start takes a read, so it waits."""

    def __init__(self, archive: ByteSource, entry: zipfile.ZipInfo) -> None:
        self.name = archive.name
        self.size = entry.file_size
        self._archive = archive
        self._entry = entry
        if entry.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(
                f"{self.name} is a compressed zip archive, which `torch.save` never writes. "
                "Unpack it if it holds a model's folder, or else save the weights again."
            )
        if not 0 <= entry.header_offset <= archive.size - _LOCAL_HEADER.size - self.size:
            raise damaged(archive, f"{entry.filename[:80]!r} lies outside the archive")

    @property
    def is_local(self) -> bool:
        return self._archive.is_local

    def read(self, offset: int, length: int) -> bytes:
        return self._archive.read(self._start + offset, length)

    def map(self, offset: int, length: int) -> NDArray[np.uint8]:
        return self._archive.map(self._start + offset, length)

    def contents(self) -> bytes:
        if self.size > LARGEST_HEADER:
            raise damaged(self, f"{self._entry.filename[:80]!r} claims {self.size} bytes")
        data = self.read(0, self.size)
        if self._entry.CRC not in (0, zlib.crc32(data)):  # torch can be told to write none
            raise damaged(self, f"{self._entry.filename[:80]!r} fails its checksum")
        return data

    @cached_property
    def _start(self) -> int:
        at = self._entry.header_offset
        signature, *lengths = _LOCAL_HEADER.unpack(self._archive.read(at, _LOCAL_HEADER.size))
        start: int = at + _LOCAL_HEADER.size + sum(lengths)
        if signature != b"PK\x03\x04":
            raise damaged(self, f"{self._entry.filename[:80]!r} is not where the archive says")
        if start + self.size > self._archive.size:
            raise truncated(self._archive, start + self.size, at_least=True)
        return start


def _members(source: ByteSource) -> dict[str, _Member]:
    """Returns the archive's files, by their paths below its one folder."""
    try:
        with zipfile.ZipFile(_SourceFile(source)) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error) as error:
        raise CheckpointError(
            f"{source.name} is truncated or damaged: its {source.size} bytes do not end with a "
            "valid zip directory. Download it again."
        ) from error
    return {entry.filename.partition("/")[2]: _Member(source, entry) for entry in entries}


class _SourceFile(io.RawIOBase):
    """As much of a file as `zipfile` needs to list an archive."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if not 0 <= position <= self._source.size:
            raise OSError("seek outside the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = self._source.size - self._position
        length = left if size < 0 else min(size, left)
        if length > LARGEST_HEADER:
            raise OSError("the directory is too large")
        self._position += length
        return self._source.read(self._position - length, length)
