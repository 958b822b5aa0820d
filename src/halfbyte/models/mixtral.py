"""Mixtral: Mistral, with a mixture of experts in every layer."""

from dataclasses import dataclass
from typing import Self

from halfbyte.checkpoint.config import MixtureConfig
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import experts
from halfbyte.models.decoder import NAMES, PreNormDecoder

_DEFAULTS = {
    "mixtral": {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
}
_ARCHITECTURES = {
    Layout.HUGGING_FACE: ("mixtral",),
    Layout.GGUF: ("llama",),
    Layout.MISTRAL: ("mistral",),
}
_NAMES = experts.names(
    "block_sparse_moe",
    "mlp",
    expert_gate=["experts.{}.w1"],
    expert_up=["experts.{}.w3"],
    expert_down=["experts.{}.w2"],
)


@dataclass(frozen=True)
class Mixtral(PreNormDecoder):
    titles = ("Mixtral",)
    architectures = _ARCHITECTURES
    defaults = _DEFAULTS
    names = NAMES | _NAMES
    interleaved_in_gguf = ("llama",)

    @classmethod
    def accepts(cls, description: Description) -> bool:
        # Outside config.json, it has the name of the dense models and of Mistral Small 4.
        is_named = description.layout is Layout.HUGGING_FACE
        is_mixture = description.experts > 0 and "kv_lora_rank" not in description.raw
        return super().accepts(description) and (is_named or is_mixture)

    @classmethod
    def settings(cls, description: Description) -> RawConfig:
        raw = super().settings(description)
        nested = (raw.section(key) for key in ("rope_parameters", "rope_scaling"))
        if description.layout is Layout.HUGGING_FACE and all("rope_theta" not in s for s in nested):
            return raw.with_defaults({"rope_theta": 1e6})
        return raw

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        fields, raw = cls.read_fields(description, notes), cls.settings(description)
        counts = experts.read_softmax_routing(description, raw)
        raw.require({"expert_weights_norm": (True,)})
        layers = tuple(range(len(fields["attention"])))
        fields["mixture"] = MixtureConfig(*counts, fields["intermediate_size"], layers)
        return cls(**fields)
