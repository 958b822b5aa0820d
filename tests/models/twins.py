"""Writes a tiny Hugging Face checkpoint in another layout, as that layout's converter does."""

import json
import shutil

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.checkpoint.outcomes import read_bundled_gguf
from tests.support import corpus
from tests.support.mixtures import stacked
from tests.support.tiny import TOKENIZER_FOLDER

MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "block_sparse_moe": "feed_forward",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
} | {f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"}


def write_gguf(
    source,
    path,
    architecture="llama",
    describe=lambda writer: None,
    quantized=False,
    join=False,
    stack=True,
    encode=None,
):
    """`describe(writer)` adds whatever records the RoPE scaling. `join` is --fuse-qkv.

    Without `stack`, each expert has its own tensors. `encode(name, values)` -> (data, its type).
    """
    config, tensors = _read(source, interleave=architecture in ("llama", "granitemoe"))
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    describe(writer)
    for key, field in read_bundled_gguf(corpus.case("gguf-q4-k-m").path).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    tensors = _with_experts_converted(tensors)
    tensors = {names.get_name(n, (".weight", ".bias")) or n: v for n, v in tensors.items()}
    for name in [name for name in tensors if "_exps" in name and not stack]:
        tensors |= {name.replace("_exps", f".{i}"): t for i, t in enumerate(tensors.pop(name))}
    for query in [name for name in tensors if join and ".attn_q." in name]:
        parts = [tensors.pop(query.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[query.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType["Q4_0" if quantized and values.ndim > 1 else "F32"]
        data, kind = encode(name, values) if encode else (gguf.quantize(values, kind), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_consolidated(source, folder, **params):
    """Mistral's own layout; `params` are further keys of params.json."""
    config, tensors = _read(source, interleave=True)
    params |= {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "head_dim": config["head_dim"],
        "hidden_dim": config["intermediate_size"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "rope_theta": config["rope_theta"],
        "norm_eps": config["rms_norm_eps"],
        "vocab_size": config["vocab_size"],
        "max_position_embeddings": config["max_position_embeddings"],
    }
    for old, new in MISTRAL_NAMES.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(params))
    save_file(tensors, folder / "consolidated.safetensors")
    shutil.copyfile(TOKENIZER_FOLDER / "tokenizer.model", folder / "tokenizer.model")
    return folder


def _with_experts_converted(tensors):
    """Stacks experts, takes Granite's gate and up apart, and drops the axis of a one-row matrix."""
    result = {}
    for name, values in stacked(tensors, lambda *names: ".".join(names)).items():
        layer = name.split(".")[2] if "layers" in name else None
        if "input_linear" in name:
            kind = "shexp" if "shared" in name else "exps"
            for role, half in zip(("gate", "up"), np.split(values, 2, axis=-2), strict=True):
                result[f"blk.{layer}.ffn_{role}_{kind}.weight"] = np.ascontiguousarray(half)
        else:
            name = name.replace("block_sparse_moe.experts", "feed_forward.experts")
            name = name.removeprefix("model.") if "feed_forward" in name else name
            result[name] = values[0] if len(values) == 1 else values
    return result


def _read(source, interleave):
    config = json.loads((source / "config.json").read_text())
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    tensors = load_file(source / "model.safetensors")
    for name, values in tensors.items():
        if interleave and (".q_proj." in name or ".k_proj." in name):
            halves = values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:])
            tensors[name] = halves.swapaxes(1, 2).reshape(values.shape)
    return config, tensors
