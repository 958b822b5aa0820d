"""What a forward pass is handed: padded indices at fixed addresses."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from halfbyte.backends.cuda import uploads
from halfbyte.backends.cuda.attention_plan import HEADER
from halfbyte.backends.cuda.plain_layers import PlainLayers
from halfbyte.backends.cuda.steps import CudaExecutor, padded_sizes
from halfbyte.backends.protocol import Batch, ImageRows, StepLimits
from halfbyte.backends.sampling import Draw


def ints(values):
    return np.array(values, np.int32)


def decoding(ids):
    count = len(ids)
    tables = (ints(range(count))[:, None],)
    return Batch(ints(ids), ints([7] * count), ints(range(count + 1)), tables), ints(range(count))


@pytest.fixture
def run(card):
    """Gives (the batch, the rows) as the forward pass gets them."""
    steps = CudaExecutor(card, lambda *staged: staged, StepLimits(300, 300), 64, graphs=None)
    return lambda batch, rows, previous=None: steps.run(batch, rows, previous)


def addresses(batch, rows):
    return [t.data_ptr() for t in (batch.token_ids, batch.positions, batch.plans[0].words, rows)]


def test_steps_of_one_padded_size_lie_at_the_same_aligned_addresses(run):
    first = addresses(*run(*decoding(range(1, 9))))
    run(*decoding(range(200)))
    batch, rows = run(*decoding([5, 6, 7, 8, 9]))
    assert addresses(batch, rows) == first
    assert all(address % 16 == 0 for address in first + addresses(*run(*decoding([1]))))


def test_padding_keeps_nothing_of_the_step_before(run):
    run(*decoding(range(1, 200)))
    batch, rows = run(*decoding([5, 6, 7]))
    assert batch.token_ids.tolist() == [5, 6, 7, 0]
    assert batch.positions.tolist() == [7, 7, 7, 0]
    assert rows.tolist() == [0, 1, 2, 0]


def test_a_second_table_and_the_optional_arrays_keep_their_addresses_too(run):
    def staged(count):
        batch, rows = decoding(range(count))
        pairs, tables = np.stack([rows, rows + 9], axis=1), (*batch.block_tables, rows[:, None] + 5)
        arrays = {"rotary_positions": pairs, "adapters": rows + 1, "state_slots": pairs}
        found, _ = run(replace(batch, block_tables=tables, **arrays), rows)
        return [*(getattr(found, name) for name in arrays), found.plans[1].words]

    first = [array.data_ptr() for array in staged(4)]
    staged(200)
    positions, adapters, slots, plan = arrays = staged(3)
    assert [array.data_ptr() for array in arrays] == first
    assert positions.tolist() == slots.tolist() == [[0, 9], [1, 10], [2, 11], [-1, -1]]
    assert adapters.tolist() == [1, 2, 3, -1]
    assert plan[HEADER:][:4].tolist() == [5 * 32 + 7, 6 * 32 + 7, 7 * 32 + 7, -1]


def test_tokens_still_being_drawn_are_filled_in_on_the_device(run, card):
    logits = torch.eye(50, device=card.device)[40:43]
    previous = PlainLayers(card).sample([(logits, [Draw()] * 3)])
    given, rows = decoding([~2, 9, ~0, ~2])
    assert run(given, rows, previous)[0].token_ids.tolist() == [42, 9, 40, 42]
    assert given.token_ids.tolist() == [~2, 9, ~0, ~2]
    for batch, drawn in [(decoding([~3]), previous), (decoding([~0]), None)]:
        with pytest.raises(ValueError, match="did not make"):
            run(*batch, drawn)


def test_pinned_memory_is_not_written_again_until_the_device_has_read_it(card, monkeypatch):
    busy, used, send = set(), [], uploads._PinnedBlock.send
    monkeypatch.setattr(uploads._PinnedBlock, "idle", lambda block: block not in busy)
    monkeypatch.setattr(uploads._PinnedBlock, "send", lambda *a: used.append(a[0]) or send(*a))
    buffer = uploads.UploadBuffer(card.device, 6)
    for word in range(3):
        buffer.send(ints([word] * 5))
        busy.add(used[-1])
    assert len(set(used)) == 3
    assert buffer.words[:5].tolist() == [2] * 5
    busy.remove(used[0])
    buffer.send(ints(range(6)))
    assert used[-1] is used[0]


def test_steps_that_no_graph_could_repeat_are_not_padded(run):
    batch, rows = decoding([1, 2, 3])
    for step in [(batch, rows[:0]), (batch, ints([2, 0] * 400))]:
        staged, staged_rows = run(*step)
        assert staged.token_ids.tolist() == [1, 2, 3]
        assert staged_rows.tolist() == step[1].tolist()


def test_a_step_with_an_image_is_padded_but_never_replayed(card):
    graphs = SimpleNamespace(run=lambda size, step: "replayed")
    steps = CudaExecutor(card, lambda batch, _: len(batch.token_ids), StepLimits(8, 8), 64, graphs)
    batch, rows = decoding([1, 2, 3])
    assert steps.run(batch, rows, None) == "replayed"
    assert steps.run(replace(batch, images=(ImageRows(b"", 0, rows),)), rows, None) == 4


@pytest.mark.parametrize(
    ("limits", "largest"), [((1, 1), 1), ((7, 4), 7), ((2048, 8), 256), ((2048, 300), 300)]
)
def test_the_sizes_reach_the_largest_decoding_step_within_the_limits(limits, largest):
    sizes = padded_sizes(StepLimits(*limits))
    assert sizes == sorted(set(sizes))
    assert (sizes[0], sizes[-1]) == (1, largest)
