"""What other servers' quantization flags mean here.

Some ask for quantizing on load. The rest name the checkpoint's format, which halfbyte reads from
the tensors, so they can only be right or wrong.
"""

import logging
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from halfbyte.cli.flags import Values
from halfbyte.options import SETTINGS
from halfbyte.quant.methods import METHODS

if TYPE_CHECKING:
    from halfbyte.checkpoint.plan import LoadPlan

logger = logging.getLogger(__name__)

_ON_LOAD: dict[str, str] = {
    **{method: method for method in METHODS},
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


def _method(word: str) -> str | None:
    name = word.lower().replace("_", "-")
    return None if name in ("none", "auto") else name


METHOD = replace(
    SETTINGS["quantize"].type, parse=_method, allows=(_ON_LOAD | _FORMATS).__contains__
)
VLLM_METHOD = replace(  # bitsandbytes has 4 bits there, and 8 in TGI
    METHOD, parse=lambda word: "nf4" if word.lower() == "bitsandbytes" else _method(word)
)


def translate(values: Values) -> "Claims":
    """Leaves in `values` what to quantize to. The rest is only a claim about the checkpoint."""
    claims = Claims(values.get("gptq_bits"), values.get("gptq_group_size"))
    if not (name := values.pop("quantize", None)):
        return claims
    flag, (written,) = values.spelling("quantize"), values.given["quantize"].words
    if name in _FORMATS:
        return replace(claims, flag=flag, method=name)
    values["quantize"] = method = _ON_LOAD[name]
    if written.lower() != method:
        values.notes.append(f"{flag} {written} is taken as --quantize {method}.")
    return claims


@dataclass(frozen=True)
class Claims:
    """What the flags say about the checkpoint."""

    gptq_bits: int | None
    gptq_group_size: int | None
    flag: str = ""
    method: str | None = None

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
