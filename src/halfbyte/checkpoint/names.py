"""Matches stored tensors to the slots that a model declares.

A tensor's name is a module, which fills a slot, and then a part of that module: `weight`, `bias`,
`qzeros`, `weight.absmax`, `lora_A.weight`. What the parts mean is for `quant` to say.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.declaration import Declaration, Layout, Names, Slot, TensorSpec
from halfbyte.errors import CheckpointError
from halfbyte.quant.stored import DTYPES, FLOATS

Modules = dict[Slot, dict[str, Tensor]]

_MOST_WORDS = 32  # in a module's name; a damaged file's names may have millions
# What training frameworks leave in names: DDP, torch.compile, FSDP, checkpointing, PEFT, TRL.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module"
    r"|base_model\.model|base_layer|pretrained_model)\."
)
_OPTIONAL_PREFIXES = {
    Layout.HUGGING_FACE: r"((model|language_model)\.)*",
    Layout.OPENNMT: r"model\.",
}
_HARMLESS = re.compile(
    # Tables that follow from the config.
    r"(.*\.)?(rotary_emb\.(original_inv_freq|cos_cached|sin_cached)|rope\.freqs|rope)"
    r"|.*\.inv_freq"
    # Calibration for an 8-bit cache or attention, which are not used.
    r"|.*\.(k|v|q|kv|prob)_(scale|zero_point)"
    r"|.*_fake_quantizer\.qscale_act"
    # Settings stored as tensors, and training state.
    r"|gptq_bits|gptq_groupsize|.*\._extra_state|(optim|v_head)\..*"
)
_EXPERTS = re.compile(
    r"experts|block_sparse_moe|switch_mlp|_exps\.|ffn_gate_inp|ffn_(gate|up|down)\.\d"
)
_LAST_NUMBER = re.compile(r"(.*\.)([0-9]{1,9})(\..*)", re.DOTALL)
# A stack of experts is a bare parameter in transformers, whose parts follow it after an underscore.
_STACK_PART = re.compile(r"(?<=_proj)_(?=\w{1,32}$)")
_STACK_PARTS = {
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
    "blocks_blocks": "blocks",  # some versions of transformers double this word as they save
    "blocks_scales": "scales",
}
_BITSANDBYTES_PART = re.compile(r"(nested_)?(absmax|quant_map)|quant_state\..*")


class Joint(NamedTuple):
    """Where a matrix lies in a module that stores it joined to others."""

    whole: Slot
    rows: slice
    total_rows: int


def unwrap(name: str) -> str:
    return _WRAPPERS.sub("", name)


def unexpected(tensor: Tensor) -> CheckpointError:
    if _EXPERTS.search(tensor.name):
        return CheckpointError(
            f"{tensor.file}: {tensor.name} belongs to a mixture of experts, but the config "
            "describes no such expert. Check that the config and the weights belong together."
        )
    return CheckpointError(
        f"{tensor.file}: {tensor.name} has no place in the model that the config describes, and "
        "ignoring it could give wrong answers. Check that the config and the weights belong "
        "together."
    )


def twice(first: Tensor, second: Tensor) -> CheckpointError:
    return CheckpointError(
        f"{second.file}: {first.name} and {second.name} are the same weight under two names. "
        "Save the model again with one of them."
    )


def split_off(
    tensors: Mapping[str, Tensor], prefixes: tuple[str, ...]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the tensors that lie outside these top-level modules, and those that lie in them."""
    inside = {
        name: tensor
        for name, tensor in tensors.items()
        if _bare(unwrap(name), Layout.HUGGING_FACE).partition(".")[0] in prefixes
    }
    return {name: tensor for name, tensor in tensors.items() if name not in inside}, inside


