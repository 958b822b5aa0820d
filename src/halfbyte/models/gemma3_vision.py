"""Gemma 3's vision tower: SigLIP on a square of one size, its patches averaged into tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from halfbyte.backends.protocol import GELU_TANH, Activation, Backend, Floats, Heads, Tensor
from halfbyte.checkpoint.config import BILINEAR, ImageConfig, Markers, ModelConfig
from halfbyte.checkpoint.configs.description import MOST_LAYERS
from halfbyte.checkpoint.configs.hugging_face import Wrapper
from halfbyte.checkpoint.declaration import Declaration, Layout, Names, TensorSpec
from halfbyte.checkpoint.processor import with_colours, with_mmproj_colours
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models import vit
from halfbyte.models.activations import read_activation
from halfbyte.models.family import Loaded, Stored, Tower
from halfbyte.models.vit import LayerNorm, VisionTransformer

_SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
_WRAPPERS = {"gemma3": Wrapper("gemma3_text", tied=True)}


def _in_tower(module: str) -> tuple[str, ...]:
    """transformers 4 has one more level of names than 5."""
    towers = "vision_tower.vision_model", "vision_tower", "vision_model"
    return tuple(f"{tower}.{module}" for tower in towers)


_LAYERS = Names(_in_tower("encoder.layers"), "v.blk")
_NAMES = {
    "patches": Names(_in_tower("embeddings.patch_embedding"), "v.patch_embd"),
    "places": Names(_in_tower("embeddings.position_embedding"), "v.position_embd"),
    **LayerNorm.names("attention_norm", ["layer_norm1"], "ln1"),
    **{part: Names(f"self_attn.{part}_proj", f"attn_{part}") for part in "qkv"},
    "o": Names("self_attn.out_proj", "attn_out"),
    **LayerNorm.names("mlp_norm", ["layer_norm2"], "ln2"),
    "up": Names("mlp.fc1", "ffn_up"),
    "down": Names("mlp.fc2", "ffn_down"),
    **LayerNorm.names("final_norm", _in_tower("post_layernorm"), "v.post_ln"),
    "projector_norm": Names("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm"),
    "projector": Names("multi_modal_projector.mm_input_projection_weight", "mm.input_projection"),
}
_SWAPPED = {"up": Names("mlp.fc1", "ffn_down"), "down": Names("mlp.fc2", "ffn_up")}


@dataclass(frozen=True)
class SquareImage(ImageConfig):
    """Every picture is stretched to a square of `longest_side`."""

    markers = Markers(
        "<image_soft_token>",
        "<start_of_image>",
        "<end_of_image>",
        template_writes=("start",),
        gap="\n\n",
    )

    mean: tuple[float, ...] = (0.5,) * 3
    std: tuple[float, ...] = (0.5,) * 3
    resample: int = BILINEAR

    def grid(self, width: int, height: int) -> tuple[int, int]:
        return (self.longest_side // self.token_side,) * 2


@dataclass(frozen=True)
class Gemma3Tower(Tower):
    title = "Gemma3"
    wrappers = _WRAPPERS
    prefixes = ("vision_tower", "vision_model", "multi_modal_projector")
    unused = ("*vision_model.head.*", "*vision_tower.head.*", "*.position_ids")

    intermediate_size: int
    heads: int
    output_size: int  # the language model's hidden size
    norm_eps: float
    activation: Activation = GELU_TANH
    channels_last: bool = False
    swapped: bool = False  # the first mmproj files call the MLP's matrices by each other's names

    @classmethod
    def read(
        cls, layout: Layout, raw: RawConfig, stored: Stored, text: ModelConfig, notes: list[str]
    ) -> Self:
        tower = (cls._from_gguf if layout is Layout.GGUF else cls._from_config)(raw, stored, text)
        vit.check_heads(raw, tower.hidden_size, tower.heads, multiple=1)
        return tower

    def read_processor(self, settings: RawConfig) -> ImageConfig:
        settings.require({"do_resize": (True,), "do_pan_and_scan": (False,)})
        return with_colours(self.image, settings)

    def tensors(self, layout: Layout) -> Declaration:
        hidden, inner, size = self.hidden_size, self.intermediate_size, self.image.patch_size
        plus_one = None if layout is Layout.GGUF else lambda weight: weight + 1
        outer = [
            TensorSpec(
                "patches",
                (hidden, 3 * size**2),
                biased=True,
                convolution=not self.channels_last,
                stored_as=(hidden, size, size, 3) if self.channels_last else None,
            ),
            TensorSpec("places", ((self.image.longest_side // size) ** 2, hidden)),
            *LayerNorm.tensors("final_norm", hidden),
            TensorSpec("projector_norm", (hidden,), convert=plus_one),
            TensorSpec("projector", (self.output_size, hidden), transposed=True),
        ]
        layer = [
            *LayerNorm.tensors("attention_norm", hidden, feeds="qkv"),
            *(TensorSpec(part, (hidden, hidden), fuse="qkv", biased=True) for part in "qkv"),
            TensorSpec("o", (hidden, hidden), biased=True),
            *LayerNorm.tensors("mlp_norm", hidden, feeds="up"),
            TensorSpec("up", (inner, hidden), biased=True),
            TensorSpec("down", (hidden, inner), biased=True),
        ]
        names = _NAMES | _SWAPPED if self.swapped else _NAMES
        return Declaration(outer, [layer] * self.used_layers, names, _LAYERS)

    def build(self, outer: Loaded, layers: Sequence[Loaded]) -> VisionTransformer:
        image, eps = self.image, self.norm_eps
        heads = Heads(self.heads, self.heads, self.hidden_size // self.heads)
        final_norm = LayerNorm.of(outer, "final_norm", eps)

        def embed(ops: Backend, pixels: Floats) -> Tensor:
            x = ops.from_numpy(vit.patches_of(pixels, image, channels_last=self.channels_last))
            rows, columns = vit.places_of(pixels, image).T
            places = rows * (image.longest_side // image.patch_size) + columns
            return ops.add(
                outer["patches"](ops, None, x), vit.look_up(ops, outer["places"], places)
            )

        def project(ops: Backend, stream: Tensor, tokens: int) -> Tensor:
            x = ops.scale(final_norm(ops, stream, None)[0], image.merge_size**-2)
            x = ops.rms_norm(
                vit.sum_of_patches(ops, x, tokens, image), outer["projector_norm"], eps
            )
            return outer["projector"](ops, None, x)

        columns = image.longest_side // image.token_side
        stack = [vit.plain_layer(w, heads, self.activation, eps) for w in layers]
        return VisionTransformer(image, embed, stack, project, columns)

    def activation_values(self) -> int:
        return vit.activation_values(
            self.image, self.hidden_size, self.intermediate_size, self.output_size
        )

    @classmethod
    def _from_config(cls, outer: RawConfig, stored: Stored, text: ModelConfig) -> Self:
        vision = vit.vision_section(outer).with_defaults(_SIGLIP)
        vision.require({"model_type": ("siglip_vision_model",), "num_channels": (3,)})
        size, side = vision.count("patch_size"), vision.count("image_size", most=vit.LONGEST_SIDE)
        columns = math.isqrt(tokens := outer.count("mm_tokens_per_image", 256))
        if columns**2 != tokens or side % (columns * size):
            outer.reject(
                "mm_tokens_per_image", f"a square grid over {side / size:g} patches a side"
            )
        image = SquareImage(
            size,
            side // size // columns,
            side,
            image_id=vit.token_id(outer, "image_token_index", "image_token_id"),
            start_id=vit.token_id(outer, "boi_token_index", "boi_token_id"),
            end_id=vit.token_id(outer, "eoi_token_index", "eoi_token_id"),
        )
        return cls(
            image,
            hidden_size=vision.count("hidden_size"),
            used_layers=vision.count("num_hidden_layers", most=MOST_LAYERS),
            intermediate_size=vision.count("intermediate_size"),
            heads=vision.count("num_attention_heads"),
            output_size=text.hidden_size,
            norm_eps=vision.positive("layer_norm_eps", 1e-6),
            activation=read_activation(vision, "hidden_act"),
            channels_last=vit.is_channels_last(vit.stored_shape(stored, "patch_embedding.weight")),
        )

    @classmethod
    def _from_gguf(cls, metadata: RawConfig, stored: Stored, text: ModelConfig) -> Self:
        vit.require_projector(metadata, "gemma3")
        image = SquareImage(
            metadata.count("clip.vision.patch_size"),
            metadata.count("clip.vision.projector.scale_factor", 4),
            metadata.count("clip.vision.image_size", most=vit.LONGEST_SIDE),
        )
        if image.longest_side % image.token_side:
            metadata.reject("clip.vision.image_size", f"a multiple of {image.token_side}")
        hidden = metadata.count("clip.vision.embedding_length")
        inner = metadata.count("clip.vision.feed_forward_length")
        return cls(
            with_mmproj_colours(image, metadata),
            hidden_size=hidden,
            used_layers=metadata.count("clip.vision.block_count", most=MOST_LAYERS),
            intermediate_size=inner,
            heads=metadata.count("clip.vision.attention.head_count"),
            output_size=text.hidden_size,
            norm_eps=metadata.positive("clip.vision.attention.layer_norm_epsilon", 1e-6),
            swapped=inner != hidden
            and vit.stored_shape(stored, "ffn_down.weight") == (inner, hidden),
        )
