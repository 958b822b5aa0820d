"""Writes Mistral Small 3.2's shape as llm-compressor leaves it in W4A16, with random weights.

The tower, the projector, the embedding and the head are bfloat16. There is a Tekken v11 file and
no processor file. Every tensor repeats one block of random values, so writing takes no memory.
"""

import json
import shutil
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from halfbyte.quant.stored import DTYPES
from halfbyte.quant.weight import Array

VOCAB, HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 131_072, 5120, 32_768, 40, 32, 8, 128
TOWER_HIDDEN, TOWER_INNER, TOWER_LAYERS, PATCH, MERGE, SIDE = 1024, 4096, 24, 14, 2, 1540
GROUP = 128

_BLOCK = 1_000_003  # a prime, so that no two rows are alike
_Entry = tuple[str, tuple[int, ...], Array]  # name, shape, the values that repeat


def random_small_3(folder: Path, layers: int = LAYERS) -> Path:
    """The checkpoint's path. It is written only if `folder` does not hold it yet."""
    path = folder / f"{layers}-layers-small-3-w4a16"
    if not path.exists():
        unfinished = folder / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        tower_layers = min(layers, TOWER_LAYERS)
        _write_tensors(unfinished / "model.safetensors", [*_text(layers), *_tower(tower_layers)])
        _write_config(unfinished / "config.json", layers, tower_layers)
        _write_tekken(unfinished / "tekken.json")
        unfinished.rename(path)
    return path


@cache
def _uniform(low: float, high: float) -> Array:
    return np.random.default_rng(0).uniform(low, high, _BLOCK).astype(ml_dtypes.bfloat16)


@cache
def _codes() -> Array:
    """Levels from -7 to 7, whose mean of zero keeps activations from drifting."""
    nibbles = np.random.default_rng(0).integers(1, 16, (2, 4 * _BLOCK), np.uint8)
    return (nibbles[0] << 4 | nibbles[1]).view(np.int32)


def _dense(name: str, *shape: int) -> _Entry:
    return f"{name}.weight", shape, _uniform(-0.03, 0.03) if len(shape) > 1 else _uniform(0.9, 1.1)


def _packed(name: str, outputs: int, inputs: int) -> Iterator[_Entry]:
    yield f"{name}.weight_packed", (outputs, inputs // 8), _codes()
    yield f"{name}.weight_scale", (outputs, inputs // GROUP), _uniform(0.002, 0.004)
    yield f"{name}.weight_shape", (2,), np.array([outputs, inputs], np.int64)


def _text(layers: int) -> Iterator[_Entry]:
    queries, keys = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
    yield _dense("language_model.model.embed_tokens", VOCAB, HIDDEN)
    yield "language_model.lm_head.weight", (VOCAB, HIDDEN), _uniform(-0.03, 0.03)[::-1].copy()
    yield _dense("language_model.model.norm", HIDDEN)
    for layer in (f"language_model.model.layers.{index}" for index in range(layers)):
        yield _dense(f"{layer}.input_layernorm", HIDDEN)
        yield _dense(f"{layer}.post_attention_layernorm", HIDDEN)
        for name, outputs in (("q", queries), ("k", keys), ("v", keys)):
            yield from _packed(f"{layer}.self_attn.{name}_proj", outputs, HIDDEN)
        yield from _packed(f"{layer}.self_attn.o_proj", HIDDEN, queries)
        yield from _packed(f"{layer}.mlp.gate_proj", INNER, HIDDEN)
        yield from _packed(f"{layer}.mlp.up_proj", INNER, HIDDEN)
        yield from _packed(f"{layer}.mlp.down_proj", HIDDEN, INNER)


def _tower(layers: int) -> Iterator[_Entry]:
    width = TOWER_HIDDEN
    yield _dense("vision_tower.patch_conv", width, 3, PATCH, PATCH)
    yield _dense("vision_tower.ln_pre", width)
    for layer in (f"vision_tower.transformer.layers.{index}" for index in range(layers)):
        yield _dense(f"{layer}.attention_norm", width)
        yield _dense(f"{layer}.ffn_norm", width)
        for name in "qkvo":
            yield _dense(f"{layer}.attention.{name}_proj", width, width)
        yield _dense(f"{layer}.feed_forward.gate_proj", TOWER_INNER, width)
        yield _dense(f"{layer}.feed_forward.up_proj", TOWER_INNER, width)
        yield _dense(f"{layer}.feed_forward.down_proj", width, TOWER_INNER)
    yield _dense("multi_modal_projector.norm", width)
    yield _dense("multi_modal_projector.patch_merger.merging_layer", width, width * MERGE**2)
    yield _dense("multi_modal_projector.linear_1", HIDDEN, width)
    yield _dense("multi_modal_projector.linear_2", HIDDEN, HIDDEN)


def _write_tensors(path: Path, entries: list[_Entry]) -> None:
    type_names = {dtype: name for name, dtype in DTYPES.items()}
    table, end = {}, 0
    for name, shape, block in entries:
        start, end = end, end + prod(shape) * block.itemsize
        kind = type_names[block.dtype]
        table[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, shape, block in entries:
            for start in range(0, prod(shape), len(block)):
                file.write(block[: prod(shape) - start].view(np.uint8).data)


def _write_config(path: Path, layers: int, tower_layers: int) -> None:
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    config = {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "image_token_index": 10,
        "spatial_merge_size": MERGE,
        "text_config": {
            "model_type": "mistral",
            "vocab_size": VOCAB,
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_hidden_layers": layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_DIM,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e9,
            "sliding_window": None,
        },
        "vision_config": {
            "model_type": "pixtral",
            "hidden_size": TOWER_HIDDEN,
            "intermediate_size": TOWER_INNER,
            "num_hidden_layers": tower_layers,
            "hidden_act": "silu",
            "patch_size": PATCH,
            "image_size": SIDE,
        },
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {
                "group_0": {"targets": ["Linear"], "weights": weights | {"group_size": GROUP}}
            },
            "ignore": ["re:.*lm_head", "re:vision_tower.*", "re:multi_modal_projector.*"],
        },
    }
    path.write_text(json.dumps(config))


def _write_tekken(path: Path) -> None:
    """Pixtral's real vocabulary, with the version and the image settings of Small 3.2."""
    tekken = json.loads((files("mistral_common") / "data" / "tekken_240911.json").read_bytes())
    names = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    tekken["config"]["version"] = "v11"
    tekken["special_tokens"] = [
        {"rank": rank, "token_str": name, "is_control": True}
        for rank, name in enumerate([*names, "[ARGS]", "[CALL_ID]"])
    ]
    tekken.pop("multimodal", None)
    tekken["image"] = {
        "image_patch_size": PATCH,
        "max_image_size": SIDE,
        "spatial_merge_size": MERGE,
    }
    path.write_text(json.dumps(tekken))
