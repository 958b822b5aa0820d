"""Tells whether the adapter that lies beside whole weights has been merged into them.

A merged matrix is its base plus the adapter's update, and an update is close to orthogonal to its
base. So projecting the matrix on the update gives about 1 if it is merged, and about 0 if not.
"""

from collections.abc import Sequence
from math import nan

import numpy as np
from numpy.typing import NDArray

from halfbyte.checkpoint.adapter import WEIGHT_FILES, apply_adapter, read_adapter, sort_adapter
from halfbyte.checkpoint.adapter_config import AdapterConfig
from halfbyte.checkpoint.containers.container import Container
from halfbyte.checkpoint.discovery import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.names import NameMap, split_off
from halfbyte.checkpoint.plan import Lora, Matrix
from halfbyte.checkpoint.weights import Weights
from halfbyte.errors import CheckpointError

NO_ADAPTER = "none"
"""As the `adapter` setting, it says that the weights are to be used as they are."""

# The last two are llama.cpp's and MLX's, which are not read.
_ADAPTER_FILES = (*WEIGHT_FILES, "adapter_model.gguf", "adapters.safetensors")
_SAMPLES = ((24, 256), (128, 1024))  # matrices and rows; the larger is for a small update
# Quantizers that rescale channels shrink a merged update, so 0 gets the narrower margin.
_MERGED_WITHIN, _UNMERGED_WITHIN = 0.3, 0.1
_LARGEST_ERROR = 0.05  # a barely trained update can land anywhere, but its matrices disagree


def holds_unmerged_adapter(
    files: Files,
    stored: Container,
    weights: Weights,
    names: NameMap,
    tower_prefixes: tuple[str, ...],
    notes: list[str],
) -> bool:
    """Says whether `files` hold an adapter that `weights` lack, or refuses if that is unclear."""
    if files.names.isdisjoint(_ADAPTER_FILES):
        if ADAPTER_CONFIG in files.names and files.may_lack(ADAPTER_WEIGHTS):
            raise CheckpointError(
                f"{files.name} has {ADAPTER_CONFIG} but not the adapter's weights. Start it once "
                f"with the hub, or add --adapter {NO_ADAPTER} if the model has them merged in."
            )
        return False
    adapted = weights.copy()
    try:
        config, tensors = AdapterConfig.read(files), read_adapter(files)
        modules = sort_adapter(split_off(tensors, tower_prefixes)[0], names)
        apply_adapter(adapted, modules, config, names)
    except CheckpointError as error:
        raise CheckpointError(
            f"{files.name} holds an adapter beside whole weights, and it cannot be read: "
            f"{str(error).partition('. ')[0]}. If the weights have it merged in, add --adapter "
            f"{NO_ADAPTER}; otherwise merge it with the tool that trained it."
        ) from error
    if not all(tensor.is_local for tensor in (*stored.tensors.values(), *tensors.values())):
        notes.append(
            "An adapter lies beside the weights. Once they are downloaded, it is applied unless "
            "they have it merged in."
        )
        return False

    pairs = [
        (weights.matrices[slot], matrix.lora)
        for slot, matrix in adapted.matrices.items()
        if matrix.lora and slot.layer is not None
    ]
    for sample in _SAMPLES:
        share, uncertainty = merged_share(pairs, *sample)
        if uncertainty < _LARGEST_ERROR and abs(share - 1) < _MERGED_WITHIN:
            notes.append("The adapter beside the weights is merged in, and is not applied again.")
            return False
        if uncertainty < _LARGEST_ERROR and abs(share) < _UNMERGED_WITHIN:
            notes.append("The adapter beside the weights is not merged into them; it is applied.")
            return True
    raise CheckpointError(
        f"{files.name} holds an adapter beside whole weights, which do not show whether it has "
        f"been merged into them. If it has, add --adapter {NO_ADAPTER}; if not, add --adapter "
        f"{files.name}."
    )


def merged_share(
    pairs: Sequence[tuple[Matrix, Lora]], matrices: int, rows: int
) -> tuple[float, float]:
    """Estimates how much of their updates the matrices hold, and that figure's standard error."""
    # An even stride could take the same role from every layer, and each role has its own lean.
    chosen = np.random.default_rng(0).permutation(len(pairs))[:matrices]
    samples = [_project(*pairs[index], rows) for index in map(int, chosen)]
    total = sum(norms.sum() for _, norms in samples)
    if not total > 0:
        return nan, nan
    share = sum(products.sum() for products, _ in samples) / total
    residuals = [products - share * norms for products, norms in samples]
    # Training can lean a whole update towards its base, which only the matrices' scatter shows.
    by_row = sum(np.square(each).sum() for each in residuals)
    by_matrix = sum(np.square(each.sum()) for each in residuals)
    return float(share), float(np.sqrt(max(by_row, by_matrix)) / total)


def _project(
    matrix: Matrix, lora: Lora, count: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns weight · update and update · update, for the rows that are updated the most."""
    a, b = lora.a.load().dequantize(), lora.scale * lora.b.load().dequantize()
    rows = np.sort(np.argsort(np.square(b).sum(axis=1), kind="stable")[-count:])
    update, weight = b[rows] @ a, matrix.load().take_rows(rows).dequantize()
    return (weight * update).sum(1, np.float64), np.square(update).sum(1, np.float64)
