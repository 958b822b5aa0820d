"""The pre-norm decoder that most families are: attention, then a feed-forward network.

A family subclasses `PreNormDecoder`, and overrides only the parts in which it differs from Llama.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from halfbyte.backends.protocol import AttentionSpec, Backend, Tensor
from halfbyte.checkpoint.config import AttentionConfig
from halfbyte.checkpoint.configs import gguf, hugging_face, mistral, opennmt
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.declaration import Axis, Declaration, Layout, Names, TensorSpec
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import experts
from halfbyte.models.family import Family, Loaded
from halfbyte.models.layers import Attention, FeedForward, HeadNorms, Norm, Projection
from halfbyte.models.rope import rotary_of, split_pairs, spread_span
from halfbyte.models.step import Step, attention_specs
from halfbyte.models.transformer import Stream, Transformer

Block = Callable[[Backend, Step, Tensor], Tensor]
"""Attention up to its output projection, or a feed-forward network before the sum over ranks."""

LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
"""transformers' values for the keys that a config leaves out, which many families inherit."""

_LAYERS = Names("layers", "blk", "layers", "decoder.transformer_layers")
NAMES = {
    "embedding": Names(
        "embed_tokens",
        "token_embd",
        "tok_embeddings",
        "decoder.embeddings.make_embedding.emb_luts.0",
    ),
    "attention_norm": Names("input_layernorm", "attn_norm", "attention_norm", "layer_norm_1"),
    "q": Names("self_attn.q_proj", "attn_q", "attention.wq", "self_attn.linear_query"),
    "k": Names("self_attn.k_proj", "attn_k", "attention.wk", "self_attn.linear_keys"),
    "v": Names("self_attn.v_proj", "attn_v", "attention.wv", "self_attn.linear_values"),
    "qkv": Names(None, "attn_qkv"),
    "q_norm": Names("self_attn.q_norm", "attn_q_norm"),
    "k_norm": Names("self_attn.k_norm", "attn_k_norm"),
    "o": Names("self_attn.o_proj", "attn_output", "attention.wo", "self_attn.final_linear"),
    "mlp_norm": Names(
        "post_attention_layernorm", "ffn_norm", "ffn_norm", "feed_forward.layer_norm"
    ),
    "gate": Names("mlp.gate_proj", "ffn_gate", "feed_forward.w1", "feed_forward.w_1"),
    "up": Names("mlp.up_proj", "ffn_up", "feed_forward.w3", "feed_forward.w_3"),
    "down": Names("mlp.down_proj", "ffn_down", "feed_forward.w2", "feed_forward.w_2"),
    "final_norm": Names("norm", "output_norm", "norm", "decoder.layer_norm"),
    "head": Names("lm_head", "output", "output", "generator"),
}


class Biases(NamedTuple):
    """Which matrices must have a bias."""

    qkv: bool
    output: bool
    mlp: bool


@dataclass(frozen=True)
class DecoderLayer:
    attention_norm: Norm
    attention: Block
    output: Projection
    mlp_norm: Norm
    mlp: Block

    def attend(self, ops: Backend, step: Step, x: Tensor, residual: Tensor | None) -> Stream:
        x, residual = self.attention_norm(ops, x, residual)
        return self.attention(ops, step, x), residual

    def transform(self, ops: Backend, step: Step, x: Tensor, residual: Tensor) -> Stream:
        x, residual = self.mlp_norm(ops, ops.all_reduce(self.output(ops, step, x)), residual)
        return ops.all_reduce(self.mlp(ops, step, x)), residual


