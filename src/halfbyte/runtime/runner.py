"""A loaded model and its cache: token ids in, drawn tokens out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from halfbyte.backends.protocol import (
    BLOCK_TOKENS,
    Backend,
    Batch,
    Executor,
    Floats,
    ImageRows,
    Indices,
    Ints,
    KVCache,
    States,
    StepLimits,
    Tensor,
)
from halfbyte.backends.sampling import Draw, Sampled
from halfbyte.checkpoint.config import ModelConfig
from halfbyte.image import Image, PlacedImage, image_around, move_to_grid, on_three_axes
from halfbyte.models.mtp import MtpTransformer
from halfbyte.models.rope import long_rope_positions
from halfbyte.models.step import Step, cache_groups
from halfbyte.runtime.adapters import Adapters
from halfbyte.runtime.features import FeatureStore
from halfbyte.runtime.memory import MemoryPlan
from halfbyte.runtime.warm_up import warm_up, with_adapter, with_state_slots


class Runner:
    """`Model` on one device; see the protocol for meanings."""

    def __init__(
        self, ops: Backend, config: ModelConfig, adapters: Adapters, memory: MemoryPlan
    ) -> None:
        self.memory = memory
        self.vocab_size = config.vocab_size
        self.adapter_vocab_sizes = adapters.vocab_sizes
        self.overlaps = ops.overlaps
        self.sees_images = bool(adapters.towers)
        self._ops = ops
        self._adapters = adapters
        self._groups = cache_groups(config)
        self._state_values = config.state_values
        self._features = FeatureStore(ops, adapters.towers)
        self._caches = self._allocate_caches([pool.blocks for pool in memory.pools])
        self._states = self._allocate_states(memory.state_pool.blocks if memory.state_pool else 0)
        self._sampled: Sampled | None = None
        self._drawn_from: Batch | None = None  # the latest batch, with its wanted rows' adapters
        self._open_executors()
        ops.warm_up(partial(warm_up, self, adapters))
        self.device = ops.description  # only now: warming up can change the kernels
        self.same_bits = ops.same_bits

    def forward(self, batch: Batch, rows: Ints) -> Tensor | None:
        return self._run(self._executor, self._for_back_end(batch), rows, self._sampled)

    def guess(self, batch: Batch) -> Tensor | None:
        rows = np.arange(len(batch.token_ids), dtype=np.int32)
        return self._run(self._guesser, self._for_back_end(batch), rows, None)

    def read(self, hidden: Tensor | None, rows: int) -> Floats:
        return self._ops.to_numpy(self._ops.slice_rows(hidden, 0, rows))

    def draw(self, hidden: Tensor | None, draws: Sequence[Draw]) -> Sampled:
        at_once = self.memory.logit_rows
        if len(draws) > at_once:  # the head is read once for all streams, but not for all scores
            streams = sum(draw.given is None for draw in draws)
            at_once = max(at_once, min(streams, self.memory.step_sequences))
        parts = self._slices(len(draws), at_once)
        self._sampled = self._ops.sample((self._head(hidden, part), draws[part]) for part in parts)
        return self._sampled

    def copy_blocks(self, pool: int, sources: Sequence[int], targets: Sequence[int]) -> None:
        for cache in self._caches_of(pool):
            cache.copy(sources, targets)

    def release(self, pool: int, blocks: Sequence[int]) -> None:
        for cache in self._caches_of(pool):
            cache.release(blocks)

    def release_states(self, slots: Sequence[int]) -> None:
        assert self._states is not None
        self._states.release(slots)

    def load_adapter(self, name: str, number: int, source: str) -> None:
        try:
            self._adapters.load_another(name, number, source)
        finally:
            self._open_executors()

    def unload_adapter(self, number: int) -> None:
        self._adapters.unload([number])
        self._open_executors()

    def open_image(self, image: Image) -> None:
        self._features.open(image)

    def encode_image(self, key: bytes) -> bool:
        return self._features.advance(key)

    def close_image(self, key: bytes) -> None:
        self._features.close(key)

    def logits(
        self,
        token_ids: Sequence[int],
        images: Sequence[PlacedImage] = (),
        adapter: int = 0,
        embeds: bool = True,
    ) -> Floats:
        """Only the first of several ranks `embeds` the images. The others need their places."""
        ids, memory = np.asarray(token_ids, dtype=np.int32), self.memory
        table = np.arange(-(-len(ids) // BLOCK_TOKENS), dtype=np.int32)
        features = FeatureStore(self._ops, self._adapters.towers)
        for image in {placed.image for placed in images if embeds}:
            features.open(replace(image, adapter=adapter))
            while not features.advance(image.key):
                pass
        caches = self._allocate_caches([len(table)] * len(self.memory.pools))
        states = self._allocate_states(2)
        forward = partial(_forward, self._ops, self._adapters, caches, states, features)
        limits = StepLimits(memory.longest_run, 1)
        executor = self._ops.open_executor(forward, limits, len(ids), reused=False)

        is_long = self.memory.needs_long_rope(len(ids))
        result = np.empty((len(ids), self.adapter_vocab_sizes[adapter]), dtype=np.float32)
        whole = images if memory.whole_image_tokens else ()
        for turn, (start, stop) in enumerate(_chunks(len(ids), memory.longest_run, whole)):
            chunk = ids[start:stop]
            rows = np.arange(len(chunk), dtype=np.int32)
            starts = np.array([0, len(chunk)], dtype=np.int32)
            seen = ImageRows.within(images, start, len(chunk), first_row=0)
            rotary = long_rope_positions(start + rows, is_long=True) if is_long else None
            if images and memory.grid_positions:
                move_to_grid(rotary := on_three_axes(start + rows), images, start)
            batch = Batch(chunk, start + rows, starts, (table[None],), seen * embeds, rotary)
            if whole:
                batch = replace(batch, spans=ImageRows.spans(seen))
            if states is not None:  # two slots take turns
                batch = with_state_slots(batch, reads=1 - turn % 2, first_write=turn % 2)
            hidden = self._run(executor, with_adapter(batch, adapter), rows, None)
            for part in self._slices(len(rows), self.memory.logit_rows):
                result[start:][part] = self._ops.to_numpy(self._head(hidden, part))
        return result

    def measure_bandwidth(self) -> float:
        return self._ops.measure_bandwidth()

    def close(self) -> None:
        """Does nothing: it started no process, and its memory goes when it does."""

    def _open_executors(self) -> None:
        """Starts afresh, since a recorded step knows the adapters by their addresses."""
        ops, adapters, memory = self._ops, self._adapters, self.memory
        # No reference back to this object, so that dropping it frees the weights at once.
        forward = partial(_forward, ops, adapters, self._caches, self._states, self._features)
        limits = StepLimits(memory.largest_step, memory.step_sequences)
        self._executor = ops.open_executor(forward, limits, memory.max_model_len, reused=True)
        if memory.mtp:
            guess = partial(_guess, ops, adapters, self._caches, self._states)
            self._guesser = ops.open_executor(guess, limits, memory.max_model_len, reused=True)

    def _for_back_end(self, batch: Batch) -> Batch:
        """Gives the batch a table for each cache group, and all the axes that an image would."""
        if self.memory.grid_positions and batch.rotary_positions is None:
            # So that one recording of a step serves with images and without.
            batch = replace(batch, rotary_positions=on_three_axes(batch.positions))
        if not self.memory.window_pool:
            return batch
        tables = batch.block_tables
        own = tuple([tables[group.pool % len(tables)] for group in self._groups])
        return replace(batch, block_tables=own)

    def _allocate_caches(self, blocks: Sequence[int]) -> list[KVCache]:
        allocate, groups = self._ops.allocate_cache, self._groups.items()
        return [allocate(layers, group.heads, blocks[group.pool]) for group, layers in groups]

    def _allocate_states(self, slots: int) -> States | None:
        return self._ops.allocate_states(self._state_values, slots) if self._state_values else None

    def _caches_of(self, pool: int) -> list[KVCache]:
        pairs = zip(self._groups, self._caches, strict=True)
        return [cache for group, cache in pairs if group.pool == pool]

    def _run(
        self, executor: Executor, batch: Batch, rows: Ints, previous: Sampled | None
    ) -> Tensor | None:
        """Runs a pass for each transformer that the batch needs, and gathers the wanted rows."""
        if batch.adapters is None:
            self._drawn_from = None
            return executor.run(batch, rows, previous)
        self._drawn_from = replace(batch, adapters=batch.adapters[rows])
        ops, hidden = self._ops, None
        for part, tokens in self._adapters.passes(batch):
            if tokens is None:
                return executor.run(part, rows, previous)
            places = np.flatnonzero(np.isin(rows, tokens)).astype(np.int32)
            own_rows = np.searchsorted(tokens, rows[places]).astype(np.int32)
            if (own := executor.run(part, own_rows, previous)) is not None:
                if hidden is None:  # a copy, since a result lasts only until the next pass
                    hidden = ops.take_rows(own, np.zeros_like(rows))
                hidden = ops.put_rows(hidden, places, ops.slice_rows(own, 0, len(places)))
        return hidden

    def _slices(self, rows: int, at_once: int) -> list[slice]:
        """Divides rows by their heads, and so that scoring a prompt never holds all its logits."""
        edges = [0, rows]
        if (batch := self._drawn_from) and batch.adapters is not None:
            variants = self._adapters.variants(batch.adapters[:rows])
            edges[1:1] = (np.flatnonzero(np.diff(variants)) + 1).tolist()
        return [
            slice(start, min(start + at_once, end))
            for first, end in pairwise(edges)
            for start in range(first, end, at_once)
        ]

    def _head(self, hidden: Tensor, rows: slice) -> Tensor:
        """Returns the logits of one of the `_slices` of the latest pass."""
        some, step, variant = self._ops.slice_rows(hidden, rows.start, rows.stop), None, 0
        if (batch := self._drawn_from) and batch.adapters is not None:
            batch = self._adapters.for_pass(replace(batch, adapters=batch.adapters[rows]))
            step, variant = Step(batch, None, ()), batch.variant
        return self._adapters.transformers[variant].head(self._ops, step, some)


def _chunks(tokens: int, most: int, whole: Sequence[PlacedImage]) -> Iterator[tuple[int, int]]:
    """Yields where each step of a prompt starts and stops, which is never inside these images."""
    start = 0
    while start < tokens:
        stop = min(start + most, tokens)
        if image := image_around(whole, stop):
            assert image.start > start, "the memory plan has room for the largest image"
            stop = image.start
        yield start, stop
        start = stop


def _forward(
    ops: Backend,
    adapters: Adapters,
    caches: Sequence[KVCache],
    states: States | None,
    features: FeatureStore,
    batch: Batch,
    rows: Indices,
) -> Tensor | None:
    step, model = Step(batch, rows, caches, states), adapters.transformers[batch.variant]
    x = model.embedding(ops, step)
    for image in batch.images:
        x = ops.put_rows(x, image.rows, features.rows(image))
    return model(ops, step, ops.all_reduce(x))  # only the first rank embeds


def _guess(
    ops: Backend,
    adapters: Adapters,
    caches: Sequence[KVCache],
    states: States | None,
    batch: Batch,
    rows: Indices,
) -> Tensor:
    step, model = Step(batch, rows, caches, states), adapters.transformers[batch.variant]
    assert isinstance(model, MtpTransformer)
    return model.guess(ops, step, ops.all_reduce(model.embedding(ops, step)))
