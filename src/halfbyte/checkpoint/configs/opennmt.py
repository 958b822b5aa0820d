"""The options that OpenNMT-py saves as `opt`. Most are about training, and are ignored."""

from typing import Any

from halfbyte.checkpoint.config import ModelConfig, Rope
from halfbyte.checkpoint.configs.description import (
    MOST_LAYERS,
    Description,
    read_windows,
    refuse_architecture,
)
from halfbyte.checkpoint.discovery import Stored
from halfbyte.checkpoint.settings import Settings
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


def describe(stored: Stored, notes: list[str]) -> Description:
    opt = Settings(stored.metadata, stored.file).section("opt").with_defaults(_DEFAULTS)
    if (decoder := opt.text("decoder_type")) != "transformer_lm":
        refuse_architecture(stored.file, f"an OpenNMT-py translation model ({decoder})")
    if opt.get("num_experts"):
        refuse_architecture(stored.file, "Mixtral (num_experts)", experts=True)
    hidden, heads = opt.count("hidden_size"), opt.count("heads")
    opt.require(_LLAMA_LIKE | {"rotary_dim": (0, hidden // heads)})
    windows = read_windows(opt, "sliding_window", opt.count("dec_layers", most=MOST_LAYERS))
    if windows[0]:
        notes.append(
            f"The sliding window is {windows[0]} tokens, as the file says; OpenNMT-py's converter "
            "writes 4096 even for a model that has none."
        )
    notes.append(f"OpenNMT-py stores no context length; {_ASSUMED_CONTEXT} tokens is assumed.")
    kv_heads = 1 if opt.flag("multiquery") else heads
    config = ModelConfig(
        architecture="mistral" if windows[0] else "llama",
        vocab_size=0,
        hidden_size=hidden,
        intermediate_size=opt.count("transformer_ff"),
        heads=heads,
        kv_heads=opt.count("num_kv") if opt.get("num_kv") else kv_heads,
        head_dim=hidden // heads,
        norm_eps=opt.positive("norm_eps", 1e-6),
        rope=Rope(opt.positive("rotary_theta", 10000)),
        context=_ASSUMED_CONTEXT,
        windows=windows,
    )
    return Description(
        config,
        stored.file,
        tied=opt.flag("share_decoder_embeddings"),
        interleaved=opt.flag("rotary_interleave", True),  # the key is newer than interleaving
        declared=_declared(opt),
    )


def _declared(opt: Settings) -> Declared:
    kind = opt.text("quant_type", "")
    if "awq" not in kind:  # the bnb types only ask for quantizing at load time
        return Declared()
    return Declared(
        method="awq",
        bits=(opt.count("w_bit", 4),),
        group_sizes=(opt.count("group_size"),) if opt.get("group_size") else (),
        awq_layout=_AWQ_LAYOUTS.get(kind),
    )
