"""Qwen3.5 and its later versions, dense and MoE: gated delta net layers beside gated attention.

Checkpoints store most norms as their weights less 1, and llama.cpp and MLX add it when they
convert. llama.cpp also orders value heads so that head i has key head i % key heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.protocol import MOST_TAPS, Backend, DeltaRule, Tensor
from halfbyte.checkpoint.config import AttentionConfig, MixtureConfig
from halfbyte.checkpoint.configs import gguf, hugging_face
from halfbyte.checkpoint.configs.description import MOST_LAYERS, Description
from halfbyte.checkpoint.declaration import Axis, Declaration, Layout, Names, TensorSpec
from halfbyte.checkpoint.names import split_off
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import experts, mtp
from halfbyte.models.decoder import NAMES, Block, DecoderLayer, PreNormDecoder
from halfbyte.models.family import Loaded
from halfbyte.models.layers import Attention, HeadNorms, Norm, Projection
from halfbyte.models.qwen3_5_vision import Qwen35Tower
from halfbyte.models.rope import rotary_of, spread_span
from halfbyte.models.step import Step, attention_specs
from halfbyte.models.transformer import Transformer

Order = NDArray[np.intp]

_BOTH = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DENSE = _BOTH | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
}
_MOE = _BOTH | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# MLX gives a text-only config the wrapper's type.
_DEFAULTS = {
    "qwen3_5_text": _DENSE,
    "qwen3_5": _DENSE,
    "qwen3_5_moe_text": _MOE,
    "qwen3_5_moe": _MOE,
}
_ARCHITECTURES = {Layout.HUGGING_FACE: tuple(_DEFAULTS), Layout.GGUF: ("qwen35", "qwen35moe")}
# Other engines obey these, and transformers takes them to have such values.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "norm_topk_prob": (True,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
}
_NAMES = {
    **NAMES,
    **experts.names("mlp"),
    "mlp_norm": Names("post_attention_layernorm", "post_attention_norm"),
    "delta_qkv": Names("linear_attn.in_proj_qkv", "attn_qkv"),
    "delta_z": Names("linear_attn.in_proj_z", "attn_gate"),
    "delta_qkvz": Names(None, "attn_qkv_gate"),
    "delta_b": Names("linear_attn.in_proj_b", "ssm_beta"),
    "delta_a": Names("linear_attn.in_proj_a", "ssm_alpha"),
    "delta_ba": Names(None, "ssm_beta_alpha"),
    "convolution": Names("linear_attn.conv1d", "ssm_conv1d"),
    "log_decay": Names("linear_attn.A_log", "ssm_a"),
    "time_bias": Names("linear_attn.dt_bias", "ssm_dt.bias"),
    "delta_norm": Names("linear_attn.norm", "ssm_norm"),
    "delta_out": Names("linear_attn.out_proj", "ssm_out"),
}
_STORED_LESS_ONE = ("attention_norm", "mlp_norm", "q_norm", "k_norm", "final_norm", *mtp.NORMS)
_MTP_NAMES = {
    "embedding_norm": ("pre_fc_norm_embedding", "enorm"),
    "hidden_norm": ("pre_fc_norm_hidden", "hnorm"),
    "join": ("fc", "eh_proj"),
    "mtp_norm": ("norm", "shared_head_norm"),
}
_SHARE, _SECTIONS = "partial_rotary_factor", "mrope_section"


@dataclass(frozen=True)
class GatedDeltaNet:
    qkvz: Projection
    ba: Projection
    rule: DeltaRule
    layer: int  # its place among the recurrent layers

    def __call__(self, ops: Backend, step: Step, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, value heads * dim], leaving states in their slots."""
        assert step.states is not None
        qkvz, ba = self.qkvz(ops, step, x), self.ba(ops, step, x)
        return ops.delta_net(qkvz, ba, self.rule, step.states.layers[self.layer], step.batch)


