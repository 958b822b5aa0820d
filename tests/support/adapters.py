"""Writes random adapters as PEFT saves them, without PyTorch. `test_lora.py` compares with PEFT."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
EVERY_PROJECTION = (*ATTENTION, "gate_proj", "up_proj", "down_proj")
NEW_TOKEN, NEW_ID = "<|fact|>", 512


def write_lora(base, folder, targets=EVERY_PROJECTION, rank=8, saved=(), seed=0, rows=None):
    """Adapts the checkpoint `base`. `saved` modules are trained whole, with `rows` if given."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, values in load_file(base / "model.safetensors").items():
        module, _, part = f"base_model.model.{name}".rpartition(".")
        if module.endswith(tuple(saved)):
            values = np.resize(values, (rows or len(values), *values.shape[1:]))
            tensors[f"{module}.{part}"] = values * rng.uniform(0.6, 1.4, values.shape)
        elif module.endswith(tuple(targets)) and part in ("weight", "weight_shape"):
            outputs, inputs = values.shape if part == "weight" else values
            tensors[f"{module}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (rank, inputs))
            tensors[f"{module}.lora_B.weight"] = rng.normal(0, 0.2 * rank**-0.5, (outputs, rank))
    folder.mkdir(parents=True)
    tensors = {name: values.astype(np.float32) for name, values in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 1.5 * rank}
    config |= {"target_modules": list(targets), "modules_to_save": list(saved)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_with_new_token(base, folder, **options):
    """Writes an adapter with a larger vocabulary, a tokenizer and a chat template of its own."""
    write_lora(base, folder, saved=("embed_tokens", "lm_head"), rows=NEW_ID + 1, **options)
    tokenizer = json.loads((base / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    added.append(added[0] | {"id": NEW_ID, "content": NEW_TOKEN, "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(base / "tokenizer_config.json", folder)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}" + NEW_TOKEN
    (folder / "chat_template.jinja").write_text(template)
    return folder


def write_each_kind(base, folder):
    """Returns adapters by name: three that share a pass, then two with passes of their own."""
    return {
        "wide": write_lora(base, folder / "wide", rank=19),
        "narrow": write_lora(base, folder / "narrow", ("q_proj", "v_proj"), rank=1, seed=1),
        "head": write_lora(base, folder / "head", ("down_proj", "lm_head"), seed=2),
        "norms": write_lora(base, folder / "norms", saved=("input_layernorm",), seed=3),
        "token": write_with_new_token(base, folder / "token", seed=4),
    }


def write_gguf_lora(peft, head_dim):
    """Converts an adapter of a Llama as llama.cpp does, into its own folder."""
    import gguf

    writer = gguf.GGUFWriter(path := peft / "adapter-F32-LoRA.gguf", "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    alpha = json.loads((peft / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 8)
    for name, values in load_file(peft / "adapter_model.safetensors").items():
        module, _, factor = name.removeprefix("base_model.model.").partition(".lora_")
        if factor == "B.weight" and module.endswith(("q_proj", "k_proj")):
            halves = values.reshape(-1, 2, head_dim // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_{factor[0].lower()}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
