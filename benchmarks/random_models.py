"""Writes checkpoints with random weights, in each format's own layout.

They have Mistral-7B's shape, except for one mixture of experts, which has Qwen3-30B-A3B's.
"""

import json
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as GgufType
from safetensors.numpy import save_file
from tokenizers.pre_tokenizers import ByteLevel

from halfbyte.quant.on_load import NF4
from halfbyte.quant.weight import Array

VOCAB, HIDDEN, INNER, HEADS, KV_HEADS, CONTEXT = 32_000, 4096, 14_336, 32, 8, 32_768
KEYS = HIDDEN // HEADS * KV_HEADS
TOKENIZER = Path(str(files("mistral_common") / "data" / "tokenizer.model.v1"))

# Hugging Face's name, GGUF's name, outputs, inputs
MATRICES = [
    ("self_attn.q_proj", "attn_q", HIDDEN, HIDDEN),
    ("self_attn.k_proj", "attn_k", KEYS, HIDDEN),
    ("self_attn.v_proj", "attn_v", KEYS, HIDDEN),
    ("self_attn.o_proj", "attn_output", HIDDEN, HIDDEN),
    ("mlp.gate_proj", "ffn_gate", INNER, HIDDEN),
    ("mlp.up_proj", "ffn_up", INNER, HIDDEN),
    ("mlp.down_proj", "ffn_down", HIDDEN, INNER),
]

Packer = Callable[[int, int], dict[str, Array]]
_rng = np.random.default_rng(0)


def _random(dtype: Any, *shape: int) -> Array:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(_rng.bytes(size)), dtype).reshape(shape)


def _scales(*shape: int, size: float = 0.003) -> Array:
    return (size * (0.5 + _rng.random(shape, np.float32))).astype(np.float16)


