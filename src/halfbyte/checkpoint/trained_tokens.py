"""PEFT's `trainable_token_indices`: some rows of the embedding or the head, trained whole.

token_adapter.trainable_tokens_delta  [indices, hidden]: despite its name, it replaces those rows
"""

from dataclasses import replace

import numpy as np

from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.plan import Matrix
from halfbyte.checkpoint.weights import plan_module
from halfbyte.errors import CheckpointError
from halfbyte.quant.declared import Declared
from halfbyte.quant.weight import DenseWeight

_ROWS_AT_ONCE = 1024


def with_trained_rows(table: Matrix, trained: Tensor, indices: list[int], dtype: str) -> Matrix:
    """Plans the table with those rows in their places, unpacked into `dtype`.

    It grows if all its new rows are among them, since PEFT then need not save the whole table.
    """
    count, width = table.shape
    new = {index for index in indices if index >= count}
    if new and (table.bias or max(new) >= count + len(new)):
        raise lacks_row(table, trained, max(new))
    shape = count + len(new), width
    rows, _ = plan_module({"weight": trained}, (len(indices), width), Declared())

    def load() -> DenseWeight:
        stored, values = table.load(), np.empty(shape, dtype)
        for start in range(0, count, _ROWS_AT_ONCE):
            some = slice(start, min(start + _ROWS_AT_ONCE, count))
            values[some] = stored.take_rows(some).dequantize()
        values[indices] = rows.load().dequantize()
        return DenseWeight(values)

    size = shape[0] * width * np.dtype(dtype).itemsize
    dense = Matrix(table.name, shape, dtype, False, size, load, bias=table.bias)
    return replace(dense, replaced=True)


def lacks_row(table: Matrix, trained: Tensor, token: int) -> CheckpointError:
    return CheckpointError(
        f"{trained.file} trains the row of token {token}, but {table.name} has {table.shape[0]} "
        "rows. Save the adapter with save_embedding_layers=True, or use its resized base."
    )