class NameMap:
    """A declaration's modules, under one layout's names."""

    def __init__(self, declaration: Declaration, layout: Layout) -> None:
        self.declaration, self.layout = declaration, layout
        self.specs = declaration.slots()
        self.joined: dict[Slot, list[Slot]] = {}  # the modules that hold several matrices
        for slot, spec in self.specs.items():
            if spec.fuse and declaration.names.get(spec.fuse, Names(None)).of(layout):
                self.joined.setdefault(Slot(spec.fuse, slot.layer), []).append(slot)
        self.joints: dict[Slot, Joint] = {}
        for whole, slots in self.joined.items():
            ends = list(accumulate((self.specs[slot].sizes[0] or 0 for slot in slots), initial=0))
            for index, (slot, run) in enumerate(zip(slots, pairwise(ends), strict=True)):
                rows = (index, ends[-1], len(slots)) if self.specs[slot].alternates else run
                self.joints[slot] = Joint(whole, slice(*rows), ends[-1])
        self._slots = {
            name: slot
            for slot in (*self.specs, *self.joined, *declaration.idle)
            for name in self.spellings(slot)
        }

    def spellings(self, slot: Slot) -> list[str]:
        """Returns the names under which a slot's module may be stored."""
        modules = self.declaration.names[slot.role].of(self.layout)
        if slot.expert is not None:
            modules = tuple(module.format(slot.expert) for module in modules)
        if slot.layer is None:
            return list(modules)
        prefixes = self.declaration.layer_prefix.of(self.layout)
        return [f"{prefix}.{slot.layer}.{module}" for prefix in prefixes for module in modules]

    def spell(self, slot: Slot) -> str:
        """Returns the usual name of the module that holds a slot."""
        if slot in self.joints and not self.spellings(slot):
            slot = self.joints[slot].whole
        return next(iter(self.spellings(slot)), slot.role)

    def spec(self, slot: Slot) -> TensorSpec:
        """Returns a slot's declaration, or for a joined module that of its first matrix."""
        slot = Slot(slot.role, slot.layer)
        return self.specs[self.joined[slot][0] if slot in self.joined else slot]

    def sort(
        self, tensors: Iterable[Tensor], refusal: Callable[[Tensor], CheckpointError] = unexpected
    ) -> Modules:
        """Puts each tensor in its slot, unless it is known to be harmless. Refuses any other."""
        modules: Modules = {}
        unused = self.declaration.unused
        parse_numbered = cache(self._parse_numbered)  # most tensors may be experts'
        for tensor in tensors:
            numbered = _LAST_NUMBER.fullmatch(tensor.name)
            if numbered and (found := parse_numbered(numbered[1], numbered[3])):
                (role, layer, _), part, experts = found
                slot = Slot(role, layer, number := int(numbered[2]))
                if number >= experts:
                    raise refusal(tensor)
            elif _HARMLESS.fullmatch(name := unwrap(tensor.name)) or name in unused:
                continue
            elif parsed := self._parse(_bare(name, self.layout)):
                slot, part = parsed
                if slot in self.declaration.idle:
                    continue
                if slot not in self.joined:
                    tensor = _as_matrix(tensor, self.specs[slot], part)
            elif 0 in tensor.shape:  # transformers saves a shared expert of no width
                continue
            else:
                raise refusal(tensor)
            first = modules.setdefault(slot, {}).setdefault(part, tensor)
            if first is not tensor:
                raise twice(first, tensor)
        return modules

    def _parse_numbered(self, before: str, after: str) -> tuple[Slot, str, int] | None:
        """Parses the name of an expert that is stored singly, and counts its layer's experts."""
        name = unwrap(before + "{}" + after)
        parsed = None if _HARMLESS.fullmatch(name) else self._parse(_bare(name, self.layout))
        if parsed is None or "{}" in parsed[1]:
            return None
        return *parsed, self.spec(parsed[0]).experts

    def _parse(self, name: str) -> tuple[Slot, str] | None:
        """Finds the longest module that begins the name. A bare parameter is its own weight."""
        words = name.split(".", _MOST_WORDS)
        for count in range(len(words), 0, -1):
            if slot := self._slots.get(".".join(words[:count])):
                part = ".".join(words[count:]) or "weight"
                if _BITSANDBYTES_PART.fullmatch(part):  # of a bare parameter
                    return slot, f"weight.{part}"
                return None if part[0].isdigit() else (slot, part)  # a number is a submodule
        module, *part_of_stack = _STACK_PART.split(name, 1)
        if part_of_stack and (slot := self._slots.get(module)) and self._is_stack(slot):
            return slot, _STACK_PARTS.get(part_of_stack[0], part_of_stack[0])
        return None

    def _is_stack(self, slot: Slot) -> bool:
        return slot not in self.declaration.idle and self.spec(slot).experts > 0


def _bare(name: str, layout: Layout) -> str:
    return re.sub(f"^({_OPTIONAL_PREFIXES.get(layout, '')})", "", name)


def _as_matrix(tensor: Tensor, spec: TensorSpec, part: str) -> Tensor:
    """Flattens a stack, a convolution whose stride is its size, or a factor of its adapter.

    A matrix of one row gets back the axis that GGUF drops, and filters become one vector.
    """
    shape = tensor.shape
    if spec.transposed and part == "weight":
        return _transposed(tensor)
    if shape == spec.stored_as and part == "weight":
        shape = tuple(size or 0 for size in spec.sizes)
    elif spec.convolution and len(shape) == 4 and shape[2] == shape[3]:
        shape = shape[0], prod(shape[1:])
    elif len(shape) > (1 if tensor.name.endswith("bias") else 2) and shape[0] == spec.stack:
        shape = prod(shape[:2]), *shape[2:]
    elif spec.taps and _without_ones(shape) == _without_ones((prod(shape) // spec.taps, spec.taps)):
        shape = (prod(shape),)
    elif part == "weight" and (1, *shape) == spec.sizes:
        shape = 1, *shape
    return tensor if tensor.strides else replace(tensor, shape=shape)


def _transposed(tensor: Tensor) -> Tensor:
    if tensor.dtype not in FLOATS or len(tensor.shape) != 2:
        raise CheckpointError(
            f"{tensor.file}: {tensor.name} is {tensor.dtype} {list(tensor.shape)}, but must be a "
            "matrix that is not quantized. Use a file that keeps it in 16 or 32 bits."
        )
    (rows, columns), size = tensor.shape, DTYPES[tensor.dtype].itemsize
    row, column = tensor.strides or (columns * size, size)
    return replace(tensor, shape=(columns, rows), strides=(column, row))


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
