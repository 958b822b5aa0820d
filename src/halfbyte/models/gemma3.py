"""Gemma 3: its norms multiply by one more than their weights, and only global layers scale RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from halfbyte.checkpoint.configs import gguf
from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.declaration import Declaration, Layout, TensorSpec
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import gemma
from halfbyte.models.family import Loaded
from halfbyte.models.gemma import FULL, SLIDING, Gemma
from halfbyte.models.gemma3_vision import Gemma3Tower
from halfbyte.models.step import attention_specs
from halfbyte.models.transformer import Transformer

_ARCHITECTURES = {Layout.HUGGING_FACE: ("gemma3_text",), Layout.GGUF: ("gemma3",)}
_DEFAULTS = {
    "gemma3_text": gemma.DEFAULTS
    | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096}
}
_THETAS = {FULL: ("rope_theta", 1e6), SLIDING: ("rope_local_base_freq", 1e4)}  # in transformers 4


@dataclass(frozen=True)
class Gemma3(Gemma):
    titles = ("Gemma 3",)
    architectures = _ARCHITECTURES
    tower = Gemma3Tower
    other_parts = gemma.GGUF_OTHER_PARTS
    defaults = _DEFAULTS
    names = gemma.NAMES
    with_head_norms = ("gemma3_text", "gemma3")

    @classmethod
    def read(cls, description: Description, notes: list[str]) -> Self:
        config = cls(**cls.read_fields(description, notes))
        if description.layout is Layout.GGUF:
            scalar = config._unstated_scalar()
        else:
            scalar = description.raw.positive("query_pre_attn_scalar", 256)
        layers = (replace(layer, scale=scalar**-0.5, both_ways=True) for layer in config.attention)
        return replace(config, attention=tuple(layers))

    @classmethod
    def layer_settings(cls, layout: Layout, raw: RawConfig) -> list[dict[str, Any]]:
        if layout is Layout.GGUF:
            local = gemma.gguf_window_rope(raw)
            return [
                {"attention.sliding_window": window, "rope.freq_base_swa": None}
                | (local if window else {})
                for window in gguf.layer_windows(raw, gemma.PERIOD)
            ]
        period = "sliding_window_pattern"
        kinds = gemma.layer_types(raw, 1 if "layer_types" in raw else raw.count(period, 6))
        read = dict.fromkeys(["rope_theta", "query_pre_attn_scalar"])
        return [
            read | {"window": gemma.window_of(raw, kind), "rope_parameters": _rope(raw, kind)}
            for kind in kinds
        ]

    def tensors(self, description: Description) -> Declaration:
        declared = super().tensors(description)
        if description.layout is Layout.GGUF:  # the converter has added the 1
            return declared
        layers = [_plus_one(specs) for specs in declared.layers]
        return replace(declared, outer=_plus_one(declared.outer), layers=layers)

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> Transformer:
        blocks = map(self.build_attention, layers, self.attention, attention_specs(self).values())
        embedding, final_norm, head = self.build_ends(outer)
        return Transformer(
            embedding, tuple(map(self.build_layer, layers, blocks)), final_norm, head
        )

    def _unstated_scalar(self) -> float:
        """GGUF lacks `query_pre_attn_scalar`, which is the head's size except in the 27B model."""
        layer = self.attention[0]
        shape = self.hidden_size, layer.heads, layer.head_dim
        is_27b = self.layers == 62 or shape == (5376, 32, 128)  # llama.cpp goes by the first
        return self.hidden_size / layer.heads if is_27b else layer.head_dim


def _rope(raw: RawConfig, kind: str) -> dict[str, Any]:
    """Returns the `rope_parameters` of one kind of layer, from transformers 4's keys or 5's."""
    by_kind, scaling = raw.section("rope_parameters"), raw.section("rope_scaling")
    if by_kind.values.keys() - _THETAS.keys():
        raw.reject("rope_parameters", f"an object with {SLIDING} and {FULL}")
    rope = dict(by_kind.section(kind).values)
    if scaling.values.keys() & _THETAS.keys():  # transformers 5's section under its older name
        rope |= scaling.section(kind).values
    elif kind == FULL:
        rope |= scaling.values
    return rope if "rope_theta" in rope else rope | {"rope_theta": raw.positive(*_THETAS[kind])}


def _plus_one(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Has every norm among these tensors load as one more than is stored."""
    return [replace(s, convert=lambda w: w + 1) if len(s.shape) == 1 else s for s in specs]
