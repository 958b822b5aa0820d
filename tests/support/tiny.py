"""Writes tiny random checkpoints, in the layout that transformers saves, without PyTorch."""

import json
import shutil
from functools import lru_cache
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.corpus import BUNDLED

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_OWN_KEYS = {
    "mistral": {"sliding_window": None},
    "phi3": {"pad_token_id": 0},
    "qwen3": {"head_dim": 32},
}
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
TOKENIZER_FOLDER = BUNDLED / "base-bf16" / "checkpoint"
"""512 SentencePiece tokens with byte fallback; BOS 1, EOS 2; an [INST] chat template."""


def tiny_config(architecture="llama", **overrides):
    """The contents of config.json. Overrides are its keys; `...` as a value removes the key."""
    config = {
        "architectures": [ARCHITECTURES[architecture]],
        "model_type": architecture,
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "torch_dtype": "float32",
    }
    config |= _OWN_KEYS.get(architecture, {})
    return {key: value for key, value in (config | overrides).items() if value is not ...}


def tiny_tensors(config, seed=0):
    """Random weights by name, scaled so that every term, positions included, moves the logits."""
    return {name: values.copy() for name, values in _tensors(json.dumps(config), seed).items()}


@lru_cache(8)  # most tests want the same few
def _tensors(config_json, seed):
    config, rng = json.loads(config_json), np.random.default_rng(seed)
    hidden, inner, vocab = (config[k] for k in ("hidden_size", "intermediate_size", "vocab_size"))
    heads = config["num_attention_heads"]
    dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * dim, config.get("num_key_value_heads", heads) * dim
    output_bias = config.get("attention_bias", False)
    qkv_bias = output_bias or config["model_type"] == "qwen2"
    tensors = {}

    def linear(name, outputs, inputs, bias=False):
        tensors[f"{name}.weight"] = rng.normal(0, inputs**-0.5, (outputs, inputs))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, outputs)

    def norm(name, size):
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, size)

    linear("model.embed_tokens", vocab, hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        for name, outputs in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"{layer}.self_attn.{name}_proj", outputs, hidden, qkv_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, output_bias)
        if config["model_type"] == "qwen3":
            norm(f"{layer}.self_attn.q_norm", dim)
            norm(f"{layer}.self_attn.k_norm", dim)
        for name in ("gate", "up"):
            linear(f"{layer}.mlp.{name}_proj", inner, hidden, config.get("mlp_bias"))
        linear(f"{layer}.mlp.down_proj", hidden, inner, config.get("mlp_bias"))
        if config["model_type"] == "phi3":
            for module, parts in (("self_attn", ("q", "k", "v")), ("mlp", ("gate", "up"))):
                fused = [tensors.pop(f"{layer}.{module}.{part}_proj.weight") for part in parts]
                name = "qkv" if module == "self_attn" else "gate_up"
                tensors[f"{layer}.{module}.{name}_proj.weight"] = np.concatenate(fused)
    norm("model.norm", hidden)
    if not config.get("tie_word_embeddings"):
        linear("lm_head", vocab, hidden)
    dtype = DTYPES[config.get("torch_dtype", "float32")]
    return {name: values.astype(dtype) for name, values in tensors.items()}


def write_checkpoint(folder, config, tensors):
    """Saves a config and tensors, edited or not, with the tokenizer. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZER_FOLDER / name, folder / name)
    return folder


def write_tiny(folder, architecture="llama", seed=0, **overrides):
    """`write_tiny(tmp_path, "mistral", sliding_window=8, torch_dtype="bfloat16")` -> the folder."""
    config = tiny_config(architecture, **overrides)
    return write_checkpoint(folder, config, tiny_tensors(config, seed))
