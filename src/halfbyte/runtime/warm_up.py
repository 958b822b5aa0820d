"""Does all that requests may ask of a model, so that a back end can check, compile and record."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from halfbyte.backends.protocol import BLOCK_TOKENS, Batch, Ints
from halfbyte.backends.sampling import Adjustments, Draw
from halfbyte.image import Image
from halfbyte.models.family import ImageEncoder
from halfbyte.models.rope import long_rope_positions
from halfbyte.runtime.adapters import Adapters
from halfbyte.runtime.protocol import MOST_DRAFTING, Model

# Past this context, a GPU divides a draft's attention between programs.
_SPLIT_CONTEXT, _DRAFT_TOKENS = 512, 5
_DRAWS = (
    Draw(temperature=0.8, top_k=40, top_p=0.9, min_p=0.01, logprobs=2),
    Draw(allowed=np.array([0b1010], np.uint32)),
    Draw(0.05, adjustments=Adjustments(np.ones(1, np.int32), *np.full((2, 1), 9, np.float32))),
)


def warm_up(model: Model, adapters: Adapters, tokens: int) -> None:
    """Runs steps and images of about `tokens` tokens. It writes to the cache, so it comes first."""
    _warm_up_text(model, adapters, tokens)
    for adapter, tower in adapters.towers.items():
        _warm_up_tower(model, tower, adapter, tokens)


def _warm_up_tower(model: Model, tower: ImageEncoder, adapter: int, tokens: int) -> None:
    for shape in tower.warm_up_shapes(tokens):
        # Noise, since a blank image is zeros in every layer, which any kernel gets right.
        image = Image.of(np.random.default_rng(0).random(shape, np.float32))
        model.open_image(replace(image, adapter=adapter))
        while not model.encode_image(image.key):
            pass
        model.close_image(image.key)


def _warm_up_text(model: Model, adapters: Adapters, tokens: int) -> None:
    """Runs a step that reads and scores prompts, then shorter ones, which read the cache."""
    memory = model.memory
    tokens = min(tokens, memory.step_tokens)
    blocks = min(pool.blocks for pool in memory.pools)
    longest = min(tokens, memory.max_model_len, blocks * BLOCK_TOKENS)
    width = -(-longest // BLOCK_TOKENS)
    sequences = min(-(-tokens // longest), memory.step_sequences, blocks // width)
    starts = np.minimum(_count(sequences + 1) * longest, tokens)
    positions = np.concatenate([_count(stop - start) for start, stop in pairwise(starts)])
    tables = _count(sequences * width).reshape(sequences, width)
    rows = _count(len(positions))
    vocab_size = min(adapters.vocab_sizes.values())
    ids = np.random.default_rng(0).integers(vocab_size, size=len(rows), dtype=np.int32)

    draws = [Draw(logprobs=0)] * len(rows)
    prompts = Batch(ids, positions, starts, (tables,))
    if memory.whole_image_tokens:
        prompts = replace(prompts, spans=np.array([(longest // 3, longest)], np.int32))
    last = slice(longest - 1, longest)
    lone = Batch(ids[last], positions[last], _count(2), (tables[:1],))
    steps = [(prompts, rows, draws), (lone, np.zeros(len(_DRAWS), np.int32), list(_DRAWS))]
    if longest > _SPLIT_CONTEXT:
        run = slice(longest - _DRAFT_TOKENS, longest)
        drafted = Batch(ids[run], positions[run], _count(2) * _DRAFT_TOKENS, (tables[:1],))
        steps.append((drafted, _count(_DRAFT_TOKENS), draws[:_DRAFT_TOKENS]))
    if memory.state_pool:  # the later steps read a state that the first has written
        steps = [(with_state_slots(s[0], 0, min(i, 1)), *s[1:]) for i, s in enumerate(steps)]
    if memory.needs_long_rope(memory.max_model_len):  # such a batch needs a recording of its own
        steps += [(_with_long_rope(step[0]), *step[1:]) for step in steps]
    # One adapter stands for all that share a pass. Another pass is recorded when it is needed.
    for adapter in adapters.mixed[1:2]:
        steps += [(with_adapter(step[0], adapter), *step[1:]) for step in steps]
    for adapter in sorted(adapters.transformers)[1:]:
        steps.append((with_adapter(steps[1][0], adapter), *steps[1][1:]))
    for batch, wanted, its_draws in steps:
        model.draw(model.forward(batch, wanted), its_draws).result()
        if memory.mtp and (count := len(batch.token_ids)) <= MOST_DRAFTING:
            model.draw(model.guess(batch), draws[:count]).result()


def with_state_slots(batch: Batch, reads: int, first_write: int) -> Batch:
    """Has the runs write consecutive slots. Any that goes on from earlier tokens reads `reads`."""
    slots, firsts = np.full((len(batch.positions), 2), -1, np.int32), batch.starts[:-1]
    slots[firsts, 0] = np.where(batch.positions[firsts], reads, -1)
    slots[batch.starts[1:] - 1, 1] = first_write + _count(len(firsts))
    return replace(batch, state_slots=slots)


def with_adapter(batch: Batch, adapter: int) -> Batch:
    return replace(batch, adapters=np.full_like(batch.positions, adapter)) if adapter else batch


def _with_long_rope(batch: Batch) -> Batch:
    return replace(batch, rotary_positions=long_rope_positions(batch.positions, is_long=True))


def _count(stop: int) -> Ints:
    return np.arange(stop, dtype=np.int32)
