"""Tiny random Qwen3.5 checkpoints, dense or MoE, as transformers and llama.cpp write them."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.checkpoint.outcomes import read_bundled_gguf
from tests.support import corpus
from tests.support.tiny import write_checkpoint

DENSE = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
    "eos_token_id": 2,
}
MOE = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "intermediate_size": ...,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
}
# What llama.cpp's converter calls the parts of an MTP head.
MTP_NAMES = {
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "fc": "eh_proj",
    "norm": "shared_head_norm",
}


def write_qwen3_5(folder, **overrides):
    """Overrides are keys of config.json, and `...` as a value removes the key."""
    config = {key: value for key, value in (DENSE | overrides).items() if value is not ...}
    rng = np.random.default_rng(0)

    def values(name, shape):
        if name.endswith("A_log"):  # some heads remember a whole prompt, and others one token
            return np.linspace(-5, 1, *shape)
        if len(shape) == 1:
            return rng.uniform(-0.5, 0.5, shape) + name.endswith("linear_attn.norm.weight")
        return rng.normal(0, shape[-1] ** -0.5, shape)

    tensors = {name: np.float32(values(name, shape)) for name, shape in _shapes(config).items()}
    return write_checkpoint(folder, config, tensors)


def _shapes(config):
    hidden, dim, heads = config["hidden_size"], config["head_dim"], config["linear_num_value_heads"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    values = heads * config["linear_value_head_dim"]
    channels = values + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    rows = {"q": 2 * queries, "k": keys, "v": keys, "o": hidden}
    attention = {
        **{f"self_attn.{p}_proj.weight": (rows[p], queries if p == "o" else hidden) for p in rows},
        **{f"self_attn.{p}_proj.bias": (rows[p],) for p in rows if config.get("attention_bias")},
        **{f"self_attn.{p}_norm.weight": (dim,) for p in "qk"},
    }
    rows = {"qkv": channels, "z": values, "b": heads, "a": heads}
    delta = {
        **{f"linear_attn.in_proj_{p}.weight": (rows[p], hidden) for p in rows},
        "linear_attn.conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm.weight": (values // heads,),
        "linear_attn.out_proj.weight": (hidden, values),
    }
    rest = dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (hidden,))
    mlp, units = "mlp", config.get("intermediate_size")
    if count := config.get("num_experts"):
        mlp, units = "mlp.shared_expert", config["shared_expert_intermediate_size"]
        rest["mlp.experts.gate_up_proj"] = count, 2 * config["moe_intermediate_size"], hidden
        rest["mlp.experts.down_proj"] = count, hidden, config["moe_intermediate_size"]
        rest |= {"mlp.gate.weight": (count, hidden), "mlp.shared_expert_gate.weight": (1, hidden)}
    rest |= {f"{mlp}.{part}_proj.weight": (units, hidden) for part in ("gate", "up")}
    rest[f"{mlp}.down_proj.weight"] = hidden, units

    ends = ["model.embed_tokens"] + ["lm_head"] * (not config.get("tie_word_embeddings"))
    shapes = {f"{name}.weight": (config["vocab_size"], hidden) for name in ends}
    for index in range(config["num_hidden_layers"]):
        if "layer_types" in config:
            attends = config["layer_types"][index] == "full_attention"
        else:
            attends = (index + 1) % config["full_attention_interval"] == 0
        layer = (attention if attends else delta) | rest
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if config.get("mtp_num_hidden_layers"):
        shapes |= {f"mtp.layers.0.{name}": shape for name, shape in (attention | rest).items()}
        shapes |= {f"mtp.{name}.weight": (hidden,) for name in MTP_NAMES}
        shapes["mtp.fc.weight"] = hidden, 2 * hidden
    return shapes | {"model.norm.weight": (hidden,)}


def is_stored_less_one(name):
    return name.endswith("norm.weight") and "linear_attn" not in name


def write_gguf(source, path, joined):
    """Converts a dense model. Later converters have `joined` the matrices that share an input."""
    config = json.loads((source / "config.json").read_text())
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    values, layers = heads * config["linear_value_head_dim"], config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "qwen35")
    counts = {
        "block_count": layers + (mtp := config.get("mtp_num_hidden_layers", 0)),
        **({"nextn_predict_layers": mtp} if mtp else {}),
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "rope.dimension_count": config["head_dim"] // 4,
        "full_attention_interval": config["full_attention_interval"],
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": values,
    }
    for key, count in counts.items():
        writer.add_uint32(f"qwen35.{key}", count)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    for key, field in read_bundled_gguf(corpus.case("gguf-q4-k-m").path).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)

    def tiled(x, count):
        grouped = x[-count:].reshape(key_heads, heads // key_heads, -1)
        return np.concatenate([x[:-count], grouped.swapaxes(0, 1).reshape(x[-count:].shape)])

    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, layers + mtp), {}
    for name, x in load_file(source / "model.safetensors").items():
        name = name.replace("mtp.layers.0", f"model.layers.{layers}")
        if name.startswith("mtp."):
            part = MTP_NAMES[name.split(".")[1]]
            tensors[f"blk.{layers}.nextn.{part}.weight"] = x + (x.ndim == 1)
            continue
        x = -np.exp(x) if "A_log" in name else x.squeeze() + is_stored_less_one(name)
        if "out_proj" in name:
            x = tiled(x.T, values).T
        elif "linear_attn" in name and "norm" not in name:
            x = tiled(x, min(len(x), values))
        tensors[names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))] = x
    joints = ("attn_qkv", "attn_gate", "attn_qkv_gate"), ("ssm_beta", "ssm_alpha", "ssm_beta_alpha")
    for first, second, both in joints if joined else ():
        for name in [name for name in tensors if f".{first}." in name]:
            parts = tensors.pop(name), tensors.pop(name.replace(first, second))
            tensors[name.replace(first, both)] = np.concatenate(parts)
    for name, x in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(x))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