@dataclass(frozen=True)
class PreNormDecoder(Family):
    names: ClassVar[Mapping[str, Names]] = NAMES
    # By model type, since transformers saves a nested config without the values that equal these.
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]]
    # The architectures whose rotary pairs llama.cpp's converter makes neighbouring rows.
    interleaved_in_gguf: ClassVar[tuple[str, ...]] = ()
    # The architectures that normalize each head of the queries and keys.
    with_head_norms: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        return cls(**cls.read_fields(description, notes))

    @classmethod
    def read_fields(cls, description: Description, notes: list[str]) -> dict[str, Any]:
        """Reads the fields of `ModelConfig`, and refuses the keys that would change a Llama."""
        architecture, raw = description.architecture, cls.settings(description)
        match description.layout:
            case Layout.HUGGING_FACE:
                windows = cls.read_windows(architecture, raw, notes)
                return vars(hugging_face.read_config(architecture, raw, windows, notes))
            case Layout.GGUF:
                return vars(gguf.read_config(architecture, raw, notes))
            case Layout.MISTRAL:
                return vars(mistral.read_config(architecture, raw, notes))
            case Layout.OPENNMT:
                return vars(opennmt.read_config(architecture, raw, notes))

    @classmethod
    def settings(cls, description: Description) -> RawConfig:
        """Returns the config's keys, with transformers' defaults if it is a config.json."""
        if description.layout is not Layout.HUGGING_FACE:
            return description.raw
        return description.raw.with_defaults(cls.defaults[description.architecture])

    @classmethod
    def read_windows(
        cls, model_type: str, text: RawConfig, notes: list[str]
    ) -> Sequence[int | None]:
        """Reads each layer's window from a config.json."""
        return hugging_face.layer_windows(text, "sliding_window")

    def biases(self, stored: Description) -> Biases:
        attention = stored.raw.flag("attention_bias")
        qkv = attention or stored.raw.flag("qkv_bias")
        return Biases(qkv, attention, stored.raw.flag("mlp_bias"))

    def tensors(self, description: Description) -> Declaration:
        hidden = self.hidden_size
        outer = [
            TensorSpec("embedding", (None, hidden)),
            TensorSpec("final_norm", (hidden,), feeds="head"),
            TensorSpec("head", (None, hidden)),
        ]
        layers = [
            [*self.attention_tensors(attention, description), *self.mlp_tensors(index, description)]
            for index, attention in enumerate(self.attention)
        ]
        unused = gguf.ROPE_TENSORS if description.layout is Layout.GGUF else ()
        return Declaration(outer, layers, self.names, _LAYERS, unused=unused)

    def attention_tensors(self, config: AttentionConfig, stored: Description) -> list[TensorSpec]:
        """Declares a layer's tensors from `attention_norm` to `o`."""
        hidden, dim, biased = self.hidden_size, config.head_dim, self.biases(stored)
        queries = Axis(config.heads * dim, "query heads")
        keys = Axis(config.kv_heads * dim, "kv heads")
        converted = stored.layout is Layout.GGUF and self.architecture in self.interleaved_in_gguf
        pairs = partial(split_pairs, dim) if stored.interleaved or converted else None
        if (span := config.rope.span or dim) < dim:
            pairs = partial(spread_span, dim, span)
        head_norms = ("q_norm", "k_norm") if self.architecture in self.with_head_norms else ()
        return [
            TensorSpec("attention_norm", (hidden,), feeds="qkv"),
            TensorSpec("q", (queries, hidden), fuse="qkv", biased=biased.qkv, reorder=pairs),
            TensorSpec("k", (keys, hidden), fuse="qkv", biased=biased.qkv, reorder=pairs),
            TensorSpec("v", (keys, hidden), fuse="qkv", biased=biased.qkv),
            *(TensorSpec(role, (dim,)) for role in head_norms),
            TensorSpec("o", (hidden, queries), biased=biased.output),
        ]

    def mlp_tensors(self, layer: int, stored: Description) -> list[TensorSpec]:
        """Declares the rest of a layer's tensors, from `mlp_norm` on."""
        if self.mixture and layer in self.mixture.layers:
            return experts.tensors(self.mixture, self.hidden_size)
        hidden, biased = self.hidden_size, self.biases(stored).mlp
        units = Axis(self.intermediate_size, "units")
        return [
            TensorSpec("mlp_norm", (hidden,), feeds="gate_up"),
            TensorSpec("gate", (units, hidden), fuse="gate_up", biased=biased),
            TensorSpec("up", (units, hidden), fuse="gate_up", biased=biased),
            TensorSpec("down", (hidden, units), biased=biased),
        ]

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> Transformer:
        eps = self.norm_eps

        def layer(w: Loaded, config: AttentionConfig, spec: AttentionSpec) -> DecoderLayer:
            return DecoderLayer(
                Norm(w["attention_norm"], eps),
                self.build_attention(w, config, spec),
                w["o"],
                Norm(w["mlp_norm"], eps),
                self.build_mlp(w),
            )

        stack = tuple(map(layer, layers, self.attention, attention_specs(self).values()))
        return Transformer(outer["embedding"], stack, Norm(outer["final_norm"], eps), outer["head"])

    def build_attention(self, w: Loaded, config: AttentionConfig, spec: AttentionSpec) -> Block:
        norms = HeadNorms(w["q_norm"], w["k_norm"], self.norm_eps) if "q_norm" in w else None
        return Attention(w["qkv"], spec, rotary_of(config.rope, config.head_dim), norms)

    def build_mlp(self, w: Loaded) -> Block:
        if self.mixture and "router" in w:
            return experts.build(w, self.mixture)
        return FeedForward(w["gate_up"], w["down"])
