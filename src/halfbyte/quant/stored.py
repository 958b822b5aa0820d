"""What a scheme needs of a tensor that is still in its file."""

from typing import Any, Protocol

import ml_dtypes
import numpy as np

from halfbyte.quant.weight import Array

DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "I16": np.dtype(np.int16),
    "I8": np.dtype(np.int8),
    "U64": np.dtype(np.uint64),
    "U32": np.dtype(np.uint32),
    "U16": np.dtype(np.uint16),
    "U8": np.dtype(np.uint8),
    "BOOL": np.dtype(np.bool_),
}
"""Element types by their safetensors names, which every container uses."""

FLOATS = ("F16", "BF16", "F32")


class StoredTensor(Protocol):
    @property
    def name(self) -> str:
        """Its name in the file."""

    @property
    def file(self) -> str:
        """Its file, as messages name it."""

    @property
    def dtype(self) -> str:
        """A key of `DTYPES`, or a GGUF block type such as `Q4_K`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements, slowest axis first."""

    @property
    def nbytes(self) -> int: ...

    def read(self) -> Array:
        """A read-only view of the file. A block type comes as uint8 [..., bytes in a row]."""

    def first_row(self) -> Array:
        """`read()[0]`, without fetching the other rows."""
