"""Writes tiny random models that see, in each layout of their tensors, without PyTorch."""

import json
import re
from functools import cache

import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny import tiny_config, tiny_tensors, write_checkpoint

IMAGE_ID = 10
WIDTH, INNER, LAYERS, HEADS, PATCH, SIDE = 64, 96, 2, 2, 6, 96

_NATIVE_NAMES = {
    r"^language_model\.(model\.)?": "",
    r"^embed_tokens": "tok_embeddings",
    r"^lm_head": "output",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"(self_attn|attention)\.(\w)_proj": r"attention.w\2",
    r"(mlp|feed_forward)\.gate_proj": "feed_forward.w1",
    r"(mlp|feed_forward)\.down_proj": "feed_forward.w2",
    r"(mlp|feed_forward)\.up_proj": "feed_forward.w3",
    r"^vision_tower": "vision_encoder",
    r"^multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"^multi_modal_projector\.patch_merger": "patch_merger",
    r"^multi_modal_projector\.linear_1": "vision_language_adapter.w_in",
    r"^multi_modal_projector\.linear_2": "vision_language_adapter.w_out",
}


def seeing_config(family="mistral3", vision=None, **overrides):
    """config.json of a "mistral3", or of a "pixtral", which transformers treats as a Llava."""
    config = {
        "text_config": tiny_config("mistral", architectures=..., rms_norm_eps=1e-2),
        "vision_config": {
            "model_type": "pixtral",
            "hidden_size": WIDTH,
            "intermediate_size": INNER,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "patch_size": PATCH,
            "image_size": SIDE,
            "hidden_act": "silu",
            "rope_theta": 100.0,
        }
        | (vision or {}),
        "image_token_index": IMAGE_ID,
        "vision_feature_layer": -1,
        "tie_word_embeddings": False,
    }
    if family == "mistral3":
        config |= {"model_type": "mistral3", "spatial_merge_size": 2}
    else:
        config |= {"model_type": "llava", "vision_feature_select_strategy": "full"}
    return config | overrides


def seeing_tensors(config, seed=0):
    """Named as in Mistral's releases for transformers."""
    rng = np.random.default_rng(seed + 1)
    vision, text_width = config["vision_config"], config["text_config"]["hidden_size"]
    width, inner, patch = (vision[k] for k in ("hidden_size", "intermediate_size", "patch_size"))
    merges = config["model_type"] == "mistral3"
    tensors = {}

    def linear(name, *shape, bias=False):
        tensors[f"{name}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, shape[0])

    def norm(name):
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, width)

    linear("vision_tower.patch_conv", width, 3, patch, patch)
    norm("vision_tower.ln_pre")
    for index in range(vision["num_hidden_layers"]):
        layer = f"vision_tower.transformer.layers.{index}"
        norm(f"{layer}.attention_norm")
        norm(f"{layer}.ffn_norm")
        for name in "qkvo":
            linear(f"{layer}.attention.{name}_proj", width, width)
        linear(f"{layer}.feed_forward.gate_proj", inner, width)
        linear(f"{layer}.feed_forward.up_proj", inner, width)
        linear(f"{layer}.feed_forward.down_proj", width, inner)
    if merges:
        norm("multi_modal_projector.norm")
        merged = width * config["spatial_merge_size"] ** 2
        linear("multi_modal_projector.patch_merger.merging_layer", width, merged)
    bias = config.get("multimodal_projector_bias", not merges)
    linear("multi_modal_projector.linear_1", text_width, width, bias=bias)
    linear("multi_modal_projector.linear_2", text_width, text_width, bias=bias)
    text = tiny_tensors(config["text_config"], seed)
    return {f"language_model.{name}": values for name, values in text.items()} | {
        name: values.astype(np.float32) for name, values in tensors.items()
    }


def write_seeing(folder, config=None, layout="original"):
    """`layout` is "original", "nested" (transformers 4.52 and later, in memory) or "native"."""
    config = config or seeing_config()
    tensors = seeing_tensors(config)
    if layout == "nested":
        tensors = {_nested_name(name): values for name, values in tensors.items()}
    write_checkpoint(folder, config, tensors)
    if layout == "native":
        (folder / "config.json").unlink()
        (folder / "model.safetensors").unlink()
        (folder / "params.json").write_text(json.dumps(_params(config)))
        native = {_native_name(k): interleaved(k, v, config) for k, v in tensors.items()}
        save_file(native, folder / "consolidated.safetensors")
    return folder


@cache
def _mmproj_names():
    import gguf

    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 128)


def write_mmproj(path, config, **metadata):
    """The vision part under llama.cpp's own names for it. `metadata` replaces keys."""
    import gguf

    vision = config["vision_config"]
    names = _mmproj_names()
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type(gguf.VisionProjectorType.PIXTRAL)
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(1e-5)
    writer.add_vision_image_mean([0.5, 0.25, 0.125])
    writer.add_vision_image_std([0.25, 0.5, 0.75])
    writer.add_vision_use_silu(True)
    if "spatial_merge_size" in config:
        writer.add_vision_spatial_merge_size(config["spatial_merge_size"])
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in seeing_tensors(config).items():
        if not name.startswith("language_model."):
            stored = names.get_name(name, (".weight", ".bias"))
            writer.add_tensor(stored, interleaved(name, values, config))
    break_row = np.ones(config["text_config"]["hidden_size"], np.float32)
    writer.add_tensor(gguf.TENSOR_NAMES[gguf.MODEL_TENSOR.V_TOK_EMBD_IMG_BREAK], break_row)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def interleaved(name, values, config):
    """Rows i and i + dim / 2 of each head of q and k become neighbours."""
    if not re.search(r"[qk]_proj", name):
        return values
    part = config["vision_config" if "vision" in name else "text_config"]
    dim = part["hidden_size"] // part["num_attention_heads"]
    halves = values.reshape(-1, 2, dim // 2, values.shape[1])
    return np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(values.shape)


def _nested_name(name):
    name = name.replace("language_model.model.", "language_model.")
    return "lm_head.weight" if "lm_head" in name else f"model.{name}"


def _native_name(name):
    for pattern, replacement in _NATIVE_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _params(config):
    text, vision = config["text_config"], dict(config["vision_config"])
    del vision["model_type"], vision["hidden_act"]
    vision["image_token_id"] = IMAGE_ID
    if config["model_type"] == "mistral3":
        vision |= {
            "mm_projector_id": "patch_merge",
            "spatial_merge_size": config["spatial_merge_size"],
            "add_pre_mm_projector_layer_norm": True,
            "adapter_bias": False,
            "max_image_size": vision["image_size"],
            "image_break_token_id": 12,
            "image_end_token_id": 13,
        }
    return {
        "dim": text["hidden_size"],
        "n_layers": text["num_hidden_layers"],
        "hidden_dim": text["intermediate_size"],
        "n_heads": text["num_attention_heads"],
        "n_kv_heads": text["num_key_value_heads"],
        "rope_theta": text["rope_theta"],
        "norm_eps": text["rms_norm_eps"],
        "vocab_size": text["vocab_size"],
        "max_position_embeddings": text["max_position_embeddings"],
        "vision_encoder": vision,
    }
