"""Which model to load and how to run it."""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import get_args

from halfbyte.backends.protocol import CacheType, Precision
from halfbyte.errors import SettingError

_COUNTS = ("threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens")
_SIZE = re.compile(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    """None always means "choose for me"."""

    model: str
    revision: str | None = None
    adapter: str | None = None
    quantize: str | None = None
    device: str = "auto"
    precision: Precision = "fast"
    threads: int | None = None  # over all ranks
    tensor_parallel_size: int = 1
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory: int | None = None  # bytes
    kv_cache_dtype: CacheType = "auto"
    memory_utilization: float | None = None  # the share of free memory for weights and cache
    prefix_caching: bool = True
    chat_template: str | None = None  # a file, or the template itself

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model:
            raise SettingError(f"model must be a hub id or a path, not {self.model!r}.")
        for name in (*_COUNTS, "kv_cache_memory", "tensor_parallel_size"):
            value = getattr(self, name)
            whole = isinstance(value, Integral) and not isinstance(value, bool)
            unset = value is None and name != "tensor_parallel_size"
            if not (unset or (whole and value >= 1)):
                raise SettingError(f"{name} must be a whole number from 1 up, not {value!r}.")
        if self.precision not in get_args(Precision):
            raise SettingError(f"precision must be 'fast' or 'exact', not {self.precision!r}.")
        if self.kv_cache_dtype not in get_args(CacheType):
            raise SettingError(
                f"kv_cache_dtype must be 'auto' or 'int8', not {self.kv_cache_dtype!r}."
            )
        if self.memory_utilization is not None and not 0 < self.memory_utilization <= 1:
            raise SettingError(
                f"memory_utilization must be above 0 and at most 1, not {self.memory_utilization}."
            )


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text like "512MB" (powers of 1000) or "4GiB" (of 1024)."""
    if not isinstance(size, str):
        return size
    if not (match := _SIZE.fullmatch(size.strip())):
        raise SettingError(f"{size!r} is not a size; write one like 512MB or 4GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    unit: int = (1024 if binary else 1000) ** power
    return int(float(number) * unit)
