"""Mistral Small 4: latent attention (DeepSeek-V2, 2024), and experts beside a shared one.

A token's keys and values are all made from one short latent, but for a rotary key that every head
shares. Only those two are cached. The matrix that would expand the latent is applied to the queries
and to the results instead, for a prompt too: the other way would round differently.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import AttentionSpec, Backend, GroupedLinear, Tensor
from halfbyte.checkpoint.config import AttentionConfig, MixtureConfig, Rope, YarnScaling
from halfbyte.checkpoint.configs import hugging_face
from halfbyte.checkpoint.configs.description import Description, yarn_magnitude
from halfbyte.checkpoint.declaration import Axis, HeadRows, Layout, Names, TensorSpec
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import experts
from halfbyte.models.decoder import NAMES, Block, PreNormDecoder
from halfbyte.models.family import Loaded
from halfbyte.models.layers import Norm, Projection
from halfbyte.models.pixtral import Pixtral
from halfbyte.models.rope import Rotary, rotary_of, split_pairs
from halfbyte.models.step import Step

_LATENT_EPS = 1e-6  # of the two norms inside attention, whatever the config has for the others
_DEFAULTS = {
    "mistral4": {
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-6,
        "q_lora_rank": 1024,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "n_routed_experts": 128,
        "num_experts_per_tok": 4,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 128.0,
            "original_max_position_embeddings": 8192,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    }
}
_ARCHITECTURES = {
    Layout.HUGGING_FACE: ("mistral4",),
    Layout.GGUF: ("mistral4", "deepseek2"),
    Layout.MISTRAL: ("mistral",),
}
_NAMES = {
    "q_a": Names("self_attn.q_a_proj", "attn_q_a", "attention.wq_a"),
    "q_a_norm": Names("self_attn.q_a_layernorm", "attn_q_a_norm", "attention.q_a_norm"),
    "q_b": Names("self_attn.q_b_proj", "attn_q_b", "attention.wq_b"),
    "kv_a": Names("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", "attention.wkv_a_with_mqa"),
    "kv_a_norm": Names("self_attn.kv_a_layernorm", "attn_kv_a_norm", "attention.kv_a_norm"),
    "kv_b": Names("self_attn.kv_b_proj", None, "attention.wkv_b"),
    "k_b": Names("self_attn.embed_q", "attn_k_b"),
    "v_b": Names("self_attn.unembed_out", "attn_v_b"),
}
# What config.json, GGUF and the `moe` of params.json call the experts' settings.
_MIXTURE_KEYS = {
    "count": Names("n_routed_experts", "expert_count", "num_experts"),
    "top": Names("num_experts_per_tok", "expert_used_count", "num_experts_per_tok"),
    "width": Names("moe_intermediate_size", "expert_feed_forward_length", "expert_hidden_dim"),
    "shared": Names("n_shared_experts", "expert_shared_count", "num_shared_experts"),
    "dense": Names("first_k_dense_replace", "leading_dense_block_count", "first_k_dense_replace"),
    "scale": Names("routed_scaling_factor", "expert_weights_scale", "routed_scale"),
    "groups": Names("n_group", "expert_group_count", "num_expert_groups"),
    "top_groups": Names("topk_group", "expert_group_used_count", "num_expert_groups_per_tok"),
}
_SOFTMAX_ROUTING: dict[str, tuple[Any, ...]] = {
    "scoring_func": ("softmax",),
    "expert_gating_func": (0, 1),
    "renorm_strategy": ("WEIGHTS",),
    "use_load_balancing_bias": (False,),
}
_GGUF_MSCALE = "rope.scaling.yarn_log_multiplier"  # a tenth of config.json's mscale_all_dim


class Widths(NamedTuple):
    query_latent: int  # 0 if one matrix makes the queries
    latent: int
    content: int  # the part of a head's query and key that does not rotate
    rotary: int
    value: int


@dataclass(frozen=True)
class LatentAttention:
    qkv_a: Projection  # gives the queries or their latent, then the keys' latent and rotary key
    q_b: tuple[Norm, Projection] | None
    kv_norm: Norm
    k_b: GroupedLinear
    v_b: GroupedLinear
    widths: Widths
    spec: AttentionSpec
    rotary: Rotary

    def __call__(self, ops: Backend, step: Step, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, heads * value], leaving the latents in the cache."""
        widths, spec, whole = self.widths, self.spec, slice(None)
        q = a = self.qkv_a(ops, step, x)
        if self.q_b:
            norm, expand = self.q_b
            q_latent = ops.take_columns((a, slice(widths.query_latent)))
            q = expand(ops, step, norm(ops, q_latent, None)[0])
        latent = ops.take_columns((a, slice(-spec.heads.dim, -widths.rotary)))
        contents, rotaries = spec.heads.query * widths.content, spec.heads.query * widths.rotary
        queries_and_key = ops.take_columns(
            (ops.grouped_linear(ops.take_columns((q, slice(contents))), self.k_b), whole),
            (self.kv_norm(ops, latent, None)[0], whole),
            (q, slice(contents, contents + rotaries)),
            (a, slice(-widths.rotary, None)),
        )
        rotation, cache = step.rotation(ops, self.rotary), step.caches[spec.group]
        attended = ops.paged_attention(queries_and_key, spec, rotation, cache, step.batch)
        return ops.grouped_linear(attended, self.v_b)


