"""Each layout's names for the tower and the projector. Top-level roles are `VisionPlan`'s."""

from halfbyte.checkpoint.names import MISTRAL as MISTRAL_TEXT
from halfbyte.checkpoint.names import NameMap

HUGGING_FACE = NameMap(
    "Hugging Face",
    {
        "vision_tower.patch_conv": "patches",
        "vision_tower.ln_pre": "first_norm",
        "multi_modal_projector.norm": "projector_norm",
        "multi_modal_projector.patch_merger.merging_layer": "merger",
        "multi_modal_projector.linear_1": "projector_in",
        "multi_modal_projector.linear_2": "projector_out",
    },
    "vision_tower.transformer.layers",
    {
        "attention_norm": "attention_norm",
        "attention.q_proj": "q",
        "attention.k_proj": "k",
        "attention.v_proj": "v",
        "attention.o_proj": "o",
        "ffn_norm": "mlp_norm",
        "feed_forward.gate_proj": "gate",
        "feed_forward.up_proj": "up",
        "feed_forward.down_proj": "down",
    },
    optional_prefix=r"(model\.)*",
)
MISTRAL = NameMap(
    "Mistral",
    {
        "vision_encoder.patch_conv": "patches",
        "vision_encoder.ln_pre": "first_norm",
        "pre_mm_projector_norm": "projector_norm",
        "patch_merger.merging_layer": "merger",
        "vision_language_adapter.w_in": "projector_in",
        "vision_language_adapter.w_out": "projector_out",
    },
    "vision_encoder.transformer.layers",
    MISTRAL_TEXT.in_layer,
)
GGUF = NameMap(
    "GGUF",
    {
        "v.patch_embd": "patches",
        "v.pre_ln": "first_norm",
        "mm.input_norm": "projector_norm",
        "mm.patch_merger": "merger",
        "mm.1": "projector_in",
        "mm.2": "projector_out",
    },
    "v.blk",
    {
        "ln1": "attention_norm",
        "attn_q": "q",
        "attn_k": "k",
        "attn_v": "v",
        "attn_out": "o",
        "ln2": "mlp_norm",
        "ffn_gate": "gate",
        "ffn_up": "up",
        "ffn_down": "down",
    },
)
