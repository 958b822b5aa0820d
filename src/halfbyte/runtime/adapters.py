"""A model on its device, with the adapters that requests may choose.

Most adapters only add updates to the model's matrices, and their tokens share one forward pass.
One that replaces a module, such as a resized embedding or a norm, has a transformer of its own.
That holds the same loaded matrices wherever it can, and computes its tokens in a pass of its own.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from halfbyte.backends.protocol import Backend, Batch, Ints
from halfbyte.checkpoint.adapter_base import naming_adapter
from halfbyte.checkpoint.declaration import HEAD
from halfbyte.checkpoint.plan import AdapterPlan, LoadPlan, Matrix, VisionPlan
from halfbyte.errors import CheckpointError
from halfbyte.models.family import Family, ImageEncoder, Loaded, Tower
from halfbyte.models.layers import Projection
from halfbyte.models.transformer import Transformer
from halfbyte.quant.methods import Method
from halfbyte.runtime.memory import format_bytes
from halfbyte.runtime.sharing import paired, shared_ends, shared_products, shares_tower
from halfbyte.runtime.weight_sizes import adapter_bytes
from halfbyte.runtime.weights import Shared, WeightLoader, layer_methods

_FREE_SHARE = 0.5  # that an adapter may take while the model runs; steps need some too


class LoadedModel(NamedTuple):
    """A model's tensors on a device: those outside the layers, and then each layer's."""

    text: Sequence[Loaded]
    tower: Sequence[Loaded] | None


class Adapters:
    """The transformers, towers and updates of a model's adapters, by number. 0 is the model."""

    def __init__(
        self, ops: Backend, plan: LoadPlan, method: Method | None, loaded: LoadedModel
    ) -> None:
        self._ops, self._served, self._method, self._loaded = ops, plan, method, loaded
        self._methods = [None, *layer_methods(plan, ops, method)]  # for each of `loaded.text`
        self.transformers = {0: _transformer(plan, loaded.text)}
        self.towers: dict[int, ImageEncoder] = {}  # one that is missing is the model's own
        if plan.vision and loaded.tower:
            self.towers[0] = _tower(plan.vision, loaded.tower)
        self.vocab_sizes = {0: plan.config.vocab_size}
        self.mixed = [0]  # those that share the model's pass, in the order of its updates
        self._places = np.zeros(1, np.int32)  # of each number in that list

    def load_another(self, name: str, number: int, source: str) -> None:
        """Plans and loads an adapter for which the memory plan has left no room."""
        served, ops = self._served, self._ops
        assert served.plan_adapter is not None
        adapter = served.plan_adapter(name, number, source)
        size, free = adapter_bytes(served, adapter.plan, ops, self._method), ops.free_memory()
        if size > _FREE_SHARE * free:
            raise CheckpointError(
                f"Adapter {name!r} needs {format_bytes(size)} of memory, and {format_bytes(free)} "
                "is free. Unload another, or start with a smaller cache."
            )
        self.load([adapter])

    def load(self, adapters: Sequence[AdapterPlan]) -> None:
        """Loads adapters that were planned beside the model. If one is damaged, none stays."""
        try:
            for adapter in adapters:
                with naming_adapter(adapter.name):
                    self._load(adapter)
        except BaseException:
            self.unload([adapter.number for adapter in adapters])
            raise
        self._join()

    def unload(self, numbers: Sequence[int]) -> None:
        tables: list[dict[int, Any]] = [self.transformers, self.towers, self.vocab_sizes]
        tables += [product.updates.by_adapter for product in self._products()]
        for table in tables:
            for number in numbers:
                table.pop(number, None)
        self._join()

    def passes(self, batch: Batch) -> Iterator[tuple[Batch, Ints | None]]:
        """Divides a batch among transformers. Each part comes with its tokens, unless it is all."""
        assert batch.adapters is not None
        variants = self.variants(batch.adapters[batch.starts[:-1]])
        if len(found := np.unique(variants)) == 1:
            yield self.for_pass(batch), None
            return
        for variant in found:
            part, tokens = batch.of_runs(variants == variant)
            yield self.for_pass(part), tokens

    def variants(self, numbers: Ints) -> Ints:
        """Returns the number of the transformer that computes each of these adapters."""
        return np.where(self._places[numbers] == 0, numbers, 0)

    def for_pass(self, batch: Batch) -> Batch:
        """Returns a batch of one transformer's tokens, numbered as that one's updates are."""
        assert batch.adapters is not None
        if (places := self._places[batch.adapters]).any():
            return replace(batch, adapters=places)
        return replace(batch, adapters=None, variant=int(batch.adapters[0]))

    def _load(self, adapter: AdapterPlan) -> None:
        plan, number, (text, tower) = adapter.plan, adapter.number, self._loaded
        served, loader = self._served, WeightLoader(self._ops, lambda _: None)
        self.vocab_sizes[number] = plan.config.vocab_size
        if adapter.own_pass:
            ends = loader.load_ends(plan, Shared(text[0], shared_ends(served, plan)))
            outer, *layers = _load_beside(served, text, plan, loader, self._methods)
            self.transformers[number] = _transformer(plan, [{**ends, **outer}, *layers])
        else:
            for product, matrices in _with_matrices(text, plan):
                if (update := loader.load_update(matrices)) is not None:
                    product.updates.by_adapter[number] = update
        if tower and served.vision and plan.vision and not shares_tower(served.vision, plan.vision):
            own = _load_beside(served.vision, tower, plan.vision, loader, repeat(None))
            self.towers[number] = _tower(plan.vision, own)

    def _join(self) -> None:
        self.mixed = [0, *(self.vocab_sizes.keys() - self.transformers.keys())]
        self._places = np.zeros(max(self.vocab_sizes) + 1, np.int32)
        self._places[self.mixed] = range(len(self.mixed))
        for product in self._products():
            product.updates.join(self._ops, self.mixed)

    def _products(self) -> Iterator[Projection]:
        every = (tensor for loaded in self._loaded.text for tensor in loaded.values())
        return (tensor for tensor in every if isinstance(tensor, Projection))


def _load_beside(
    served: LoadPlan | VisionPlan,
    loaded: Sequence[Loaded],
    adapted: LoadPlan | VisionPlan,
    loader: WeightLoader,
    methods: Iterable[Method | None],
) -> list[Loaded]:
    """Loads what an adapted model cannot share."""
    each = zip(paired(served, adapted), loaded, methods, strict=False)
    return [
        loader.load(new, method, Shared(tensors, shared_products(old, new)))
        for (old, new), tensors, method in each
    ]


def _with_matrices(
    text: Sequence[Loaded], plan: LoadPlan
) -> Iterator[tuple[Projection, list[Matrix]]]:
    """Yields each loaded product with its matrices in an adapter's plan."""
    yield text[0][HEAD.role], [plan.head]
    for loaded, tensors in zip(text, (plan.outer, *plan.layers), strict=True):
        for name, matrices in tensors.products().items():
            if not tensors.by_head(name):
                yield loaded[name], matrices


def _transformer(plan: LoadPlan, loaded: Sequence[Loaded]) -> Transformer:
    assert isinstance(plan.config, Family)
    return plan.config.build(loaded[0], loaded[1:])


def _tower(plan: VisionPlan, loaded: Sequence[Loaded]) -> ImageEncoder:
    assert isinstance(plan.config, Tower)
    return plan.config.build(loaded[0], loaded[1:])
