"""Gemma 4: unscaled scores, normalized values, and global layers with larger heads of their own.

The large models' global layers make their values from the keys' matrix. The mixture runs its
experts beside the dense network. The E models give each layer an embedding of its own, and their
last layers read earlier layers' keys and values. In the others, an image's tokens see each other in
the layers that have a window.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Self

import numpy as np

from halfbyte.backends.protocol import Activation, AttentionSpec, Backend, Tensor
from halfbyte.checkpoint.config import AttentionConfig, MixtureConfig
from halfbyte.checkpoint.configs import gguf
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.declaration import Declaration, Layout, Names, Slot, TensorSpec
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import experts, gemma
from halfbyte.models.decoder import Block
from halfbyte.models.family import Loaded
from halfbyte.models.gemma import FULL, SLIDING, Gemma, PostNorm, SandwichLayer, is_set
from halfbyte.models.gemma4_vision import Gemma4Vision
from halfbyte.models.layers import Attention, Embedding, HeadNorms, Norm, Projection
from halfbyte.models.rope import rotary_of
from halfbyte.models.step import Step, attention_specs
from halfbyte.models.transformer import Stream, Transformer

_COMMON = gemma.DEFAULTS | {"num_hidden_layers": 30, "global_head_dim": 512}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma4_text": _COMMON | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
    "gemma4_unified_text": _COMMON
    | {
        "sliding_window": 1024,
        "max_position_embeddings": 262144,
        "use_bidirectional_attention": "vision",
    },
}
_USUAL_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_ARCHITECTURES = {Layout.HUGGING_FACE: tuple(_DEFAULTS), Layout.GGUF: ("gemma4",)}
_KEYS = {  # how many layers share keys, and the width of each layer's own input
    Layout.HUGGING_FACE: ("num_kv_shared_layers", "hidden_size_per_layer_input"),
    Layout.GGUF: ("attention.shared_kv_layers", "embedding_length_per_layer_input"),
}
_STILL = 1e29  # GGUF divides a frequency by more than this to stop it

_EXPERTS = {  # stacked, singly, and as MLX and early quantizers have them
    f"expert_{part}": tuple(
        f"{block}.{part}_proj"
        for block in ("experts", "experts.{}", "experts.switch_glu", "moe", "moe.experts.{}")
    )
    for part in ("gate", "up", "gate_up", "down")
}
_NAMES = {
    **gemma.NAMES,
    **{role: Names(own, experts.names()[role].gguf) for role, own in _EXPERTS.items()},
    "layer_scalar": Names("layer_scalar", "layer_output_scale"),
    "router": Names("router.proj", "ffn_gate_inp"),
    "router_norm": Names("router.scale", "ffn_gate_inp.scale"),
    "expert_scales": Names(
        ("router.per_expert_scale", "moe.per_expert_scale"), "ffn_down_exps.scale"
    ),
    "experts_norm": Names("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    "post_dense_norm": Names("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    "post_experts_norm": Names("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    "per_layer_embedding": Names("embed_tokens_per_layer", "per_layer_token_embd"),
    "per_layer_projection": Names("per_layer_model_projection", "per_layer_model_proj"),
    "per_layer_norm": Names("per_layer_projection_norm", "per_layer_proj_norm"),
    "input_gate": Names("per_layer_input_gate", "inp_gate"),
    "input_projection": Names("per_layer_projection", "proj"),
    "post_input_norm": Names("post_per_layer_input_norm", "post_norm"),
}
_ALL = slice(None)


@dataclass(frozen=True)
class KeysAsValues:
    """A projection to queries and keys, whose keys serve as the values too."""

    qk: Projection
    keys: slice

    def __call__(self, ops: Backend, step: Step, x: Tensor) -> Tensor:
        qk = self.qk(ops, step, x)
        return ops.take_columns((qk, _ALL), (qk, self.keys))


@dataclass(frozen=True)
class SparseLayer(SandwichLayer):
    post_dense_norm: PostNorm
    router_norm: Norm
    experts_norm: Norm
    experts: experts.Mixture
    post_experts_norm: PostNorm

    def feed_forward(self, ops: Backend, step: Step, x: Tensor, residual: Tensor) -> Stream:
        dense = self.post_dense_norm(ops, self.mlp(ops, step, x))
        for_router, residual = self.router_norm(ops, residual, None)
        x, residual = self.experts_norm(ops, residual, None)
        routed = self.post_experts_norm(ops, self.experts(ops, step, x, for_router))
        norm = self.post_mlp_norm  # both terms are summed over ranks already
        return ops.rms_norm(ops.add(dense, routed), norm.weight, norm.eps), residual


@dataclass(frozen=True)
class PerLayerInputs:
    embedding: Embedding
    projection: Projection
    norm: Norm
    pad_id: int  # what an image's tokens look up

    def __call__(self, ops: Backend, step: Step, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, layers * width]: a lookup, plus a projection of `x`."""
        projected = ops.rms_norm(self.projection(ops, step, x), self.norm.weight, self.norm.eps)
        found = self.embedding(ops, step)
        for image in step.batch.images:
            pads = ops.embed(self.embedding.table, np.full_like(image.rows, self.pad_id))
            found = ops.put_rows(found, image.rows, ops.scale(pads, self.embedding.scale))
        return ops.add(projected, ops.all_reduce(found))  # the first rank's


