"""Random quantized matrices, and slow, literal writers of each format that share no code with the
readers. Each writer returns a module's tensors by part."""

import json
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from halfbyte.quant.declared import read_declared
from halfbyte.quant.schemes import plan_matrix
from halfbyte.quant.stored import DTYPES


@dataclass
class Grouped:
    """weight[n, k] = scales[n, g] * (codes[n, k] - zeros[n, g]), where g = group_of[k]."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    group_of: np.ndarray
    bits: int
    group_size: int

    @property
    def weight(self):
        levels = (self.codes - self.zeros[:, self.group_of]).astype(np.float32)
        return levels * self.scales.astype(np.float32)[:, self.group_of]


def grouped(
    outputs=32, inputs=256, bits=4, group_size=64, symmetric=False, act_order=False, seed=0
):
    """Uniformly random codes and zeros, and scales that all differ."""
    rng = np.random.default_rng(seed)
    group_size = inputs if group_size == -1 else group_size
    group_of = np.arange(inputs) // group_size
    grid = (outputs, group_of[-1] + 1)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, grid)
    return Grouped(
        rng.integers(0, 2**bits, (outputs, inputs)),
        rng.uniform(0.01, 0.1, grid).astype(np.float16),
        zeros,
        rng.permutation(group_of) if act_order else group_of,
        bits,
        group_size,
    )


def rounded(outputs=64, inputs=512, bits=4, group_size=64, seed=0):
    """Normally distributed weights, rounded between each group's minimum and maximum."""
    weight = np.random.default_rng(seed).normal(size=(outputs, inputs // group_size, group_size))
    scales = (np.ptp(weight, axis=2) / (2**bits - 1)).astype(np.float16)
    zeros = np.round(-weight.min(axis=2) / scales).astype(int)
    codes = np.clip(np.round(weight / scales[..., None]) + zeros[..., None], 0, 2**bits - 1)
    group_of = np.arange(inputs) // group_size
    return Grouped(
        codes.reshape(outputs, -1).astype(int), scales, zeros, group_of, bits, group_size
    )


def pack_rows(values, bits, dtype=np.int32):
    """Each row as one long little-endian integer, cut into words."""
    word = np.dtype(dtype).itemsize
    length = -(-values.shape[1] * bits // (8 * word)) * word
    numbers = [sum(int(v) << (bits * i) for i, v in enumerate(row)) for row in values]
    return np.array([np.frombuffer(n.to_bytes(length, "little"), dtype) for n in numbers])


def gptq(matrix, version=1, g_idx=True, dtype=np.int32):
    bits, zeros = matrix.bits, matrix.zeros.T
    if version == 2:
        qzeros = pack_rows(zeros, bits, dtype)
    elif 8 % bits:
        qzeros = pack_rows((zeros - 1) % 2**bits, bits, dtype)
    else:
        ones = pack_rows(np.ones((1, 8 * np.dtype(dtype).itemsize // bits)), bits, dtype)
        qzeros = pack_rows(zeros, bits, dtype) - ones
    parts = {
        "qweight": pack_rows(matrix.codes, bits, dtype).T,
        "qzeros": qzeros,
        "scales": matrix.scales.T,
    }
    return parts | ({"g_idx": matrix.group_of.astype(np.int32)} if g_idx else {})


def awq_gemm(matrix):
    def pack(values):
        octets = values.T.reshape(values.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return pack_rows(octets.reshape(len(octets), -1), 4)

    return {"qweight": pack(matrix.codes), "qzeros": pack(matrix.zeros), "scales": matrix.scales.T}


def _pad_groups(values, group_size):
    multiple = {32: 32, 64: 16}.get(group_size, 8)
    return np.pad(values, ((0, 0), (0, -values.shape[1] % multiple)))


def awq_gemv(matrix):
    return {
        "qweight": pack_rows(matrix.codes, 4),
        "qzeros": pack_rows(_pad_groups(matrix.zeros, matrix.group_size), 4),
        "scales": _pad_groups(matrix.scales, matrix.group_size),
    }


def awq_gemv_fast(matrix):
    outputs, inputs = matrix.codes.shape
    order = [first + step for first in (0, 2, 4, 6) for step in (0, 8, 16, 24, 1, 9, 17, 25)]
    shuffled = matrix.codes.reshape(outputs, -1, 32)[..., order].reshape(outputs, inputs)
    quads = [
        np.concatenate([shuffled[n : n + 4, k : k + 64].ravel() for k in range(0, inputs, 64)])
        for n in range(0, outputs, 4)
    ]
    scaled_zeros = (-matrix.scales * matrix.zeros).astype(np.float16)
    return {
        "qweight": pack_rows(np.array(quads), 4, np.int16),
        "qzeros": _pad_groups(scaled_zeros, matrix.group_size).T,
        "scales": _pad_groups(matrix.scales, matrix.group_size).T,
    }


def compressed_tensors(matrix, zero_point="packed", packed=True, g_idx=False):
    middle = 2 ** (matrix.bits - 1)
    parts = {"weight_scale": matrix.scales}
    if packed:
        parts["weight_packed"] = pack_rows(matrix.codes, matrix.bits)
        parts["weight_shape"] = np.array(matrix.codes.shape)
    else:
        parts["weight"] = (matrix.codes - middle).astype(np.int8)
    if zero_point == "packed":
        parts["weight_zero_point"] = pack_rows(matrix.zeros.T, matrix.bits).T
    elif zero_point == "int8":
        parts["weight_zero_point"] = (matrix.zeros - middle).astype(np.int8)
    return parts | ({"weight_g_idx": matrix.group_of.astype(np.int32)} if g_idx else {})


def bitsandbytes_4_bit(shape, block=64, nested=False, storage=np.uint8, seed=0):
    """The parts, and the matrix that they hold."""
    rng = np.random.default_rng(seed)
    count = math.prod(shape)
    codes, blocks = rng.integers(0, 16, count + count % 2), -(-count // block)
    table = rng.uniform(-1, 1, 16).astype(np.float32)
    absmax = rng.uniform(0.01, 0.1, blocks).astype(np.float32)
    parts = {
        "weight": (codes[::2] * 16 + codes[1::2]).astype(np.uint8).view(storage)[:, None],
        "weight.quant_map": table,
        "weight.absmax": absmax,
    }
    saved = {"quant_type": "nf4", "blocksize": block, "dtype": "float16", "shape": shape}
    if nested:
        small = rng.integers(0, 256, blocks).astype(np.uint8)
        levels = rng.uniform(-1, 1, 256).astype(np.float32)
        outer = rng.uniform(0.01, 0.02, -(-blocks // 256)).astype(np.float32)
        absmax = levels[small] * outer[np.arange(blocks) // 256] + np.float32(0.05)
        saved |= {"nested_blocksize": 256, "nested_offset": 0.05}
        parts["weight.absmax"] = small
        parts |= {"weight.nested_absmax": outer, "weight.nested_quant_map": levels}
    text = json.dumps(saved).encode()
    parts["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(text, np.uint8)
    return parts, (table[codes[:count]] * absmax[np.arange(count) // block]).reshape(shape)


def nvfp4(outputs=8, inputs=48, seed=0):
    """The parts, and the matrix that they hold."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 16, (outputs, inputs)).astype(np.uint8)
    scales = rng.uniform(1, 400, (outputs, inputs // 16)).astype(ml_dtypes.float8_e4m3fn)
    parts = {
        "weight_packed": pack_rows(codes, 4, np.uint8),
        "weight_scale": scales,
        "weight_global_scale": np.array([3000], np.float32),
    }
    levels = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return parts, levels * scales.astype(np.float32).repeat(16, axis=1) / 3000


class InMemory:
    """An array as a `StoredTensor`."""

    file = "model.safetensors"

    def __init__(self, name, array, dtype=None, shape=None):
        self.name, self._array = name, np.array(array, order="C")
        self._array.flags.writeable = False
        self.dtype = dtype or next(key for key, kind in DTYPES.items() if kind == array.dtype)
        self.shape, self.nbytes = shape or array.shape, array.nbytes

    def read(self):
        return self._array

    def first_row(self):
        return self._array[0]


def plan(parts, expected=(None, None), **settings):
    """Plans arrays as the module `proj` of a checkpoint with this `quantization_config`."""
    tensors = {
        part: array if isinstance(array, InMemory) else InMemory(f"proj.{part}", array)
        for part, array in parts.items()
    }
    return plan_matrix(tensors, expected, read_declared(settings, "config.json"))


def decode(parts, expected=(None, None), **settings):
    return plan(parts, expected, **settings).load().dequantize()
