"""Writes tiny random mixtures of experts, under the names that their publishers use."""

import re

import numpy as np

from tests.support.tiny import tiny_config, tiny_tensors, write_checkpoint

EXPERTS, TOP, WIDTH, SHARED = 5, 2, 96, 160
_QWEN = {"num_experts": EXPERTS, "num_experts_per_tok": TOP, "moe_intermediate_size": WIDTH}
_MIXTRAL = {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP, "intermediate_size": WIDTH}
_GRANITE = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 6,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.25,
    "rms_norm_eps": 0.01,  # large enough to show whether it is scaled along with the stream
    "tie_word_embeddings": True,
}
_SHARING = _GRANITE | _MIXTRAL | {"shared_intermediate_size": SHARED}
_GRANITE_4 = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
FAMILIES = {
    "mixtral": ("Mixtral", "mistral", _MIXTRAL),
    "qwen2_moe": ("Qwen2Moe", "qwen2", _QWEN | {"shared_expert_intermediate_size": SHARED}),
    "qwen3_moe": ("Qwen3Moe", "qwen3", _QWEN | {"norm_topk_prob": True}),
    "granite": ("Granite", "llama", _GRANITE),
    "granitemoe": ("GraniteMoe", "llama", _GRANITE | _MIXTRAL),
    "granitemoeshared": ("GraniteMoeShared", "llama", _SHARING),
    "granitemoehybrid": ("GraniteMoeHybrid", "llama", _SHARING | _GRANITE_4),
}
"""By model type: its class's name, the dense model whose attention it has, and its own settings."""

SINGLE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(.*)")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def tiny_mixture(model_type, **overrides):
    """-> (config, tensors). Overrides are the config's keys; `...` as a value removes the key."""
    title, dense_type, own = FAMILIES[model_type]
    dense = tiny_config(dense_type, **own | overrides)
    config = dense | {"model_type": model_type, "architectures": [f"{title}ForCausalLM"]}
    tensors, rng, hidden = tiny_tensors(dense), np.random.default_rng(1), config["hidden_size"]
    count = config.get("num_experts", config.get("num_local_experts", 0))
    width = config.get("moe_intermediate_size", config["intermediate_size"])

    def matrix(*shape):
        return np.float32(rng.normal(0, shape[-1] ** -0.5, shape))

    def network(module, width, names=_PROJECTIONS):
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return {f"{module}.{n}": matrix(*shape) for n, shape in zip(names, shapes, strict=True)}

    def joined(module, width, *stack):
        return {
            f"{module}.input_linear": matrix(*stack, 2 * width, hidden),
            f"{module}.output_linear": matrix(*stack, hidden, width),
        }

    for index in range(0 if model_type == "granite" else config["num_hidden_layers"]):
        step, block = config.get("decoder_sparse_step", 1), {}
        if index in config.get("mlp_only_layers", ()) or (index + 1) % step:
            continue
        if model_type.startswith("granite"):
            if count:
                block = joined("block_sparse_moe", width, count)
                block["block_sparse_moe.router.layer"] = matrix(count, hidden)
            if shared := config.get("shared_intermediate_size"):
                block |= joined("shared_mlp", shared)
        else:
            is_mixtral = model_type == "mixtral"
            module = "block_sparse_moe" if is_mixtral else "mlp"
            block[f"{module}.gate"] = matrix(count, hidden)
            for expert in range(count):
                names = ("w1", "w3", "w2") if is_mixtral else _PROJECTIONS
                block |= network(f"{module}.experts.{expert}", width, names)
            if shared := config.get("shared_expert_intermediate_size"):
                block |= network("mlp.shared_expert", shared)
                block["mlp.shared_expert_gate"] = matrix(1, hidden)
        for name in _PROJECTIONS:
            del tensors[f"model.layers.{index}.mlp.{name}.weight"]
        tensors |= {f"model.layers.{index}.{name}.weight": values for name, values in block.items()}
    return config, tensors


def write_mixture(folder, model_type, **overrides):
    return write_checkpoint(folder, *tiny_mixture(model_type, **overrides))


def stacked(tensors, name_of):
    """Stacks each part of the experts, under `name_of(the experts' module, projection, part)`."""
    result, stacks = {}, {}
    for name, values in tensors.items():
        if match := SINGLE_EXPERT.fullmatch(name):
            stacks.setdefault(name_of(*match.group(1, 3, 4)), {})[int(match[2])] = values
        else:
            result[name] = values
    return result | {n: np.stack([each[i] for i in sorted(each)]) for n, each in stacks.items()}


def with_gate_up_joined(tensors):
    """Lays each expert's up_proj under its gate_proj, as gate_up_proj."""
    tensors = dict(tensors)
    for gate in [name for name in tensors if SINGLE_EXPERT.fullmatch(name) and "gate_proj" in name]:
        both = tensors.pop(gate), tensors.pop(gate.replace("gate_proj", "up_proj"))
        tensors[gate.replace("gate_proj", "gate_up_proj")] = np.concatenate(both)
    return tensors
