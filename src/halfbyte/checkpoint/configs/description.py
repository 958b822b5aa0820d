"""What a checkpoint says about itself, before it is compared with its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import log
from typing import NoReturn

from halfbyte.checkpoint.config import ModelConfig
from halfbyte.checkpoint.settings import Settings
from halfbyte.errors import CheckpointError
from halfbyte.quant.declared import Declared

MOST_LAYERS = 4096


@dataclass(frozen=True)
class Description:
    config: ModelConfig  # `vocab_size` is 0 where the file does not say
    where: str
    tied: bool | None  # None: tied exactly if no head is stored
    interleaved: bool = False  # rotary pairs are neighbouring rows of q and k
    declared: Declared = field(default_factory=Declared)
    biased: frozenset[str] = frozenset()  # the roles that the file says have a bias
    sees: bool = False  # the file describes a vision part too
    token_ids: Settings = field(default_factory=lambda: Settings({}, ""))  # bos_ and eos_token_id

    def __post_init__(self) -> None:
        config = self.config
        if config.heads % config.kv_heads or config.head_dim % 2 or not config.head_dim:
            raise CheckpointError(
                f"{self.where} describes {config.heads} heads of size {config.head_dim} over "
                f"{config.kv_heads} key/value heads, but the size must be even and the heads must "
                "divide evenly. Correct the file or download it again."
            )

    @property
    def head_norms(self) -> bool:
        return self.config.architecture == "qwen3"

    @property
    def required_biases(self) -> tuple[str, ...]:
        return ("q", "k", "v") if self.config.architecture == "qwen2" else ()


def refuse_architecture(where: str, name: str, experts: bool = False) -> NoReturn:
    kind = "a mixture of experts" if experts else "an architecture"
    raise CheckpointError(
        f"{where} describes {name}, {kind} that is not supported. "
        "Use a dense Llama, Mistral, Qwen2 or Qwen3 language model."
    )


def read_windows(settings: Settings, key: str, layers: int) -> tuple[int | None, ...]:
    """A size, none (null or 0), or a list of those that repeats over the layers."""
    value = settings.get(key)
    pattern: Sequence[object] = value if isinstance(value, list) else [value]
    sizes = [size for size in pattern if size is None or (type(size) is int and 0 <= size < 2**31)]
    if not sizes or len(sizes) < len(pattern) or layers % len(sizes):
        settings.reject(key, f"a size, null, or a list of those that divides {layers} layers")
    return tuple(size or None for size in sizes) * (layers // len(sizes))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * log(factor) if factor > 1 else 1.0


def limit_context(config: ModelConfig, limit: int, feature: str, notes: list[str]) -> ModelConfig:
    """For a feature that we lack, but that does nothing before position `limit`."""
    if config.context <= limit:
        return config
    notes.append(
        f"The context is limited to {limit} of {config.context} tokens, because {feature} takes "
        "effect past that and is not supported."
    )
    return replace(config, context=limit)
