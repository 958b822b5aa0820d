"""What a GPU has room for. Without PyTorch, so that a process that only plans stays small."""

from halfbyte import machine
from halfbyte.backends.cuda import driver
from halfbyte.backends.cuda.installation import kernel_obstacle
from halfbyte.backends.cuda.switches import PLAIN, TRITON, kernel_choice
from halfbyte.backends.protocol import BLOCK_TOKENS, BackendOptions, CacheType, Heads, StepLimits
from halfbyte.quant.methods import Method

CONTEXT_BYTES = 512 << 20
"""An allowance for the CUDA context, with the libraries' and the kernels' code."""

WORKSPACE_BYTES = 640 << 20
"""An allowance for graphs, partial sums, dequantized slabs, sampling and the allocator's gaps."""

PACKING_GROWTH = 1.06
"""What weights may take on the card, at usual widths, for each byte that the plan counts."""

FORMAT_BITS = {
    "GGUF Q1_0": 1.25,
    "GGUF IQ1_S": 1.75,
    "GGUF IQ1_M": 2,
    "GGUF IQ2_XXS": 2.25,
    "GGUF IQ2_XS": 2.5,
    "GGUF IQ2_S": 2.75,
    "GGUF IQ3_XXS": 3.25,
    "GGUF TQ2_0": 2.25,
}
"""The formats that grow by more, since each tile of a row keeps its factors in whole words."""

LARGE_CARD_BYTES = 60 << 30

TILE_RANKS = 16
"""An adapter's rank is padded to a multiple of this."""


class CudaBudget:
    """`Budget` on GPU `index`; see the protocol for meanings."""

    head_method: Method | None = None
    format_bits = FORMAT_BITS

    def __init__(self, index: int, options: BackendOptions) -> None:
        self.gpu = driver.INTERPRETER if driver.interpreting() else driver.visible_gpus()[index]
        self._options = options

    @property
    def description(self) -> str:
        plain = kernel_choice() == "plain" or kernel_obstacle(self.gpu.capability) is not None
        return self._describe(PLAIN if plain else TRITON)

    @property
    def usual_limits(self) -> StepLimits:
        large = self.gpu.total_bytes >= LARGE_CARD_BYTES
        return StepLimits(tokens=8192 if large else 2048, sequences=256)

    def free_memory(self) -> int:
        if self.gpu is driver.INTERPRETER:
            return min(machine.free_memory(), self.gpu.total_bytes)
        return max(0, driver.free_bytes(self.gpu) - CONTEXT_BYTES)

    def usable_memory(self, fraction: float) -> int:
        """The share is of the whole card, and covers the context. It is cut to what is free."""
        share = int(self.gpu.total_bytes * fraction)
        if self.gpu is driver.INTERPRETER:
            return min(share, self.free_memory())
        free = int(self.free_memory() / PACKING_GROWTH)
        return max(0, min(share - CONTEXT_BYTES, free) - WORKSPACE_BYTES)

    def update_bytes(self, rank: int, inputs: int, outputs: int) -> int:
        padded = -(-rank // TILE_RANKS) * TILE_RANKS
        return padded * (inputs + outputs) * (4 if self._options.precision == "exact" else 2)

    def cache_block_bytes(
        self, layers: int, heads: Heads, cache_type: CacheType | None = None
    ) -> int:
        entries = heads.dim if heads.latent else 2 * heads.dim
        if (cache_type or self._options.cache_type) == "int8":
            head_bytes = entries + 2 * 4  # and two float32 scales
        else:
            head_bytes = entries * (4 if self._options.precision == "exact" else 2)
        return layers * heads.kv * BLOCK_TOKENS * head_bytes

    def _describe(self, kernels: str) -> str:
        return f"{self.gpu.name}, {kernels}, {self.gpu.activation_type(self._options.precision)}"