def gptq(outputs: int, inputs: int, group: int, act_order: bool) -> dict[str, Array]:
    index = np.arange(inputs, dtype=np.int32) // group
    return {
        "qweight": _random(np.int32, inputs // 8, outputs),
        "qzeros": np.full((inputs // group, outputs // 8), 0x77777777, np.int32),
        "scales": _scales(inputs // group, outputs),
        # Matrices that share their inputs share their order, as they do when GPTQ writes them.
        "g_idx": np.random.default_rng(inputs).permutation(index) if act_order else index,
    }


def _awq(outputs: int, inputs: int) -> dict[str, Array]:
    return {
        "qweight": _random(np.int32, inputs, outputs // 8),
        "qzeros": _random(np.int32, inputs // 128, outputs // 8),
        "scales": _scales(inputs // 128, outputs),
    }


def _nf4(outputs: int, inputs: int) -> dict[str, Array]:
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float16", "shape": [outputs, inputs]}
    return {
        "weight": _random(np.uint8, outputs * inputs // 2, 1),
        "weight.absmax": _scales(outputs * inputs // 64, size=0.03).astype(np.float32),
        "weight.quant_map": NF4,
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), np.uint8),
    }


def _float8(outputs: int, inputs: int) -> dict[str, Array]:
    codes = _random(np.uint8, outputs, inputs) & 0xFE  # an odd code can be NaN
    return {
        "weight": codes.view(ml_dtypes.float8_e4m3fn),
        "weight_scale": _scales(outputs, 1, size=2e-4),
    }


def _compressed_tensors(outputs: int, inputs: int) -> dict[str, Array]:
    return {
        "weight_packed": _random(np.int32, outputs, inputs // 8),
        "weight_scale": _scales(outputs, inputs // 128),
        "weight_shape": np.array([outputs, inputs]),
    }


def _write_folder(path: Path, layers: int, packer: Packer, quantization: dict[str, Any]) -> None:
    path.mkdir()
    ends, ones = _scales(VOCAB, HIDDEN, size=0.02) - np.float16(0.02), np.ones(HIDDEN, np.float16)
    tensors = {"model.embed_tokens.weight": ends, "lm_head.weight": ends, "model.norm.weight": ones}
    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for name, _, outputs, inputs in MATRICES:
        layer |= {f"{name}.{part}": values for part, values in packer(outputs, inputs).items()}
    for index in range(layers):
        tensors |= {f"model.layers.{index}.{name}": values for name, values in layer.items()}
    save_file(tensors, path / "model.safetensors")
    config = {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": CONTEXT,
        "rope_theta": 1e6,
        "sliding_window": None,
        "quantization_config": quantization,
    }
    (path / "config.json").write_text(json.dumps(config))
    shutil.copyfile(TOKENIZER, path / "tokenizer.model")


@dataclass(frozen=True)
class _GgufModel:
    architecture: str
    vocab: int
    hidden: int
    sizes: dict[str, int]  # its other metadata
    matrices: dict[str, tuple[int, ...]]  # a layer's, with their shapes
    floats: Callable[[], dict[str, Array]] = dict  # makes a layer's other tensors, but two norms


_MISTRAL_7B = _GgufModel(
    "llama",
    VOCAB,
    HIDDEN,
    {
        "feed_forward_length": INNER,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
    },
    {name: (outputs, inputs) for _, name, outputs, inputs in MATRICES},
)


def _qwen3_moe_floats() -> dict[str, Array]:
    """The router's rows differ in length, so some experts are favoured, as in a trained model."""
    router = _rng.normal(size=(128, 2048)) * _rng.lognormal(np.log(0.02), 0.2, (128, 1))
    ones = np.ones(128, np.float32)
    return {"ffn_gate_inp": router.astype(np.float32), "attn_q_norm": ones, "attn_k_norm": ones}


_QWEN3_30B_A3B = _GgufModel(
    "qwen3moe",
    151_936,
    2048,
    {
        "feed_forward_length": 6144,
        "attention.head_count": 32,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "expert_count": 128,
        "expert_used_count": 8,
        "expert_feed_forward_length": 768,
    },
    {
        "attn_q": (4096, 2048),
        "attn_k": (512, 2048),
        "attn_v": (512, 2048),
        "attn_output": (2048, 4096),
        "ffn_gate_exps": (128, 768, 2048),
        "ffn_up_exps": (128, 768, 2048),
        "ffn_down_exps": (128, 2048, 768),
    },
    _qwen3_moe_floats,
)

# Where a block has its float16 scale, and a size that keeps the weights near 0.02.
_GGUF_SCALES = {
    GgufType.Q4_0: (0, 3e-3),
    GgufType.Q8_0: (0, 2e-4),
    GgufType.Q4_K: (0, 1e-4),
    GgufType.Q6_K: (208, 1e-5),
    GgufType.IQ1_S: (0, 2e-3),
    GgufType.IQ2_XXS: (0, 4e-4),
    GgufType.IQ2_XS: (0, 4e-4),
    GgufType.IQ2_S: (0, 4e-4),
    GgufType.IQ3_XXS: (0, 1e-4),
    GgufType.IQ3_S: (0, 1e-4),
}
IQ_MODELS = {
    f"{name.lower()}.gguf": GgufType[name]
    for name in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "MXFP4")
}
_MIXES = {GgufType.Q4_K: "Q4_K_M", GgufType.MXFP4: "MXFP4_MOE"}
# Embeddings outweigh what the layers add to them. Otherwise all tokens would soon look alike to a
# router, and take the same few experts.
_EMBEDDING_GAIN = 50


@cache
def _blocks(kind: GgufType, *shape: int, gain: float) -> Array:
    if kind == GgufType.BF16:
        weights = gain * (0.04 * _rng.random(shape, np.float32) - 0.02)
        return weights.astype(ml_dtypes.bfloat16).view(np.uint8)
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = _random(np.uint8, math.prod(shape) // columns, size)
    _set_scales(blocks, kind, gain)
    return blocks.reshape(*shape[:-1], -1)


def _set_scales(blocks: Array, kind: GgufType, gain: float) -> None:
    if kind == GgufType.MXFP4:
        blocks[:, 0] = 127 + np.log2(_scales(len(blocks), size=gain * 0.01))
    elif kind == GgufType.IQ1_M:  # its scale is the top nibbles of its last four 16-bit words
        scales = _scales(len(blocks), 1, size=gain * 2e-3).view(np.uint16)
        blocks[:, 49::2] = blocks[:, 49::2] % 16 | (scales >> np.arange(0, 16, 4)) % 16 * 16
    else:
        place, magnitude = _GGUF_SCALES[kind]
        scales = _scales(len(blocks), 1, size=gain * magnitude)
        blocks[:, place : place + 2] = scales.view(np.uint8)
    if kind == GgufType.Q4_K:  # each group's offset is 7.5 times its scale, so weights average zero
        blocks[:, 2:4] = (7.5 * scales).view(np.uint8)
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], blocks[:, 12:16] % 16 * 17


def _add_tokenizer(writer: gguf.GGUFWriter, vocab: int) -> None:
    """Adds bytes and short runs of them as a GPT-2 tokenizer, the only kind that OpenVINO reads."""
    special, alphabet = ["<unk>", "<s>", "</s>"], sorted(ByteLevel.alphabet())
    pairs = list(product(alphabet, repeat=2))
    triples = product(map("".join, pairs), alphabet)
    merges = list(islice(chain(pairs, triples), vocab - len(special) - len(alphabet)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*special, *alphabet, *map("".join, merges)])
    writer.add_token_merges([*map(" ".join, merges)])
    types = [gguf.TokenType.CONTROL] * len(special)
    writer.add_token_types(types + [gguf.TokenType.NORMAL] * (vocab - len(special)))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def _write_gguf(path: Path, layers: int, kind: GgufType, model: _GgufModel = _MISTRAL_7B) -> None:
    """Q4_K stands for the mix Q4_K_M: its head, and two matrices of half its layers, are Q6_K."""
    mix, wider = _MIXES.get(kind, kind.name), GgufType.Q6_K if kind == GgufType.Q4_K else kind
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mix}"])
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(model.hidden)
    writer.add_block_count(layers)
    for key, size in model.sizes.items():
        writer.add_uint32(f"{model.architecture}.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e6)
    _add_tokenizer(writer, model.vocab)

    def add_matrix(name: str, kind: GgufType, *shape: int, gain: float = 1) -> None:
        writer.add_tensor(f"{name}.weight", _blocks(kind, *shape, gain=gain), raw_dtype=kind)

    ones = np.ones(model.hidden, np.float32)
    add_matrix("token_embd", kind, model.vocab, model.hidden, gain=_EMBEDDING_GAIN)
    add_matrix("output", wider, model.vocab, model.hidden)
    writer.add_tensor("output_norm.weight", ones)
    for index in range(layers):
        for name, shape in model.matrices.items():
            is_wider = index % 2 and name.startswith(("attn_v", "ffn_down"))
            add_matrix(f"blk.{index}.{name}", wider if is_wider else kind, *shape)
        for name, values in {"attn_norm": ones, "ffn_norm": ones, **model.floats()}.items():
            writer.add_tensor(f"blk.{index}.{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _folder(packer: Packer, **quantization: Any) -> Callable[[Path, int], None]:
    return partial(_write_folder, packer=packer, quantization=quantization)


_WRITERS: dict[str, Callable[[Path, int], None]] = {
    "gptq-g128": _folder(partial(gptq, group=128, act_order=False), quant_method="gptq"),
    "gptq-g32-act-order": _folder(partial(gptq, group=32, act_order=True), quant_method="gptq"),
    "awq-g128": _folder(_awq, quant_method="awq"),
    "bnb-nf4": _folder(_nf4, quant_method="bitsandbytes"),
    "ct-w4a16": _folder(_compressed_tensors, quant_method="compressed-tensors"),
    "ct-fp8": _folder(_float8, quant_method="compressed-tensors"),
    "bf16.gguf": partial(_write_gguf, kind=GgufType.BF16),
    "q4_0.gguf": partial(_write_gguf, kind=GgufType.Q4_0),
    "q4_k_m.gguf": partial(_write_gguf, kind=GgufType.Q4_K),
    "q6_k.gguf": partial(_write_gguf, kind=GgufType.Q6_K),
    "q8_0.gguf": partial(_write_gguf, kind=GgufType.Q8_0),
    **{name: partial(_write_gguf, kind=kind) for name, kind in IQ_MODELS.items()},
    "moe-q4_k_m.gguf": partial(_write_gguf, kind=GgufType.Q4_K, model=_QWEN3_30B_A3B),
}


def random_model(folder: Path, name: str, layers: int) -> Path:
    """The checkpoint's path. It is written only if `folder` does not hold it yet."""
    path = folder / f"{layers}-layers-{name}"
    if not path.exists():
        unfinished = folder / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        _WRITERS[name](unfinished / name, layers)
        (unfinished / name).rename(path)
    return path
