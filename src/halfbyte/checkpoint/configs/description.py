"""What a checkpoint says about itself, before it is compared with its tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import log
from typing import Self

from halfbyte.checkpoint.config import LongRopeScaling, ModelConfig, QueryScaling, Rope
from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.checkpoint.unknown_keys import UnknownKey
from halfbyte.errors import CheckpointError
from halfbyte.quant.declared import Declared

MOST_LAYERS = 4096
_ENCODER = re.compile(r"bert|mpnet|electra|t5encoder", re.IGNORECASE)


class UnknownArchitectureError(CheckpointError):
    """A config names an architecture that no family has. The planner adds the remedy."""

    @classmethod
    def of(cls, where: str, name: str) -> Self:
        kind = (
            "an encoder-only architecture, which"
            if _ENCODER.search(name)
            else "an architecture that"
        )
        return cls(f"{where} describes {name}, {kind} is not supported.")


@dataclass(frozen=True)
class Description:
    """What can be read of a config without knowing its family."""

    layout: Layout  # of the config, which the tensors' may differ from
    architecture: str
    raw: RawConfig  # the keys of this model alone
    where: str
    tied: bool | None = None  # None: tied exactly if no head is stored
    experts: int = 0  # where the architecture's name does not tell
    stored: Mapping[str, Tensor] = field(default_factory=dict)  # they tell what keys leave unsaid
    interleaved: bool = False  # the layout says that rotary pairs are neighbouring rows
    declared: Declared = field(default_factory=Declared)
    unknown: tuple[UnknownKey, ...] = ()  # keys that are set, and neither obeyed nor harmless
    sees: bool = False  # the file describes a vision part too
    token_ids: RawConfig = field(default_factory=lambda: RawConfig({}, ""))  # bos_, eos_token_id


def check_heads(config: ModelConfig, where: str) -> None:
    for layer in config.attention:
        rotary_dim = layer.head_dim - layer.latent
        if layer.heads % layer.kv_heads or rotary_dim % 2 or not rotary_dim:
            raise CheckpointError(
                f"{where} describes {layer.heads} heads of size {layer.head_dim} over "
                f"{layer.kv_heads} key/value heads, but the size must be even and the heads must "
                "divide evenly. Correct the file or download it again."
            )
        if not layer.recurrent:
            _check_rope(layer.rope, rotary_dim, where)


def _check_rope(rope: Rope, head_dim: int, where: str) -> None:
    span = head_dim if rope.span is None else rope.span
    if span % 2 or not 0 < span <= head_dim:
        raise CheckpointError(
            f"{where} has RoPE turn {span} elements of a head of {head_dim}, but they must be "
            "pairs within it. Correct the file or download it again."
        )
    factors = {"rope_freqs.weight": rope.divisors}
    if isinstance(scaling := rope.scaling, LongRopeScaling):
        factors |= {"short_factor": scaling.short_factors, "long_factor": scaling.long_factors}
    for name, values in factors.items():
        if values is not None and len(values) != span // 2:
            raise CheckpointError(
                f"{where}: {name} has {len(values)} numbers for {span // 2} rotary pairs. "
                "Correct the file or download it again."
            )


def read_windows(settings: RawConfig, key: str, layers_key: str) -> tuple[int | None, ...]:
    """Reads each layer's window from a size, none (null or 0), or a repeating list of those."""
    value, layers = settings.get(key), settings.count(layers_key, most=MOST_LAYERS)
    pattern: Sequence[object] = value if isinstance(value, list) else [value]
    sizes = [size for size in pattern if size is None or (type(size) is int and 0 <= size < 2**31)]
    if not sizes or len(sizes) < len(pattern) or layers % len(sizes):
        settings.reject(key, f"a size, null, or a list of those that divides {layers} layers")
    return tuple(size or None for size in sizes) * (layers // len(sizes))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * log(factor) if factor > 1 else 1.0


def read_query_scaling(settings: RawConfig, beta_key: str = "beta") -> QueryScaling | None:
    if settings.get(beta_key, 0) == 0:
        return None
    length = settings.count("original_max_position_embeddings")
    return QueryScaling(settings.positive(beta_key), length)


def limit_context(config: ModelConfig, limit: int, feature: str, notes: list[str]) -> ModelConfig:
    """Cuts the context to `limit`, past which a feature that we lack would take effect."""
    config = replace(config, context_limit=limit)
    if config.context <= limit:
        return config
    notes.append(
        f"The context is limited to {limit} of {config.context} tokens, because {feature} takes "
        "effect past that and is not supported."
    )
    return replace(config, context=limit)
