"""Writes an AWQ checkpoint with groups of 128 and random weights, from what the tree holds."""

import json
from pathlib import Path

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
TOY = {"vocab_size": 640, "intermediate_size": 128, "num_hidden_layers": 1}


def write(folder: Path, shape: dict[str, int]) -> Path:
    config = tiny_config("mistral", quantization_config={"quant_method": "awq"}, **shape)
    hidden, inner, vocab = (config[k] for k in ("hidden_size", "intermediate_size", "vocab_size"))
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    rng, ones = np.random.default_rng(0), np.ones(hidden, np.float16)

    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for name, outputs, inputs in [
        ("self_attn.q_proj", hidden, hidden),
        ("self_attn.k_proj", keys, hidden),
        ("self_attn.v_proj", keys, hidden),
        ("self_attn.o_proj", hidden, hidden),
        ("mlp.gate_proj", inner, hidden),
        ("mlp.up_proj", inner, hidden),
        ("mlp.down_proj", hidden, inner),
    ]:
        for part, rows in [("qweight", inputs), ("qzeros", inputs // GROUP)]:
            layer[f"{name}.{part}"] = rng.integers(-(2**31), 2**31, (rows, outputs // 8), np.int32)
        scales = rng.uniform(0.0015, 0.0045, (inputs // GROUP, outputs))
        layer[f"{name}.scales"] = scales.astype(np.float16)

    ends = (0.02 * rng.standard_normal((vocab, hidden), np.float32)).astype(np.float16)
    tensors = {"model.embed_tokens.weight": ends, "lm_head.weight": ends, "model.norm.weight": ones}
    for index in range(config["num_hidden_layers"]):
        tensors |= {f"model.layers.{index}.{name}": values for name, values in layer.items()}
    write_checkpoint(folder, config, tensors)
    _fill_vocabulary(folder / "tokenizer.json", vocab)
    return folder


def _fill_vocabulary(path: Path, size: int) -> None:
    """Or the sampler would skip the ids that the tokenizer lacks."""
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"▁word{index}": index for index in range(len(vocab), size)}
    path.write_text(json.dumps(tokenizer), encoding="utf-8")
