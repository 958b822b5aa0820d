"""From a model's load plan to one rank's, which loads and runs like any other.

A rank has its share of each axis that the family declares, and the family sums the ranks' outputs
after each matrix whose inputs are divided. The first rank alone embeds, sees and samples. The
others have an embedding of zeros, so the same sum gives them its embeddings.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, pairwise

import numpy as np

from halfbyte.checkpoint.config import AttentionConfig
from halfbyte.checkpoint.declaration import Axis, TensorSpec, axes_of
from halfbyte.checkpoint.plan import LoadPlan, Matrix, Stack, TensorPlan, Vector
from halfbyte.checkpoint.weights import Planned
from halfbyte.quant.on_load import LARGEST_GROUP
from halfbyte.quant.weight import PADDING, DenseWeight, QuantizedWeight, Rows, Weight
from halfbyte.runtime.ranks.shares import head_share, unit_share

Quantizer = Callable[[DenseWeight], QuantizedWeight]

_BLANK_TOKENS = 64
_PADDED_COLUMNS = 16  # about what a cut act-order group gains, counting its repeated factors


def rank_plan(plan: LoadPlan, rank: int, count: int, quantize: Quantizer | None = None) -> LoadPlan:
    """Plans one rank's share, unread. Loading applies `quantize` to the dense layers."""
    cutters = [
        _LayerCutter(layer, attention, rank, count, quantize)
        for layer, attention in zip(plan.layers, plan.config.attention, strict=True)
    ]
    layers = tuple(cutter.cut() for cutter in cutters)
    units = (len(part.share) for cutter in cutters for part in cutter.units.values())
    config = replace(
        plan.config,
        attention=tuple(cutter.attention for cutter in cutters),
        intermediate_size=max(units, default=plan.config.intermediate_size),
    )
    plan = replace(plan, layers=layers)
    plan = plan.with_adapters(lambda adapted: rank_plan(adapted, rank, count, quantize))
    if rank == 0:
        return replace(plan, config=config)
    blank, tables = _blank(config.hidden_size), plan.outer.tables.items()
    blanks = {role: _blank(table.shape[1]) for role, table in tables}
    return replace(
        plan,
        config=replace(config, vocab_size=_BLANK_TOKENS),
        outer=replace(plan.outer, by_role={**plan.outer.by_role, **blanks}),
        embedding=blank,
        head=blank,
        tied=True,
        vision=None,
    )


def _blank(width: int) -> Matrix:
    zeros = DenseWeight(np.zeros((_BLANK_TOKENS, width), np.float32))
    return Matrix("zeros", zeros.shape, "float32", False, zeros.values.nbytes, lambda: zeros)


def most_ranks(plan: LoadPlan) -> tuple[int, str]:
    """Returns the most ranks that work in any format, and what each of them needs one of."""
    heads = min(attention.heads for attention in plan.config.attention)
    units = min((a.size for layer in plan.layers for a in _unit_readers(layer)), default=heads)
    return (heads, "an attention head") if heads <= units else (units, "a feed-forward unit")


def share_sizes(plan: LoadPlan, rank: int, count: int) -> Hashable:
    """Returns a key that is equal for ranks of equal memory, without making their plans."""
    heads = sorted({(one.heads, one.kv_heads) for one in plan.config.attention})
    readers = (matrix for layer in plan.layers for matrix in _unit_readers(layer).values())
    shares = [head_share(*counts, rank, count) for counts in heads]
    units = (unit_share(*groups, rank, count) for groups in sorted(set(map(_groups, readers))))
    return rank == 0, *((len(share.query), len(share.kv)) for share in shares), *map(len, units)


def _unit_readers(layer: TensorPlan) -> dict[Axis, Matrix]:
    """Returns each axis of units, with the matrix whose inputs they are."""
    return {axis: layer.matrix(role) for axis, role in _reader_roles(layer).items()}


def _reader_roles(layer: TensorPlan) -> dict[Axis, str]:
    return {
        axis: spec.role
        for spec in layer.specs
        for inputs in spec.shape[1:]
        for axis in axes_of(inputs)
        if axis.split == "units"
    }


def _groups(matrix: Matrix) -> tuple[int, int]:
    """Returns its inputs, and how many share a scale, or would if it were quantized on load."""
    return matrix.shape[1], matrix.group_size or LARGEST_GROUP


class _Part:
    """A run of an axis; or with `order_of`, of that matrix's inputs in their stored order."""

    def __init__(self, share: range, order_of: Matrix | None = None) -> None:
        self.share = share

        @cache
        def indices() -> Rows:
            run, weight = slice(share.start, share.stop), order_of and order_of.load()
            if not isinstance(weight, QuantizedWeight) or weight.input_index is None:
                return run
            return np.asarray(weight.input_index[weight.input_index != PADDING][run])

        self.indices = indices


_PartOf = Callable[[Axis], _Part]


