"""Writes GGUF files with random weights, in the shapes of published models."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as GgufType
from tokenizers.pre_tokenizers import ByteLevel

from halfbyte.quant.weight import Array

CONTEXT = 32_768
Layer = dict[str, tuple[int, ...] | Array]
"""By name, the shape of a quantized matrix, or the values of any other tensor."""

_rng = np.random.default_rng(0)


def random_bits(dtype: Any, *shape: int) -> Array:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(_rng.bytes(size)), dtype).reshape(shape)


def random_scales(*shape: int, size: float = 0.003) -> Array:
    return (size * (0.5 + _rng.random(shape, np.float32))).astype(np.float16)


@dataclass(frozen=True)
class Shape:
    architecture: str
    vocab: int
    hidden: int
    metadata: Callable[[int], dict[str, Any]]  # the rest of it, given the number of layers
    layer: Callable[[int], Layer]  # given its number
    period: int = 1  # of the pattern of its layers
    tied: bool = False
    rope_freqs: Array | None = None


def _weights(**tensors: tuple[int, ...] | Array) -> Layer:
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def _norms(size: int, *names: str, gain: float = 1) -> Layer:
    return _weights(**dict.fromkeys(names, np.full(size, gain)))


def _attention(hidden: int, queries: int, keys: int) -> Layer:
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    return _weights(**{f"attn_{n}": s for n, s in shapes.items()}, attn_output=(hidden, queries))


def _network(hidden: int, inner: int) -> Layer:
    return _weights(ffn_gate=(inner, hidden), ffn_up=(inner, hidden), ffn_down=(hidden, inner))


def _experts(hidden: int, inner: int, count: int) -> Layer:
    """The router's rows differ in length, so some experts are favoured, as in a trained model."""
    router = _rng.normal(size=(count, hidden)) * _rng.lognormal(np.log(0.02), 0.2, (count, 1))
    one = _network(hidden, inner).items()
    return {n.replace(".", "_exps."): (count, *s) for n, s in one} | _weights(ffn_gate_inp=router)


def _sizes(inner: int, heads: int, kv_heads: Any, dim: int) -> dict[str, Any]:
    return {
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": dim,
        "attention.value_length": dim,
    }


def _routing(top: int, count: int, inner: int) -> dict[str, Any]:
    return {"expert_used_count": top, "expert_count": count, "expert_feed_forward_length": inner}


def _mistral_layer(_: int) -> Layer:
    return (
        _attention(4096, 4096, 1024)
        | _network(4096, 14_336)
        | _norms(4096, "attn_norm", "ffn_norm")
    )


def _qwen3_moe_layer(_: int) -> Layer:
    norms = _norms(2048, "attn_norm", "ffn_norm") | _norms(128, "attn_q_norm", "attn_k_norm")
    return _attention(2048, 4096, 512) | _experts(2048, 768, 128) | norms


def _qwen3_5_metadata(_: int) -> dict[str, Any]:
    return _sizes(12_288, 16, 4, 256) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
    }


def _qwen3_5_layer(index: int) -> Layer:
    layer = _network(4096, 12_288) | _norms(4096, "attn_norm", "post_attention_norm")
    if index % 4 == 3:
        layer |= _attention(4096, 4096, 1024) | _norms(256, "attn_q_norm", "attn_k_norm")
        return layer | _weights(attn_q=(8192, 4096))
    layer |= {"ssm_a": -_rng.uniform(0.01, 1, 32), "ssm_dt.bias": _rng.normal(-2, 1, 32)}
    return layer | _weights(
        attn_qkv=(8192, 4096),
        attn_gate=(4096, 4096),
        ssm_beta=(32, 4096),
        ssm_alpha=(32, 4096),
        ssm_conv1d=_rng.normal(0, 0.5, (8192, 4)),
        ssm_norm=np.ones(128),
        ssm_out=(4096, 4096),
    )


