"""A LoRA adapter in GGUF form, as llama.cpp's convert_lora_to_gguf.py writes it.

NAME.weight.lora_a  [rank, inputs], but [vocab, rank] for the embedding
NAME.weight.lora_b  [outputs, rank]

Names and the order of rows are those of a GGUF model. The scale is `adapter.lora.alpha` over each
matrix's own rank, or 1 if alpha is 0.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from halfbyte.checkpoint.adapter_config import AdapterConfig
from halfbyte.checkpoint.containers.container import Container, Tensor
from halfbyte.checkpoint.raw_config import RawConfig, is_number
from halfbyte.errors import CheckpointError

_PEFT_PARTS = {"weight.lora_a": "lora_A.weight", "weight.lora_b": "lora_B.weight"}
_EMBEDDING_PARTS = {"weight.lora_a": "lora_embedding_A", "weight.lora_b": "lora_embedding_B"}


@dataclass(frozen=True)
class GgufAdapterConfig(AdapterConfig):
    """It targets whichever modules it has tensors for."""

    architecture: str
    alpha: float
    ranks: Mapping[str, int]  # by module

    def rank(self, module: str) -> int:
        return self.ranks.get(module, 1)

    def scale(self, module: str) -> float:
        return self.alpha / self.rank(module) if self.alpha else 1.0


def read_gguf_adapter(stored: Container) -> tuple[GgufAdapterConfig, dict[str, Tensor]]:
    """Returns its config, and its tensors with their parts named as PEFT names them."""
    metadata = RawConfig(stored.metadata, stored.file)
    if metadata.text("general.type", "model") != "adapter":
        raise CheckpointError(
            f"{stored.file} is not an adapter. Give a file from convert_lora_to_gguf.py, or the "
            "folder that PEFT wrote."
        )
    metadata.require({"adapter.type": ("lora",), "adapter.alora.invocation_tokens": ()})
    if not is_number(alpha := metadata.get("adapter.lora.alpha", 0)) or not abs(alpha) < 1e38:
        metadata.reject("adapter.lora.alpha", "a number")
    tensors, ranks = {}, dict[str, int]()
    for name, tensor in stored.tensors.items():
        module, weight, factor = name.partition(".weight")
        parts = _EMBEDDING_PARTS if module == "token_embd" else _PEFT_PARTS
        if part := parts.get(f"{weight}{factor}"[1:]):
            name = f"{module}.{part}"
        if factor == ".lora_b" and tensor.shape and tensor.shape[-1]:
            ranks[module] = tensor.shape[-1]
        tensors[name] = replace(tensor, name=name)
    architecture = metadata.text("general.architecture")
    return GgufAdapterConfig(RawConfig({}, stored.file), architecture, alpha, ranks), tensors
