"""Says which loaded matrices serve an adapter as they are, updates aside.

Each function compares the served model's plan with that of the same checkpoint under the adapter.
A matrix is shared only if loading it for the adapter alone would give the very same weights.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from halfbyte.checkpoint.declaration import EMBEDDING, HEAD
from halfbyte.checkpoint.plan import LoadPlan, Matrix, TensorPlan, Vector, VisionPlan
from halfbyte.runtime.outliers import large_inputs, tiny_inputs


def paired(
    served: LoadPlan | VisionPlan, adapted: LoadPlan | VisionPlan
) -> Iterator[tuple[TensorPlan, TensorPlan]]:
    """Yields the two plans' tensors outside the layers, and then those of each layer."""
    return zip((served.outer, *served.layers), (adapted.outer, *adapted.layers), strict=True)


def shared_products(served: TensorPlan, adapted: TensorPlan) -> set[str]:
    """Returns the names of the fused matrices and experts that need no loading."""
    pairs = zip(served.matrices, adapted.matrices, strict=False)
    if any(old.act_order != new.act_order for old, new in pairs):
        return set()  # ranks cut a layer's other matrices in that order
    shared = set(served.grouped_products())
    before, after = served.products(), adapted.products()
    for name in before.keys() & after.keys():
        both = [*before[name], *after[name]]
        is_merged = served.by_head(name) and any(matrix.lora for matrix in both)
        if not (is_merged or _any_replaced(both)):
            shared.add(name)
    return {name for name in shared if _same_outliers(served.norms(name), adapted.norms(name))}


def shared_ends(served: LoadPlan, adapted: LoadPlan) -> set[str]:
    """Returns which of the embedding's and the head's roles need no loading."""
    if served.tied != adapted.tied:
        return set()
    shared = set()
    if not _any_replaced([served.embedding, adapted.embedding]):
        shared.add(EMBEDDING.role)
    heads = served.head, adapted.head
    is_alike = heads[0].shape == heads[1].shape and not _any_replaced(heads)
    if is_alike and _same_outliers(served.head_norms(), adapted.head_norms()):
        shared.add(HEAD.role)
    return set() if served.tied and len(shared) < 2 else shared


def only_adds_updates(served: LoadPlan, adapted: LoadPlan) -> bool:
    """Says whether the two can share a forward pass, in which each token has its own updates."""
    if served.embedding.lora or adapted.embedding.lora or len(shared_ends(served, adapted)) < 2:
        return False
    return all(_shares_all(*pair) for pair in paired(served, adapted))


def shares_tower(served: VisionPlan, adapted: VisionPlan) -> bool:
    has_updates = any(matrix.lora for plan in (served, adapted) for matrix in plan.matrices())
    return not has_updates and all(_shares_all(*pair) for pair in paired(served, adapted))


def _shares_all(served: TensorPlan, adapted: TensorPlan) -> bool:
    vectors = (v for plan in (served, adapted) for v in plan.by_role.values())
    if any(isinstance(vector, Vector) and vector.replaced for vector in vectors):
        return False
    return shared_products(served, adapted) == {*served.products(), *served.grouped_products()}


def _any_replaced(matrices: Iterable[Matrix]) -> bool:
    return any(matrix.replaced or (matrix.bias and matrix.bias.replaced) for matrix in matrices)


def _same_outliers(before: Sequence[Vector], after: Sequence[Vector]) -> bool:
    """Says whether two sets of norms are sure to set the same channels apart."""
    if not any(norm.replaced for norm in (*before, *after)):
        return True
    if any(len(tiny_inputs(norm)[0]) for norm in (*before, *after)):
        return False  # the weights decide which of those count
    return np.array_equal(large_inputs(before), large_inputs(after))
