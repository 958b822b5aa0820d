"""What Gemma 3 and 4 share: a norm after each block, and settings for each kind of layer.

Most layers see a window, and a few see everything with a RoPE of their own. The residual stream
can pass float16's range, so the norms whose results join it give float32 on every device.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from halfbyte.backends.protocol import GELU_TANH, Activation, Backend, Tensor
from halfbyte.checkpoint.config import LinearScaling
from halfbyte.checkpoint.configs import gguf, hugging_face
from halfbyte.checkpoint.configs.description import MOST_LAYERS, Description
from halfbyte.checkpoint.declaration import Layout, Names, TensorSpec
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import decoder
from halfbyte.models.activations import read_activation
from halfbyte.models.decoder import Biases, Block, PreNormDecoder
from halfbyte.models.family import Loaded
from halfbyte.models.layers import Embedding, FeedForward, Norm, Projection
from halfbyte.models.step import Step
from halfbyte.models.transformer import Stream

SLIDING, FULL = "sliding_attention", "full_attention"
PERIOD = 6  # by default every sixth layer sees everything
DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
}
NAMES = decoder.NAMES | {
    "post_attention_norm": Names("post_attention_layernorm", "post_attention_norm"),
    "mlp_norm": Names("pre_feedforward_layernorm", "ffn_norm"),
    "post_mlp_norm": Names("post_feedforward_layernorm", "post_ffw_norm"),
}
GGUF_OTHER_PARTS = ("v", "a", "mm")
"""Ollama keeps the vision and audio tensors in the model's own file."""


@dataclass(frozen=True)
class PostNorm:
    weight: Tensor
    eps: float

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        """Sums a block's output over ranks, and normalizes it."""
        return ops.rms_norm(ops.all_reduce(x), self.weight, self.eps)


@dataclass(frozen=True)
class SandwichLayer:
    attention_norm: Norm
    attention: Block
    output: Projection
    post_attention_norm: PostNorm
    mlp_norm: Norm
    mlp: Block
    post_mlp_norm: PostNorm

    def attend(self, ops: Backend, step: Step, x: Tensor, residual: Tensor | None) -> Stream:
        x, residual = self.attention_norm(ops, x, residual)
        return self.attention(ops, step, x), residual

    def transform(self, ops: Backend, step: Step, x: Tensor, residual: Tensor) -> Stream:
        x = self.post_attention_norm(ops, self.output(ops, step, x))
        x, residual = self.mlp_norm(ops, x, residual)
        return self.feed_forward(ops, step, x, residual)

    def feed_forward(self, ops: Backend, step: Step, x: Tensor, residual: Tensor) -> Stream:
        return self.post_mlp_norm(ops, self.mlp(ops, step, x)), residual


@dataclass(frozen=True)
class Gemma(PreNormDecoder):
    tied_by_default = True

    activation: Activation
    softcap: float | None  # of the logits

    @classmethod
    @abstractmethod
    def layer_settings(cls, layout: Layout, raw: RawConfig) -> list[dict[str, Any]]:
        """Returns for each layer the keys that would describe it in a Llama's config."""

    @classmethod
    def read_fields(cls, description: Description, notes: list[str]) -> dict[str, Any]:
        """Reads each layer as a model of its own, and joins them."""
        raw, name, cap = (
            cls.settings(description),
            description.architecture,
            "final_logit_softcapping",
        )
        settings = cls.layer_settings(description.layout, raw)
        if description.layout is Layout.GGUF:
            read = {cap: None, "attention.sliding_window_pattern": None, "block_count": 1}
            models = [gguf.read_config(name, raw.updated(read | own), notes) for own in settings]
            activation, context = GELU_TANH, raw.count("context_length")
        else:
            activation = read_activation(raw, "hidden_activation")
            read = dict.fromkeys([cap, "hidden_act", "rope_scaling"])
            models = [
                hugging_face.read_config(name, raw.updated(read | own), [own["window"]], notes)
                for own in settings
            ]
            context = raw.count("max_position_embeddings")
        # Gemma's stated context already counts its linear scaling.
        longer = [
            m.context for m in models if type(m.attention[0].rope.scaling) is not LinearScaling
        ]
        return vars(models[0]) | {
            "attention": tuple(model.attention[0] for model in models),
            "intermediate_size": max(model.intermediate_size for model in models),
            "context": max([context, *longer]),
            "activation": activation,
            "softcap": raw.positive(cap) if is_set(raw, cap) else None,
        }

    def biases(self, stored: Description) -> Biases:
        attention = stored.raw.flag("attention_bias")
        return Biases(attention, attention, False)

    def mlp_tensors(self, layer: int, stored: Description) -> list[TensorSpec]:
        before, after = (
            TensorSpec(f"post_{b}_norm", (self.hidden_size,)) for b in ("attention", "mlp")
        )
        return [before, *super().mlp_tensors(layer, stored), after]

    def build_ends(self, outer: Loaded) -> tuple[Embedding, Norm, Projection]:
        """Returns the embedding, the final norm and the head."""
        return (
            replace(outer["embedding"], scale=self.hidden_size**0.5),
            Norm(outer["final_norm"], self.norm_eps),
            replace(outer["head"], softcap=self.softcap),
        )

    def build_layer(self, w: Loaded, attention: Block) -> SandwichLayer:
        return SandwichLayer(
            Norm(w["attention_norm"], self.norm_eps),
            attention,
            w["o"],
            PostNorm(w["post_attention_norm"], self.norm_eps),
            Norm(w["mlp_norm"], self.norm_eps),
            FeedForward(w["gate_up"], w["down"], self.activation),
            PostNorm(w["post_mlp_norm"], self.norm_eps),
        )


def is_set(raw: RawConfig, key: str) -> bool:
    """Says whether a key is there with anything but 0, which writers use for "none"."""
    value = raw.get(key, 0)
    return not isinstance(value, int | float) or value != 0


def gguf_window_rope(raw: RawConfig) -> dict[str, Any]:
    """Returns the keys of a window layer's RoPE, which llama.cpp never scales."""
    unscaled = [key for key in raw.values if key.startswith(("rope.scal", "rope_f"))]
    return dict.fromkeys(unscaled) | {"rope.freq_base": raw.positive("rope.freq_base_swa", 10000)}


def layer_types(raw: RawConfig, period: int = PERIOD) -> list[str]:
    """Reads each layer's kind from a config.json."""
    if "layer_types" in raw:
        hugging_face.layer_windows(raw, "sliding_window")  # which checks the list
        return list(raw.get("layer_types"))
    layers = raw.count("num_hidden_layers", most=MOST_LAYERS)
    return [SLIDING if (layer + 1) % period else FULL for layer in range(layers)]


def window_of(raw: RawConfig, kind: str) -> int | None:
    return raw.count("sliding_window") if kind == SLIDING else None
