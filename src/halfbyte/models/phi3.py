"""Phi-3 and Phi-4: Llama with q, k, v and gate, up stored fused. RoPE may turn part of a head."""

from dataclasses import dataclass, replace
from typing import Any, Self

from halfbyte.checkpoint.configs import hugging_face
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.declaration import Layout, Names
from halfbyte.models.decoder import NAMES, PreNormDecoder

_DEFAULTS: dict[str, dict[str, Any]] = {
    "phi3": {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
}
_ARCHITECTURES = dict.fromkeys((Layout.HUGGING_FACE, Layout.GGUF), ("phi3",))
_FUSED = {
    "qkv": Names("self_attn.qkv_proj", "attn_qkv"),
    "gate_up": Names("mlp.gate_up_proj", "ffn_up"),
    **dict.fromkeys(("q", "k", "v", "gate", "up"), Names(None)),
}
_SHARE, _SPAN = "partial_rotary_factor", "rope.dimension_count"


@dataclass(frozen=True)
class Phi3(PreNormDecoder):
    titles = ("Phi-3", "Phi-4")
    architectures = _ARCHITECTURES
    names = NAMES | _FUSED
    defaults = _DEFAULTS

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        raw = description.raw
        if description.layout is Layout.GGUF:
            config = super().read(replace(description, raw=raw.updated({_SPAN: None})), notes)
            span = raw.count(_SPAN, config.attention[0].head_dim)
        else:
            rope = raw.section(key := hugging_face.rope_key(raw))
            rest = raw.updated({_SHARE: None, key: {**rope.values, _SHARE: None}})
            config = super().read(replace(description, raw=rest), notes)
            span = int(config.attention[0].head_dim * rope.positive(_SHARE, raw.get(_SHARE, 1)))
        layers = (replace(one, rope=replace(one.rope, span=span)) for one in config.attention)
        return replace(config, attention=tuple(layers))
