"""Writes an AWQ checkpoint with groups of 128 and random weights, from what the tree holds."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from tests.support.tiny import tiny_config, write_checkpoint

GROUP = 128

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
TOY_MIXTURE = TOY | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}

_MIXTURE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "norm_topk_prob": True,
}
_MIXTURES_EMBEDDING = 200
"""Times the head. It outweighs what random layers add, which would send all tokens one way."""


def write(folder: Path, shape: dict[str, int]) -> Path:
    is_mixture = "num_experts" in shape
    config = (
        tiny_config("qwen3", **shape | _MIXTURE) if is_mixture else tiny_config("mistral", **shape)
    )
    config["quantization_config"] = {"quant_method": "awq"}
    hidden, vocab = config["hidden_size"], config["vocab_size"]
    rng = np.random.default_rng(0)
    head = (0.02 * rng.standard_normal((vocab, hidden), np.float32)).astype(np.float16)
    tensors = {
        "model.embed_tokens.weight": head * _MIXTURES_EMBEDDING if is_mixture else head,
        "model.norm.weight": np.ones(hidden, np.float16),
        "lm_head.weight": head,
    }
    layer = _layer(config, rng)
    for index in range(config["num_hidden_layers"]):
        tensors |= {f"model.layers.{index}.{name}": values for name, values in layer.items()}
    write_checkpoint(folder, config, tensors)
    _fill_vocabulary(folder / "tokenizer.json", vocab)
    return folder


def _layer(config: dict[str, Any], rng: np.random.Generator) -> dict[str, np.ndarray]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    dim, ones = config.get("head_dim", hidden // heads), np.ones(hidden, np.float16)
    queries, keys = heads * dim, config["num_key_value_heads"] * dim
    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    networks, inner = ["mlp"], config["intermediate_size"]
    if experts := config.get("num_experts"):
        networks = [f"mlp.experts.{index}" for index in range(experts)]
        inner = config["moe_intermediate_size"]
        layer["mlp.gate.weight"] = rng.normal(0, 0.02, (experts, hidden)).astype(np.float16)
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = ones[:dim]

    shapes = {
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
    }
    matrices = {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}
    for network in networks:
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        matrices |= {f"{network}.{name}_proj": shape for name, shape in shapes.items()}
    for name, (outputs, inputs) in matrices.items():
        for part, rows in [("qweight", inputs), ("qzeros", inputs // GROUP)]:
            layer[f"{name}.{part}"] = rng.integers(-(2**31), 2**31, (rows, outputs // 8), np.int32)
        scales = rng.uniform(0.0015, 0.0045, (inputs // GROUP, outputs))
        layer[f"{name}.scales"] = scales.astype(np.float16)
    return layer


def _fill_vocabulary(path: Path, size: int) -> None:
    """Or the sampler would skip the ids that the tokenizer lacks."""
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"▁word{index}": index for index in range(len(vocab), size)}
    path.write_text(json.dumps(tokenizer), encoding="utf-8")
