"""From a model's load plan to one rank's, which loads and runs like any other.

A rank has some rows of q, k, v, gate and up, and the columns of o and down that read them; the
decoder sums the ranks' outputs after those two. The first rank alone embeds, sees and samples.
The others have an embedding of zeros, so the same sum gives them its embeddings.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache

import numpy as np

from halfbyte.checkpoint.plan import LayerPlan, LoadPlan, Matrix, Vector
from halfbyte.quant.on_load import LARGEST_GROUP
from halfbyte.quant.weight import PADDING, DenseWeight, QuantizedWeight, Rows, Weight
from halfbyte.runtime.ranks.shares import HeadShare, head_share, unit_share

Quantizer = Callable[[DenseWeight], QuantizedWeight]

_BLANK_TOKENS = 64
_PADDED_COLUMNS = 16  # about what a cut act-order group gains, counting its repeated factors


def rank_plan(plan: LoadPlan, rank: int, count: int, quantize: Quantizer | None = None) -> LoadPlan:
    """Reads nothing. `quantize` is what loading will apply to the layers' dense matrices."""
    heads = head_share(plan.config, rank, count)
    cutter = _Cutter(rank, count, heads, plan.config.head_dim, quantize)
    layers = tuple(map(cutter.layer, plan.layers))
    config = replace(
        plan.config,
        heads=len(heads.query),
        kv_heads=len(heads.kv),
        intermediate_size=max(layer.down.shape[1] for layer in layers),
    )
    if rank == 0:
        return replace(plan, config=config, layers=layers)
    zeros = DenseWeight(np.zeros((_BLANK_TOKENS, config.hidden_size), np.float32))
    blank = Matrix("zeros", zeros.shape, "float32", False, zeros.values.nbytes, lambda: zeros)
    return replace(
        plan,
        config=replace(config, vocab_size=_BLANK_TOKENS),
        layers=layers,
        embedding=blank,
        head=blank,
        tied=True,
        vision=None,
    )


def share_sizes(plan: LoadPlan, rank: int, count: int) -> Hashable:
    """Equal for ranks whose plans take equal memory, and far quicker to find than those plans."""
    heads, downs = head_share(plan.config, rank, count), sorted(set(map(_down_groups, plan.layers)))
    units = (len(unit_share(*down, rank, count)) for down in downs)
    return rank == 0, len(heads.query), len(heads.kv), *units


def _down_groups(layer: LayerPlan) -> tuple[int, int]:
    """Its inputs, and how many share a scale, or would if it were quantized on load."""
    return layer.down.shape[1], layer.down.group_size or LARGEST_GROUP


class _Cutter:
    def __init__(
        self, rank: int, count: int, heads: HeadShare, head_dim: int, quantize: Quantizer | None
    ) -> None:
        self._rank, self._count = rank, count
        self._queries = range(heads.query.start * head_dim, heads.query.stop * head_dim)
        self._keys = range(heads.kv.start * head_dim, heads.kv.stop * head_dim)
        self._quantize = quantize

    def layer(self, layer: LayerPlan) -> LayerPlan:
        queries, keys, down = _Part(self._queries), _Part(self._keys), layer.down
        share = unit_share(*_down_groups(layer), self._rank, self._count)
        # Units can go in any order, so they take the one in which down's groups are consecutive.
        units = _Part(share, order_of=down if down.act_order else None)
        output = self._columns(layer.o, queries)
        return replace(
            layer,
            q=_rows(layer.q, queries),
            k=_rows(layer.k, keys),
            v=_rows(layer.v, keys),
            o=replace(output, nbytes=_padded_bytes(layer.o, output)),
            gate=_rows(layer.gate, units),
            up=_rows(layer.up, units),
            down=self._columns(down, units),
        )

    def _columns(self, matrix: Matrix, part: "_Part") -> Matrix:
        def load() -> Weight:
            weight = matrix.load()
            if not (self._quantize and isinstance(weight, DenseWeight)):
                return weight.take_inputs(part.indices())
            # A group that the cut goes through is rounded whole, just as it is on one rank.
            start, stop = part.share.start, part.share.stop
            before, after = start % LARGEST_GROUP, -stop % LARGEST_GROUP
            wider = self._quantize(weight.take_inputs(slice(start - before, stop + after)))
            return wider.take_inputs(slice(before, before + part.size))

        cut = self._biased_once(_take_columns(matrix, part))
        lora = matrix.lora and replace(
            matrix.lora, a=_take_columns(matrix.lora.a, part), b=self._biased_once(matrix.lora.b)
        )
        return replace(cut, load=load, lora=lora)

    def _biased_once(self, matrix: Matrix) -> Matrix:
        return matrix if self._rank == 0 else replace(matrix, bias=None)


class _Part:
    """A run of an axis; or with `order_of`, of that matrix's inputs in their stored order."""

    def __init__(self, share: range, order_of: Matrix | None = None) -> None:
        self.share, self.size = share, len(share)

        @cache
        def indices() -> Rows:
            run, weight = slice(share.start, share.stop), order_of and order_of.load()
            if not isinstance(weight, QuantizedWeight) or weight.input_index is None:
                return run
            return np.asarray(weight.input_index[weight.input_index != PADDING][run])

        self.indices = indices


def _rows(matrix: Matrix, part: _Part) -> Matrix:
    bias, lora = matrix.bias, matrix.lora
    return replace(
        matrix,
        shape=(part.size, matrix.shape[1]),
        nbytes=matrix.nbytes * part.size // matrix.shape[0],
        load=lambda: matrix.load().take_rows(part.indices()),
        bias=Vector(bias.name, part.size, lambda: bias.load()[part.indices()]) if bias else None,
        lora=lora and replace(lora, b=_rows(lora.b, part)),
    )


def _take_columns(matrix: Matrix, part: _Part) -> Matrix:
    return replace(
        matrix,
        shape=(matrix.shape[0], part.size),
        nbytes=matrix.nbytes * part.size // matrix.shape[1],
        load=lambda: matrix.load().take_inputs(part.indices()),
    )


def _padded_bytes(whole: Matrix, cut: Matrix) -> int:
    """Heads fix o's columns, so under act-order a rank has a padded piece of every group."""
    if not (whole.act_order and whole.group_size):
        return cut.nbytes
    return min(whole.nbytes, cut.nbytes + whole.nbytes * _PADDED_COLUMNS // whole.group_size)
