"""A GGUF file's metadata, as llama.cpp writes and reads it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from halfbyte.checkpoint.config import (
    AttentionConfig,
    LinearScaling,
    LongRopeScaling,
    ModelConfig,
    QueryScaling,
    Rope,
    RopeScaling,
    YarnScaling,
)
from halfbyte.checkpoint.configs.description import (
    MOST_LAYERS,
    Description,
    read_windows,
    yarn_magnitude,
)
from halfbyte.checkpoint.containers.container import Container
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.checkpoint.unknown_keys import UnknownKey
from halfbyte.errors import CheckpointError
from halfbyte.quant.dense import read_vector

_DIVISORS = "rope_freqs.weight"  # the only record of Llama 3.1's scaling
_LONG_ROPE = ("rope_factors_short.weight", "rope_factors_long.weight")
ROPE_TENSORS = (_DIVISORS, *_LONG_ROPE)
"""Settings, though stored as tensors."""

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attention.scale": (0,),
    "attention.sliding_window_pattern": (),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.freq_scale": (1,),
}
_HARMLESS = re.compile(
    # Of no effect without the scaling, the experts or the kind of norm that they belong to.
    r"rope\.scaling\.(finetuned|original_context_length|yarn_(beta_fast|beta_slow|truncate))"
    r"|rope\.scaling\.yarn_log_multiplier|expert_group_used_count|attention\.layer_norm_epsilon"
    # The tensors show these.
    r"|expert_(shared_count|(shared_)?feed_forward_length)"
    # llama.cpp writes these for any model, and never reads them.
    r"|rope\.scaling\.yarn_attn_factor|use_parallel_residual|tensor_data_layout"
    # For embeddings and images.
    r"|pooling_type|classifier\.output_labels|(vision|mm)\..*"
)
_ROTATION = re.compile(r"prism\.|(?!general\.|tokenizer\.).*(hadamard|rotation)")


def describe(stored: Container) -> Description:
    general = RawConfig(stored.metadata, stored.file)
    if general.text("general.type", "model") == "adapter":
        raise CheckpointError(
            f"{stored.file} is a LoRA adapter in GGUF form. "
            "Give its base as the model, and this as --adapter."
        )
    architecture = general.text("general.architecture")
    if rotation := next(filter(_ROTATION.match, stored.metadata), None):
        general.refuse(rotation, "which means that the weights expect rotated inputs,")
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in stored.metadata.items() if k.startswith(prefix)}
    own |= {name: stored.tensors.get(name) for name in ROPE_TENSORS}
    model = RawConfig(own, stored.file)
    ends = [general.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    token_ids = {
        "bos_token_id": general.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": [token for token in ends if token is not None],
    }
    return Description(
        Layout.GGUF,
        architecture,
        model,
        stored.file,
        experts=model.count("expert_count") if _nonzero(model, "expert_count") else 0,
        stored=stored.tensors,
        token_ids=RawConfig(token_ids, stored.file),
    )


def read_config(architecture: str, model: RawConfig, notes: list[str]) -> ModelConfig:
    hidden, heads = model.count("embedding_length"), model.count("attention.head_count")
    head_dim = model.count("attention.key_length", hidden // heads)
    whole_head = dict.fromkeys(("attention.value_length", "rope.dimension_count"), (head_dim,))
    model.require(_NEUTRAL | whole_head)
    context = model.count("context_length")
    scaling = _scaling(model, context)
    if isinstance(scaling, YarnScaling):
        context = max(context, int(scaling.original_context * scaling.factor))
    kv_heads = model.count("attention.head_count_kv", heads)
    divisors = _factors(model, _DIVISORS) if _DIVISORS in model else None
    rope = Rope(model.positive("rope.freq_base", 10000), scaling, divisors)
    model.require({"rope.freq_base_swa": (rope.theta,)})
    windows = read_windows(model, "attention.sliding_window", "block_count")
    query_scaling = _query_scaling(model, context)
    layer = AttentionConfig(heads, kv_heads, head_dim, rope, None, query_scaling=query_scaling)
    return ModelConfig(
        architecture=architecture,
        vocab_size=model.count("vocab_size") if "vocab_size" in model else 0,
        hidden_size=hidden,
        intermediate_size=model.count("feed_forward_length"),
        norm_eps=model.positive("attention.layer_norm_rms_epsilon"),
        context=context,
        attention=tuple(replace(layer, window=window) for window in windows),
    )


def for_each_layer(model: RawConfig, key: str) -> Sequence[Any]:
    """Reads a key that holds one value for all layers, or an array with one for each."""
    value, layers = model.get(key), model.count("block_count", most=MOST_LAYERS)
    if not isinstance(value, np.ndarray | list):
        return [value] * layers
    if len(value) != layers:
        model.reject(key, f"one value, or one for each of {layers} layers")
    return list(np.asarray(value).tolist())


def layer_windows(model: RawConfig, period: int) -> list[int | None]:
    """Reads each layer's window. A period's last layer has none, unless the file lists them."""
    key = "attention.sliding_window_pattern"
    sizes = read_windows(model, "attention.sliding_window", "block_count")
    if isinstance(model.get(key), np.ndarray | list):
        sliding = for_each_layer(model, key)
    else:
        sliding = [(layer + 1) % model.count(key, period) for layer in range(len(sizes))]
    return [size if slides else None for size, slides in zip(sizes, sliding, strict=True)]


def unread_keys(description: Description) -> Iterator[UnknownKey]:
    """Yields the architecture's keys that are set, and that its family has not asked for."""
    model = description.raw
    for key, value in model.values.items():
        is_set = value.any() if isinstance(value, np.ndarray) else value
        is_idle = key.startswith("expert_") and not description.experts
        if is_set and not is_idle and key not in model.asked and not _HARMLESS.fullmatch(key):
            yield UnknownKey(model.where, f"{description.architecture}.{key}", value)