@dataclass(frozen=True)
class InputGate:
    """Turns a layer's own columns of the per-layer inputs into a term of the residual stream."""

    columns: slice
    gate: Projection
    activation: Activation
    projection: Projection
    norm: Norm

    def __call__(self, ops: Backend, step: Step, stream: Tensor, inputs: Tensor) -> Tensor:
        both = ops.take_columns((self.gate(ops, step, stream), _ALL), (inputs, self.columns))
        x = self.projection(ops, step, ops.gated(both, self.activation))
        return ops.rms_norm(x, self.norm.weight, self.norm.eps)


@dataclass(frozen=True)
class Ending:
    """What follows a layer's feed-forward network."""

    gate: InputGate | None
    scalar: Tensor | None  # multiplies the whole stream

    def __call__(self, ops: Backend, step: Step, stream: Tensor, inputs: Tensor | None) -> Tensor:
        if self.gate is not None:
            stream = ops.add(stream, self.gate(ops, step, stream, inputs))
        return stream if self.scalar is None else ops.scale(stream, self.scalar)


@dataclass(frozen=True)
class Gemma4Transformer(Transformer):
    per_layer_inputs: PerLayerInputs | None
    endings: Sequence[Ending]
    last_with_keys: int

    def __call__(self, ops: Backend, step: Step, x: Tensor) -> Tensor | None:
        inputs = self.per_layer_inputs(ops, step, x) if self.per_layer_inputs else None
        for index, (layer, ending) in enumerate(zip(self.layers, self.endings, strict=True)):
            x, residual = layer.attend(ops, step, x, None)
            if index == self.last_with_keys and len(step.rows) == 0:
                return None
            if index == len(self.layers) - 1:
                x, residual = ops.take_rows(x, step.rows), ops.take_rows(residual, step.rows)
                inputs = None if inputs is None else ops.take_rows(inputs, step.rows)
                step = step.of_rows(ops)
            x, residual = layer.transform(ops, step, x, residual)
            x = ending(ops, step, ops.add(residual, x), inputs)
        return self.final_norm(ops, x, None)[0]


