"""Refuses an adapter that was trained with new tokens, and saved without their tokenizer.

Rows past the tokenizer's last are never drawn, so such an adapter would give other answers. Rows
that only pad the embedding to a round size are harmless. Training treats those all alike, and
transformers starts them equal, so a token's row is one that differs from the others.
"""

import numpy as np

from halfbyte.checkpoint.plan import LoadPlan, Matrix
from halfbyte.errors import CheckpointError

_LEAST_MULTIPLE, _USUAL_MULTIPLE = 8, 64  # that rows are padded to
_EQUAL_WITHIN = 0.01  # of a row's length
_STANDS_OUT = 3  # times the other rows' scatter


def refuse_unnamed_tokens(plan: LoadPlan, known: int) -> None:
    """`known` is the size of the tokenizer that the plan would be served with."""
    if plan.unnamed_rows is None:
        return
    rows, (base_rows, last_trained, is_local) = plan.embedding.shape[0], plan.unnamed_rows
    has_tokens = last_trained >= known
    if known < rows != base_rows:
        has_tokens |= bool(rows % _LEAST_MULTIPLE) or rows == known + 1
        if is_local and not has_tokens:
            has_tokens = any(_has_token(table, known) for table in (plan.embedding, plan.head))
    if has_tokens:
        raise CheckpointError(
            f"{plan.adapter} was trained with tokens beyond its base's {known}, and was saved "
            "without its tokenizer (tokenizer.json). Save the tokenizer into that folder, or give "
            "the one that it was trained with as --tokenizer."
        )


def _has_token(table: Matrix, first: int) -> bool:
    extra = table.load().take_rows(slice(first, table.shape[0])).dequantize()
    distances = np.linalg.norm(extra - np.median(extra, axis=0), axis=1)
    if distances.max() <= _EQUAL_WITHIN * np.linalg.norm(extra, axis=1).max():
        return False
    # Padding that began at random is scattered evenly, but so are tokens alone.
    is_round = table.shape[0] % _USUAL_MULTIPLE == 0
    return not is_round or distances.max() > _STANDS_OUT * np.median(distances)
