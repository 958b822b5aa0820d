"""Maps each layout's tensor names onto the decoder's slots.

A tensor's name is a module, which fills a slot, and then a part of that module: `weight`, `bias`,
`qzeros`, `weight.absmax`, `lora_A.weight`. What the parts mean is for `quant` to say.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.errors import CheckpointError


class Slot(NamedTuple):
    role: str  # a field of LayerPlan, or of LoadPlan or VisionPlan if there is no layer
    layer: int | None = None


EMBEDDING, FINAL_NORM, HEAD = Slot("embedding"), Slot("final_norm"), Slot("head")

# What training frameworks leave in names: DDP, torch.compile, FSDP, checkpointing, PEFT, TRL.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module"
    r"|base_model\.model|base_layer|pretrained_model)\."
)
_VISION = re.compile(
    r"(model\.)*(vision_tower|multi_modal_projector|vision_encoder|vision_language_adapter"
    r"|patch_merger|pre_mm_projector_norm)\."
)
_HARMLESS = re.compile(
    # Tables that follow from the config.
    r"(.*\.)?(rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)|rope\.freqs|rope)"
    r"|.*\.patch_positional_embedding\.inv_freq"
    # Calibration for an 8-bit cache or attention, which are not used.
    r"|.*\.(self_attn|attention|k_proj|v_proj)\.(k|v|q|kv|prob)_(scale|zero_point)"
    r"|.*_fake_quantizer\.qscale_act"
    # Settings stored as tensors, and training state.
    r"|gptq_bits|gptq_groupsize|.*\._extra_state|(optim|v_head)\..*"
)
_EXPERTS = re.compile(r"experts|block_sparse_moe|_exps\.|ffn_gate_inp|ffn_(gate|up|down)\.\d")


@dataclass(frozen=True)
class NameMap:
    layout: str
    top: Mapping[str, str]  # module -> role
    layer_prefix: str
    in_layer: Mapping[str, str]
    optional_prefix: str = ""  # a pattern for what may stand before any name

    def spell(self, slot: Slot) -> str:
        modules = self.top if slot.layer is None else self.in_layer
        module = next((name for name, role in modules.items() if role == slot.role), slot.role)
        return module if slot.layer is None else f"{self.layer_prefix}.{slot.layer}.{module}"

    def parse(self, name: str) -> tuple[Slot, str] | None:
        """The slot and the part, for a name without wrappers."""
        name = re.sub(f"^({self.optional_prefix})", "", name)
        inside = re.fullmatch(rf"{re.escape(self.layer_prefix)}\.([0-9]{{1,6}})\.(.*)", name)
        layer, rest = (int(inside[1]), inside[2]) if inside else (None, name)
        for module, role in (self.in_layer if inside else self.top).items():
            if rest.startswith(f"{module}."):
                return Slot(role, layer), rest[len(module) + 1 :]
        return None


HUGGING_FACE = NameMap(
    "Hugging Face",
    {"embed_tokens": "embedding", "norm": "final_norm", "lm_head": "head"},
    "layers",
    {
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "q",
        "self_attn.k_proj": "k",
        "self_attn.v_proj": "v",
        "self_attn.o_proj": "o",
        "self_attn.q_norm": "q_norm",
        "self_attn.k_norm": "k_norm",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_proj": "gate",
        "mlp.up_proj": "up",
        "mlp.down_proj": "down",
    },
    optional_prefix=r"((model|language_model)\.)*",
)
GGUF = NameMap(
    "GGUF",
    {"token_embd": "embedding", "output_norm": "final_norm", "output": "head"},
    "blk",
    {
        "attn_norm": "attention_norm",
        "attn_q": "q",
        "attn_k": "k",
        "attn_v": "v",
        "attn_output": "o",
        "attn_q_norm": "q_norm",
        "attn_k_norm": "k_norm",
        "ffn_norm": "mlp_norm",
        "ffn_gate": "gate",
        "ffn_up": "up",
        "ffn_down": "down",
    },
)
MISTRAL = NameMap(
    "Mistral",
    {"tok_embeddings": "embedding", "norm": "final_norm", "output": "head"},
    "layers",
    {
        "attention_norm": "attention_norm",
        "attention.wq": "q",
        "attention.wk": "k",
        "attention.wv": "v",
        "attention.wo": "o",
        "ffn_norm": "mlp_norm",
        "feed_forward.w1": "gate",
        "feed_forward.w2": "down",
        "feed_forward.w3": "up",
    },
)
OPENNMT = NameMap(
    "OpenNMT-py",
    {
        "decoder.embeddings.make_embedding.emb_luts.0": "embedding",
        "decoder.layer_norm": "final_norm",
        "generator": "head",
    },
    "decoder.transformer_layers",
    {
        "layer_norm_1": "attention_norm",
        "self_attn.linear_query": "q",
        "self_attn.linear_keys": "k",
        "self_attn.linear_values": "v",
        "self_attn.final_linear": "o",
        "feed_forward.layer_norm": "mlp_norm",
        "feed_forward.w_1": "gate",
        "feed_forward.w_2": "down",
        "feed_forward.w_3": "up",
    },
    optional_prefix=r"model\.",
)

Modules = dict[Slot, dict[str, Tensor]]


def unwrap(name: str) -> str:
    return _WRAPPERS.sub("", name)


def is_vision(name: str) -> bool:
    return _VISION.match(unwrap(name)) is not None


def split_off_vision(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """(the language model's, the vision part's)"""
    vision = {name: tensor for name, tensor in tensors.items() if is_vision(name)}
    return {name: tensor for name, tensor in tensors.items() if name not in vision}, vision


def sort_into_slots(tensors: Mapping[str, Tensor], names: NameMap) -> Modules:
    """Every tensor fills a slot, is known to be harmless, or is refused."""
    modules: Modules = {}
    for tensor in tensors.values():
        name = unwrap(tensor.name)
        if _HARMLESS.fullmatch(name):
            continue
        if _EXPERTS.search(name):
            raise CheckpointError(
                f"{tensor.file}: {tensor.name} belongs to a mixture of experts, which is not "
                "supported. Use a dense model."
            )
        parsed = names.parse(name)
        if parsed is None:
            raise unexpected(tensor)
        slot, part = parsed
        first = modules.setdefault(slot, {}).setdefault(part, tensor)
        if first is not tensor:
            raise CheckpointError(
                f"{tensor.file}: {first.name} and {tensor.name} are the same weight under two "
                "names. Save the model again with one of them."
            )
    return modules


def unexpected(tensor: Tensor) -> CheckpointError:
    return CheckpointError(
        f"{tensor.file}: {tensor.name} has no place in the model that the config describes, and "
        "ignoring it could give wrong answers. Check that the config and the weights belong "
        "together and are a plain Llama, Mistral or Qwen model."
    )
