"""Granite: Llama or Mixtral, with multipliers on the embeddings, scores, residual terms and logits.

Some have a shared expert. Granite 4 models are read if all their layers are attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from halfbyte.checkpoint.config import MixtureConfig
from halfbyte.checkpoint.configs.description import MOST_LAYERS, Description
from halfbyte.checkpoint.declaration import Layout, Names
from halfbyte.checkpoint.raw_config import RawConfig, is_number
from halfbyte.models import experts
from halfbyte.models.decoder import LLAMA_DEFAULTS, NAMES, PreNormDecoder
from halfbyte.models.family import Loaded
from halfbyte.models.transformer import Transformer

_SPARSE = LLAMA_DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
_DEFAULTS = {
    "granite": LLAMA_DEFAULTS,
    "granitemoe": _SPARSE,
    "granitemoeshared": _SPARSE,
    "granitemoehybrid": _SPARSE | {"shared_intermediate_size": 1024},
}
_ARCHITECTURES = {Layout.HUGGING_FACE: tuple(_DEFAULTS), Layout.GGUF: ("granite", "granitemoe")}
_MULTIPLIERS = {
    Layout.HUGGING_FACE: (
        *("attention_multiplier", "embedding_multiplier"),
        *("residual_multiplier", "logits_scaling"),
    ),
    Layout.GGUF: ("attention.scale", "embedding_scale", "residual_scale", "logit_scale"),
}
_EXPERT_KEYS = {
    Layout.HUGGING_FACE: ("num_local_experts", "shared_intermediate_size"),
    Layout.GGUF: ("expert_count", "expert_shared_feed_forward_length"),
}
# llama.cpp's converter writes these for Granite 4 even if no layer has a state.
_UNUSED_IN_GGUF = (
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count"),
    *("ssm.inner_size", "ssm.time_step_rank"),
)
_NAMES = experts.names(
    "block_sparse_moe",
    router=["router.layer", "router"],
    expert_gate_up=["input_linear", "input_linear.experts.{}"],
    expert_down=["output_linear", "output_linear.experts.{}"],
) | {
    "shared_gate": Names(None, "ffn_gate_shexp"),
    "shared_up": Names(None, "ffn_up_shexp"),
    "shared_gate_up": Names("shared_mlp.input_linear"),
    "shared_down": Names("shared_mlp.output_linear", "ffn_down_shexp"),
    # Granite 4 without experts has only the shared one.
    "gate_up": Names("shared_mlp.input_linear"),
    "down": Names(("mlp.down_proj", "shared_mlp.output_linear"), "ffn_down"),
}


@dataclass(frozen=True)
class Granite(PreNormDecoder):
    titles = ("Granite",)
    architectures = _ARCHITECTURES
    defaults = _DEFAULTS
    names = NAMES | _NAMES
    interleaved_in_gguf = _ARCHITECTURES[Layout.GGUF]

    embedding_multiplier: float
    residual_multiplier: float
    logits_divisor: float

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        raw, is_gguf = cls.settings(description), description.layout is Layout.GGUF
        _require_attention(description, raw)
        keys = _MULTIPLIERS[description.layout]
        stated = [None if is_gguf and _is_zero(raw, key) else raw.positive(key, 1) for key in keys]
        scale, embedding, residual, logits = stated
        rest = raw.updated(dict.fromkeys(keys) | (_plain_gguf_keys(raw) if is_gguf else {}))
        fields = cls.read_fields(replace(description, raw=rest), notes)
        fields["attention"] = tuple(replace(layer, scale=scale) for layer in fields["attention"])

        count_key, shared_key = _EXPERT_KEYS[description.layout]
        shared = 0 if _is_zero(raw, shared_key) else raw.count(shared_key)
        if not _is_zero(raw, count_key):
            counts = experts.read_softmax_routing(description, raw)
            width, layers = fields["intermediate_size"], tuple(range(len(fields["attention"])))
            fields["mixture"] = MixtureConfig(*counts, width, layers, shared_width=shared)
        elif shared:
            fields["intermediate_size"] = shared
        return cls(
            **fields,
            embedding_multiplier=embedding or 1.0,
            residual_multiplier=residual or 1.0,
            logits_divisor=logits or 1.0,
        )

    @classmethod
    def read_windows(
        cls, model_type: str, text: RawConfig, notes: list[str]
    ) -> Sequence[int | None]:
        return (None,) * text.count("num_hidden_layers", most=MOST_LAYERS)

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> Transformer:
        """Keeps the residual stream divided by its multiplier, so that terms add as they are.

        Only the norms read the stream, and they give the same once their epsilon is scaled too.
        """
        unit = self.residual_multiplier
        ends = {
            "embedding": replace(outer["embedding"], scale=self.embedding_multiplier / unit),
            "head": replace(outer["head"], scale=1 / self.logits_divisor),
        }
        scaled = replace(self, norm_eps=self.norm_eps / unit**2)
        return PreNormDecoder.build(scaled, {**outer, **ends}, layers)


def _is_zero(raw: RawConfig, key: str) -> bool:
    """Says whether a key is absent or 0, which both mean that it is not set."""
    return is_number(value := raw.get(key, 0)) and value == 0


def _require_attention(description: Description, raw: RawConfig) -> None:
    """Refuses the Granite 4 models that have Mamba layers, or no rotary embedding."""
    raw.require({"rope.scaling.finetuned": (True,), "position_embedding_type": ("rope",)})
    if description.architecture == "granitemoehybrid":
        kinds = raw.get("layer_types")
        if not isinstance(kinds, list):
            raw.reject("layer_types", "a list")
        if any(kind not in ("attention", "full_attention") for kind in kinds):
            raw.refuse("layer_types", "which gives the model Mamba layers")
        if "position_embedding_type" not in raw:
            raw.refuse("position_embedding_type", "which leaves out the rotary embedding")


def _plain_gguf_keys(raw: RawConfig) -> dict[str, Any]:
    """Rewrites what the converter states for each layer of a Granite 4, if the layers agree."""
    raw.asked.update(_UNUSED_IN_GGUF)
    counts = raw.get("attention.head_count_kv")
    is_uniform = isinstance(counts, np.ndarray) and len(np.unique(counts)) == 1
    return {"attention.head_count_kv": counts[0].item()} if is_uniform else {}