@dataclass(frozen=True)
class Gemma4(Gemma):
    titles = ("Gemma 4",)
    architectures = _ARCHITECTURES
    tower = Gemma4Vision
    other_parts = ("audio_tower", "embed_audio", *gemma.GGUF_OTHER_PARTS)
    defaults = _DEFAULTS
    names = _NAMES
    with_head_norms = (*_DEFAULTS, "gemma4")

    mlp_widths: tuple[int, ...]
    keys_as_values: tuple[int, ...]  # the layers that have no matrix for their values
    per_layer_width: int  # of each layer's own input, or 0
    pad_id: int

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        raw, layout = cls.settings(description), description.layout
        fields, (shared_key, width_key) = cls.read_fields(description, notes), _KEYS[layout]
        layers = [
            _with_still_pairs(layout, raw, replace(a, scale=1.0)) for a in fields["attention"]
        ]
        layers = _share_keys(raw, shared_key, layers)
        per_layer_width = raw.count(width_key) if is_set(raw, width_key) else 0
        if layout is Layout.GGUF:
            both_ways = not per_layer_width  # GGUF does not say, but all except the E models do
            widths = gguf.for_each_layer(raw, "feed_forward_length")
            no_values = [
                all(
                    f"blk.{i}.attn_{part}.weight" not in description.stored for part in ("v", "qkv")
                )
                for i in range(len(layers))
            ]
        else:
            both_ways = raw.get("use_bidirectional_attention") == "vision"
            doubles = raw.flag("use_double_wide_mlp")
            widths = [
                fields["intermediate_size"] << (doubles and a.keys_from is not None) for a in layers
            ]
            no_values = [raw.flag("attention_k_eq_v") and not layer.window for layer in layers]
        fields |= {
            "attention": tuple(replace(a, both_ways=both_ways and bool(a.window)) for a in layers),
            "intermediate_size": max(map(int, widths)),
            "mixture": _read_mixture(description, raw, len(layers)),
        }
        return cls(
            **fields,
            mlp_widths=tuple(map(int, widths)),
            keys_as_values=tuple(
                i for i, a in enumerate(layers) if no_values[i] and a.keys_from is None
            ),
            per_layer_width=per_layer_width,
            pad_id=pad if type(pad := raw.get("pad_token_id")) is int and pad > 0 else 0,
        )

    @classmethod
    def layer_settings(cls, layout: Layout, raw: RawConfig) -> list[dict[str, Any]]:
        if layout is Layout.GGUF:
            return _gguf_layers(raw)
        raw.require({"use_bidirectional_attention": ("vision", False)})
        kinds = [*gemma.layer_types(raw)[:-1], FULL]  # transformers insists on that
        read = dict.fromkeys(["use_bidirectional_attention", "per_layer_config", "rope_theta"])
        return [
            read
            | heads
            | {"window": gemma.window_of(raw, kind), "rope_parameters": _rope(raw, kind)[0]}
            for kind, heads in zip(kinds, _own_heads(raw, kinds), strict=True)
        ]

    def tensors(self, description: Description) -> Declaration:
        declared, hidden, width = (
            super().tensors(description),
            self.hidden_size,
            self.per_layer_width,
        )
        outer, layers, idle = list(declared.outer), [], []
        if width:
            outer += [
                TensorSpec("per_layer_embedding", (None, self.layers * width), table=True),
                TensorSpec("per_layer_projection", (self.layers * width, hidden)),
                TensorSpec("per_layer_norm", (width,), convert=lambda w: w * 0.5**0.5),
            ]
        for index, specs in enumerate(declared.layers):
            lacks: tuple[str, ...] = ("v",) if index in self.keys_as_values else ()
            if self.attention[index].keys_from is not None:  # the first releases store them anyway
                lacks = "k", "v", "k_norm"
                idle += [Slot(role, index) for role in lacks]
            layers.append([spec for spec in specs if spec.role not in lacks])
        return replace(declared, outer=outer, layers=layers, idle=idle)

    def mlp_tensors(self, layer: int, stored: Description) -> list[TensorSpec]:
        hidden, width = self.hidden_size, self.per_layer_width
        dense = replace(self, intermediate_size=self.mlp_widths[layer], mixture=None)
        specs = Gemma.mlp_tensors(dense, layer, stored)
        if self.mixture:
            _, *routed = experts.tensors(self.mixture, hidden)
            specs += [
                TensorSpec("post_dense_norm", (hidden,)),
                TensorSpec(
                    "router_norm", (hidden,), feeds="router", convert=lambda w: w * hidden**-0.5
                ),
                TensorSpec("experts_norm", (hidden,), feeds="expert_gate_up"),
                *routed,
                TensorSpec("expert_scales", (self.mixture.experts,)),
                TensorSpec("post_experts_norm", (hidden,)),
            ]
        if width:
            specs += [
                TensorSpec("input_gate", (width, hidden)),
                TensorSpec("input_projection", (hidden, width)),
                TensorSpec("post_input_norm", (hidden,)),
            ]
        scalar = f"blk.{layer}.layer_output_scale.weight"  # which llama.cpp can do without
        if stored.layout is not Layout.GGUF or scalar in stored.stored:
            specs.append(TensorSpec("layer_scalar", (1,)))
        return specs

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> Transformer:
        embedding, final_norm, head = self.build_ends(outer)
        blocks = map(
            self._build_attention, layers, *zip(*attention_specs(self).items(), strict=True)
        )
        stack, endings = (
            map(self.build_layer, layers, blocks),
            map(self._build_ending, range(self.layers), layers),
        )
        last_with_keys = sum(layer.keys_from is None for layer in self.attention) - 1
        inputs = self._build_inputs(outer) if self.per_layer_width else None
        return Gemma4Transformer(
            embedding, tuple(stack), final_norm, head, inputs, tuple(endings), last_with_keys
        )

    def build_layer(self, w: Loaded, attention: Block) -> SandwichLayer:
        layer, eps = super().build_layer(w, attention), self.norm_eps
        if self.mixture is None:
            return layer
        return SparseLayer(
            **vars(layer),
            post_dense_norm=PostNorm(w["post_dense_norm"], eps),
            router_norm=Norm(w["router_norm"], eps),
            experts_norm=Norm(w["experts_norm"], eps),
            experts=experts.build(w, self.mixture, self.activation),
            post_experts_norm=PostNorm(w["post_experts_norm"], eps),
        )

    def _build_attention(self, w: Loaded, index: int, spec: AttentionSpec) -> Block:
        qkv, config = w["qkv"], self.attention[index]
        if index in self.keys_as_values:
            qkv = KeysAsValues(qkv, slice(config.heads * config.head_dim, None))
        norms = HeadNorms(w["q_norm"], w.get("k_norm", w["q_norm"]), self.norm_eps, values=True)
        return Attention(qkv, spec, rotary_of(config.rope, config.head_dim), norms)

    def _build_inputs(self, outer: Loaded) -> PerLayerInputs:
        """The sum is divided by √2, which the table's scale and the norm's weight include."""
        return PerLayerInputs(
            Embedding(
                outer["per_layer_embedding"].weights, scale=(self.per_layer_width / 2) ** 0.5
            ),
            outer["per_layer_projection"],
            # The same as dividing the projection by √hidden.
            Norm(outer["per_layer_norm"], self.norm_eps * self.hidden_size),
            self.pad_id if self.pad_id < self.vocab_size else 0,
        )

    def _build_ending(self, index: int, w: Loaded) -> Ending:
        gate = None
        if width := self.per_layer_width:
            columns, norm = (
                slice(index * width, (index + 1) * width),
                Norm(w["post_input_norm"], self.norm_eps),
            )
            gate = InputGate(columns, w["input_gate"], self.activation, w["input_projection"], norm)
        return Ending(gate, w.get("layer_scalar"))


