"""The options that OpenNMT-py saves as `opt`. Most are about training, and are ignored."""

from collections.abc import Iterable
from typing import Any

from halfbyte.checkpoint.config import AttentionConfig, ModelConfig, Rope
from halfbyte.checkpoint.configs.description import (
    Description,
    UnknownArchitectureError,
    read_windows,
)
from halfbyte.checkpoint.containers.container import Container
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.quant.declared import Declared

_ASSUMED_CONTEXT = 32768
# OpenNMT-py's own defaults, which describe a translation model and are refused.
_DEFAULTS = {"layer_norm": "standard", "pos_ffn_activation_fn": "relu", "max_relative_positions": 0}
_LLAMA_LIKE: dict[str, tuple[Any, ...]] = {
    "layer_norm": ("rms",),
    "pos_ffn_activation_fn": ("silu",),
    "max_relative_positions": (-1,),  # rotary
    "position_encoding": (False,),
    "parallel_residual": (False,),
    "shared_layer_norm": (False,),
    "self_attn_type": ("scaled-dot", "scaled-dot-flash"),
    "generator_function": ("softmax",),
    "copy_attn": (False,),
    "lora_layers": ([],),
}
_AWQ_LAYOUTS = {"awq_gemm": "gemm", "aawq_gemm": "gemm", "awq_gemv": "gemv", "aawq_gemv": "gemv"}


def has_own_names(tensors: Iterable[str]) -> bool:
    return any(name.startswith("decoder.transformer_layers.") for name in tensors)


def describe(stored: Container) -> Description:
    opt = RawConfig(stored.metadata, stored.file).section("opt").with_defaults(_DEFAULTS)
    if (decoder := opt.text("decoder_type")) != "transformer_lm":
        name = f"an OpenNMT-py translation model ({decoder})"
        raise UnknownArchitectureError.of(stored.file, name)
    return Description(
        Layout.OPENNMT,
        "mistral" if opt.get("sliding_window") else "llama",
        opt,
        stored.file,
        tied=opt.flag("share_decoder_embeddings"),
        experts=opt.count("num_experts") if opt.get("num_experts") else 0,
        interleaved=opt.flag("rotary_interleave", True),  # the key is newer than interleaving
        declared=_declared(opt),
    )


def read_config(architecture: str, opt: RawConfig, notes: list[str]) -> ModelConfig:
    hidden, heads = opt.count("hidden_size"), opt.count("heads")
    opt.require(_LLAMA_LIKE | {"rotary_dim": (0, hidden // heads)})
    windows = read_windows(opt, "sliding_window", "dec_layers")
    if windows[0]:
        notes.append(
            f"The sliding window is {windows[0]} tokens, as the file says; OpenNMT-py's converter "
            "writes 4096 even for a model that has none."
        )
    notes.append(f"OpenNMT-py stores no context length; {_ASSUMED_CONTEXT} tokens is assumed.")
    kv_heads = 1 if opt.flag("multiquery") else heads
    kv_heads = opt.count("num_kv") if opt.get("num_kv") else kv_heads
    head_dim, rope = hidden // heads, Rope(opt.positive("rotary_theta", 10000))
    return ModelConfig(
        architecture=architecture,
        vocab_size=0,
        hidden_size=hidden,
        intermediate_size=opt.count("transformer_ff"),
        norm_eps=opt.positive("norm_eps", 1e-6),
        context=_ASSUMED_CONTEXT,
        attention=tuple(AttentionConfig(heads, kv_heads, head_dim, rope, w) for w in windows),
    )


def _declared(opt: RawConfig) -> Declared:
    kind = opt.text("quant_type", "")
    if "awq" not in kind:  # the bnb types only ask for quantizing at load time
        return Declared()
    return Declared(
        method="awq",
        bits=(opt.count("w_bit", 4),),
        group_sizes=(opt.count("group_size"),) if opt.get("group_size") else (),
        awq_layout=_AWQ_LAYOUTS.get(kind),
    )
