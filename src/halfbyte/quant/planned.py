"""A weight matrix that has been recognised and checked, but not read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from halfbyte.quant.stored import StoredTensor
from halfbyte.quant.weight import Weight

Shape = tuple[int, int]
ExpectedShape = tuple[int | None, int | None]
"""[outputs, inputs] by the model's config; None where the tensors decide, as for a vocabulary."""


@dataclass(frozen=True)
class PlannedMatrix:
    """One module's weight. `load()` maps it, and refuses values that cannot be right."""

    scheme: str  # for people: "GPTQ", "AWQ GEMM", "bitsandbytes NF4", "GGUF Q4_K", "bfloat16"
    shape: Shape  # [outputs, inputs]
    bits: int  # of a code, or of an unquantized value
    group_size: int | None  # inputs that share a scale; None if a whole row does, or unquantized
    nbytes: int  # of its codes and factors, once loaded
    codes: StoredTensor  # or the unquantized values
    load: Callable[[], Weight] = field(repr=False, compare=False)
    act_order: bool = False
    # Disagreements with the metadata and what is done about them. They name no tensor, so that
    # equal ones from many matrices can be reported once.
    notes: tuple[str, ...] = ()
    # Does `load().take_rows(rows)`, where a scheme can do that without decoding the other rows.
    load_rows: Callable[[slice], Weight] | None = field(default=None, repr=False, compare=False)

    @property
    def quantized(self) -> bool:
        return self.bits < 16
