"""One step's work, from the scheduler's runs to a batch and back."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfbyte.backends.protocol import Batch, ImageRows, Ints
from halfbyte.backends.sampling import Draw, Sampled
from halfbyte.engine.sequence import Sequence


class Work(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    tokens: int
    end: int  # the position after its last token
    complete: bool  # it reaches the end of the sequence
    positions: list[int]  # whose logits are needed
    draws: list[Draw]

    @classmethod
    def of(cls, sequence: Sequence, count: int) -> "Work":
        end = sequence.computed + count
        return cls(sequence, count, end, end == len(sequence.tokens), *sequence.draws(count))


@dataclass(frozen=True)
class PendingStep:
    """A step that has been launched, and not yet committed."""

    work: list[Work]
    sampled: Sampled

    def parts(self) -> Iterator[tuple[Work, slice]]:
        """Yields each piece of work, with the draws that are its own."""
        start = 0
        for item in self.work:
            yield item, slice(start, start + len(item.draws))
            start += len(item.draws)


def pack(work: list[Work]) -> tuple[Batch, Ints, list[Draw]]:
    """Returns the runs as one batch, its rows whose logits are wanted, and their draws."""
    token_ids, positions, starts, tables, rows = (array("i") for _ in range(5))
    images: list[ImageRows] = []
    width = max(len(item.sequence.blocks) for item in work)
    for sequence, count, _, _, wanted, _ in work:
        first, row = sequence.computed, len(token_ids)
        rows.extend([row + position - first for position in wanted])
        if sequence.request.images:
            images += ImageRows.within(sequence.request.images, first, count, row)
        starts.append(row)
        token_ids += sequence.tokens[first : first + count]
        positions.extend(range(first, first + count))
        tables += sequence.blocks
        tables.frombytes(bytes(tables.itemsize * (width - len(sequence.blocks))))
    starts.append(len(token_ids))
    batch = Batch(
        np.frombuffer(token_ids, np.int32),
        np.frombuffer(positions, np.int32),
        np.frombuffer(starts, np.int32),
        (np.frombuffer(tables, np.int32).reshape(len(work), width),),
        tuple(images),
    )
    return batch, np.array(rows, np.int32), [draw for item in work for draw in item.draws]
