"""gpt-oss: every layer is a mixture of experts with biases, and every other layer sees a window.

Each query head has a sink, which is one more score in its softmax and has no value. An expert is

    down((up + 1) * gate * sigmoid(alpha * gate))

with the gate cut to at most a limit, and `up` to within that limit of zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from halfbyte.backends.protocol import Activation, AttentionSpec
from halfbyte.checkpoint.config import AttentionConfig, MixtureConfig
from halfbyte.checkpoint.configs import gguf, hugging_face
from halfbyte.checkpoint.configs.description import Description, read_windows
from halfbyte.checkpoint.declaration import Axis, Layout, Names, TensorSpec
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import experts
from halfbyte.models.decoder import NAMES, Biases, Block, PreNormDecoder
from halfbyte.models.family import Loaded

_ARCHITECTURES = {Layout.HUGGING_FACE: ("gpt_oss",), Layout.GGUF: ("gpt-oss",)}
_DEFAULTS = {
    "gpt_oss": {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
}
_THETA, _ALPHA, _LIMIT = 150000, 1.702, 7
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_WINDOW_PATTERN = "attention.sliding_window_pattern"
# Single experts are named as by llmcompressor, Unsloth and GPTQModel.
_NAMES = experts.names(
    "mlp",
    router=["router", "router.linear"],
    expert_gate=["experts.experts.{}.gate_proj"],
    expert_up=["experts.experts.{}.up_proj"],
    expert_gate_up=["experts.gate_up_projs.{}", "experts.gate_up.{}"],
    expert_down=["experts.experts.{}.down_proj", "experts.down_projs.{}", "experts.down.{}"],
) | {
    "sinks": Names("self_attn.sinks", "attn_sinks"),
    "mlp_norm": Names("post_attention_layernorm", "post_attention_norm"),
}


@dataclass(frozen=True)
class GptOss(PreNormDecoder):
    titles = ("gpt-oss",)
    architectures = _ARCHITECTURES
    defaults = _DEFAULTS
    names = NAMES | _NAMES

    activation: Activation

    @classmethod
    def settings(cls, description: Description) -> RawConfig:
        raw = super().settings(description)
        if description.layout is Layout.GGUF:
            # The releases do not round YaRN's range, and their first files do not say so.
            return raw.with_defaults({"rope.scaling.yarn_truncate": False})
        implied: dict[str, Any] = {"hidden_act": None}  # which transformers never reads
        if "rope_parameters" not in raw:
            implied["rope_parameters"] = _YARN
        holders = raw, raw.section("rope_parameters"), raw.section("rope_scaling")
        if all("rope_theta" not in holder for holder in holders):
            implied["rope_theta"] = _THETA
        return raw.updated(implied)

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        raw = cls.settings(description)
        if description.layout is Layout.GGUF:
            rest = replace(description, raw=raw.updated({_WINDOW_PATTERN: None}))
            fields = cls.read_fields(rest, notes)
            layers = zip(fields["attention"], gguf.layer_windows(raw, period=2), strict=True)
            fields["attention"] = tuple(replace(layer, window=size) for layer, size in layers)
            width = raw.count("expert_feed_forward_length", fields["intermediate_size"])
        else:
            fields = cls.read_fields(description, notes)
            width = fields["intermediate_size"]
        counts = experts.read_softmax_routing(description, raw)
        fields["mixture"] = MixtureConfig(*counts, width, tuple(range(len(fields["attention"]))))
        alpha, limit = raw.positive("swiglu_alpha", _ALPHA), raw.positive("swiglu_limit", _LIMIT)
        return cls(**fields, activation=Activation(slope=alpha, shift=1.0, limit=limit))

    @classmethod
    def read_windows(
        cls, model_type: str, text: RawConfig, notes: list[str]
    ) -> Sequence[int | None]:
        if "layer_types" in text:
            return hugging_face.layer_windows(text, "sliding_window")
        sizes = read_windows(text, "sliding_window", "num_hidden_layers")
        return [None if layer % 2 else size for layer, size in enumerate(sizes)]

    def biases(self, stored: Description) -> Biases:
        attention = stored.raw.flag("attention_bias", True)
        return Biases(attention, attention, True)

    def attention_tensors(self, config: AttentionConfig, stored: Description) -> list[TensorSpec]:
        sinks = TensorSpec("sinks", (Axis(config.heads, "query heads"),))
        return [*super().attention_tensors(config, stored), sinks]

    def mlp_tensors(self, layer: int, stored: Description) -> list[TensorSpec]:
        norm, router, *matrices = super().mlp_tensors(layer, stored)
        alternates = stored.layout is Layout.HUGGING_FACE
        return [
            norm,
            replace(router, biased=True),
            *(replace(m, biased=True, alternates=alternates, inputs_first=True) for m in matrices),
        ]

    def build_attention(self, w: Loaded, config: AttentionConfig, spec: AttentionSpec) -> Block:
        return super().build_attention(w, config, replace(spec, sinks=w["sinks"]))

    def build_mlp(self, w: Loaded) -> Block:
        assert self.mixture
        return experts.build(w, self.mixture, self.activation)
