"""The options of the engine and of the server."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, get_args

from halfbyte.backends.protocol import CacheType, Precision
from halfbyte.errors import RequestError, SettingError
from halfbyte.images.policy import MediaPolicy

_COUNTS = ("threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens")
_TEXT_BODY_BYTES = 16 * 2**20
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


@dataclass(frozen=True)
class Limits:
    """Each default is above what real clients send; past it, a request gets a quick 4xx."""

    max_body_bytes: int | None = None  # None leaves room for text, and for images if they are taken
    max_json_depth: int = 64
    max_schema_bytes: int = 256 * 1024  # a JSON schema, regex or grammar; all tools together
    max_n: int = 128  # choices for one prompt
    max_prompts: int = 1024  # prompts in one request
    max_logprobs: int = 20
    max_stop_sequences: int = 64
    max_best_of: int = 8
    max_top_n_tokens: int = 20
    max_input_tokens: int | None = None  # None leaves it to the context length
    max_concurrent_requests: int = 1024  # running and waiting
    max_queued_sequences: int = 8192  # prompts times choices, over all requests
    max_unread_tokens: int = 16_384  # generated for a request whose client has stopped reading
    max_queued_image_bytes: int = 2 * 2**30  # of prepared pixels, over all requests
    media: MediaPolicy = field(default_factory=MediaPolicy)

    def body_bytes(self, *, with_images: bool) -> int:
        if self.max_body_bytes is not None:
            return self.max_body_bytes
        in_base64 = self.media.max_total_bytes * 4 // 3
        return _TEXT_BODY_BYTES + (in_base64 if with_images else 0)

    def check_sequences(self, count: int) -> None:
        if count > self.max_queued_sequences:
            raise RequestError(
                f"The request asks for {count} sequences (prompts times n), and the limit is "
                f"{self.max_queued_sequences}; split it into several."
            )

    def check_input(self, tokens: int) -> None:
        if self.max_input_tokens is not None and tokens > self.max_input_tokens:
            raise RequestError(
                f"The prompt has {tokens} tokens, and this server's --max-input-tokens is "
                f"{self.max_input_tokens}; shorten it."
            )


@dataclass(frozen=True)
class ServerConfig:
    settings: Settings
    limits: Limits = field(default_factory=Limits)
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes a free one
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    served_names: tuple[str, ...] = ()  # empty: the model as it was named
    allowed_origins: tuple[str, ...] = ()
    generation_config: str = "auto"  # the checkpoint's own; "none"; or a folder, file or hub id
    generation_overrides: Mapping[str, Any] = field(default_factory=dict)
    shutdown_timeout: float = 25.0  # within the 30 s that Kubernetes allows before SIGKILL
    replicas: int | None = None  # None: one model, without Ray
    ray_address: str | None = None  # None: a Ray of our own

    @property
    def names(self) -> tuple[str, ...]:
        return self.served_names or (self.settings.model,)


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
