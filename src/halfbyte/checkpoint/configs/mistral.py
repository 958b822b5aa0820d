"""Mistral's own params.json."""

from halfbyte.checkpoint.config import ModelConfig, Rope, YarnScaling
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
from halfbyte.errors import CheckpointError
from halfbyte.quant.declared import Declared, read_declared

_USUAL_CONTEXT = 128_000


def describe(files: Files, notes: list[str]) -> Description:
    params = Settings.read(files, "params.json")
    if params.get("moe"):
        refuse_architecture(params.where, "Mixtral (moe)", experts=True)
    if params.text("model_type", "transformer") != "transformer":
        refuse_architecture(params.where, params.text("model_type"))
    if "multiple_of" in params and "hidden_dim" not in params:
        raise CheckpointError(
            f"{params.where} is in Meta's original Llama format, which does not record the RoPE "
            "scaling. Use the Hugging Face or GGUF release of the model."
        )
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
    windows = read_windows(params, window_key, params.count("n_layers", most=MOST_LAYERS))
    # The first release has a window and no theta; later ones that omit theta mean a million.
    theta = params.positive("rope_theta", 1e4 if any(windows) else 1e6)
    if "rope_theta" not in params:
        notes.append(f"params.json has no rope_theta; Mistral's default of {theta:g} is used.")
    config = ModelConfig(
        architecture="mistral",
        vocab_size=params.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=params.count("hidden_dim"),
        heads=heads,
        kv_heads=params.count("n_kv_heads", heads),
        head_dim=params.count("head_dim", hidden // heads),
        norm_eps=params.positive("norm_eps"),
        rope=Rope(theta, _yarn(params.section("yarn")) if params.get("yarn") else None),
        context=_context(files, params, notes),
        windows=windows,
    )
    if params.get("llama_4_scaling"):
        limit = params.section("llama_4_scaling").count("original_max_position_embeddings")
        config = limit_context(config, limit, "llama_4_scaling", notes)
    settings = params.section("quantization_config")
    return Description(
        config,
        params.where,
        tied=params.flag("tied_embeddings"),
        interleaved=True,
        sees="vision_encoder" in params,
        declared=read_declared(settings.values, settings.where) if settings.values else Declared(),
    )


def _yarn(yarn: Settings) -> YarnScaling:
    factor = yarn.positive("factor")
    return YarnScaling(
        factor,
        yarn.count("original_max_position_embeddings"),
        magnitude=yarn_magnitude(factor) if yarn.flag("apply_scale", True) else 1.0,
        beta_fast=yarn.positive("beta", 32),
        beta_slow=yarn.positive("alpha", 1),
    )


def _context(files: Files, params: Settings, notes: list[str]) -> int:
    key = "max_position_embeddings"
    if key in params or "max_seq_len" in params:
        return params.count(key if key in params else "max_seq_len")
    if "config.json" in files.names:
        outer = Settings.read(files, "config.json")
        for settings in (outer, outer.section("text_config")):
            if key in settings:
                return settings.count(key)
    notes.append(f"params.json has no context length; {_USUAL_CONTEXT} tokens is assumed.")
    return _USUAL_CONTEXT
