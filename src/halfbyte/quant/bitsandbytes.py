"""bitsandbytes, at 4 bits: weight.flat[i] = quant_map[code[i]] * absmax[i // blocksize].

weight                     any type [n, 1]  bytes, whatever the type says; high nibble first
weight.quant_map           float32 [16]     NF4 or FP4
weight.absmax              float32 [blocks], or uint8 under double quantization, when it is
                           nested_quant_map[absmax] * nested_absmax[block] + nested_offset
weight.quant_state.bitsandbytes__nf4        JSON in uint8: shape, block sizes, nested_offset

Blocks run over the flattened matrix, so they can cross rows. A stack of experts is one tall matrix.

At 8 bits: weight[n, k] = int8[n, k] * SCB[n] / 127.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from math import gcd
from typing import Any

import numpy as np

from halfbyte.quant import dense
from halfbyte.quant.factors import finite, read_finite
from halfbyte.quant.module import Module, check_shape, matrix_shape, refusal
from halfbyte.quant.packing import as_bytes, ceil_div, signed_byte_field, steps
from halfbyte.quant.planned import PlannedMatrix, Shape
from halfbyte.quant.stored import FLOATS, StoredTensor
from halfbyte.quant.weight import Array, BitField, Factor, QuantizedWeight

STATE_PREFIX = "weight.quant_state.bitsandbytes__"
_LONGEST_STATE = 4096
_SAVE_AGAIN = "Download the model again, or save it again with a current bitsandbytes."


def plan_4_bit(module: Module) -> PlannedMatrix:
    weight = module.take("weight")
    if weight.dtype in FLOATS and len(weight.shape) == 2 and 1 not in weight.shape:
        for part in module.parts:
            if part.startswith("weight."):
                module.take(part)
        module.notes.append("Ignoring bitsandbytes state left beside weights that are not packed.")
        return dense.plan(module)

    state_part = next((p for p in module.parts if p.startswith(STATE_PREFIX)), STATE_PREFIX + "nf4")
    state = _State(module.take(state_part, ["U8"]))
    shape, block = state.shape(), state.size("blocksize")
    outputs, inputs = shape
    module.check_expected(weight, shape)
    if weight.nbytes != ceil_div(outputs * inputs, 2):
        raise refusal(
            weight,
            f"has {weight.nbytes} bytes, but a 4-bit {list(shape)} matrix has "
            f"{ceil_div(outputs * inputs, 2)}",
            "Use the files as bitsandbytes wrote them, with no cast.",
        )
    table = module.take("weight.quant_map", FLOATS)
    check_shape(table, (16,))
    read_absmax = _plan_absmax(module, state, ceil_div(outputs * inputs, block))
    module.compare_method("bitsandbytes")
    span = gcd(inputs, block)

    def load(rows: slice = slice(0, outputs)) -> QuantizedWeight:
        start, stop = rows.start * inputs, rows.stop * inputs
        scales = read_absmax(slice(start // block, ceil_div(stop, block)))
        if span != block:
            scales = scales[(start % block + steps((stop - start) // span, span)) // block]
        return QuantizedWeight(
            (_high_nibble_first(weight, shape, rows),),
            Factor(scales.reshape(rows.stop - rows.start, -1), span),
            table=read_finite(table).astype(np.float32),
        )

    scheme = f"bitsandbytes {state_part.removeprefix(STATE_PREFIX).upper()}"
    factor_bytes = 4 * outputs * inputs // span
    planned = module.planned(scheme, shape, 4, block, load, factor_bytes=factor_bytes)
    return replace(planned, load_rows=load)


def plan_8_bit(module: Module) -> PlannedMatrix:
    weight, row_maxima = module.take("weight", ["I8"]), module.take("SCB", FLOATS)
    shape = matrix_shape(weight)
    module.check_expected(weight, shape)
    check_shape(row_maxima, shape[:1])
    layout = module.take_optional("weight_format")
    if layout is not None and (layout.nbytes > 8 or layout.read().any()):
        raise refusal(layout, "says that the weights are tiled for one kind of GPU", _SAVE_AGAIN)
    module.compare_method("bitsandbytes")

    def load() -> QuantizedWeight:
        scales = read_finite(row_maxima).astype(np.float32)[:, None] / 127
        return QuantizedWeight(
            (signed_byte_field(weight.read()),),
            Factor(scales, shape[1]),
            zero=Factor.constant(128, shape),
        )

    return module.planned("bitsandbytes int8", shape, 8, None, load, factor_bytes=4 * shape[0])


def _high_nibble_first(weight: StoredTensor, shape: Shape, rows: slice) -> BitField:
    outputs, inputs = shape
    data, row_bits, column_bits = (
        as_bytes(weight.read()),
        steps(outputs, 4 * inputs)[rows],
        steps(inputs, 4),
    )
    if inputs % 2:  # every other row starts in mid-byte, which offsets alone cannot describe
        return BitField(data << np.uint8(4) | data >> np.uint8(4), row_bits, column_bits, 4)
    return BitField(data, row_bits, column_bits ^ 4, 4)


def _plan_absmax(module: Module, state: _State, blocks: int) -> Callable[[slice], Array]:
    stored = module.parts.get("weight.absmax")
    nested = "weight.nested_absmax" in module.parts or (stored and stored.dtype == "U8")
    absmax = module.take("weight.absmax", ["U8"] if nested else FLOATS)
    check_shape(absmax, (blocks,))
    if not nested:
        return lambda some: finite(absmax.read()[some], absmax, "values")

    outer = module.take("weight.nested_absmax", FLOATS)
    table = module.take("weight.nested_quant_map", FLOATS)
    run, offset = state.size("nested_blocksize"), state.number("nested_offset")
    check_shape(outer, (ceil_div(blocks, run),))
    check_shape(table, (256,))

    def read(some: slice) -> Array:
        scales = read_finite(table).astype(np.float32).take(absmax.read()[some], mode="clip")
        runs = read_finite(outer)[some.start // run : ceil_div(some.stop, run)].astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            scales *= runs.repeat(min(run, blocks))[some.start % run :][: len(scales)]
            scales += offset
        return finite(scales, absmax)

    return read


class _State:
    """The JSON in a `quant_state` tensor."""

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor = tensor
        try:
            values = (
                json.loads(tensor.read().tobytes()) if tensor.nbytes <= _LONGEST_STATE else None
            )
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise refusal(tensor, "is not the JSON that bitsandbytes writes", _SAVE_AGAIN)
        self._values: dict[str, Any] = values

    def shape(self) -> Shape:
        match self._values.get("shape"):
            case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
                return outputs, inputs
            case [int(experts), int(outputs), int(inputs)] if min(experts, outputs, inputs) > 0:
                return experts * outputs, inputs
        raise refusal(self._tensor, "has no valid shape", _SAVE_AGAIN)

    def size(self, key: str) -> int:
        match self._values.get(key):
            case int(size) if 0 < size < 1 << 31:
                return size
        raise refusal(self._tensor, f"has no valid {key}", _SAVE_AGAIN)

    def number(self, key: str) -> float:
        match self._values.get(key):
            case int(number) | float(number) if abs(number) < 1e38:
                return float(number)
        raise refusal(self._tensor, f"has no valid {key}", _SAVE_AGAIN)
