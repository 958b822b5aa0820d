"""What other servers' quantization flags mean here.

Some ask for quantizing on load. The rest name the checkpoint's format, which halfbyte reads from
the tensors, so they can only be right or wrong.
"""

import logging
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halfbyte.checkpoint.plan import LoadPlan

logger = logging.getLogger(__name__)

_ON_LOAD = {
    "int4": "int4",
    "int8": "int8",
    "nf4": "nf4",
    "bitsandbytes": "int8",
    "bitsandbytes-nf4": "nf4",
    "bitsandbytes-fp4": "nf4",
    "eetq": "int8",
    "fp8": "int8",
}
# A flag's value, and the words of which a format that it describes has one.
_FORMATS = {
    "awq": ("awq",),
    "awq-marlin": ("awq",),
    "gptq": ("gptq",),
    "gptq-marlin": ("gptq",),
    "marlin": ("gptq", "awq"),
    "auto-round": ("gptq", "awq"),
    "compressed-tensors": ("compressed-tensors", "fp8", "nvfp4"),
    "gguf": ("gguf",),
    "exl2": ("exl2",),
}


def method(value: str) -> str | None:
    name = value.lower().replace("_", "-")
    if name in ("none", "auto"):
        return None
    if name not in _ON_LOAD and name not in _FORMATS:
        raise ValueError(
            "int4, int8 and nf4 quantize while loading, and a quantized checkpoint needs no flag"
        )
    return name


def on_load_method(name: str | None, *, as_vllm: bool) -> str | None:
    if as_vllm and name == "bitsandbytes":  # 4 bits there, 8 in TGI
        return "nf4"
    return _ON_LOAD.get(name or "")


@dataclass(frozen=True)
class Claims:
    """What the flags say about the checkpoint."""

    flag: str = ""
    method: str | None = None
    gptq_bits: int | None = None
    gptq_group_size: int | None = None

    def warn_if_contradicted(self, plan: "LoadPlan") -> None:
        stored = plan.quantization
        matrices = [matrix for layer in plan.layers for matrix in layer.matrices]
        wrong = []
        if self.method and not any(word in stored.lower() for word in _FORMATS[self.method]):
            wrong.append(f"{self.flag} {self.method}")
        if self.gptq_bits and str(self.gptq_bits) not in re.findall(r"(\d+)-bit", stored):
            wrong.append(f"GPTQ_BITS={self.gptq_bits}")
        group_sizes = {matrix.group_size or -1 for matrix in matrices if matrix.quantized}
        if self.gptq_group_size and self.gptq_group_size not in group_sizes:
            wrong.append(f"GPTQ_GROUPSIZE={self.gptq_group_size}")
        for claim in wrong:
            logger.warning("%s is ignored: the checkpoint's weights are %s.", claim, stored)
