"""A checkpoint of Mistral-7B's shape whose weights are a hole in the file, and take no disk."""

import json
import math
import shutil

from tests.support.tiny import TOKENIZER_FOLDER, tiny_config

HIDDEN, INNER, KEYS, VOCAB, LAYERS, GROUP = 4096, 14336, 1024, 32000, 32, 128
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}


def write_hollow_gptq(folder):
    tensors = {
        "model.embed_tokens.weight": ("F16", [VOCAB, HIDDEN]),
        "model.norm.weight": ("F16", [HIDDEN]),
        "lm_head.weight": ("F16", [VOCAB, HIDDEN]),
    }
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{norm}.weight"] = "F16", [HIDDEN]
        for name, (outputs, inputs) in PROJECTIONS.items():
            tensors[f"{layer}.{name}.qweight"] = "I32", [inputs // 8, outputs]
            tensors[f"{layer}.{name}.qzeros"] = "I32", [inputs // GROUP, outputs // 8]
            tensors[f"{layer}.{name}.scales"] = "F16", [inputs // GROUP, outputs]
    entries, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * (2 if dtype == "F16" else 4)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)

    config = tiny_config(
        "mistral",
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=32768,
        sliding_window=4096,
        quantization_config={"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False},
    )
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZER_FOLDER / name, folder / name)
    return folder
