"""config.json, as transformers 4 and 5 write and read it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import log, sqrt
from typing import Any, NamedTuple

from halfbyte.checkpoint.config import (
    AttentionConfig,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ModelConfig,
    Rope,
    RopeScaling,
    YarnScaling,
)
from halfbyte.checkpoint.configs.description import (
    Description,
    UnknownArchitectureError,
    limit_context,
    read_query_scaling,
    read_windows,
    yarn_magnitude,
)
from halfbyte.checkpoint.configs.overrides import Overrides
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.quantization import read_quantization
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.checkpoint.unknown_keys import UnknownKey

_CLASS = re.compile(r"(?:fsdp)?(\w+)(?:forcausallm|forconditionalgeneration|model)")
_QUERY_BETA = "llama_4_scaling_beta"
# Settings of related architectures, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rotary_pct": (1,),
    "rope_traditional": (False,),
    "no_rope_layers": ([],),
    "alibi": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "use_parallel_residual": (False,),
    "attention_multiplier": (),
    "query_pre_attn_scalar": (),
    "clip_qkv": (),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "scale_emb": (1,),
    "scale_depth": (),
    "per_layer_config": ({}, []),
}


class Wrapper(NamedTuple):
    """A model type whose config holds a `text_config` and a `vision_config`."""

    text_type: str  # if the text config names none
    vision_type: str | None = None  # that the vision config must name, if the wrapper has others
    tied: bool | None = False  # if neither config says


def describe(
    files: Files,
    overrides: Overrides,
    text_types: Mapping[str, bool],
    wrappers: Mapping[str, Wrapper],
    notes: list[str],
) -> Description:
    """Refuses a config that names any model type or class besides those that are given.

    `text_types` says of each whether its head is tied by default.
    """
    outer = overrides.laid_over(RawConfig.read(files, "config.json"))
    known = [*text_types, *wrappers]
    outer_type = _model_type(outer, known)
    text, text_type = outer, outer_type
    is_flat = outer_type in text_types and "text_config" not in outer
    if wrapper := None if is_flat else wrappers.get(outer_type):
        if "text_config" not in outer:
            outer.reject("text_config", "an object")
        text = overrides.laid_over_text(outer.section("text_config"))
        text_type = _model_type(text, known, wrapper.text_type)
        vision_type = outer.section("vision_config").get("model_type")
        if text_type not in text_types or wrapper.vision_type not in (None, vision_type):
            raise UnknownArchitectureError.of(outer.where, outer_type)
    ties = [s.flag("tie_word_embeddings") for s in (outer, text) if "tie_word_embeddings" in s]
    declared, unknown = read_quantization(files, (outer, text) if wrapper else (outer,), notes)
    if code := _own_code(outer, known):
        unknown += (UnknownKey(outer.where, "auto_map", code),)
    if code := outer.get("model_file"):  # mlx-lm's name for the same
        unknown += (UnknownKey(outer.where, "model_file", code),)
    return Description(
        Layout.HUGGING_FACE,
        text_type,
        text,
        outer.where,
        tied=any(ties) if ties else wrapper.tied if wrapper else text_types[text_type],
        declared=declared,
        unknown=unknown,
        sees=wrapper is not None and "vision_config" in outer,
        token_ids=RawConfig(
            {key: text.get(key, outer.get(key)) for key in ("bos_token_id", "eos_token_id")},
            outer.where,
        ),
    )


def _model_type(settings: RawConfig, known: Collection[str], default: str = "") -> str:
    classes = settings.get("architectures", [])
    if not isinstance(classes, list):
        settings.reject("architectures", "a list")
    model_type = settings.text("model_type", "")
    of_classes = [_type_of_class(str(name), known) for name in classes]
    if not all(of_classes) or (model_type and model_type not in known):
        name = " ".join([*map(str, classes), *([f"({model_type})"] if model_type else [])])
        raise UnknownArchitectureError.of(settings.where, name if classes else model_type)
    return model_type or next(iter(of_classes), default) or settings.text("model_type")


def _type_of_class(name: str, known: Collection[str]) -> str:
    match = _CLASS.fullmatch(name.lower().replace("_", ""))
    return next((kind for kind in known if match and kind.replace("_", "") == match[1]), "")


def _own_code(settings: RawConfig, known: Collection[str]) -> str | None:
    """Returns the class that would generate under remote code, unless it copies a known one."""
    name = settings.section("auto_map").text("AutoModelForCausalLM", "")
    return name if name and not _type_of_class(name.rpartition(".")[2], known) else None


def read_config(
    architecture: str, text: RawConfig, windows: Sequence[int | None], notes: list[str]
) -> ModelConfig:
    """Takes each layer's window from the family, since transformers has no one rule for them."""
    text.require(_NEUTRAL)
    hidden, heads = text.count("hidden_size"), text.count("num_attention_heads")
    context = text.count("max_position_embeddings")
    rope = text.section(rope_key(text))
    scaling, context = read_scaling(rope, text, context)
    holders = (rope, text.section("rope_parameters"), text)
    theta = next((s.positive("rope_theta") for s in holders if "rope_theta" in s), 10000.0)
    if text.positive("rope_theta", theta) != theta:
        notes.append(f"config.json has two values of rope_theta; the nested {theta:g} is used.")
    kv_heads = text.count("num_key_value_heads", heads)
    head_dim, rotary = text.count("head_dim", hidden // heads), Rope(theta, scaling)
    # The second is vLLM's, and is kept from params.json.
    query_scaling = read_query_scaling(
        next((s for s in holders if _QUERY_BETA in s), rope), _QUERY_BETA
    ) or read_query_scaling(text.section("llama_4_scaling"))
    layer = AttentionConfig(heads, kv_heads, head_dim, rotary, None, query_scaling=query_scaling)
    config = ModelConfig(
        architecture=architecture,
        vocab_size=text.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=text.count("intermediate_size"),
        norm_eps=text.positive("rms_norm_eps"),
        context=context,
        attention=tuple(replace(layer, window=window) for window in windows),
    )
    if text.get("dual_chunk_attention_config"):
        limit = text.section("dual_chunk_attention_config").count("chunk_size")
        config = limit_context(config, limit, "dual chunk attention", notes)
    return config


def rope_key(text: RawConfig) -> str:
    """Names the section that describes RoPE. transformers 4's outranks transformers 5's."""
    return "rope_scaling" if text.get("rope_scaling") else "rope_parameters"


def read_scaling(rope: RawConfig, text: RawConfig, context: int) -> tuple[RopeScaling | None, int]:
    """Returns the scaling that a config's section describes, and the context that it allows."""
    rope.require({"partial_rotary_factor": (1,), "mrope_section": ()})
    match scaling := _scaling(rope, text, context):
        case LinearScaling(factor):
            return scaling, max(context, int(context * factor))
        case YarnScaling(factor, original_context):
            return scaling, max(context, int(original_context * factor))
    return scaling, context


def _scaling(rope: RawConfig, text: RawConfig, context: int) -> RopeScaling | None:
    for key, value in rope.values.items():
        if isinstance(value, dict):
            rope.refuse(key, "a rotary embedding for one kind of layer,")
    kind_key = "type" if "type" in rope and "rope_type" not in rope else "rope_type"
    kind = rope.text(kind_key, None if "factor" in rope else "default")
    original_key = "original_max_position_embeddings"
    original = text.count(original_key, rope.count(original_key, context))
    if kind == "default":
        return None
    if kind == "linear":
        return LinearScaling(rope.positive("factor"))
    if kind == "llama3":
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        return Llama3Scaling(rope.positive("factor"), low, high, original)
    if kind == "su" or kind == "longrope" or (kind == "yarn" and "long_factor" in rope):
        return _long_rope(rope, original, context)  # the other two are its names in Phi-3's past
    if kind != "yarn":
        rope.refuse(kind_key, "a RoPE scaling other than linear, llama3, yarn or longrope,")
    rope.require({"extrapolation_factor": (1,)})
    factor = rope.positive("factor", context / original)
    magnitude = yarn_magnitude(factor) if rope.flag("apply_yarn_scaling", True) else 1.0
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = yarn_magnitude(factor, rope.positive("mscale"))
        magnitude /= yarn_magnitude(factor, rope.positive("mscale_all_dim"))
    return YarnScaling(
        factor,
        original,
        rope.positive("attention_factor", magnitude),
        rope.positive("beta_fast", 32),
        rope.positive("beta_slow", 1),
        rope.flag("truncate", True),
    )


def _long_rope(rope: RawConfig, original: int, context: int) -> LongRopeScaling:
    rope.require({"short_mscale": (), "long_mscale": ()})
    factor = rope.positive("factor", context / original)
    magnitude = sqrt(1 + log(factor, max(original, 2))) if factor > 1 else 1.0
    short, long = rope.positives("short_factor"), rope.positives("long_factor")
    return LongRopeScaling(short, long, original, rope.positive("attention_factor", magnitude))


def layer_windows(text: RawConfig, key: str, first: int = 0) -> tuple[int | None, ...]:
    """Gives the window under `key` to the layers that `layer_types` names, or from `first` on."""
    windows = read_windows(text, key, "num_hidden_layers")
    layers = len(windows)
    if "layer_types" in text:
        kinds, known = text.get("layer_types"), ("full_attention", "sliding_attention")
        if not isinstance(kinds, list) or len(kinds) != layers:
            text.reject("layer_types", f"a list of {layers} entries")
        if any(kind not in known for kind in kinds):
            text.refuse("layer_types")
        sliding = [kind == "sliding_attention" for kind in kinds]
    else:
        sliding = [layer >= first for layer in range(layers)]
    return tuple(size if slides else None for size, slides in zip(windows, sliding, strict=True))
