"""Says from a load plan alone how much room its weights will take on a device."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from halfbyte.backends.protocol import Budget
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD
from halfbyte.checkpoint.head_rows import split_heads
from halfbyte.checkpoint.plan import LoadPlan, Matrix, TensorPlan, VisionPlan
from halfbyte.quant.methods import Method
from halfbyte.quant.on_load import quantized_bytes
from halfbyte.runtime.sharing import paired, shared_ends, shared_products
from halfbyte.runtime.weights import before_splitting, layer_methods


def weight_bytes(plan: LoadPlan, budget: Budget, method: Method | None) -> int:
    """Estimates the loaded size, with every adapter. Vectors are negligible."""
    adapters = sum(adapter_bytes(plan, each.plan, budget, method) for each in plan.adapters)
    embedding = 0 if plan.tied else _held(plan.embedding, budget)
    embedding += _update_bytes([plan.embedding], budget)
    return _computed_bytes(plan, budget, method, 1) + embedding + adapters


def adapter_bytes(
    served: LoadPlan, adapted: LoadPlan, budget: Budget, method: Method | None
) -> int:
    """Returns what an adapter adds to a loaded model: its updates, and what it cannot share."""
    methods, shared = [None, *layer_methods(served, budget, method)], shared_ends(served, adapted)
    size = _update_bytes([adapted.embedding, adapted.head], budget)
    if HEAD.role not in shared:
        size += _matrix_bytes(adapted.head, budget, budget.head_method)
    if EMBEDDING.role not in shared and not adapted.tied:
        size += _held(adapted.embedding, budget)
    for its_method, (old, new) in zip(methods, paired(served, adapted), strict=True):
        size += _tensors_bytes(new, budget, its_method, 1, shared_products(old, new))
    if served.vision and adapted.vision:
        for old, new in paired(served.vision, adapted.vision):
            size += _tensors_bytes(new, budget, None, 1, shared_products(old, new))
    return size


def step_bytes(plan: LoadPlan, budget: Budget, method: Method | None) -> int:
    """Returns the size of the weights that one token reads: no embedding, and few experts."""
    mixture = plan.config.mixture
    share = mixture.top / mixture.experts if mixture else 1
    tables = sum(_held(table, budget) for table in plan.outer.tables.values())
    unaided = replace(plan, layers=plan.layers[: plan.config.layers])
    return _computed_bytes(unaided, budget, method, share) - tables


def tower_bytes(plan: VisionPlan, budget: Budget) -> int:
    return sum(_tensors_bytes(tensors, budget) for tensors in (plan.outer, *plan.layers))


def _computed_bytes(plan: LoadPlan, budget: Budget, method: Method | None, share: float) -> int:
    """Returns the size of all matrices but the embedding, counting this share of the experts."""
    each = zip(plan.layers, layer_methods(plan, budget, method), strict=False)
    layers = sum(_tensors_bytes(layer, budget, its_method, share) for layer, its_method in each)
    head = _matrix_bytes(plan.head, budget, budget.head_method) + _update_bytes([plan.head], budget)
    return layers + _tensors_bytes(plan.outer, budget) + head


def _tensors_bytes(
    tensors: TensorPlan,
    budget: Budget,
    method: Method | None = None,
    share: float = 1,
    loaded: Collection[str] = (),
) -> int:
    """Counts only the updates of the products that are `loaded` already."""
    grouped = (fused for name, fused in tensors.grouped_products().items() if name not in loaded)
    kinds = (kind for fused in grouped for stack in fused for kind in stack.kinds)
    size = round(share * sum(_matrix_bytes(kind, budget, method) for kind in kinds))
    for name, matrices in tensors.products().items():
        parts = tensors.by_head(name)
        size += 0 if parts else _update_bytes(matrices, budget)
        if name in loaded:
            continue
        if parts:
            whole = before_splitting(matrices[0], method, matrices[0].load)
            size += sum(part.nbytes for part in split_heads(whole, parts).values())
        else:
            own = None if tensors.routes(name) else method
            size += sum(_matrix_bytes(matrix, budget, own) for matrix in matrices)
    return size


def _matrix_bytes(matrix: Matrix, budget: Budget, method: Method | None) -> int:
    if method and not matrix.quantized:
        return matrix.copies * quantized_bytes(matrix.shape, method)
    return _held(matrix, budget)


def _held(matrix: Matrix, budget: Budget) -> int:
    """Returns what a matrix takes on the device, in the format that it is stored in."""
    bits = budget.format_bits.get(matrix.format)
    return matrix.nbytes if bits is None else int(matrix.parameters * bits / 8)


def _update_bytes(matrices: Sequence[Matrix], budget: Budget) -> int:
    loras = (matrix.lora for matrix in matrices if matrix.lora)
    return sum(budget.update_bytes(*lora.a.shape, lora.b.shape[0]) for lora in loras)