def _gemma4_metadata(layers: int) -> dict[str, Any]:
    sliding = [index % 6 < 5 for index in range(layers)]
    return {
        **_sizes(2112, 16, [8 if slides else 2 for slides in sliding], 512),
        **_routing(8, 128, 704),
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": sliding,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "rope.freq_base_swa": 1e4,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    }


def _gemma4_layer(index: int) -> Layer:
    dim, kv_heads = (256, 8) if index % 6 < 5 else (512, 2)
    layer = {
        **_attention(2816, 16 * dim, kv_heads * dim),
        **_network(2816, 2112),
        **_experts(2816, 704, 128),
        **_norms(dim, "attn_q_norm", "attn_k_norm", gain=dim**-0.25),
        **_norms(2816, "attn_norm", "ffn_norm", "pre_ffw_norm_2"),
        **_norms(2816, "post_ffw_norm_1", "post_ffw_norm_2"),
        **_norms(2816, "post_attention_norm", "post_ffw_norm", gain=0.2),
        **_norms(1, "layer_output_scale"),
        "ffn_gate_inp.scale": np.full(2816, 2816**0.5),
        "ffn_down_exps.scale": np.ones(128),
        "ffn_gate_up_exps.weight": (128, 1408, 2816),
    }
    absent = "ffn_gate_exps", "ffn_up_exps", *(["attn_v"] if dim == 512 else [])
    return {name: tensor for name, tensor in layer.items() if not name.startswith(absent)}


def _gpt_oss_metadata(_: int) -> dict[str, Any]:
    return _sizes(2880, 64, 8, 64) | _routing(4, 32, 2880) | {"attention.sliding_window": 128}


def _gpt_oss_layer(_: int) -> Layer:
    layer = _attention(2880, 4096, 512) | _experts(2880, 2880, 32)
    for name, tensor in list(layer.items()):
        shape = tensor if isinstance(tensor, tuple) else tensor.shape
        layer[name.replace("weight", "bias")] = _rng.normal(0, 0.02, shape[:-1])
    return layer | _norms(2880, "attn_norm", "post_attention_norm") | _norms(64, "attn_sinks")


MISTRAL_7B = Shape("llama", 32_000, 4096, lambda _: _sizes(14_336, 32, 8, 128), _mistral_layer)
QWEN3_30B_A3B = Shape(
    "qwen3moe",
    151_936,
    2048,
    lambda _: _sizes(6144, 32, 4, 128) | _routing(8, 128, 768),
    _qwen3_moe_layer,
)
QWEN3_5_9B = Shape("qwen35", 248_320, 4096, _qwen3_5_metadata, _qwen3_5_layer, period=4)
GEMMA4_26B_A4B = Shape(
    "gemma4",
    262_144,
    2816,
    _gemma4_metadata,
    _gemma4_layer,
    period=6,
    tied=True,
    rope_freqs=np.where(np.arange(256) < 64, 1, 1e30),
)
GPT_OSS_20B = Shape("gpt-oss", 201_088, 2880, _gpt_oss_metadata, _gpt_oss_layer, period=2)

# Where a block has its float16 scale, and a size that keeps the weights near 0.02.
_GGUF_SCALES = {
    GgufType.Q4_0: (0, 3e-3),
    GgufType.Q5_0: (0, 1.5e-3),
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
    blocks = random_bits(np.uint8, math.prod(shape) // columns, size)
    _set_scales(blocks, kind, gain)
    return blocks.reshape(*shape[:-1], -1)


def _set_scales(blocks: Array, kind: GgufType, gain: float) -> None:
    if kind == GgufType.MXFP4:
        blocks[:, 0] = 127 + np.log2(random_scales(len(blocks), size=gain * 0.01))
    elif kind == GgufType.IQ1_M:  # its scale is the top nibbles of its last four 16-bit words
        scales = random_scales(len(blocks), 1, size=gain * 2e-3).view(np.uint16)
        blocks[:, 49::2] = blocks[:, 49::2] % 16 | (scales >> np.arange(0, 16, 4)) % 16 * 16
    else:
        place, magnitude = _GGUF_SCALES[kind]
        scales = random_scales(len(blocks), 1, size=gain * magnitude)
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


def _type_of(shape: tuple[int, ...], kind: GgufType, is_wider: bool) -> GgufType:
    """Follows llama.cpp's mixes. Q4_K stands for Q4_K_M, and `is_wider` picks its Q6_K matrices."""
    if kind != GgufType.Q4_K:
        return kind
    if shape[-1] % 256:
        return GgufType.Q8_0 if is_wider else GgufType.Q5_0
    return GgufType.Q6_K if is_wider else kind


def write_gguf(
    path: Path,
    layers: int,
    kind: GgufType,
    model: Shape = MISTRAL_7B,
    experts: GgufType | None = None,
) -> None:
    """Writes whole periods of the model's layers. Experts may have a type of their own."""
    layers, mixed = -(-layers // model.period) * model.period, experts or kind
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{_MIXES.get(mixed, mixed.name)}"])
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(model.hidden)
    writer.add_block_count(layers)
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in model.metadata(layers).items():
        adders[type(value)](f"{model.architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e6)
    _add_tokenizer(writer, model.vocab)

    def add(name: str, tensor: tuple[int, ...] | Array, is_wider: bool, gain: float = 1) -> None:
        if not isinstance(tensor, tuple):
            return writer.add_tensor(name, tensor.astype(np.float32))
        own = _type_of(tensor, mixed if "_exps" in name else kind, is_wider)
        return writer.add_tensor(name, _blocks(own, *tensor, gain=gain), raw_dtype=own)

    ends = model.vocab, model.hidden
    if model.tied:  # Gemma, which enlarges its embeddings itself
        add("token_embd.weight", ends, True)
    else:
        add("token_embd.weight", ends, False, _EMBEDDING_GAIN)
        add("output.weight", ends, True)
    add("output_norm.weight", np.ones(model.hidden), False)
    if model.rope_freqs is not None:
        add("rope_freqs.weight", model.rope_freqs, False)
    for index in range(layers):
        for name, tensor in model.layer(index).items():
            is_wider = index % 2 == 1 and name.startswith(("attn_v", "ffn_down"))
            add(f"blk.{index}.{name}", tensor, is_wider)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
