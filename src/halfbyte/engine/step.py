"""One step's work, from the scheduler's runs to a batch."""

from array import array
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from halfbyte.backends.protocol import Batch, Floats, ImageRows, Ints
from halfbyte.engine.caches import Caches
from halfbyte.engine.drafts.drafter import Drafts
from halfbyte.engine.sequence import Sequence
from halfbyte.image import move_to_grid, on_three_axes
from halfbyte.models.rope import long_rope_positions


class Work(NamedTuple):
    """What a step does for whom.

    Its draws are one for each of `drawing`, then one after each token of `drafts`, then the scores.
    The rows of `pooling` come after those, and get no draw.
    """

    ends: dict[Sequence, int]  # the position after each run's last token, not counting a draft
    drawing: list[Sequence]  # those whose runs reach their ends
    scoring: list[tuple[Sequence, range]]  # with the positions whose logits score their prompts
    reading: list[Sequence]  # those whose runs begin within their prompts
    drafts: Drafts  # in the order of `drawing`
    checked: dict[Sequence, int]  # how many of the draws after a draft's tokens are wanted
    pooling: dict[Sequence, slice]  # the wanted rows whose hidden states each one pools
    states: dict[Sequence, Floats]  # those states, once they have been read


def pack(
    runs: list[tuple[Sequence, int]], drafts: Drafts, caches: Caches
) -> tuple[Work, Batch, Ints]:
    """Returns the work of these runs, their batch, and its rows whose hidden states are wanted."""
    ends, drawing, scoring, reading, *_ = work = Work({}, [], [], [], {}, {}, {}, {})
    token_ids, positions, rows, drafted_rows, scored_rows, slots = [array("i") for _ in range(6)]
    starts, row = array("i", [0]), 0
    images: list[ImageRows] = []
    pooled_rows: dict[Sequence, range] = {}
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
            if sequence.pooler and (first := max(sequence.pooler.next, start)) < end:
                pooled_rows[sequence] = range(row + first - start, row + count)
        row += count
        if end == len(tokens) and not sequence.pooler:
            drawing.append(sequence)
            rows.append(row - 1)
        if drafts and sequence in drafts:
            draft = work.drafts[sequence] = drafts[sequence]
            token_ids.extend(draft)
            positions.extend(range(end, end + len(draft)))
            drafted_rows.extend(range(row, row + len(draft)))
            row += len(draft)
        starts.append(row)
        slots.append(sequence.slot)
    tables = caches.tables(_ints(slots))
    batch = Batch(_ints(token_ids), _ints(positions), _ints(starts), tables, tuple(images))
    if any(adapters := [sequence.request.adapter for sequence in ends]):
        batch = replace(batch, adapters=np.array(adapters, np.int32).repeat(np.diff(starts)))
    if states := caches.states:
        each = [states.slots(one, end, len(drafts.get(one, ()))) for one, end in ends.items()]
        batch = replace(batch, state_slots=np.concatenate(each))
    if any(is_long := [sequence.long_rope for sequence in ends]):
        rotary = long_rope_positions(_ints(positions), np.repeat(is_long, np.diff(starts)))
        batch = replace(batch, rotary_positions=rotary)
    if images and caches.memory.whole_image_tokens:
        batch = replace(batch, spans=ImageRows.spans(images))
    if caches.memory.grid_positions and any(one.request.images for one in ends):
        rotary = on_three_axes(batch.positions)
        for one, first, stop in zip(ends, starts, starts[1:], strict=False):
            if one.request.images:
                move_to_grid(rotary[first:stop], one.request.images, one.computed)
        batch = replace(batch, rotary_positions=rotary)
    rows += drafted_rows + scored_rows
    for sequence, own in pooled_rows.items():
        work.pooling[sequence] = slice(len(rows), len(rows) + len(own))
        rows.extend(own)
    return work, batch, _ints(rows)


def _ints(values: "array[int]") -> Ints:
    return np.frombuffer(values, np.int32)
