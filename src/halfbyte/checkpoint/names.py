"""Matches stored tensors to the slots that a model declares.

A tensor's name is a module, which fills a slot, and then a part of that module: `weight`, `bias`,
`qzeros`, `weight.absmax`, `lora_A.weight`. What the parts mean is for `quant` to say.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from math import prod

from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.declaration import Declaration, Layout, Names, Slot, TensorSpec
from halfbyte.errors import CheckpointError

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
_EXPERTS = re.compile(r"experts|block_sparse_moe|_exps\.|ffn_gate_inp|ffn_(gate|up|down)\.\d")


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
        self._slots = {self.spell(s): s for s in self.specs if declaration.names[s.role].of(layout)}
        self._joined: dict[Slot, list[Slot]] = {}
        for slot, spec in self.specs.items():
            if spec.fuse and declaration.names.get(spec.fuse, Names(None)).of(layout):
                self._joined.setdefault(Slot(spec.fuse, slot.layer), []).append(slot)
        self._slots |= {self.spell(slot): slot for slot in self._joined}

    def spell(self, slot: Slot) -> str:
        module = self.declaration.names[slot.role].of(self.layout) or slot.role
        prefix = self.declaration.layer_prefix.of(self.layout)
        return module if slot.layer is None else f"{prefix}.{slot.layer}.{module}"

    def sort(
        self, tensors: Iterable[Tensor], refusal: Callable[[Tensor], CheckpointError] = unexpected
    ) -> Modules:
        """Puts each tensor in its slot, unless it is known to be harmless. Refuses any other."""
        modules: Modules = {}
        for tensor in tensors:
            name = unwrap(tensor.name)
            if _HARMLESS.fullmatch(name) or name in self.declaration.unused:
                continue
            if (parsed := self._parse(_bare(name, self.layout))) is None:
                raise refusal(tensor)
            whole, part = parsed
            for slot, piece in self._pieces(whole, tensor):
                first = modules.setdefault(slot, {}).setdefault(part, piece)
                if first is not piece:
                    raise CheckpointError(
                        f"{tensor.file}: {first.name} and {tensor.name} are the same weight under "
                        "two names. Save the model again with one of them."
                    )
        return modules

    def _pieces(self, slot: Slot, tensor: Tensor) -> Iterator[tuple[Slot, Tensor]]:
        """Yields a tensor with its slot, or each run of a joined tensor's rows with its own."""
        if slot not in self._joined:
            yield slot, _as_matrix(tensor, self.specs[slot])
            return
        rows = {part: self.specs[part].sizes[0] or 0 for part in self._joined[slot]}
        if tensor.shape[:1] != (total := sum(rows.values()),):
            raise CheckpointError(
                f"{tensor.file}: {tensor.name} has shape {list(tensor.shape)}, but the config "
                f"implies {total} rows. Convert the model again."
            )
        offset = tensor.offset
        for part, count in rows.items():
            size, shape = tensor.nbytes // total * count, (count, *tensor.shape[1:])
            yield part, replace(tensor, shape=shape, offset=offset, nbytes=size)
            offset += size

    def _parse(self, name: str) -> tuple[Slot, str] | None:
        """Finds the longest module that begins the name. A bare parameter is its own weight."""
        words = name.split(".", _MOST_WORDS)
        for count in range(len(words), 0, -1):
            if slot := self._slots.get(".".join(words[:count])):
                part = ".".join(words[count:]) or "weight"
                return None if part[0].isdigit() else (slot, part)  # a number is a submodule
        return None


def _bare(name: str, layout: Layout) -> str:
    return re.sub(f"^({_OPTIONAL_PREFIXES.get(layout, '')})", "", name)


def _as_matrix(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """Flattens a stack, a convolution whose stride is its size, or a factor of its adapter."""
    shape = tensor.shape
    if spec.convolution and len(shape) == 4 and shape[2] == shape[3]:
        shape = shape[0], prod(shape[1:])
    elif len(shape) > (1 if tensor.name.endswith("bias") else 2) and shape[0] == spec.stack:
        shape = prod(shape[:2]), *shape[2:]
    return tensor if tensor.strides else replace(tensor, shape=shape)