@dataclass(frozen=True)
class Mistral4(PreNormDecoder):
    titles = ("Mistral Small 4",)
    architectures = _ARCHITECTURES
    defaults = _DEFAULTS
    names = NAMES | _NAMES | experts.names("mlp")
    tower = Pixtral

    widths: Widths
    interleaved: bool  # rotary pairs are neighbouring rows

    @classmethod
    def accepts(cls, description: Description) -> bool:
        # From Mistral's own layout, llama.cpp converts it under the name of DeepSeek's models.
        if description.architecture == "deepseek2":
            return (
                super().accepts(description) and "attention.temperature_length" in description.raw
            )
        is_latent = description.layout is not Layout.MISTRAL or "kv_lora_rank" in description.raw
        return super().accepts(description) and is_latent

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        layout, raw = description.layout, cls.settings(description)
        widths = _read_widths(layout, raw)
        plain, mscale = _as_plain_attention(layout, raw, widths)
        fields = cls.read_fields(replace(description, raw=plain), notes)
        layers = tuple(_with_latent(one, widths, mscale, layout) for one in fields["attention"])
        if layout is Layout.GGUF and not layers[0].query_scaling:
            _note_lost_scaling(raw, layers[0].rope, notes)
        fields |= {"attention": layers, "mixture": _read_mixture(layout, raw, len(layers))}
        interleaved = layout is not Layout.HUGGING_FACE or raw.flag("rope_interleave")
        return cls(**fields, widths=widths, interleaved=interleaved)

    def attention_tensors(self, config: AttentionConfig, stored: Description) -> list[TensorSpec]:
        hidden, biased = self.hidden_size, self.biases(stored).output
        query_latent, latent, content, rotary, value = self.widths

        def of_heads(width: int) -> Axis:
            return Axis(config.heads * width, "query heads")

        def order(unturned: int) -> Callable[[int], NDArray[np.intp]]:
            return partial(_rotary_rows_last, unturned, rotary, self.interleaved)

        queries = of_heads(content), of_heads(rotary)
        q = [TensorSpec("q", (queries, hidden), fuse="qkv_a", reorder=order(content))]
        if query_latent:
            q = [
                TensorSpec("q_a", (query_latent, hidden), fuse="qkv_a", biased=biased),
                TensorSpec("q_a_norm", (query_latent,), feeds="q_b"),
                TensorSpec("q_b", (queries, query_latent), reorder=order(content)),
            ]
        parts = HeadRows("k_b", content, transposed=True), HeadRows("v_b", value)
        kv_b = [TensorSpec("kv_b", (of_heads(content + value), latent), by_head=parts)]
        # llama.cpp and mlx-lm store them split, and transposed already.
        if stored.layout is Layout.GGUF or any(".embed_q." in name for name in stored.stored):
            kv_b = [
                TensorSpec(
                    role,
                    (of_heads(rows), inputs),
                    stack=config.heads,
                    by_head=(HeadRows(role, rows),),
                )
                for role, rows, inputs in (("k_b", latent, content), ("v_b", value, latent))
            ]
        key = latent + rotary, hidden
        return [
            TensorSpec("attention_norm", (hidden,), feeds="qkv_a"),
            *q,
            TensorSpec("kv_a", key, fuse="qkv_a", biased=biased, reorder=order(latent)),
            TensorSpec("kv_a_norm", (latent,), feeds=("kv_b", "v_b")),
            *kv_b,
            TensorSpec("o", (hidden, of_heads(value)), biased=biased),
        ]

    def build_attention(self, w: Loaded, config: AttentionConfig, spec: AttentionSpec) -> Block:
        return LatentAttention(
            w["qkv_a"],
            (Norm(w["q_a_norm"], _LATENT_EPS), w["q_b"]) if "q_b" in w else None,
            Norm(w["kv_a_norm"], _LATENT_EPS),
            w["k_b"],
            w["v_b"],
            self.widths,
            spec,
            rotary_of(config.rope, self.widths.rotary),
        )


def _rotary_rows_last(unturned: int, rotary: int, interleaved: bool, rows: int) -> NDArray[np.intp]:
    """Returns the order of rows that moves the rotary end of each head after all the heads."""
    heads = np.arange(rows).reshape(-1, unturned + rotary)
    ends = heads[:, unturned:].ravel()
    pairs = split_pairs(rotary, len(ends)) if interleaved else slice(None)
    return np.concatenate([heads[:, :unturned].ravel(), ends[pairs]])


