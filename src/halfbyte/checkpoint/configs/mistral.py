"""Mistral's own params.json, and how to tell that tensors have Mistral's own names."""

import re
from collections.abc import Iterable
from dataclasses import replace

from halfbyte.checkpoint.config import AttentionConfig, ModelConfig, Rope, YarnScaling
from halfbyte.checkpoint.configs.description import (
    Description,
    UnknownArchitectureError,
    read_query_scaling,
    read_windows,
    yarn_magnitude,
)
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.names import unwrap
from halfbyte.checkpoint.quantization import read_quantization
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.errors import CheckpointError

_USUAL_CONTEXT = 128_000
TEXT_NAME = re.compile(r"layers\.\d+\.attention\.")
TOWER_NAME = re.compile(r"vision_encoder\.")


def layout_of(tensors: Iterable[str], own: re.Pattern[str]) -> Layout:
    """Says whether a model's or a tower's tensors have Mistral's own names or Hugging Face's."""
    native = any(own.match(unwrap(name)) for name in tensors)
    return Layout.MISTRAL if native else Layout.HUGGING_FACE


def describe(files: Files, notes: list[str]) -> Description:
    params = RawConfig.read(files, "params.json")
    if (kind := params.text("model_type", "transformer")) != "transformer":
        raise UnknownArchitectureError.of(params.where, kind)
    if "multiple_of" in params and "hidden_dim" not in params:
        raise CheckpointError(
            f"{params.where} is in Meta's original Llama format, which does not record the RoPE "
            "scaling. Use the Hugging Face or GGUF release of the model."
        )
    declared, unknown = read_quantization(files, (params,), notes)
    return Description(
        Layout.MISTRAL,
        "mistral",
        params.updated({"max_position_embeddings": _context(files, params, notes)}),
        params.where,
        tied=params.flag("tied_embeddings"),
        experts=params.section("moe").count("num_experts") if params.get("moe") else 0,
        interleaved=True,
        sees="vision_encoder" in params,
        declared=declared,
        unknown=unknown,
    )


def read_config(architecture: str, params: RawConfig, notes: list[str]) -> ModelConfig:
    params.require(
        {
            "activation": ("silu",),
            "causal": (True,),
            "use_scaled_rope": (False,),
            "rope_scaling": (),
            "kv_lora_rank": (),
        }
    )
    hidden, heads = params.count("dim"), params.count("n_heads")
    window_key = "ragged_attention" if "ragged_attention" in params else "sliding_window"
    windows = read_windows(params, window_key, "n_layers")
    # The first release has a window and no theta; later ones that omit theta mean a million.
    theta = params.positive("rope_theta", 1e4 if any(windows) else 1e6)
    if "rope_theta" not in params:
        notes.append(f"params.json has no rope_theta; Mistral's default of {theta:g} is used.")
    kv_heads = params.count("n_kv_heads", heads)
    head_dim = params.count("head_dim", hidden // heads)
    rope = Rope(theta, _yarn(params.section("yarn")) if params.get("yarn") else None)
    query_scaling = read_query_scaling(params.section("llama_4_scaling"))
    layer = AttentionConfig(heads, kv_heads, head_dim, rope, None, query_scaling=query_scaling)
    return ModelConfig(
        architecture=architecture,
        vocab_size=params.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=params.count("hidden_dim"),
        norm_eps=params.positive("norm_eps"),
        context=params.count("max_position_embeddings"),
        attention=tuple(replace(layer, window=window) for window in windows),
    )


def _yarn(yarn: RawConfig) -> YarnScaling:
    factor = yarn.positive("factor")
    return YarnScaling(
        factor,
        yarn.count("original_max_position_embeddings"),
        magnitude=yarn_magnitude(factor) if yarn.flag("apply_scale", True) else 1.0,
        beta_fast=yarn.positive("beta", 32),
        beta_slow=yarn.positive("alpha", 1),
    )


def _context(files: Files, params: RawConfig, notes: list[str]) -> int:
    key = "max_position_embeddings"
    if key in params or "max_seq_len" in params:
        return params.count(key if key in params else "max_seq_len")
    if "config.json" in files.names:
        outer = RawConfig.read(files, "config.json")
        for settings in (outer, outer.section("text_config")):
            if key in settings:
                return settings.count(key)
    notes.append(f"params.json has no context length; {_USUAL_CONTEXT} tokens is assumed.")
    return _USUAL_CONTEXT
