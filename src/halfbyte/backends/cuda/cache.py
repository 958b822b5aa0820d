"""Keys and values on the card.

blocks  [layers, blocks, kv heads, 2, 32, dim]  a head's keys, then its values
scales  [layers, blocks, kv heads, 2, 32]       float32, if the blocks are int8: x = code * scale

A scale is a number of the activations' type, so that a code is decoded with one rounding. Keys are
`spread` before they are rounded to 8 bits, and so are the queries that meet them.

If a token's key or value is not finite, the key is stored as NaN and the value as zeros. It then
spoils just the tokens that see it: the others give it a weight of 0, and 0 * NaN would be NaN.

A latent is stored once, so the blocks have 1 in place of the 2. Its two scales are the latent's and
the rotary part's, which are spread apart from each other, and only the latter is ever NaN.
"""

from collections.abc import Sequence

import torch

from halfbyte.backends.cuda.attention_plan import MOST_PARTIALS
from halfbyte.backends.protocol import BLOCK_TOKENS, Heads

LARGEST_CODE = 127
LEAST_SCALE = 2.0**-24  # float16's


def spread(x: torch.Tensor) -> torch.Tensor:
    """A Hadamard transform of float32 [..., dim], which changes no product of two such vectors.

    A few of a key's elements are far larger than the rest, and would leave those hardly any bits.
    Element i mixes with i + dim / 2, and with its neighbours as far as a power of two divides dim.
    """
    dim = x.shape[-1]
    size = dim & -dim
    if size == 1:
        return x
    x = x * size**-0.5
    for step in [*(1 << level for level in range(size.bit_length() - 2)), dim // 2]:
        first, second = torch.unflatten(x, -1, (-1, 2, step)).unbind(-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return x


class PagedCache:
    """A `KVCache` whose memory starts unwritten: attention reads only what has been stored."""

    def __init__(
        self,
        layers: int,
        heads: Heads,
        blocks: int,
        dtype: torch.dtype,
        int8: bool,
        device: torch.device,
    ) -> None:
        self.heads = heads
        shape = (layers, blocks, heads.kv, 2, BLOCK_TOKENS)
        entries = (*shape[:3], 1, BLOCK_TOKENS) if heads.latent else shape
        stored = torch.int8 if int8 else dtype
        self.blocks = torch.empty((*entries, heads.dim), dtype=stored, device=device)
        self.scales = torch.empty(shape, dtype=torch.float32, device=device) if int8 else None

        # Where the spans of a split run meet. The last to arrive sets the count back to 0.
        partials = (MOST_PARTIALS, heads.query)
        sums = (*partials, heads.value_dim)
        self.partial_sums = torch.empty(sums, dtype=torch.float32, device=device)
        self.partial_weights = torch.empty((*partials, 2), dtype=torch.float32, device=device)
        self.arrivals = torch.zeros(partials, dtype=torch.int32, device=device)

    def layer(self, index: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self.blocks[index], None if self.scales is None else self.scales[index]

    def release(self, blocks: Sequence[int]) -> None:
        """Does nothing: graphs hold the cache's address, so it keeps its memory for good."""

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        # Block by block, which needs neither a temporary nor an upload of the numbers.
        for source, target in zip(sources, targets, strict=True):
            self.blocks[:, target] = self.blocks[:, source]
            if self.scales is not None:
                self.scales[:, target] = self.scales[:, source]
