"""Pixtral's vision tower, with the patch merger of Mistral Small 3 and the projector of both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from halfbyte.backends.protocol import (
    GELU,
    SILU,
    Activation,
    Backend,
    Floats,
    Heads,
    Tensor,
)
from halfbyte.checkpoint.config import BICUBIC, ImageConfig, ModelConfig
from halfbyte.checkpoint.configs.description import MOST_LAYERS
from halfbyte.checkpoint.configs.hugging_face import Wrapper
from halfbyte.checkpoint.declaration import Declaration, Layout, Names, TensorSpec
from halfbyte.checkpoint.processor import with_colours, with_mmproj_colours
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import vit
from halfbyte.models.family import Loaded, Stored, Tower
from halfbyte.models.layers import FeedForward, Norm, Projection
from halfbyte.models.rope import split_pairs
from halfbyte.models.vit import VisionLayer, VisionTransformer

# transformers 4 saves a nested config without the values that equal these.
_PIXTRAL = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 1024,
    "patch_size": 16,
    "hidden_act": "gelu",
}
_SMALL_3 = {"image_size": 1540, "patch_size": 14}
# (hidden size, intermediate size, layers) of Pixtral 12B and Small 3.x.
_RELEASED_TOWER = (1024, 4096, 24)
_WRAPPERS = {
    "mistral3": Wrapper("mistral", tied=None),
    "pixtral": Wrapper("mistral"),
    "llava": Wrapper("llama", vision_type="pixtral"),
}

_LAYERS = Names("vision_tower.transformer.layers", "v.blk", "vision_encoder.transformer.layers")
_NAMES = {
    "patches": Names("vision_tower.patch_conv", "v.patch_embd", "vision_encoder.patch_conv"),
    "first_norm": Names("vision_tower.ln_pre", "v.pre_ln", "vision_encoder.ln_pre"),
    "attention_norm": Names("attention_norm", "ln1", "attention_norm"),
    "q": Names("attention.q_proj", "attn_q", "attention.wq"),
    "k": Names("attention.k_proj", "attn_k", "attention.wk"),
    "v": Names("attention.v_proj", "attn_v", "attention.wv"),
    "o": Names("attention.o_proj", "attn_out", "attention.wo"),
    "mlp_norm": Names("ffn_norm", "ln2", "ffn_norm"),
    "gate": Names("feed_forward.gate_proj", "ffn_gate", "feed_forward.w1"),
    "up": Names("feed_forward.up_proj", "ffn_up", "feed_forward.w3"),
    "down": Names("feed_forward.down_proj", "ffn_down", "feed_forward.w2"),
    "projector_norm": Names("multi_modal_projector.norm", "mm.input_norm", "pre_mm_projector_norm"),
    "merger": Names(
        "multi_modal_projector.patch_merger.merging_layer",
        "mm.patch_merger",
        "patch_merger.merging_layer",
    ),
    "projector_in": Names("multi_modal_projector.linear_1", "mm.1", "vision_language_adapter.w_in"),
    "projector_out": Names(
        "multi_modal_projector.linear_2", "mm.2", "vision_language_adapter.w_out"
    ),
}
_GGUF_BREAK_EMBEDDING = "v.token_embd.img_break"  # a copy of a row of the text's embedding


@dataclass(frozen=True)
class Projector:
    norm: Norm | None
    merger: Projection | None
    merged: int  # patches to a token
    first: Projection
    second: Projection

    def __call__(self, ops: Backend, x: Tensor, tokens: int) -> Tensor:
        """[patches, hidden] -> [tokens, the language model's hidden]."""
        if self.norm is not None:
            x, _ = self.norm(ops, x, None)
        if self.merger is not None:
            x = self.merger(ops, None, ops.merge_rows(x, self.merged))
        return self.second(ops, None, ops.activate(self.first(ops, None, x), GELU))


@dataclass(frozen=True)
class Pixtral(Tower):
    title = "Pixtral"
    wrappers = _WRAPPERS
    prefixes = (
        *("vision_tower", "multi_modal_projector", "vision_encoder"),
        *("vision_language_adapter", "patch_merger", "pre_mm_projector_norm"),
    )

    intermediate_size: int
    layers: int
    heads: int
    output_size: int  # the language model's hidden size
    merges: bool = False
    norms: bool = False  # the projector starts with a norm
    biased: bool = False  # the projector's last two matrices have biases
    rope_theta: float = 10000.0
    activation: Activation = SILU
    norm_eps: float = 1e-5
    projector_norm_eps: float = 1e-5

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @classmethod
    def read(
        cls,
        layout: Layout,
        raw: RawConfig,
        stored: Stored,
        text: ModelConfig,
        notes: list[str],
    ) -> Self:
        if layout is Layout.GGUF:
            tower = cls._from_gguf(raw, stored, text)
        elif layout is Layout.MISTRAL:
            tower = cls._from_params(raw, text)
        else:
            tower = cls._from_hugging_face(raw, text)
        vit.check_heads(raw, tower.hidden_size, tower.heads, multiple=4)
        # A tower of another shape may have been trained in transformers, and is taken at its word.
        shape = tower.hidden_size, tower.intermediate_size, tower.layers
        if tower.activation == GELU and shape == _RELEASED_TOWER:
            notes.append(
                "The vision tower's activation is given as gelu, which is transformers' default, "
                "but Mistral's towers were trained with SiLU; SiLU is used."
            )
            return replace(tower, activation=SILU)
        return tower

    def read_processor(self, settings: RawConfig) -> ImageConfig:
        settings.require({"resample": (BICUBIC,)})
        most = self.image.longest_side
        longest = min(settings.section("size").count("longest_edge", most), most)
        return with_colours(replace(self.image, longest_side=longest), settings)

    def tensors(self, layout: Layout) -> Declaration:
        hidden, inner, out = self.hidden_size, self.intermediate_size, self.output_size
        pairs = None if layout is Layout.HUGGING_FACE else partial(split_pairs, self.head_dim)
        merger = TensorSpec("merger", (hidden, hidden * self.image.merge_size**2))  # channel-major
        outer = [
            TensorSpec("patches", (hidden, 3 * self.image.patch_size**2), convolution=True),
            TensorSpec("first_norm", (hidden,)),
            *([TensorSpec("projector_norm", (hidden,))] if self.norms else []),
            *([merger] if self.merges else []),
            TensorSpec("projector_in", (out, hidden), biased=self.biased),
            TensorSpec("projector_out", (out, out), biased=self.biased),
        ]
        layer = [
            TensorSpec("attention_norm", (hidden,), feeds="qkv"),
            TensorSpec("q", (hidden, hidden), fuse="qkv", reorder=pairs),
            TensorSpec("k", (hidden, hidden), fuse="qkv", reorder=pairs),
            TensorSpec("v", (hidden, hidden), fuse="qkv"),
            TensorSpec("o", (hidden, hidden)),
            TensorSpec("mlp_norm", (hidden,), feeds="gate_up"),
            TensorSpec("gate", (inner, hidden), fuse="gate_up"),
            TensorSpec("up", (inner, hidden), fuse="gate_up"),
            TensorSpec("down", (hidden, inner)),
        ]
        return Declaration(outer, [layer] * self.layers, _NAMES, _LAYERS, (_GGUF_BREAK_EMBEDDING,))

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> VisionTransformer:
        eps, heads = self.norm_eps, Heads(self.heads, self.heads, self.head_dim)

        def layer(w: Loaded) -> VisionLayer:
            first, second = Norm(w["attention_norm"], eps), Norm(w["mlp_norm"], eps)
            mlp = FeedForward(w["gate_up"], w["down"], self.activation)
            return VisionLayer(first, w["qkv"], heads, w["o"], second, mlp)

        projector = Projector(
            Norm(outer["projector_norm"], self.projector_norm_eps) if self.norms else None,
            outer.get("merger"),
            self.image.merge_size**2,
            outer["projector_in"],
            outer["projector_out"],
        )
        first_norm = Norm(outer["first_norm"], eps)

        def embed(ops: Backend, pixels: Floats) -> Tensor:
            x = ops.from_numpy(vit.patches_of(pixels, self.image))
            return first_norm(ops, outer["patches"](ops, None, x), None)[0]

        stack, widest = tuple(map(layer, layers)), self.image.most_tokens
        return VisionTransformer(self.image, embed, stack, projector, widest, self._frequencies())

    def activation_values(self) -> int:
        return vit.activation_values(
            self.image, self.hidden_size, self.intermediate_size, self.output_size
        )

    def _frequencies(self) -> Floats:
        """A patch's row turns by the even frequencies, and its column by the odd ones."""
        dim = self.head_dim
        exponents = np.arange(0, dim, 2).reshape(-1, 2).T.ravel() / dim
        return (np.eye(2).repeat(dim // 4, axis=1) * self.rope_theta**-exponents).astype("f4")

    @classmethod
    def _from_hugging_face(cls, outer: RawConfig, text: ModelConfig) -> Self:
        vision = outer.section("vision_config")
        is_mistral3 = outer.get("model_type") == "mistral3" or "spatial_merge_size" in outer
        if not vision.values and not is_mistral3:
            outer.reject("vision_config", "an object")
        vision = vision if vision.values else vision.with_defaults(_SMALL_3)
        vision = vision.with_defaults(_PIXTRAL)
        rope = vision.section("rope_parameters")
        outer.require({"projector_hidden_act": ("gelu",)})
        outer.require({"vision_feature_select_strategy": ("full",)})
        vision.require({"model_type": ("pixtral",), "hidden_act": ("silu", "swish", "gelu")})
        rope.require({"rope_type": ("default", "axial")})
        image = ImageConfig(
            vision.count("patch_size"),
            outer.count("spatial_merge_size", 2) if is_mistral3 else 1,
            vision.count("image_size", most=vit.LONGEST_SIDE),
            image_id=vit.token_id(outer, "image_token_index", "image_token_id"),
        )
        tower = cls._from_common_keys(vision, image, text)
        return replace(
            tower,
            used_layers=_feature_layer(outer, tower.layers, default=-1 if is_mistral3 else -2),
            merges=is_mistral3,
            norms=is_mistral3,
            biased=outer.flag("multimodal_projector_bias", not is_mistral3),
            rope_theta=rope.positive("rope_theta", tower.rope_theta),
            activation=GELU if vision.get("hidden_act") == "gelu" else SILU,
            projector_norm_eps=text.norm_eps,
        )

    @classmethod
    def _from_params(cls, params: RawConfig, text: ModelConfig) -> Self:
        if "vision_encoder" not in params:
            params.reject("vision_encoder", "an object")
        vision = params.section("vision_encoder")
        vision.require({"mm_projector_id": ("", "patch_merge")})
        merges = vision.get("mm_projector_id") == "patch_merge"
        side_key = "max_image_size" if "max_image_size" in vision else "image_size"
        image = ImageConfig(
            vision.count("patch_size"),
            vision.count("spatial_merge_size", 1) if merges else 1,
            vision.count(side_key, most=vit.LONGEST_SIDE),
            image_id=vit.token_id(vision, "image_token_id"),
            break_id=vit.token_id(vision, "image_break_token_id"),
            end_id=vit.token_id(vision, "image_end_token_id"),
        )
        return replace(
            cls._from_common_keys(vision, image, text),
            merges=merges,
            norms=vision.flag("add_pre_mm_projector_layer_norm"),
            biased=vision.flag("adapter_bias", True),
        )

    @classmethod
    def _from_common_keys(cls, vision: RawConfig, image: ImageConfig, text: ModelConfig) -> Self:
        """Reads the keys that config.json and params.json share."""
        vision.require({"num_channels": (3,)})
        layers = vision.count("num_hidden_layers", most=MOST_LAYERS)
        return cls(
            image,
            hidden_size=vision.count("hidden_size"),
            used_layers=layers,
            intermediate_size=vision.count("intermediate_size"),
            layers=layers,
            heads=vision.count("num_attention_heads"),
            output_size=text.hidden_size,
            rope_theta=vision.positive("rope_theta", 10000),
        )

    @classmethod
    def _from_gguf(cls, metadata: RawConfig, stored: Stored, text: ModelConfig) -> Self:
        """Reads an mmproj file, which stores no rotary base and does not list its parts."""
        vit.require_projector(metadata, "pixtral")
        image = ImageConfig(
            metadata.count("clip.vision.patch_size"),
            metadata.count("clip.vision.spatial_merge_size", 1),
            metadata.count("clip.vision.image_size", most=vit.LONGEST_SIDE),
        )
        image = with_mmproj_colours(image, metadata)
        layers = metadata.count("clip.vision.block_count", most=MOST_LAYERS)
        eps = metadata.positive("clip.vision.attention.layer_norm_epsilon", 1e-5)
        merges = image.merge_size > 1 or f"{_NAMES['merger'].gguf}.weight" in stored
        return cls(
            image,
            hidden_size=metadata.count("clip.vision.embedding_length"),
            used_layers=layers,
            intermediate_size=metadata.count("clip.vision.feed_forward_length"),
            layers=layers,
            heads=metadata.count("clip.vision.attention.head_count"),
            output_size=text.hidden_size,
            merges=merges,
            norms=merges,
            activation=GELU if metadata.flag("clip.use_gelu") else SILU,
            norm_eps=eps,
            projector_norm_eps=eps,
        )


def _feature_layer(outer: RawConfig, layers: int, default: int) -> int:
    """Returns how many of the tower's layers run before the projector."""
    index = outer.get("vision_feature_layer", default)
    if isinstance(index, list) and len(index) == 1:
        index = index[0]
    if type(index) is not int or not -layers - 1 <= index <= layers:
        outer.refuse("vision_feature_layer", "which is not one layer of the tower")
    return index % (layers + 1)
