"""Llama, Mistral, Qwen2 and Qwen3: one pre-norm block, which differs in its biases and norms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from halfbyte.checkpoint.configs import hugging_face
from halfbyte.checkpoint.configs.description import MOST_LAYERS, Description
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models.decoder import LLAMA_DEFAULTS, Biases, PreNormDecoder
from halfbyte.models.pixtral import Pixtral

_MISTRAL = LLAMA_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = LLAMA_DEFAULTS | {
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
    "llama": LLAMA_DEFAULTS,
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": _MINISTRAL3,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_ARCHITECTURES = {
    Layout.HUGGING_FACE: tuple(_DEFAULTS),
    Layout.GGUF: ("llama", "mistral3", "qwen2", "qwen3"),
    Layout.MISTRAL: ("mistral",),
    Layout.OPENNMT: ("llama", "mistral"),
}


@dataclass(frozen=True)
class Llama(PreNormDecoder):
    titles = ("Llama 1 to 3", "Mistral", "Ministral", "Qwen2", "Qwen3")
    architectures = _ARCHITECTURES
    tower = Pixtral
    defaults = _DEFAULTS
    interleaved_in_gguf = ("llama", "mistral3")
    with_head_norms = ("qwen3",)

    @classmethod
    def accepts(cls, description: Description) -> bool:
        return super().accepts(description) and not description.experts  # Mixtral has these names

    @classmethod
    def read_windows(
        cls, model_type: str, text: RawConfig, notes: list[str]
    ) -> Sequence[int | None]:
        interleaved = "interleaved_sliding_window"
        key = interleaved if interleaved in text else "sliding_window"
        is_qwen = model_type.startswith("qwen")
        if model_type == "llama" and text.get(key):
            notes.append(f"config.json sets {key}, which Llama models do not use; it is ignored.")
        if model_type == "llama" or (is_qwen and not text.flag("use_sliding_window")):
            return (None,) * text.count("num_hidden_layers", most=MOST_LAYERS)
        first = text.count("max_window_layers") if is_qwen and text.get("max_window_layers") else 0
        return hugging_face.layer_windows(text, key, first)

    def biases(self, stored: Description) -> Biases:
        raw = stored.raw
        if stored.layout is Layout.OPENNMT:
            return Biases(raw.flag("add_qkvbias"), False, raw.flag("add_ffnbias"))
        if self.architecture == "qwen2":  # its configs say attention_bias for these three
            return Biases(True, False, raw.flag("mlp_bias"))
        return super().biases(stored)
