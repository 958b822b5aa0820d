"""Llama, Mistral, Qwen2 and Qwen3: one pre-norm block, which differs in its biases and norms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from halfbyte.backends.protocol import AttentionSpec, Backend, Tensor
from halfbyte.checkpoint.config import AttentionConfig
from halfbyte.checkpoint.configs import gguf, hugging_face, mistral, opennmt
from halfbyte.checkpoint.configs.description import MOST_LAYERS, Description
from halfbyte.checkpoint.declaration import Axis, Declaration, Layout, Names, TensorSpec
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models.family import Family, Loaded
from halfbyte.models.layers import Attention, FeedForward, HeadNorms, Norm, Projection
from halfbyte.models.pixtral import Pixtral
from halfbyte.models.rope import rotary_of, split_pairs
from halfbyte.models.step import Step, attention_specs
from halfbyte.models.transformer import Stream, Transformer

# transformers saves a nested config without the values that equal these.
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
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
    "llama": _LLAMA,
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
_INTERLEAVED_IN_GGUF = ("llama", "mistral3")

_LAYERS = Names("layers", "blk", "layers", "decoder.transformer_layers")
_NAMES = {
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


@dataclass(frozen=True)
class LlamaLayer:
    attention_norm: Norm
    attention: Attention
    output: Projection
    mlp_norm: Norm
    mlp: FeedForward

    def attend(self, ops: Backend, step: Step, x: Tensor, residual: Tensor | None) -> Stream:
        x, residual = self.attention_norm(ops, x, residual)
        return self.attention(ops, step, x), residual

    def transform(self, ops: Backend, step: Step, x: Tensor, residual: Tensor) -> Stream:
        x, residual = self.mlp_norm(ops, ops.all_reduce(self.output(ops, step, x)), residual)
        return ops.all_reduce(self.mlp(ops, step, x)), residual


@dataclass(frozen=True)
class Llama(Family):
    title = "dense Llama, Mistral, Qwen2 or Qwen3"
    architectures = _ARCHITECTURES
    tower = Pixtral

    @classmethod
    def accepts(cls, description: Description) -> bool:
        return super().accepts(description) and not description.experts  # Mixtral has these names

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        architecture, raw = description.architecture, description.raw
        match description.layout:
            case Layout.HUGGING_FACE:
                raw = raw.with_defaults(_DEFAULTS[architecture])
                windows = _windows(architecture, raw, notes)
                config = hugging_face.read_config(architecture, raw, windows, notes)
            case Layout.GGUF:
                config = gguf.read_config(architecture, raw, notes)
            case Layout.MISTRAL:
                config = mistral.read_config(architecture, raw, notes)
            case Layout.OPENNMT:
                config = opennmt.read_config(architecture, raw, notes)
        return cls(**vars(config))

    def tensors(self, description: Description) -> Declaration:
        hidden = self.hidden_size
        outer = [
            TensorSpec("embedding", (None, hidden)),
            TensorSpec("final_norm", (hidden,), feeds="head"),
            TensorSpec("head", (None, hidden)),
        ]
        return Declaration(
            outer,
            [self._layer_tensors(attention, description) for attention in self.attention],
            _NAMES,
            _LAYERS,
            unused=(gguf.ROPE_DIVISORS,) if description.layout is Layout.GGUF else (),
        )

    def _layer_tensors(self, attention: AttentionConfig, stored: Description) -> list[TensorSpec]:
        hidden, dim = self.hidden_size, attention.head_dim
        queries = Axis(attention.heads * dim, "query heads")
        keys = Axis(attention.kv_heads * dim, "kv heads")
        units = Axis(self.intermediate_size, "units")
        converted = stored.layout is Layout.GGUF and self.architecture in _INTERLEAVED_IN_GGUF
        pairs = partial(split_pairs, dim) if stored.interleaved or converted else None
        qkv_bias, o_bias, mlp_bias = _biases(stored)
        head_norms = ("q_norm", "k_norm") if self.architecture == "qwen3" else ()
        return [
            TensorSpec("attention_norm", (hidden,), feeds="qkv"),
            TensorSpec("q", (queries, hidden), fuse="qkv", biased=qkv_bias, reorder=pairs),
            TensorSpec("k", (keys, hidden), fuse="qkv", biased=qkv_bias, reorder=pairs),
            TensorSpec("v", (keys, hidden), fuse="qkv", biased=qkv_bias),
            *(TensorSpec(role, (dim,)) for role in head_norms),
            TensorSpec("o", (hidden, queries), biased=o_bias),
            TensorSpec("mlp_norm", (hidden,), feeds="gate_up"),
            TensorSpec("gate", (units, hidden), fuse="gate_up", biased=mlp_bias),
            TensorSpec("up", (units, hidden), fuse="gate_up", biased=mlp_bias),
            TensorSpec("down", (hidden, units), biased=mlp_bias),
        ]

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> Transformer:
        eps = self.norm_eps

        def layer(w: Loaded, config: AttentionConfig, spec: AttentionSpec) -> LlamaLayer:
            norms = HeadNorms(w["q_norm"], w["k_norm"], eps) if "q_norm" in w else None
            return LlamaLayer(
                Norm(w["attention_norm"], eps),
                Attention(w["qkv"], spec, rotary_of(config.rope, config.head_dim), norms),
                w["o"],
                Norm(w["mlp_norm"], eps),
                FeedForward(w["gate_up"], w["down"]),
            )

        stack = tuple(map(layer, layers, self.attention, attention_specs(self).values()))
        return Transformer(outer["embedding"], stack, Norm(outer["final_norm"], eps), outer["head"])


def _biases(stored: Description) -> tuple[bool, bool, bool]:
    """Says which must have biases: queries, keys and values; attention's output; the MLP."""
    kind, raw = stored.architecture, stored.raw
    if stored.layout is Layout.OPENNMT:
        return raw.flag("add_qkvbias"), False, raw.flag("add_ffnbias")
    if kind == "qwen2":  # its configs say attention_bias for these three
        return True, False, raw.flag("mlp_bias")
    attention = raw.flag("attention_bias")
    return attention or raw.flag("qkv_bias"), attention, raw.flag("mlp_bias")


def _windows(model_type: str, text: RawConfig, notes: list[str]) -> tuple[int | None, ...]:
    key = "interleaved_sliding_window" if "interleaved_sliding_window" in text else "sliding_window"
    is_qwen = model_type.startswith("qwen")
    if model_type == "llama" and text.get(key):
        notes.append(f"config.json sets {key}, which Llama models do not use; it is ignored.")
    if model_type == "llama" or (is_qwen and not text.flag("use_sliding_window")):
        return (None,) * text.count("num_hidden_layers", most=MOST_LAYERS)
    first = text.count("max_window_layers") if is_qwen and text.get("max_window_layers") else 0
    return hugging_face.layer_windows(text, key, first)
