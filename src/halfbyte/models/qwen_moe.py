"""Qwen2-MoE and Qwen3-MoE: Qwen2's and Qwen3's attention, with many narrow experts.

Qwen2-MoE also has a shared expert, which a sigmoid weighs for each token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from halfbyte.checkpoint.config import MixtureConfig
from halfbyte.checkpoint.configs import hugging_face
from halfbyte.checkpoint.configs.description import MOST_LAYERS, Description, read_windows
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import experts
from halfbyte.models.decoder import NAMES, Biases, PreNormDecoder

_QWEN2 = ("qwen2_moe", "qwen2moe")
_BOTH = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
}
_DEFAULTS = {
    "qwen2_moe": {
        **_BOTH,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "max_window_layers": 28,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    },
    "qwen3_moe": {
        **_BOTH,
        "intermediate_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
_ARCHITECTURES = {Layout.HUGGING_FACE: tuple(_DEFAULTS), Layout.GGUF: ("qwen2moe", "qwen3moe")}


@dataclass(frozen=True)
class QwenMoe(PreNormDecoder):
    titles = ("Qwen2-MoE", "Qwen3-MoE")
    architectures = _ARCHITECTURES
    defaults = _DEFAULTS
    names = NAMES | experts.names("mlp")
    with_head_norms = ("qwen3_moe", "qwen3moe")

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        fields, raw = cls.read_fields(description, notes), cls.settings(description)
        count, top = experts.read_softmax_routing(description, raw)
        layers, is_qwen2 = range(len(fields["attention"])), description.architecture in _QWEN2
        if description.layout is Layout.GGUF:
            # Early files state neither width, and none states which way the weights are normalized.
            dense = fields["intermediate_size"]
            width = raw.count("expert_feed_forward_length", dense // top)
            shared = raw.count("expert_shared_feed_forward_length", dense) if is_qwen2 else 0
            renormalize, sparse = raw.flag("expert_weights_norm", not is_qwen2), tuple(layers)
        else:
            width = raw.count("moe_intermediate_size")
            shared = raw.count("shared_expert_intermediate_size") if is_qwen2 else 0
            renormalize, sparse = raw.flag("norm_topk_prob"), _sparse_layers(raw, layers)
        mixture = MixtureConfig(
            count, top, width, sparse, renormalize, shared_width=shared, shared_gate=is_qwen2
        )
        fields["mixture"] = mixture if sparse else None
        return cls(**fields)

    @classmethod
    def read_windows(
        cls, model_type: str, text: RawConfig, notes: list[str]
    ) -> Sequence[int | None]:
        if not text.flag("use_sliding_window"):
            return (None,) * text.count("num_hidden_layers", most=MOST_LAYERS)
        if model_type in _QWEN2 and "layer_types" in text:
            return hugging_face.layer_windows(text, "sliding_window")
        windows = read_windows(text, "sliding_window", "num_hidden_layers")
        if model_type not in _QWEN2:
            return windows
        end = text.count("max_window_layers") if text.get("max_window_layers") else 0
        return [size if i % 2 == 0 and i < end else None for i, size in enumerate(windows)]

    def biases(self, stored: Description) -> Biases:
        if self.architecture == "qwen2_moe":
            return Biases(stored.raw.flag("qkv_bias", True), False, False)
        attention = stored.raw.flag("attention_bias")
        return Biases(attention, attention, False)


def _sparse_layers(raw: RawConfig, layers: range) -> tuple[int, ...]:
    dense, step = raw.get("mlp_only_layers", []), raw.count("decoder_sparse_step", 1)
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raw.reject("mlp_only_layers", "a list of layers' numbers")
    return tuple(layer for layer in layers[step - 1 :: step] if layer not in dense)