@dataclass(frozen=True)
class GatedAttention:
    attention: Attention  # whose projection gives a gate for each output, before q, k and v

    def __call__(self, ops: Backend, step: Step, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, query heads * dim], leaving keys and values in the cache."""
        heads, gate_qkv = self.attention.spec.heads, self.attention.qkv(ops, step, x)
        qkv = ops.take_columns((gate_qkv, slice(heads.query * heads.dim, None)))
        return ops.sigmoid_gate(self.attention.attend(ops, step, qkv), gate_qkv)


@dataclass(frozen=True)
class Qwen35(PreNormDecoder):
    titles = ("Qwen3.5",)
    architectures = _ARCHITECTURES
    tower = Qwen35Tower
    other_parts = ("mtp",)
    defaults = _DEFAULTS
    names = _NAMES

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        architecture, raw = description.architecture, cls.settings(description)
        raw.require(_NEUTRAL)
        counts = experts.read_softmax_routing(description, raw) if "moe" in architecture else None
        read = _read_gguf if description.layout is Layout.GGUF else _read_hugging_face
        return cls(**read(architecture, raw, counts, notes))

    def tensors(self, description: Description) -> Declaration:
        declared = _with_ones(super().tensors(description), description)
        if description.layout is Layout.GGUF:  # any further blocks are the MTP head's
            count = description.raw.count("block_count")
            blocks = tuple(f"blk.{index}." for index in range(self.layers, count))
            unused = {name for name in description.stored if name.startswith(blocks)}
            return replace(declared, unused={*declared.unused, *unused})
        return declared

    def mtp_head(self, description: Description) -> mtp.StoredHead | None:
        stored, block, place = description.stored, f"blk.{self.layers}.", 0
        if description.layout is Layout.GGUF:
            own, place = [stored[name] for name in stored if name.startswith(block)], self.layers
        else:
            own = [*split_off(stored, ("mtp",))[1].values()]
        attention = min(self.attention, key=lambda layer: layer.recurrent)
        if not own or attention.recurrent:
            return None
        layer = self.attention_tensors(attention, description) + self.mlp_tensors(0, description)
        names = {r: Names(f"mtp.{a}", f"{block}nextn.{b}") for r, (a, b) in _MTP_NAMES.items()}
        declared = Declaration(
            mtp.outer_tensors(self.hidden_size),
            [*[()] * place, layer],
            _NAMES | names,
            Names("mtp.layers", "blk"),
        )
        return mtp.StoredHead(attention, _with_ones(declared, description), own)

    def attention_tensors(self, config: AttentionConfig, stored: Description) -> list[TensorSpec]:
        if config.recurrent:
            return _delta_tensors(config, self.hidden_size, stored.layout is Layout.GGUF)
        specs = {spec.role: spec for spec in super().attention_tensors(config, stored)}
        dim, queries = config.head_dim, Axis(config.heads * config.head_dim, "query heads")
        turning_first = partial(spread_span, dim, config.rope.span or dim)

        def gates_first(rows: int) -> Order:
            query, gate = np.arange(rows).reshape(-1, 2, dim).swapaxes(0, 1).reshape(2, -1)
            return np.hstack([gate, query[turning_first(len(query))]])

        shape = (queries, queries), self.hidden_size
        specs["q"] = replace(specs["q"], shape=shape, reorder=gates_first)
        norms = (TensorSpec(role, (dim,), reorder=turning_first) for role in ("q_norm", "k_norm"))
        return [*specs.values(), *norms]

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> Transformer:
        eps, specs = self.norm_eps, attention_specs(self)

        def mixer(index: int, w: Loaded, config: AttentionConfig) -> tuple[Block, Projection]:
            if not config.recurrent:
                norms = HeadNorms(w["q_norm"], w["k_norm"], eps)
                rotary = rotary_of(config.rope, config.head_dim)
                return GatedAttention(Attention(w["qkv"], specs[index], rotary, norms)), w["o"]
            dims = config.head_dim, config.value_dim or config.head_dim
            vectors = (w[role] for role in ("convolution", "log_decay", "time_bias", "delta_norm"))
            rule = DeltaRule(config.heads, config.kv_heads, *dims, config.taps, eps, *vectors)
            place = sum(earlier.recurrent for earlier in self.attention[:index])
            return GatedDeltaNet(w["delta_qkvz"], w["delta_ba"], rule, place), w["delta_out"]

        stack = tuple(
            DecoderLayer(
                Norm(w["attention_norm"], eps),
                *mixer(index, w, config),
                Norm(w["mlp_norm"], eps),
                self.build_mlp(w),
            )
            for index, (w, config) in enumerate(zip(layers, self.attention, strict=True))
        )
        final_norm = Norm(outer["final_norm"], eps)
        model = outer["embedding"], stack[: self.layers], final_norm, outer["head"]
        if not self.mtp:
            return Transformer(*model)
        of_embedding, of_hidden, last = (Norm(layers[-1][role], eps) for role in mtp.NORMS)
        join = layers[-1]["join"]
        return mtp.MtpTransformer(*model, of_embedding, of_hidden, join, stack[-1], last)


def _with_ones(declared: Declaration, description: Description) -> Declaration:
    """Adds 1 to the norms, unless a converter has. MLX's also turns the convolutions."""
    stored = description.stored
    shapes = (stored[name].shape for name in stored if name.endswith(".conv1d.weight"))
    if description.layout is Layout.GGUF or any(s[-1:] == (1,) != s[1:2] for s in shapes):
        return declared

    def with_ones(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        add_one = partial(replace, convert=lambda weight: weight + 1)
        return [add_one(spec) if spec.role in _STORED_LESS_ONE else spec for spec in specs]

    layers = list(map(with_ones, declared.layers))
    return replace(declared, outer=with_ones(declared.outer), layers=layers)


def _delta_tensors(config: AttentionConfig, hidden: int, is_gguf: bool) -> list[TensorSpec]:
    """Declares a recurrent layer's tensors, with value heads in Hugging Face's order."""
    key_dim, value_dim, taps = config.head_dim, config.value_dim or config.head_dim, config.taps
    keys = Axis(config.kv_heads * key_dim, "kv heads")
    values, heads = Axis(config.heads * value_dim, "query heads"), Axis(config.heads, "query heads")

    def by_key_head(size: int) -> Order:
        order = np.arange(size)
        tiled = order.reshape(config.heads // config.kv_heads, config.kv_heads, -1)
        return tiled.swapaxes(0, 1).ravel() if is_gguf else order

    def qkv_order(size: int) -> Order:
        return np.hstack([np.arange(2 * keys.size), 2 * keys.size + by_key_head(values.size)])

    def taps_first(size: int) -> Order:
        channels = np.arange(size).reshape(-1, taps)[qkv_order(size // taps)]
        parts = zip(np.split(channels, [2 * keys.size]), (key_dim, value_dim), strict=True)
        return np.hstack(
            [rows.reshape(-1, dim, taps).swapaxes(1, 2).ravel() for rows, dim in parts]
        )

    moved = is_gguf and 1 < config.kv_heads < config.heads
    order, qkv = (by_key_head, qkv_order) if moved else (None, None)
    filters = tuple(replace(axis, size=axis.size * taps) for axis in (keys, keys, values))
    decay = None if is_gguf else lambda a_log: -np.exp(a_log)
    return [
        TensorSpec("attention_norm", (hidden,), feeds=("delta_qkvz", "delta_ba")),
        TensorSpec("delta_qkv", ((keys, keys, values), hidden), fuse="delta_qkvz", reorder=qkv),
        TensorSpec("delta_z", (values, hidden), fuse="delta_qkvz", reorder=order),
        TensorSpec("delta_b", (heads, hidden), fuse="delta_ba", reorder=order, routes=True),
        TensorSpec("delta_a", (heads, hidden), fuse="delta_ba", reorder=order, routes=True),
        TensorSpec("convolution", (filters,), taps=taps, reorder=taps_first),
        TensorSpec("log_decay", (heads,), reorder=order, convert=decay),
        TensorSpec("time_bias", (heads,), reorder=order),
        TensorSpec("delta_norm", (value_dim,)),
        TensorSpec("delta_out", (hidden, values), reorder_inputs=order),
    ]


def _read_hugging_face(
    architecture: str, raw: RawConfig, counts: tuple[int, int] | None, notes: list[str]
) -> dict[str, Any]:
    layers = raw.count("num_hidden_layers", most=MOST_LAYERS)
    rope = raw.section(key := hugging_face.rope_key(raw))
    rest: dict[str, Any] = {_SHARE: None, key: {**rope.values, _SHARE: None, _SECTIONS: None}}
    widths = "moe_intermediate_size", "shared_expert_intermediate_size"
    if mixture := _mixture(raw, counts, layers, *widths):
        rest["intermediate_size"] = max(mixture.width, mixture.shared_width)
    config = hugging_face.read_config(architecture, raw.updated(rest), [None] * layers, notes)

    rope = rope.with_defaults(raw.section("rope_parameters").values)
    share = rope.positive(_SHARE, raw.get(_SHARE, 0.25))
    span = int(config.attention[0].head_dim * share)
    attention = _turning(config.attention[0], span, _sections(rope, _SECTIONS))
    delta = AttentionConfig(
        raw.count("linear_num_value_heads"),
        raw.count("linear_num_key_heads"),
        raw.count("linear_key_head_dim"),
        attention.rope,
        None,
        recurrent=True,
        value_dim=raw.count("linear_value_head_dim"),
        taps=raw.count("linear_conv_kernel_dim", most=MOST_TAPS),
    )
    kinds = {"linear_attention": delta, "full_attention": attention}
    return vars(config) | {
        "attention": _layer_kinds(raw, "layer_types", kinds, layers),
        "mixture": mixture,
    }


def _read_gguf(
    architecture: str, raw: RawConfig, counts: tuple[int, int] | None, notes: list[str]
) -> dict[str, Any]:
    blocks, mtp = raw.count("block_count", most=MOST_LAYERS), "nextn_predict_layers"
    layers = blocks - (raw.count(mtp, most=blocks - 1) if np.any(raw.get(mtp)) else 0)
    rest: dict[str, Any] = {"rope.dimension_count": None}
    widths = "expert_feed_forward_length", "expert_shared_feed_forward_length"
    if mixture := _mixture(raw, counts, layers, *widths):
        raw.require({"expert_weights_norm": (True,)})
        rest["feed_forward_length"] = max(mixture.width, mixture.shared_width)
    raw.require({"attention.sliding_window": (0,)})
    config = gguf.read_config(architecture, raw.updated(rest), notes)

    whole = config.attention[0]
    span = raw.count("rope.dimension_count", whole.head_dim)
    attention = _turning(whole, span, _sections(raw, "rope.dimension_sections"))
    heads, values = raw.count("ssm.time_step_rank"), raw.count("ssm.inner_size")
    if values % heads:
        raw.reject("ssm.inner_size", f"a multiple of ssm.time_step_rank, which is {heads}")
    delta = AttentionConfig(
        heads,
        raw.count("ssm.group_count"),
        raw.count("ssm.state_size"),
        attention.rope,
        None,
        recurrent=True,
        value_dim=values // heads,
        taps=raw.count("ssm.conv_kernel", most=MOST_TAPS),
    )
    kinds = {True: delta, False: attention}
    return vars(config) | {
        "attention": _layer_kinds(raw, "attention.recurrent_layers", kinds, blocks)[:layers],
        "mixture": mixture,
    }


def _mixture(
    raw: RawConfig, counts: tuple[int, int] | None, layers: int, width_key: str, shared_key: str
) -> MixtureConfig | None:
    if counts is None:
        return None
    width, shared = raw.count(width_key), raw.count(shared_key)
    every = tuple(range(layers))
    return MixtureConfig(*counts, width, every, shared_width=shared, shared_gate=True)


def _turning(attention: AttentionConfig, span: int, sections: tuple[int, ...]) -> AttentionConfig:
    return replace(attention, rope=replace(attention.rope, span=span, sections=sections))


def _layer_kinds(
    raw: RawConfig, key: str, kinds: dict[Any, AttentionConfig], layers: int
) -> tuple[AttentionConfig, ...]:
    """Reads a list of the two `kinds`, of which the second is otherwise every few layers."""
    interval, known = raw.count("full_attention_interval", 4), list(kinds)
    named = _list(raw, key, [known[(index + 1) % interval == 0] for index in range(layers)])
    if len(named) != layers:
        raw.reject(key, f"a list of {layers} entries")
    if any(kind not in known for kind in named):
        raw.refuse(key)
    return tuple(kinds[kind] for kind in named)


def _sections(raw: RawConfig, key: str) -> tuple[int, ...]:
    sections = _list(raw, key, [11, 11, 10])[:3]
    if len(sections) < 3 or any(type(pairs) is not int or pairs < 0 for pairs in sections):
        raw.reject(key, "a list of three counts")
    return tuple(sections)


def _list(raw: RawConfig, key: str, default: list[Any]) -> list[Any]:
    values = raw.get(key, default)
    if not isinstance(values, list | np.ndarray):
        raw.reject(key, "a list")
    return values if isinstance(values, list) else list(values.tolist())
