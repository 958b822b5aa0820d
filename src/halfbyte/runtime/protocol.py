"""All that the engine sees of a model, whether it runs on one device or on several."""

from collections.abc import Sequence
from typing import Protocol

from halfbyte.backends.protocol import Batch, Floats, Ints, Tensor
from halfbyte.backends.sampling import Draw, Sampled
from halfbyte.image import Image, PlacedImage
from halfbyte.runtime.memory import MemoryPlan

MOST_DRAFTING = 32
"""With more sequences in a step, looking for drafts takes the host longer than they could save."""


class Model(Protocol):
    """A loaded model. One thread at a time may call it, and calls take effect in order."""

    memory: MemoryPlan
    device: str  # for people
    vocab_size: int  # valid ids are below it
    adapter_vocab_sizes: dict[int, int]  # the same for each adapter, by its number
    overlaps: bool  # `forward` and `draw` return while the device still works
    same_bits: bool  # a token's results do not depend on its batch
    sees_images: bool

    def forward(self, batch: Batch, rows: Ints) -> Tensor | None:
        """Computes and caches the batch, and gives the hidden states of these rows for `draw`.

        The batch has a table for each of `memory.pools`, or one that is valid in them all.
        Rows index the batch's tokens. They may repeat, come in any order, or be none at all.
        If the model `overlaps`, token id `~i` stands for draw i of the step before this one,
        whose result may be asked for before or after this call.
        """

    def guess(self, batch: Batch) -> Tensor | None:
        """Is `forward` for the MTP head alone, if `memory.mtp`: a row for each run of one token.

        It may write wherever `forward` may for the same batch, and takes no stand-ins.
        """

    def read(self, hidden: Tensor | None, rows: int) -> Floats:
        """Returns the latest `forward`'s hidden states on the host: [rows, hidden]."""

    def draw(self, hidden: Tensor | None, draws: Sequence[Draw]) -> Sampled:
        """Makes `draws[i]` from the logits of row i of the latest `forward`'s result.

        Between the two calls, blocks may be released and the step before may be waited for.
        """

    def copy_blocks(self, pool: int, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies blocks of one of `memory.pools`. No block is in both lists."""

    def release(self, pool: int, blocks: Sequence[int]) -> None:
        """Gives back the memory of blocks whose contents nobody wants. They stay usable."""

    def release_states(self, slots: Sequence[int]) -> None:
        """Does the same for slots of recurrent states."""

    def load_adapter(self, name: str, number: int, source: str) -> None:
        """Loads one more adapter between two steps. After a `CheckpointError`, all is as before."""

    def unload_adapter(self, number: int) -> None:
        """Frees an adapter that no later step has tokens of."""

    def open_image(self, image: Image) -> None:
        """Takes an image under its key. Its features are not yet there."""

    def encode_image(self, key: bytes) -> bool:
        """Does a step's worth of the work on its features, and says whether they are complete."""

    def close_image(self, key: bytes) -> None:
        """Forgets an image, complete or not."""

    def logits(
        self, token_ids: Sequence[int], images: Sequence[PlacedImage] = (), adapter: int = 0
    ) -> Floats:
        """[tokens] -> [tokens, vocab], in a cache of its own, so that requests are undisturbed."""

    def measure_bandwidth(self) -> float:
        """Bytes a second that the devices read from their memory."""

    def close(self) -> None:
        """Ends whatever processes the model started."""
