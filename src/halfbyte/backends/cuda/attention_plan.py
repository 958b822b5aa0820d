"""One step's attention as a list of jobs, which the host writes and every layer's kernel reads.

The plan is one run of int32, of which only the used start has to be copied to the device:

header  [HEADER]       how many jobs are chunks, short runs and lone tokens; the longest short run
slots   [tokens]       block * 32 + position % 32 of each token, or -1 for padding
jobs    [jobs, FIELDS] in that order of kinds; the longest first within each
tables  [...]          the batch's block table, a row for each sequence

Keys are summed in spans that start at fixed positions, and the spans' sums are added in order.
One job may do all of that, or each span of a lone token or a short run may be a job. The bits are
the same, so the choice can follow the batch.
"""

from dataclasses import dataclass

import numpy as np
import torch

from halfbyte.backends.protocol import BLOCK_TOKENS, Batch, Ints

HEADER = 4
FIELDS = 8
ROW, COUNT, POSITION, TABLE, SPAN, PARTIALS, LEADING, SHARED_END = range(8)
"""A job's first row in the batch, its tokens, the first one's position and where its table starts;
then its span, or -1 if it does every span. The job of span LEADING does the spans before it too,
and leaves its sums at PARTIALS, one for each token; those of later spans follow. A job within
an image whose tokens see each other has the position after that image, and any other job -1."""

JOB_TOKENS = 64
SHORT_RUN = 16
"""A run of up to so many tokens, such as a draft, waits for memory as a lone token does."""

SHORT_SPAN, LONG_SPAN, SHORT_SPANS = 256, 1024, 32
"""Short spans spread a short context over the card; long ones keep a long context's sums few."""

MOST_PARTIALS = 4096
_UNSPLIT_KEYS = 2 * SHORT_SPAN  # up to here, adding up partial sums costs what splitting saves
_ENOUGH_JOBS = 64  # times the key heads, they fill any card


@dataclass(frozen=True)
class AttentionPlan:
    """What `paged_attention` knows of a step."""

    words: torch.Tensor  # int32 on the device, starting with what `write_plan` wrote
    sequences: int  # at least as many as the step has; it sizes the grid, so a graph fixes it
    host: Batch  # of NumPy arrays, unpadded, with one table; only the plain version reads it
    positions: torch.Tensor  # the padded batch's, on the device


def plan_capacity(tokens: int, sequences: int, context: int) -> int:
    """Returns the most words that `write_plan` writes."""
    jobs = tokens + MOST_PARTIALS  # since small images may cut a run anywhere
    return HEADER + tokens + jobs * FIELDS + sequences * -(-context // BLOCK_TOKENS)


def write_plan(out: Ints, batch: Batch, tokens: int) -> int:
    """Plans a batch that has one table, padded to `tokens` rows: -> how many words it took."""
    positions, starts, [tables] = batch.positions, batch.starts, batch.block_tables
    rows = starts[:-1]
    counts = starts[1:] - rows
    offsets = np.arange(0, tables.size, tables.shape[1], np.int32)
    blocks, places = np.divmod(positions, BLOCK_TOKENS)
    slots = tables.take(offsets.repeat(counts) + blocks) * BLOCK_TOKENS + places
    out[HEADER : HEADER + len(slots)] = slots
    out[HEADER + len(slots) : HEADER + tokens] = -1

    runs = np.empty((len(counts), FIELDS), np.int32)
    runs[:, ROW], runs[:, COUNT], runs[:, POSITION] = rows, counts, positions.take(rows)
    runs[:, TABLE], runs[:, SPAN:] = offsets, -1
    is_long = counts > SHORT_RUN
    if batch.spans is not None:
        runs, origins = _cut_at_images(runs, batch.spans, positions)
        is_long = is_long[origins]
    if len(positions) == len(counts):
        jobs = _split(_longest_first(runs))
        out[:HEADER] = 0, 0, len(jobs), 1
    else:
        chunks = _longest_first(_chunks(runs[is_long]))
        jobs = _split(_longest_first(runs[~is_long]))
        short, lone = jobs[jobs[:, COUNT] > 1], jobs[jobs[:, COUNT] == 1]
        out[:HEADER] = len(chunks), len(short), len(lone), short[:, COUNT].max(initial=1)
        jobs = np.concatenate([chunks, short, lone])

    first_table = HEADER + tokens + jobs.size
    jobs[:, TABLE] += first_table
    out[HEADER + tokens : first_table] = jobs.ravel()
    out[first_table : first_table + tables.size] = tables.ravel()
    return first_table + int(tables.size)


def _cut_at_images(runs: Ints, images: Ints, positions: Ints) -> tuple[Ints, Ints]:
    """Returns the runs' pieces, and which run each is from."""
    edges = np.union1d([*runs[:, ROW], len(positions)], images)
    origins = runs[:, ROW].searchsorted(edges[:-1], "right").astype(np.int32) - 1
    pieces = runs[origins]
    pieces[:, ROW], pieces[:, COUNT] = edges[:-1], np.diff(edges)
    pieces[:, POSITION] = positions[edges[:-1]]
    pieces[edges.searchsorted(images[:, 0]), SHARED_END] = positions[images[:, 1] - 1] + 1
    return pieces, origins


def _longest_first(jobs: Ints) -> Ints:
    return jobs.take((-jobs[:, POSITION]).argsort(kind="stable"), axis=0)


def _repeat(jobs: Ints, times: Ints) -> tuple[Ints, Ints]:
    """Returns the copies, and which copy of its job each is."""
    copies = np.repeat(jobs, times, axis=0)
    firsts = np.repeat(np.cumsum(times) - times, times)
    return copies, (np.arange(len(copies)) - firsts).astype(np.int32)


def _chunks(runs: Ints) -> Ints:
    jobs, index = _repeat(runs, -(-runs[:, COUNT] // JOB_TOKENS))
    jobs[:, ROW] += index * JOB_TOKENS
    jobs[:, POSITION] += index * JOB_TOKENS
    jobs[:, COUNT] = np.minimum(jobs[:, COUNT] - index * JOB_TOKENS, JOB_TOKENS)
    return jobs


def _split(runs: Ints) -> Ints:
    """Gives each span a job where a run would otherwise keep the card waiting for it."""
    if not len(runs) or runs[0, POSITION] < _UNSPLIT_KEYS:  # the first is the longest
        return runs
    positions = runs[:, POSITION]
    slow = positions >= max(_UNSPLIT_KEYS, int(positions.sum()) // _ENOUGH_JOBS)
    if not slow.any():
        return runs
    split = runs[slow]
    counts = split[:, COUNT]
    ends = split[:, POSITION] + counts - 1
    short = np.minimum(ends // SHORT_SPAN, SHORT_SPANS)
    last = apart = short + np.maximum(ends - SHORT_SPANS * SHORT_SPAN, 0) // LONG_SPAN
    # Sums are added in order, so only a run's first spans can share one when there are too few.
    wanted, spare = int(last @ counts), MOST_PARTIALS - int(counts.sum())
    if wanted > spare:
        apart = last * spare // wanted
    partials = (apart + 1) * counts
    split[:, LEADING], split[:, PARTIALS] = last - apart, partials.cumsum() - partials
    jobs, index = _repeat(split, apart + 1)
    jobs[:, SPAN] = jobs[:, LEADING] + index
    return np.concatenate([runs[~slow], jobs])
