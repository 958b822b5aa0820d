"""Writes a load plan's tensors in compressed-tensors' `pack-quantized` format, one at a time."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from halfbyte.backends.protocol import Floats
from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.names import split_off
from halfbyte.checkpoint.plan import Vector
from halfbyte.compression import gptq
from halfbyte.compression.modules import Module, plain_name
from halfbyte.compression.output import ShardWriter
from halfbyte.errors import CheckpointError
from halfbyte.quant.stored import DTYPES, FLOATS
from halfbyte.quant.weight import Array

_OF_A_QUANTIZER = re.compile(r".*\.(qweight|weight_packed|weight_scale(_inv)?|absmax|SCB)")
_TOP_MODULES = re.compile(r"^((model|language_model)\.)*")


class Exporter:
    """Writes the modules that it is given, and copies the source's other tensors."""

    def __init__(
        self,
        writer: ShardWriter,
        stored: Mapping[str, Tensor],
        dtype: np.dtype[Any],
        group_size: int,
        advance: Callable[[int], None],  # told the number of weights that were quantized
    ) -> None:
        self._writer, self._dtype, self._group_size = writer, dtype, group_size
        self._stored = {plain_name(name): tensor for name, tensor in stored.items()}
        self._advance = advance
        self._replaced = set[str]()  # modules and tensors of the source, with all under them
        self._dense = set[str]()  # the linear layers that are not quantized

    def round(self, modules: Sequence[Module], importance: Floats) -> None:
        """Writes a product's modules, rounded with no data."""
        for module in modules:
            weight = _finite(module.weight().astype(np.float32, copy=False), module.name)
            rounded = gptq.round_to_nearest(weight, self._group_size, self._dtype, importance)
            self._write_rounded(module, rounded)

    def fit(self, modules: Sequence[Module], x: Floats) -> Floats:
        """Writes a product's modules, rounded to suit the inputs `x`, and returns its outputs."""
        weight = np.vstack([_finite(m.weight(), m.name) for m in modules], dtype=np.float32)
        _finite(x, f"The input of {modules[0].name}")
        rounded = gptq.round_by_gptq(weight, self._group_size, self._dtype, x)
        del weight
        ends = accumulate(module.shape[0] for module in modules)
        for module, end in zip(modules, ends, strict=True):
            rows = slice(end - module.shape[0], end)
            self._write_rounded(module, gptq.Rounded(rounded.codes[rows], rounded.scales[rows]))
        y: Floats = x @ rounded.dequantize().T
        y += np.hstack([module.bias() for module in modules])
        return y

    def keep(self, module: Module) -> None:
        """Writes a module in floating point."""
        bare = module.name in self._stored  # a parameter that is no module's weight
        name, weight = module.name + ".weight" * (not bare), module.in_stored_order(module.weight())
        weight = weight.T if module.parts[0].spec.transposed else weight
        if (old := self._stored.get(name)) and np.prod(old.shape) == weight.size:
            weight = weight.reshape(old.shape if old.dtype in FLOATS else weight.shape)
        self._write_floats(name, weight)
        self._write_bias(module)
        if not (module.is_table or module.parts[0].spec.table):
            self._dense.add(module.name)

    def keep_vector(self, name: str, values: Tensor) -> None:
        self._write_floats(name, values.read().reshape(self._stored[name].shape))
        self._replaced.add(name)

    def drop(self, modules: Iterable[str]) -> None:
        """Keeps these modules of the source from being copied."""
        self._replaced.update(modules)

    def copy_the_rest(self) -> None:
        for name, tensor in self._stored.items():
            if not self._replaced.isdisjoint(_prefixes(name)):
                continue
            if _OF_A_QUANTIZER.fullmatch(name):
                raise CheckpointError(
                    f"{tensor.file}: {tensor.name} is of a quantized part that halfbyte does not "
                    "run, and so cannot convert. Quantize the model that this one was made from."
                )
            self._writer.add(name, tensor.read())

    def quantization_config(self, other_parts: tuple[str, ...]) -> dict[str, Any]:
        """`ignore` has patterns, since transformers and vLLM each put other words before a name."""
        present = [part for part in other_parts if split_off(self._stored, (part,))[1]]
        ignore = ["lm_head", *(rf"re:(.*\.)?{re.escape(part)}\..*" for part in present)]
        ends = sorted({_TOP_MODULES.sub("", name) for name in self._dense} - {"lm_head"})
        ignore += [
            rf"re:(.*\.)?{re.escape(end)}$" for end in ends if not end.startswith((*present,))
        ]
        weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
        scheme = {"targets": ["Linear"], "weights": weights | {"group_size": self._group_size}}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": scheme | {"format": "pack-quantized"}},
            "ignore": ignore,
        }

    def _write_rounded(self, module: Module, rounded: gptq.Rounded) -> None:
        nibbles = (module.in_stored_order(rounded.codes) + 8).view(np.uint8)
        packed = np.ascontiguousarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)
        scales = _finite(module.in_stored_order(rounded.scales), f"A scale of {module.name}")
        self._writer.add(f"{module.name}.weight_packed", packed)
        self._writer.add(f"{module.name}.weight_scale", scales)
        self._writer.add(f"{module.name}.weight_shape", np.array(module.shape, np.int64))
        self._write_bias(module)
        self._advance(rounded.codes.size)

    def _write_bias(self, module: Module) -> None:
        bias = module.in_stored_order(module.bias())
        if module.has_bias:
            self._write_floats(f"{module.name}.bias", bias)
        self._replaced.add(module.name)

    def _write_floats(self, name: str, values: Array) -> None:
        old = self._stored.get(name)
        dtype = DTYPES[old.dtype] if old and old.dtype in FLOATS else self._dtype
        with np.errstate(over="ignore"):
            cast = values.astype(dtype, copy=False)
        self._writer.add(name, cast if cast is values else _finite(cast, name))


def expected_squares(norms: Sequence[Vector], inputs: int) -> Floats:
    """Guesses how large a product's inputs are, from the weights of the norm that gives them."""
    squares = norms[0].load() ** 2 if norms and norms[0].size == inputs else np.zeros(inputs)
    return (1 + squares / (squares.mean() or 1)).astype(np.float32)


def _finite(values: Array, what: str) -> Array:
    if not np.isfinite(values).all():
        raise CheckpointError(
            f"{what} holds NaN or infinity, so the checkpoint is damaged or its training diverged; "
            "download it again, or use an earlier save."
        )
    return values


def _prefixes(name: str) -> Iterator[str]:
    return accumulate(name.split("."), lambda before, word: f"{before}.{word}")
