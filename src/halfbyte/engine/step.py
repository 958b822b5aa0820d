"""One step's work, from the scheduler's runs to a batch and back."""

from array import array
from typing import NamedTuple

import numpy as np

from halfbyte.backends.protocol import Batch, ImageRows, Ints
from halfbyte.engine.block_tables import BlockTables
from halfbyte.engine.sequence import Sequence


class Work(NamedTuple):
    """What a step does for whom. Its draws are one for each of `drawing`, then the scores."""

    ends: dict[Sequence, int]  # the position after each run's last token
    drawing: list[Sequence]  # those whose runs reach their ends
    scoring: list[tuple[Sequence, range]]  # with the positions whose logits score their prompts
    reading: list[Sequence]  # those whose runs begin within their prompts


def pack(runs: list[tuple[Sequence, int]], tables: BlockTables) -> tuple[Work, Batch, Ints]:
    """Returns the work of these runs, their batch, and its rows whose logits are wanted."""
    ends, drawing, scoring, reading = work = Work({}, [], [], [])
    token_ids, positions, rows, scored_rows, slots = [array("i") for _ in range(5)]
    starts, row = array("i", [0]), 0
    images: list[ImageRows] = []
    for sequence, count in runs:
        tokens, start = sequence.tokens, sequence.computed
        ends[sequence] = end = start + count
        if count == 1:
            token_ids.append(tokens[start])
            positions.append(start)
        else:
            token_ids += tokens[start:end]
            positions.extend(range(start, end))
        if start < sequence.prompt_length:
            reading.append(sequence)
            images += ImageRows.within(sequence.request.images, start, count, row)
            if unscored := sequence.unscored(end):
                scoring.append((sequence, unscored))
                scored_rows.extend([row + position - start for position in unscored])
        row += count
        starts.append(row)
        slots.append(sequence.slot)
        if end == len(tokens):
            drawing.append(sequence)
            rows.append(row - 1)
    table = tables.gather(_ints(slots))
    batch = Batch(_ints(token_ids), _ints(positions), _ints(starts), (table,), tuple(images))
    return work, batch, _ints(rows + scored_rows)


def _ints(values: "array[int]") -> Ints:
    return np.frombuffer(values, np.int32)