class _LayerCutter:
    """Cuts one rank's share out of each tensor of a layer."""

    def __init__(
        self,
        layer: TensorPlan,
        whole: AttentionConfig,
        rank: int,
        count: int,
        quantize: Quantizer | None,
    ) -> None:
        self._layer, self._rank, self._quantize = layer, rank, quantize
        own = head_share(whole.heads, whole.kv_heads, rank, count)
        self._heads = {
            "query heads": (own.query, whole.heads),
            "kv heads": (own.kv, whole.kv_heads),
        }
        self.attention = replace(whole, heads=len(own.query), kv_heads=len(own.kv))
        # Units can go in any order, so they take the one in which their groups are consecutive.
        self.units = {
            axis: _Part(unit_share(*_groups(m), rank, count), order_of=m if m.act_order else None)
            for axis, m in _unit_readers(layer).items()
        }
        self._expert_parts: dict[tuple[int, Axis], _Part] = {}

    def cut(self) -> TensorPlan:
        by_role: dict[str, Matrix | Stack | Vector] = {}
        for spec in self._layer.specs:
            tensor = self._layer.by_role[spec.role]
            if isinstance(tensor, Stack):
                by_role[spec.role] = self._stack(tensor, spec)
            elif isinstance(tensor, Matrix):
                by_role[spec.role] = self._matrix(tensor, spec, self._part)
            else:
                by_role[spec.role] = self._own_rows(tensor, spec, self._part)
        return replace(self._layer, by_role=by_role)

    def _matrix(self, matrix: Matrix, spec: TensorSpec, part: _PartOf) -> Matrix:
        matrix = self._own_rows(matrix, spec, part)
        for axis in axes_of(spec.shape[-1]):
            matrix = self._columns(matrix, axis, part(axis))
        return matrix

    def _stack(self, stack: Stack, spec: TensorSpec) -> Stack:
        """Cuts every expert, so that the ranks have equal work whichever a token takes."""
        return Stack(
            tuple(self._matrix(kind, spec, self._part) for kind in stack.kinds),
            lambda i: self._matrix(stack.expert(i), spec, partial(self._expert_part, i)),
        )

    def _expert_part(self, expert: int, axis: Axis) -> _Part:
        """Returns an expert's share of its units, which act-order sorts in a way of its own."""
        if (key := (expert, axis)) not in self._expert_parts:
            stack = self._layer.by_role[_reader_roles(self._layer)[axis]]
            assert isinstance(stack, Stack)
            reader = stack.expert(expert)
            order_of = reader if reader.act_order else None
            self._expert_parts[key] = _Part(self.units[axis].share, order_of)
        return self._expert_parts[key]

    def _part(self, axis: Axis) -> _Part:
        if axis.split == "units":
            return self.units[axis]
        own, total = self._heads[axis.split]
        width = axis.size // total
        return _Part(range(own.start * width, own.stop * width))

    @staticmethod
    def _own_rows(tensor: Planned, spec: TensorSpec, part: _PartOf) -> Planned:
        """Takes this rank's rows of each of the tensor's axes, which lie end to end."""
        if not (axes := axes_of(spec.shape[0])):
            return tensor
        parts = [part(axis) for axis in axes]

        def joined() -> Rows:
            ends = pairwise(accumulate((axis.size for axis in axes), initial=0))
            spans = zip(ends, parts, strict=True)
            return np.hstack([np.arange(*span)[part.indices()] for span, part in spans])

        rows = joined if len(parts) > 1 else parts[0].indices
        return tensor.take_rows(sum(len(p.share) for p in parts), rows)

    def _columns(self, matrix: Matrix, axis: Axis, part: _Part) -> Matrix:
        quantize = self._quantize

        def load() -> Weight:
            weight = matrix.load()
            if not (quantize and isinstance(weight, DenseWeight)):
                return weight.take_inputs(part.indices())
            # A group that the cut goes through is rounded whole, just as it is on one rank.
            start, stop = part.share.start, part.share.stop
            before, after = start % LARGEST_GROUP, -stop % LARGEST_GROUP
            wider = quantize(weight.take_inputs(slice(start - before, stop + after)))
            return wider.take_inputs(slice(before, before + len(part.share)))

        cut = self._biased_once(_take_columns(matrix, part))
        lora = matrix.lora and replace(
            matrix.lora, a=_take_columns(matrix.lora.a, part), b=self._biased_once(matrix.lora.b)
        )
        nbytes = cut.nbytes if axis.split == "units" else _padded_bytes(matrix, cut)
        return replace(cut, load=load, lora=lora, nbytes=nbytes)

    def _biased_once(self, matrix: Matrix) -> Matrix:
        return matrix if self._rank == 0 else replace(matrix, bias=None)


def _take_columns(matrix: Matrix, part: _Part) -> Matrix:
    return replace(
        matrix,
        shape=(matrix.shape[0], len(part.share)),
        nbytes=matrix.nbytes * len(part.share) // matrix.shape[1],
        load=lambda: matrix.load().take_inputs(part.indices()),
    )


def _padded_bytes(whole: Matrix, cut: Matrix) -> int:
    """Returns the size of a cut by heads, which under act-order has a piece of every group."""
    if not (whole.act_order and whole.group_size):
        return cut.nbytes
    return min(whole.nbytes, cut.nbytes + whole.nbytes * _PADDED_COLUMNS // whole.group_size)
