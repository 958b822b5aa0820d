"""Writes checkpoints with random weights, from what the tree holds.

Matrices are AWQ in groups of 128, or of 64 where that does not divide them. gpt-oss is as
published: its experts are MXFP4, and the rest is not quantized.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.declaration import Layout, Slot, TensorSpec
from halfbyte.checkpoint.names import NameMap
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.models.registry import read_config
from tests.support.tiny import tiny_config, write_checkpoint

GROUP = 128

_QWEN3_MOE = {"model_type": "qwen3_moe", "norm_topk_prob": True}
MISTRAL_7B = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32_768,
}
QWEN3_30B_A3B = {
    **_QWEN3_MOE,
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 12,  # of 48, which would take 17 GB of disk
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
TOY = {"vocab_size": 640, "intermediate_size": 128, "num_hidden_layers": 1}
TOY_MIXTURE = {
    **TOY,
    **_QWEN3_MOE,
    "head_dim": 32,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}

_QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 12,  # of 32
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
_GEMMA4_26B_A4B = {
    "model_type": "gemma4_text",
    "vocab_size": 262_144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 6,  # of 30
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30,
    "tie_word_embeddings": True,
    "rope_theta": ...,
}
_GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 6,  # of 24
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
}
_SMALL = TOY | {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
_TOY_DELTA_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
_TOY_EXPERTS = {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 64}
MORE_MODELS = {
    "mixture": (QWEN3_30B_A3B, TOY_MIXTURE),
    "qwen3.5": (
        _QWEN3_5_9B,
        _QWEN3_5_9B
        | _SMALL
        | _TOY_DELTA_NET
        | {"num_hidden_layers": 2, "full_attention_interval": 2},
    ),
    "gemma4": (_GEMMA4_26B_A4B, _GEMMA4_26B_A4B | _SMALL | _TOY_EXPERTS),
    "gpt-oss": (_GPT_OSS_20B, _GPT_OSS_20B | _SMALL | {"num_local_experts": 4}),
}
"""By the name of the benchmark's part: a shape, and a toy of its kind."""

_MIXTURES_EMBEDDING = 200
"""Times the head. It outweighs what random layers add, which would send all tokens one way."""
_PERIOD = 1_000_003  # of the head's values: a prime, so that no two rows are the same

Tensors = dict[str, np.ndarray]


def write(folder: Path, shape: dict[str, Any]) -> Path:
    """Writes the tensors that the shape's family declares. By default that is Mistral."""
    config = tiny_config(
        "mistral", **{"max_position_embeddings": 32_768} | shape, architectures=...
    )
    is_awq = config["model_type"] != "gpt_oss"
    config["quantization_config"] = {"quant_method": "awq" if is_awq else "mxfp4"}
    described = Description(Layout.HUGGING_FACE, config["model_type"], RawConfig(config, ""), "")
    model = read_config(described, [])
    names, rng = NameMap(model.tensors(described), Layout.HUGGING_FACE), np.random.default_rng(0)

    ends = model.vocab_size, model.hidden_size
    values = rng.normal(0, 0.02, _PERIOD).astype(np.float16)
    tensors = {"model.embed_tokens.weight": np.resize(values, ends)}
    if not config["tie_word_embeddings"]:
        gain = _MIXTURES_EMBEDDING if model.mixture else 1
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
        tensors["model.embed_tokens.weight"] = np.resize(values * gain, ends)

    made: dict[Any, Tensors] = {}  # layers share their values, which saves time and memory
    for slot, spec in names.specs.items():
        if None not in spec.sizes:
            if (kind := (spec.role, spec.sizes)) not in made:
                made[kind] = _module(spec, rng, is_awq)
            tensors |= _named(made[kind], names, slot)
    write_checkpoint(folder, config, tensors)
    _fill_vocabulary(folder / "tokenizer.json", model.vocab_size)
    return folder


def _module(spec: TensorSpec, rng: np.random.Generator, is_awq: bool) -> Tensors:
    """Returns a module's tensors by part. Those of experts have one more axis."""
    if len(spec.sizes) == 1:
        return {"weight": np.ones(spec.sizes, np.float16)}
    (outputs, inputs), stack = spec.sizes, (spec.experts,) if spec.experts else ()
    parts = {"bias": np.float16(rng.normal(0, 0.02, (*stack, outputs)))} if spec.biased else {}
    if spec.routes or not (is_awq or stack):
        return parts | {"weight": np.float16(rng.normal(0, 0.02, (outputs, inputs)))}
    if not is_awq:
        groups = *stack, outputs, inputs // 32
        blocks = rng.integers(0, 256, (*groups, 16), np.uint8)
        return parts | {"blocks": blocks, "scales": rng.integers(119, 121, groups, np.uint8)}
    groups = inputs // math.gcd(inputs, GROUP)
    for part, rows in ("qweight", inputs), ("qzeros", groups):
        parts[part] = rng.integers(-(2**31), 2**31, (*stack, rows, outputs // 8), np.int32)
    return parts | {"scales": np.float16(rng.uniform(0.0015, 0.0045, (*stack, groups, outputs)))}


def _named(parts: Tensors, names: NameMap, slot: Slot) -> Tensors:
    module = f"model.{names.spell(slot)}"
    if "{}" not in module:
        return {f"{module}.{part}": values for part, values in parts.items()}
    return {
        f"{module.format(expert)}.{part}": values
        for part, stacked in parts.items()
        for expert, values in enumerate(stacked)
    }


def _fill_vocabulary(path: Path, size: int) -> None:
    """Or the sampler would skip the ids that the tokenizer lacks."""
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"▁word{index}": index for index in range(len(vocab), size)}
    path.write_text(json.dumps(tokenizer), encoding="utf-8")