def _read_widths(layout: Layout, raw: RawConfig) -> Widths:
    prefix = "attention." if layout is Layout.GGUF else ""
    latents = _count_or_zero(raw, f"{prefix}q_lora_rank"), raw.count(f"{prefix}kv_lora_rank")
    rotary_key = "rope.dimension_count" if layout is Layout.GGUF else "qk_rope_head_dim"
    if (rotary := raw.count(rotary_key)) % 2:
        raw.reject(rotary_key, "even")
    if layout is not Layout.GGUF:
        return Widths(*latents, raw.count("qk_nope_head_dim"), rotary, raw.count("v_head_dim"))
    if (content := raw.count("attention.key_length_mla") - rotary) < 1:
        raw.reject("attention.key_length_mla", f"more than the {rotary} elements that rotate")
    return Widths(*latents, content, rotary, raw.count("attention.value_length_mla"))


def _as_plain_attention(layout: Layout, raw: RawConfig, widths: Widths) -> tuple[RawConfig, float]:
    """Returns the config of a Llama whose heads are the rotary parts, and `mscale_all_dim`."""
    if layout is Layout.GGUF:
        raw.require({"rope.scaling.attn_factor": (1,)})
        mscale = 10 * _positive_or(raw, _GGUF_MSCALE, 0)
        lengths = dict.fromkeys(("attention.key_length", "attention.value_length"), widths.rotary)
        return raw.updated({**lengths, _GGUF_MSCALE: mscale}), mscale
    plain: dict[str, Any] = {"head_dim": widths.rotary, "kv_lora_rank": None}
    if layout is Layout.MISTRAL:  # as transformers and llama.cpp convert it
        return raw.updated(plain).with_defaults({"rope_theta": 1e4}), 1
    whole_head = {"partial_rotary_factor": None}
    key = hugging_face.rope_key(raw)
    rope = raw.section(key)
    plain |= {**whole_head, key: rope.updated(whole_head).values}
    return raw.updated(plain), _positive_or(rope, "mscale_all_dim", 0)


def _with_latent(
    plain: AttentionConfig, widths: Widths, mscale: float, layout: Layout
) -> AttentionConfig:
    """YaRN's magnitude goes on the whole of a score, and not just on its rotary part."""
    scale, rope = (widths.content + widths.rotary) ** -0.5, plain.rope
    if isinstance(yarn := rope.scaling, YarnScaling):
        scale *= yarn_magnitude(yarn.factor, mscale) ** 2
        if layout is Layout.MISTRAL:
            rope = replace(rope, scaling=replace(yarn, magnitude=1))
    dim = widths.latent + widths.rotary
    return replace(plain, kv_heads=1, head_dim=dim, latent=widths.latent, rope=rope, scale=scale)


def _note_lost_scaling(raw: RawConfig, rope: Rope, notes: list[str]) -> None:
    if isinstance(rope.scaling, YarnScaling):
        notes.append(
            f"{raw.where} has no attention.temperature_scale, which the converter may have "
            f"dropped. As in llama.cpp, queries past {rope.scaling.original_context} tokens are "
            "not scaled."
        )


def _read_mixture(layout: Layout, raw: RawConfig, layers: int) -> MixtureConfig | None:
    every, renormalize = 1, True
    if layout is Layout.MISTRAL:
        raw = raw.section("moe")
        every = raw.count("route_every_n", 1)
    else:
        renormalize = raw.flag("expert_weights_norm" if layout is Layout.GGUF else "norm_topk_prob")
    key = {setting: names.of(layout)[0] for setting, names in _MIXTURE_KEYS.items()}
    if layout is Layout.HUGGING_FACE and "num_local_experts" in raw:  # transformers takes either
        key["count"] = "num_local_experts"
    sparse = tuple(i for i in range(_count_or_zero(raw, key["dense"]), layers) if i % every == 0)
    if not sparse:
        return None
    raw.require(_SOFTMAX_ROUTING)
    if _count_or_zero(raw, key["groups"]) > max(_count_or_zero(raw, key["top_groups"]), 1):
        raw.refuse(key["groups"], "which limits a token to some groups of experts,")
    width = raw.count(key["width"])
    return MixtureConfig(
        *experts.read_counts(raw, key["count"], key["top"]),
        width,
        sparse,
        renormalize,
        scale=_positive_or(raw, key["scale"], 1),
        shared_width=width * _count_or_zero(raw, key["shared"]),
    )


def _count_or_zero(raw: RawConfig, key: str) -> int:
    return 0 if _is_unset(raw, key) else raw.count(key)


def _positive_or(raw: RawConfig, key: str, default: float) -> float:
    return default if _is_unset(raw, key) else raw.positive(key)


def _is_unset(raw: RawConfig, key: str) -> bool:
    value = raw.get(key, 0)
    return isinstance(value, int | float) and value == 0
