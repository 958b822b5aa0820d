"""Writes checkpoints with random weights, in each format's own layout.

They have Mistral-7B's shape, except for the GGUF files that name another.
"""

import json
import shutil
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as GgufType
from safetensors.numpy import save_file

from benchmarks.random_gguf import (
    CONTEXT,
    GEMMA4_26B_A4B,
    GPT_OSS_20B,
    IQ_MODELS,
    QWEN3_5_9B,
    QWEN3_30B_A3B,
    random_bits,
    random_scales,
    write_gguf,
)
from halfbyte.quant.on_load import NF4
from halfbyte.quant.weight import Array

VOCAB, HIDDEN, INNER, HEADS, KV_HEADS = 32_000, 4096, 14_336, 32, 8
KEYS = HIDDEN // HEADS * KV_HEADS
TOKENIZER = Path(str(files("mistral_common") / "data" / "tokenizer.model.v1"))

# Name, outputs, inputs
MATRICES = [
    ("self_attn.q_proj", HIDDEN, HIDDEN),
    ("self_attn.k_proj", KEYS, HIDDEN),
    ("self_attn.v_proj", KEYS, HIDDEN),
    ("self_attn.o_proj", HIDDEN, HIDDEN),
    ("mlp.gate_proj", INNER, HIDDEN),
    ("mlp.up_proj", INNER, HIDDEN),
    ("mlp.down_proj", HIDDEN, INNER),
]

Packer = Callable[[int, int], dict[str, Array]]


def gptq(outputs: int, inputs: int, group: int, act_order: bool) -> dict[str, Array]:
    index = np.arange(inputs, dtype=np.int32) // group
    return {
        "qweight": random_bits(np.int32, inputs // 8, outputs),
        "qzeros": np.full((inputs // group, outputs // 8), 0x77777777, np.int32),
        "scales": random_scales(inputs // group, outputs),
        # Matrices that share their inputs share their order, as they do when GPTQ writes them.
        "g_idx": np.random.default_rng(inputs).permutation(index) if act_order else index,
    }


def _awq(outputs: int, inputs: int) -> dict[str, Array]:
    return {
        "qweight": random_bits(np.int32, inputs, outputs // 8),
        "qzeros": random_bits(np.int32, inputs // 128, outputs // 8),
        "scales": random_scales(inputs // 128, outputs),
    }


def _nf4(outputs: int, inputs: int) -> dict[str, Array]:
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [outputs, inputs]}
    return {
        "weight": random_bits(np.uint8, outputs * inputs // 2, 1),
        "weight.absmax": random_scales(outputs * inputs // 64, size=0.03).astype(np.float32),
        "weight.quant_map": NF4,
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), np.uint8),
    }


def _float8(outputs: int, inputs: int) -> dict[str, Array]:
    codes = random_bits(np.uint8, outputs, inputs) & 0xFE  # an odd code can be NaN
    return {
        "weight": codes.view(ml_dtypes.float8_e4m3fn),
        "weight_scale": random_scales(outputs, 1, size=2e-4),
    }


def _compressed_tensors(outputs: int, inputs: int) -> dict[str, Array]:
    return {
        "weight_packed": random_bits(np.int32, outputs, inputs // 8),
        "weight_scale": random_scales(outputs, inputs // 128),
        "weight_shape": np.array([outputs, inputs]),
    }


def _write_folder(path: Path, layers: int, packer: Packer, quantization: dict[str, Any]) -> None:
    path.mkdir()
    ends, ones = (
        random_scales(VOCAB, HIDDEN, size=0.02) - np.float16(0.02),
        np.ones(HIDDEN, np.float16),
    )
    tensors = {"model.embed_tokens.weight": ends, "lm_head.weight": ends, "model.norm.weight": ones}
    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for name, outputs, inputs in MATRICES:
        layer |= {f"{name}.{part}": values for part, values in packer(outputs, inputs).items()}
    for index in range(layers):
        tensors |= {f"model.layers.{index}.{name}": values for name, values in layer.items()}
    save_file(tensors, path / "model.safetensors")
    config = {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": CONTEXT,
        "rope_theta": 1e6,
        "sliding_window": None,
        "quantization_config": quantization,
    }
    (path / "config.json").write_text(json.dumps(config))
    shutil.copyfile(TOKENIZER, path / "tokenizer.model")


def _folder(packer: Packer, **quantization: Any) -> Callable[[Path, int], None]:
    return partial(_write_folder, packer=packer, quantization=quantization)


_WRITERS: dict[str, Callable[[Path, int], None]] = {
    "gptq-g128": _folder(partial(gptq, group=128, act_order=False), quant_method="gptq"),
    "gptq-g32-act-order": _folder(partial(gptq, group=32, act_order=True), quant_method="gptq"),
    "awq-g128": _folder(_awq, quant_method="awq"),
    "bnb-nf4": _folder(_nf4, quant_method="bitsandbytes"),
    "ct-w4a16": _folder(_compressed_tensors, quant_method="compressed-tensors"),
    "ct-fp8": _folder(_float8, quant_method="compressed-tensors"),
    "bf16.gguf": partial(write_gguf, kind=GgufType.BF16),
    "q4_0.gguf": partial(write_gguf, kind=GgufType.Q4_0),
    "q4_k_m.gguf": partial(write_gguf, kind=GgufType.Q4_K),
    "q6_k.gguf": partial(write_gguf, kind=GgufType.Q6_K),
    "q8_0.gguf": partial(write_gguf, kind=GgufType.Q8_0),
    **{name: partial(write_gguf, kind=kind) for name, kind in IQ_MODELS.items()},
    "moe-q4_k_m.gguf": partial(write_gguf, kind=GgufType.Q4_K, model=QWEN3_30B_A3B),
    "qwen3.5-q4_k_m.gguf": partial(write_gguf, kind=GgufType.Q4_K, model=QWEN3_5_9B),
    "gemma4-q4_k_m.gguf": partial(write_gguf, kind=GgufType.Q4_K, model=GEMMA4_26B_A4B),
    "gpt-oss-mxfp4.gguf": partial(
        write_gguf, kind=GgufType.Q8_0, model=GPT_OSS_20B, experts=GgufType.MXFP4
    ),
}


def random_model(folder: Path, name: str, layers: int) -> Path:
    """The checkpoint's path. It is written only if `folder` does not hold it yet."""
    path = folder / f"{layers}-layers-{name}"
    if not path.exists():
        unfinished = folder / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        _WRITERS[name](unfinished / name, layers)
        (unfinished / name).rename(path)
    return path
