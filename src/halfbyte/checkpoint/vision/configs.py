"""What config.json, params.json or a GGUF projector file says about the vision part."""

from dataclasses import dataclass, replace
from typing import Literal

from halfbyte.checkpoint.config import ImageConfig, TowerConfig
from halfbyte.checkpoint.configs.description import MOST_LAYERS
from halfbyte.checkpoint.settings import Settings
from halfbyte.checkpoint.vision.processor import channel_values
from halfbyte.errors import CheckpointError

_LONGEST_SIDE = 1 << 14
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


@dataclass(frozen=True)
class VisionDescription:
    image: ImageConfig
    config: TowerConfig
    where: str
    merges: bool
    norms: bool  # the projector starts with a norm
    biased: bool  # the projector's last two matrices have biases
    used_layers: int  # the projector takes this layer's output

    def __post_init__(self) -> None:
        config = self.config
        if config.hidden_size % (4 * config.heads):
            raise CheckpointError(
                f"{self.where} describes {config.heads} heads over a width of "
                f"{config.hidden_size}, but each must have a multiple of 4 dimensions. "
                "Correct the file or download it again."
            )


def from_hugging_face(outer: Settings, text_eps: float, notes: list[str]) -> VisionDescription:
    vision = outer.section("vision_config")
    is_mistral3 = outer.get("model_type") == "mistral3" or "spatial_merge_size" in outer
    if not vision.values and not is_mistral3:
        outer.reject("vision_config", "an object")
    vision = (vision if vision.values else vision.with_defaults(_SMALL_3)).with_defaults(_PIXTRAL)
    rope = vision.section("rope_parameters")
    outer.require({"projector_hidden_act": ("gelu",), "vision_feature_select_strategy": ("full",)})
    vision.require({"model_type": ("pixtral",), "hidden_act": ("silu", "swish", "gelu")})
    rope.require({"rope_type": ("default", "axial")})
    config = replace(
        _tower(vision),
        rope_theta=(rope if "rope_theta" in rope else vision).positive("rope_theta", 10000),
        projector_norm_eps=text_eps,
    )
    if vision.get("hidden_act") == "gelu":
        config = replace(config, activation=_settle_gelu(config, notes))
    image = ImageConfig(
        vision.count("patch_size"),
        outer.count("spatial_merge_size", 2) if is_mistral3 else 1,
        vision.count("image_size", most=_LONGEST_SIDE),
        image_id=_token_id(outer, "image_token_index", "image_token_id"),
    )
    return VisionDescription(
        image,
        config,
        outer.where,
        merges=is_mistral3,
        norms=is_mistral3,
        biased=outer.flag("multimodal_projector_bias", not is_mistral3),
        used_layers=_feature_layer(outer, config.layers, default=-1 if is_mistral3 else -2),
    )


def from_params(params: Settings) -> VisionDescription:
    if "vision_encoder" not in params:
        params.reject("vision_encoder", "an object")
    vision = params.section("vision_encoder")
    vision.require({"mm_projector_id": ("", "patch_merge")})
    merges = vision.get("mm_projector_id") == "patch_merge"
    side_key = "max_image_size" if "max_image_size" in vision else "image_size"
    image = ImageConfig(
        vision.count("patch_size"),
        vision.count("spatial_merge_size", 1) if merges else 1,
        vision.count(side_key, most=_LONGEST_SIDE),
        image_id=_token_id(vision, "image_token_id"),
        break_id=_token_id(vision, "image_break_token_id"),
        end_id=_token_id(vision, "image_end_token_id"),
    )
    config = _tower(vision)
    return VisionDescription(
        image,
        config,
        params.where,
        merges=merges,
        norms=vision.flag("add_pre_mm_projector_layer_norm"),
        biased=vision.flag("adapter_bias", True),
        used_layers=config.layers,
    )


def from_gguf(metadata: Settings, merges: bool, notes: list[str]) -> VisionDescription:
    """llama.cpp stores no rotary base for this tower, and does not say which parts are there."""
    kind_key = "clip.projector_type"
    if "clip.vision.projector_type" in metadata:
        kind_key = "clip.vision.projector_type"
    if metadata.text(kind_key) != "pixtral":
        metadata.refuse(kind_key, "a vision part other than Pixtral's,")
    eps = metadata.positive("clip.vision.attention.layer_norm_epsilon", 1e-5)
    config = TowerConfig(
        hidden_size=metadata.count("clip.vision.embedding_length"),
        intermediate_size=metadata.count("clip.vision.feed_forward_length"),
        layers=metadata.count("clip.vision.block_count", most=MOST_LAYERS),
        heads=metadata.count("clip.vision.attention.head_count"),
        rope_theta=10000,
        activation="silu",
        norm_eps=eps,
        projector_norm_eps=eps,
    )
    if metadata.flag("clip.use_gelu"):
        config = replace(config, activation=_settle_gelu(config, notes))
    image = ImageConfig(
        metadata.count("clip.vision.patch_size"),
        metadata.count("clip.vision.spatial_merge_size", 1),
        metadata.count("clip.vision.image_size", most=_LONGEST_SIDE),
        channel_values(metadata, "clip.vision.image_mean", ImageConfig.mean),
        channel_values(metadata, "clip.vision.image_std", ImageConfig.std, least=1e-3),
    )
    merges = merges or image.merge_size > 1
    return VisionDescription(
        image, config, metadata.where, merges, norms=merges, biased=False, used_layers=config.layers
    )


def _tower(vision: Settings) -> TowerConfig:
    """From the keys that config.json and params.json share."""
    vision.require({"num_channels": (3,)})
    return TowerConfig(
        hidden_size=vision.count("hidden_size"),
        intermediate_size=vision.count("intermediate_size"),
        layers=vision.count("num_hidden_layers", most=MOST_LAYERS),
        heads=vision.count("num_attention_heads"),
        rope_theta=vision.positive("rope_theta", 10000),
        activation="silu",
    )


def _settle_gelu(config: TowerConfig, notes: list[str]) -> Literal["silu", "gelu"]:
    """Mistral's towers use SiLU, but transformers' converter leaves its own default, gelu.

    A tower of any other shape may have been trained in transformers, so it is taken at its word.
    """
    if (config.hidden_size, config.intermediate_size, config.layers) != _RELEASED_TOWER:
        return "gelu"
    notes.append(
        "The vision tower's activation is given as gelu, which is transformers' default, but "
        "Mistral's towers were trained with SiLU; SiLU is used."
    )
    return "silu"


def _feature_layer(outer: Settings, layers: int, default: int) -> int:
    """An index into the tower's input followed by each layer's output."""
    index = outer.get("vision_feature_layer", default)
    if isinstance(index, list) and len(index) == 1:
        index = index[0]
    if type(index) is not int or not -layers - 1 <= index <= layers:
        outer.refuse("vision_feature_layer", "which is not one layer of the tower")
    return index % (layers + 1)


def _token_id(settings: Settings, *keys: str) -> int | None:
    key = next((key for key in keys if key in settings), None)
    if key is None:
        return None
    token = settings.get(key)
    if type(token) is not int:
        settings.reject(key, "a token id")
    return token if token >= 0 else None  # some releases leave it to the tokenizer with -1