def _nonzero(model: RawConfig, key: str) -> float | None:
    """Reads a positive number, or None for the 0 that llama.cpp writes when it is not set."""
    value = model.get(key, 0)
    return None if isinstance(value, int | float) and value == 0 else model.positive(key)


def _scaling(model: RawConfig, context: int) -> RopeScaling | None:
    kind = model.text("rope.scaling.type", "linear")
    older = _nonzero(model, "rope.scale_linear")
    factor = _nonzero(model, "rope.scaling.factor") or older or 1.0
    if kind == "longrope" or any(name in model for name in _LONG_ROPE):
        model.require({"rope.scaling.factor": (0, 1), "rope.scale_linear": (0, 1), _DIVISORS: ()})
        short, long = (_factors(model, name) for name in _LONG_ROPE)
        original = model.count("rope.scaling.original_context_length", context)
        return LongRopeScaling(short, long, original, model.positive("rope.scaling.attn_factor", 1))
    if kind in ("none", "linear"):
        model.require({"rope.scaling.attn_factor": (1,)})
        return LinearScaling(factor) if kind == "linear" and factor != 1 else None
    if kind != "yarn":
        model.refuse("rope.scaling.type", "a RoPE scaling other than linear, yarn or longrope,")
    magnitude = yarn_magnitude(factor)
    magnitude /= yarn_magnitude(factor, _nonzero(model, "rope.scaling.yarn_log_multiplier") or 0)
    return YarnScaling(
        factor,
        model.count("rope.scaling.original_context_length", context),
        magnitude * model.positive("rope.scaling.attn_factor", 1),
        model.positive("rope.scaling.yarn_beta_fast", 32),
        model.positive("rope.scaling.yarn_beta_slow", 1),
        model.flag("rope.scaling.yarn_truncate", True),
    )


def _query_scaling(model: RawConfig, context: int) -> QueryScaling | None:
    beta, length = (_nonzero(model, f"attention.temperature_{key}") for key in ("scale", "length"))
    if beta is None:
        return None
    key = "attention.temperature_length" if length else "rope.scaling.original_context_length"
    return QueryScaling(beta, model.count(key, context))


def _factors(model: RawConfig, name: str) -> tuple[float, ...]:
    tensor = model.get(name)
    if tensor is None or len(tensor.shape) != 1 or not ((values := read_vector(tensor)) > 0).all():
        raise CheckpointError(
            f"{model.where} must have {name} hold a positive number for each rotary pair. "
            "Convert the model again."
        )
    return tuple(values.tolist())
