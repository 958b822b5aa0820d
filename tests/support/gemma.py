"""Tiny random Gemmas, as transformers computes them."""

import re
from copy import deepcopy

SLIDING, FULL = "sliding_attention", "full_attention"
_COMMON = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "sliding_window": 9,
    "max_position_embeddings": 512,
}
_GEMMA_4 = _COMMON | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "global_head_dim": 32,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "num_global_key_value_heads": 1,
}
CONFIGS = {
    "3": {
        **_COMMON,
        "model_type": "gemma3_text",
        "hidden_size": 96,
        "num_hidden_layers": 3,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 50,
        "rope_theta": 300.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "dense": _GEMMA_4 | {"attention_k_eq_v": True},
    "e": {
        **_GEMMA_4,
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 512,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "moe": {
        **_GEMMA_4,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
}


def reference(config, tensors=None):
    """transformers' model, with these tensors or with random ones."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**deepcopy(config))
    model = transformers.AutoModelForCausalLM.from_config(settings, experts_implementation="eager")
    base = 1 if config["model_type"] == "gemma3_text" else 0
    for name, values in _stored(model).items():
        if tensors:
            values.copy_(torch.tensor(tensors[name]))
        elif values.ndim == 1 and not name.endswith("bias"):
            gain = 0.5 if "self_attn" in name else 1  # or unscaled scores would be too sharp
            values.uniform_(0.5 * gain - base, 1.5 * gain - base)
        else:
            values.normal_(std=values.shape[-1] ** -0.5)
    return model.eval()


def tensors_of(model):
    return {name: values.numpy().copy() for name, values in _stored(model).items()}


def with_huge_stream(tensors, kind):
    """Takes the residual stream past 65,504, as in the real models."""
    base, tensors = int(kind == "3"), deepcopy(tensors)
    for name, values in tensors.items():
        if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            values[:] = (values + base) * 1e5 - base
    return tensors


def with_outliers(tensors, kind):
    """The same function, with one channel 300 times as large after each norm before a block."""
    base, tensors = int(kind == "3"), deepcopy(tensors)
    for name, values in tensors.items():
        if re.search(r"\.(input|pre_feedforward)_layernorm", name):
            values[5] = (values[5] + base) * 300 - base
        elif re.search(r"\.(q|k|v|gate|up|gate_up)_proj", name):
            values[..., 5] /= 300
    return tensors


def _stored(model):
    tied = model.config.tie_word_embeddings
    return {n: v for n, v in model.state_dict().items() if not (tied and n == "lm_head.weight")}
