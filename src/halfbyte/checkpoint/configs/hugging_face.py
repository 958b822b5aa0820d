"""config.json, as transformers 4 and 5 write and read it."""

import re
from typing import Any

from halfbyte.checkpoint.config import (
    LinearScaling,
    Llama3Scaling,
    ModelConfig,
    Rope,
    RopeScaling,
    YarnScaling,
)
from halfbyte.checkpoint.configs.description import (
    MOST_LAYERS,
    Description,
    limit_context,
    read_windows,
    refuse_architecture,
    yarn_magnitude,
)
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.settings import Settings
from halfbyte.quant.declared import Declared, read_declared

# Nested configs are saved without the values that equal these.
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MINISTRAL3: dict[str, Any] = {
    **_MISTRAL,
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "attention_factor": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": _MINISTRAL3,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_MULTIMODAL = {"mistral3": "mistral", "pixtral": "mistral", "llava": "llama"}  # -> default text
_CLASS = re.compile(
    rf"(?:FSDP)?({'|'.join(_DEFAULTS | _MULTIMODAL)})"
    r"(?:ForCausalLM|ForConditionalGeneration|Model)",
    re.IGNORECASE,
)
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
_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")


def describe(files: Files, notes: list[str]) -> Description:
    outer = Settings.read(files, "config.json")
    architecture = _model_type(outer)
    text, text_type = outer, architecture
    if architecture in _MULTIMODAL:
        if "text_config" not in outer:
            outer.reject("text_config", "an object")
        text = outer.section("text_config")
        text_type = _model_type(text, _MULTIMODAL[architecture])
    vision_type = outer.section("vision_config").get("model_type")
    if text_type not in _DEFAULTS or (architecture == "llava" and vision_type != "pixtral"):
        refuse_architecture(outer.where, architecture)
    if "auto_map" in outer:
        notes.append(
            "config.json names code of its own (auto_map), which is never run; the model runs as "
            f"plain {text_type}, and answers differently if that code changes the computation."
        )

    text = text.with_defaults(_DEFAULTS[text_type])
    text.require(_NEUTRAL)
    biased = {"q", "k", "v", "o"} if text.flag("attention_bias") else set()
    biased |= {"gate", "up", "down"} if text.flag("mlp_bias") else set()
    ties = [s.flag("tie_word_embeddings") for s in (outer, text) if "tie_word_embeddings" in s]
    return Description(
        _model_config(text, text_type, notes),
        outer.where,
        tied=any(ties) if ties or architecture != "mistral3" else None,
        declared=_declared(files, outer, text, notes),
        biased=frozenset(biased),
        sees=architecture in _MULTIMODAL,
        token_ids=Settings(
            {key: text.get(key, outer.get(key)) for key in ("bos_token_id", "eos_token_id")},
            outer.where,
        ),
    )


def _model_type(settings: Settings, default: str = "") -> str:
    classes = settings.get("architectures", [])
    if not isinstance(classes, list):
        settings.reject("architectures", "a list")
    model_type = settings.text("model_type", "")
    known = [_CLASS.fullmatch(str(name)) for name in classes]
    if not all(known) or (model_type and model_type not in _DEFAULTS | _MULTIMODAL):
        name = " ".join([*map(str, classes), *([f"({model_type})"] if model_type else [])])
        experts = "num_local_experts" in settings or "num_experts" in settings
        refuse_architecture(settings.where, name if classes else model_type, experts)
    return (
        model_type
        or next((match[1].lower() for match in known if match), default)
        or settings.text("model_type")
    )


def _model_config(text: Settings, model_type: str, notes: list[str]) -> ModelConfig:
    hidden, heads = text.count("hidden_size"), text.count("num_attention_heads")
    context = text.count("max_position_embeddings")
    rope = text.section("rope_scaling" if text.get("rope_scaling") else "rope_parameters")
    rope.require({"partial_rotary_factor": (1,), "mrope_section": ()})
    scaling = _scaling(rope, text, context)
    match scaling:
        case LinearScaling(factor):
            context = max(context, int(context * factor))
        case YarnScaling(factor, original_context):
            context = max(context, int(original_context * factor))
    holders = (rope, text.section("rope_parameters"), text)
    theta = next((s.positive("rope_theta") for s in holders if "rope_theta" in s), 10000.0)
    if text.positive("rope_theta", theta) != theta:
        notes.append(f"config.json has two values of rope_theta; the nested {theta:g} is used.")
    config = ModelConfig(
        architecture=model_type,
        vocab_size=text.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=text.count("intermediate_size"),
        heads=heads,
        kv_heads=text.count("num_key_value_heads", heads),
        head_dim=text.count("head_dim", hidden // heads),
        norm_eps=text.positive("rms_norm_eps"),
        rope=Rope(theta, scaling),
        context=context,
        windows=_windows(text, model_type, notes),
    )
    if rope.get("llama_4_scaling_beta"):
        limit = rope.count("original_max_position_embeddings")
        config = limit_context(config, limit, "llama_4_scaling_beta", notes)
    if text.get("dual_chunk_attention_config"):
        limit = text.section("dual_chunk_attention_config").count("chunk_size")
        config = limit_context(config, limit, "dual chunk attention", notes)
    return config


def _scaling(rope: Settings, text: Settings, context: int) -> RopeScaling | None:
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
    if kind != "yarn":
        rope.refuse(kind_key, "a RoPE scaling other than linear, llama3 or yarn,")
    rope.require({"extrapolation_factor": (1,), "attn_factor": (1,)})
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


def _windows(text: Settings, model_type: str, notes: list[str]) -> tuple[int | None, ...]:
    layers = text.count("num_hidden_layers", most=MOST_LAYERS)
    key = "interleaved_sliding_window" if "interleaved_sliding_window" in text else "sliding_window"
    is_qwen = model_type.startswith("qwen")
    if model_type == "llama" and text.get(key):
        notes.append(f"config.json sets {key}, which Llama models do not use; it is ignored.")
    if model_type == "llama" or (is_qwen and not text.flag("use_sliding_window")):
        return (None,) * layers
    windows = read_windows(text, key, layers)
    if "layer_types" in text:
        kinds, known = text.get("layer_types"), ("full_attention", "sliding_attention")
        if not isinstance(kinds, list) or len(kinds) != layers:
            text.reject("layer_types", f"a list of {layers} entries")
        if any(kind not in known for kind in kinds):
            text.refuse("layer_types")
        sliding = [kind == "sliding_attention" for kind in kinds]
    else:
        first = text.count("max_window_layers") if is_qwen and text.get("max_window_layers") else 0
        sliding = [layer >= first for layer in range(layers)]
    return tuple(size if slides else None for size, slides in zip(windows, sliding, strict=True))


def _declared(files: Files, outer: Settings, text: Settings, notes: list[str]) -> Declared:
    """config.json's settings, over those in the quantizer's own file, which can say more."""
    keys = ("quantization_config", "compression_config")
    settings = next((s.section(key) for s in (outer, text) for key in keys if s.get(key)), None)
    if name := next((name for name in _QUANTIZATION_FILES if name in files.names), None):
        own = Settings.read(files, name)
        if settings is None:
            settings = own
        elif own.get("quant_method") in (None, settings.get("quant_method")):
            settings = settings.with_defaults(own.values)
            notes.extend(
                f"{key} is {settings.get(key)} in config.json, which comes first, but "
                f"{own.get(key)} in {name}."
                for key in ("bits", "group_size", "sym", "desc_act", "checkpoint_format")
                if key in own and own.get(key) != settings.get(key)
            )
    return read_declared(settings.values, settings.where) if settings else Declared()