def _gguf_layers(raw: RawConfig) -> list[dict[str, Any]]:
    """A window layer's keys end in `_swa`, and some of the others are arrays."""
    own = "attention.key_length", "attention.value_length", "rope.dimension_count"
    local = gemma.gguf_window_rope(raw) | {key: raw.get(f"{key}_swa") for key in own}
    local["attention.key_length"] = raw.count("attention.key_length_swa")
    arrays = "attention.head_count", "attention.head_count_kv", "feed_forward_length"
    values = {key: gguf.for_each_layer(raw, key) for key in arrays}
    return [
        {key: values[key][index] for key in arrays}
        | {"attention.sliding_window": window, "rope.freq_base_swa": None}
        | (local if window else {})
        for index, window in enumerate(gguf.layer_windows(raw, gemma.PERIOD))
    ]


def _own_heads(raw: RawConfig, kinds: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the settings in which each layer's heads differ from those that the config gives."""
    if "per_layer_config" not in raw:
        heads = {"head_dim": raw.count("global_head_dim")}
        if raw.flag("attention_k_eq_v") and "num_global_key_value_heads" in raw:
            heads["num_key_value_heads"] = raw.count("num_global_key_value_heads")
        return [heads if kind == FULL else {} for kind in kinds]
    stated, layers = raw.section("per_layer_config"), {str(i): i for i in range(len(kinds))}
    own: list[dict[str, Any]] = [{} for _ in kinds]
    for key in stated.values:
        index, heads = layers.get(key.lstrip("0") or "0"), dict(stated.section(key).values)
        if index is None or heads.keys() - {"head_dim", "num_key_value_heads"}:
            raw.refuse("per_layer_config", "which changes more than some layers' heads,")
        own[index] = heads
    return own


def _rope(raw: RawConfig, kind: str) -> tuple[Mapping[str, Any], float]:
    """Returns one kind of layer's `rope_parameters` as for a Llama, and the share that turns."""
    raw.require({"rope_scaling": ({},)})
    by_kind = raw.updated({"rope_parameters": raw.get("rope_parameters", _USUAL_ROPE)})
    rope = by_kind.section("rope_parameters").section(kind)
    theta = rope.positive("rope_theta")
    if rope.get("rope_type") != "proportional":
        return rope.values, 1
    if (share := rope.positive("partial_rotary_factor", 1)) > 1:
        rope.reject("partial_rotary_factor", "at most 1")
    return {"rope_type": "linear", "factor": rope.positive("factor", 1), "rope_theta": theta}, share


def _with_still_pairs(layout: Layout, raw: RawConfig, layer: AttentionConfig) -> AttentionConfig:
    """Stops the slowest rotary pairs. The others' frequencies are still those of a whole head."""
    if layout is Layout.GGUF:
        still = len([*takewhile(_STILL.__lt__, reversed(layer.rope.divisors or ()))])
    else:
        _, share = _rope(raw, SLIDING if layer.window else FULL)
        still = layer.head_dim // 2 - int(share * layer.head_dim // 2)
    return replace(layer, rope=replace(layer.rope, still=still))


def _share_keys(raw: RawConfig, key: str, layers: list[AttentionConfig]) -> list[AttentionConfig]:
    """Has the last layers read the keys and values of the last one of their kind before them."""
    first = len(layers) - (raw.count(key, most=len(layers)) if is_set(raw, key) else 0)
    sources = {(a.window, a.heads, a.kv_heads, a.head_dim): i for i, a in enumerate(layers[:first])}
    shared = [sources.get((a.window, a.heads, a.kv_heads, a.head_dim)) for a in layers[first:]]
    if None in shared:
        raw.refuse(key, "which leaves a layer no earlier one of its kind to read,")
    readers = (replace(a, keys_from=i) for a, i in zip(layers[first:], shared, strict=True))
    return [*layers[:first], *readers]


def _read_mixture(description: Description, raw: RawConfig, layers: int) -> MixtureConfig | None:
    if description.layout is Layout.GGUF:
        if not description.experts:
            return None
        counts, width = experts.read_softmax_routing(description, raw), "expert_feed_forward_length"
    elif raw.flag("enable_moe_block"):
        counts, width = (
            experts.read_counts(raw, "num_experts", "top_k_experts"),
            "moe_intermediate_size",
        )
        width = (
            width
            if width in raw or "expert_intermediate_size" not in raw
            else "expert_intermediate_size"
        )
    else:
        return None
    return MixtureConfig(*counts, raw.count(width), tuple(range(layers)))
