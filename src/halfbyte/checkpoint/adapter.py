"""Lays a PEFT LoRA adapter over planned weights, unmerged.

lora_A.weight     [rank, inputs]     lora_embedding_A  [rank, vocab]
lora_B.weight     [outputs, rank]    lora_embedding_B  [hidden, rank]
lora_B.bias       [outputs], scaled along with the product
lora_magnitude_vector  [outputs], of DoRA
weight, bias      replace the base's: modules_to_save, resized embeddings, trained biases

Rows are in Hugging Face's order, and are reordered as a base of that layout would be. So an
adapter fits a base of any layout.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from halfbyte.checkpoint.adapter_config import AdapterConfig
from halfbyte.checkpoint.adapter_gguf import read_gguf_adapter
from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.declaration import EMBEDDING, HEAD, Layout, Slot, TensorSpec
from halfbyte.checkpoint.discovery import ADAPTER_WEIGHTS, open_file
from halfbyte.checkpoint.dora import with_gain
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.head_rows import join_heads, split_heads
from halfbyte.checkpoint.names import Modules, NameMap, twice, unexpected, unwrap
from halfbyte.checkpoint.pieces import Piece, find_piece
from halfbyte.checkpoint.plan import Lora, Matrix
from halfbyte.checkpoint.trained_tokens import lacks_row, with_trained_rows
from halfbyte.checkpoint.weights import (
    Weights,
    as_declared,
    plan_module,
    plan_norm,
    plan_vector,
    same_weight,
)
from halfbyte.errors import CheckpointError
from halfbyte.quant.declared import Declared
from halfbyte.quant.on_load import quantize
from halfbyte.quant.planned import Shape
from halfbyte.quant.weight import DenseWeight, Weight

WEIGHT_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")
_TRAINED_APART = ("non_lora_trainables.bin", "trainable_params.bin")  # LLaVA's and LongLoRA's
_MAGNITUDE, _TOKENS = "lora_magnitude_vector", "trainable_tokens_delta"
_WRAPPING = re.compile(
    rf"(?<={_MAGNITUDE})(\.default)?\.weight"
    r"|\.default\b|original_module\.|modules_to_save\.(default\.)?|token_adapter\."
)
_ADAPTER_PART = re.compile(r"lora_|modules_to_save\.")


class Serving(NamedTuple):
    """What an adapter's plan depends on, of the way in which its base is run."""

    exact: bool = True
    nf4: bool = False  # the layers are quantized on load, as QLoRA's are for training


_AS_STORED = Serving()


def open_adapter(files: Files) -> tuple[AdapterConfig, Mapping[str, Tensor]]:
    """Reads a PEFT adapter, or one that is a GGUF file alone."""
    if len(files.names) == 1 and (name := min(files.names)).lower().endswith(".gguf"):
        return read_gguf_adapter(open_file(files, name))
    return AdapterConfig.read(files), read_adapter(files)


def read_adapter(files: Files) -> Mapping[str, Tensor]:
    for extra in _TRAINED_APART:
        if extra in files.names:
            raise CheckpointError(
                f"{files.describe(extra)} holds weights that were trained along with the adapter, "
                "outside PEFT. Merge both into the base with their own tool and load the result."
            )
    name = next((name for name in WEIGHT_FILES if name in files.names), ADAPTER_WEIGHTS)
    container = open_file(files, name)
    if not container.tensors:
        raise CheckpointError(
            f"{container.file} holds no tensors for the language model. Save the adapter again."
        )
    return container.tensors


def sort_adapter(tensors: Mapping[str, Tensor], names: NameMap) -> Modules:
    """Puts each of an adapter's tensors in the slot that it adapts."""

    def refusal(tensor: Tensor) -> CheckpointError:
        if ".experts." in tensor.name and any(spec.experts for spec in names.specs.values()):
            return _adapts_experts(tensor)
        return CheckpointError(
            f"{tensor.file}: the base model has no place for {tensor.name}. "
            "Use the base that the adapter was trained on."
        )

    return names.sort(tensors.values(), refusal)


def has_adapter_weights(files: Files) -> bool:
    return any(name in files.names for name in WEIGHT_FILES)


def split_off_adapter(modules: Modules) -> tuple[Modules, Modules]:
    """Returns the base and the adapter of a model that was saved while PEFT wrapped it."""
    base: Modules = {}
    adapter: Modules = {}
    for slot, parts in modules.items():
        for part, tensor in parts.items():
            side = adapter if _ADAPTER_PART.match(part) else base
            side.setdefault(slot, {})[part.removeprefix("original_module.")] = tensor
    return base, adapter


def apply_adapter(
    weights: Weights,
    modules: Modules,
    config: AdapterConfig,
    names: NameMap,
    serving: Serving = _AS_STORED,
) -> None:
    """Adds the adapter's factors to `weights`, and replaces the modules that it saved whole."""
    replaced: Modules = {}
    factors: Modules = {}
    tokens: Modules = {}
    for slot, parts in modules.items():
        if names.spec(slot).experts:
            raise _adapts_experts(next(iter(parts.values())))
        # A trained copy sorts last, and so wins over the original that it was made from.
        for part in sorted(parts, key=lambda p: ("original" not in p, "modules_to_save" in p)):
            plain = _WRAPPING.sub("", part)
            side = (
                factors if plain.startswith("lora_") else tokens if plain == _TOKENS else replaced
            )
            side.setdefault(slot, {})[plain] = parts[part]

    # A base may store apart what the adapter knows as one matrix.
    apart = [s for s in modules if names.spec(s).by_head and s not in weights.matrices]
    for slot in apart:
        spec = names.specs[slot]
        stored = [weights.matrices[Slot(part.name, slot.layer)] for part in spec.by_head]
        weights.matrices[slot] = join_heads(stored, spec.by_head, spec.sizes[0] or 0)

    was_tied = weights.tied
    for slot, parts in replaced.items():
        for each in names.joined.get(slot, [slot]):
            piece = find_piece({slot: parts}, names, each)
            _replace_module(weights, each, piece, names.specs[each])
    if was_tied:
        _retie(weights, replaced, config, names)
    if tokens or HEAD in weights.matrices:  # a vision tower has no rows of tokens
        _train_tokens(weights, tokens, config, names, serving)
    for slot, parts in factors.items():
        if slot in names.joints and (whole := factors.get(names.joints[slot].whole)):
            raise twice(next(iter(whole.values())), next(iter(parts.values())))
        _add_lora(weights, slot, parts, config, names, serving)
    for slot in apart:
        merged = split_heads(weights.matrices.pop(slot), names.specs[slot].by_head)
        for role, matrix in merged.items():
            weights.matrices[Slot(role, slot.layer)] = replace(matrix, replaced=True)
    if modules:  # an adapter may leave the language model, or the vision part, alone
        _refuse_missing(weights, factors, replaced | tokens, config, names)


def _add_lora(
    weights: Weights,
    slot: Slot,
    parts: dict[str, Tensor],
    config: AdapterConfig,
    names: NameMap,
    serving: Serving,
) -> None:
    """Adapts a matrix, or each matrix of a joined module with its own rows of `b`."""
    adapted = names.joined.get(slot, [slot])
    if not all(each in weights.matrices for each in adapted):
        raise unexpected(next(iter(parts.values())))
    outputs, inputs = zip(*(weights.matrices[each].shape for each in adapted), strict=True)
    lora = _plan_lora((sum(outputs), inputs[0]), slot, parts, config, names)
    is_nf4 = serving.nf4 and slot.layer is not None and not weights.quantized
    for each in adapted:
        own, spec, base = lora, names.specs[each], weights.matrices[each]
        if each != slot:
            own = _rows_of(own, names.joints[each].rows)
        if spec.reorder:
            own = own.take_rows(base.shape[0], partial(spec.reorder, base.shape[0]))
        own = replace(own, a=as_declared(own.a, replace(spec, reorder=None)))
        if magnitude := own.gain:
            as_run = _in_nf4 if is_nf4 and not spec.routes else lambda weight: weight
            own = with_gain(own, magnitude, base, as_run, is_table=slot == EMBEDDING)
        weights.matrices[each] = replace(base, lora=own)


def _rows_of(lora: Lora, rows: slice) -> Lora:
    return lora.take_rows(rows.stop - rows.start, lambda: rows)


def _in_nf4(weight: Weight) -> Weight:
    from halfbyte.native import open_device

    return quantize(weight, "nf4", open_device(1)) if isinstance(weight, DenseWeight) else weight


def _train_tokens(
    weights: Weights, tokens: Modules, config: AdapterConfig, names: NameMap, serving: Serving
) -> None:
    """Replaces the rows in `trainable_token_indices`. A tied head follows, unless it has others."""
    listed: dict[Slot, list[int]] = {}
    for name, indices in config.trained_tokens.items():
        tables = (slot for slot in weights.matrices if slot.layer is None)
        slot = next((s for s in tables if f".{name}".endswith(f".{names.spell(s)}")), None)
        if slot is None or (slot not in tokens and not (weights.tied and slot == HEAD)):
            raise CheckpointError(
                f"{config.settings.where} has trainable_token_indices for {name}, but the adapter "
                "holds no such rows of this model. Save the adapter again."
            )
        listed[slot] = indices
    own_head = listed.get(HEAD, listed.get(EMBEDDING)) != listed.get(EMBEDDING)
    follows = weights.tied and EMBEDDING in listed and not own_head
    for slot in tokens.keys() - ({HEAD} if follows else set()):
        if slot not in listed:
            raise unexpected(tokens[slot][_TOKENS])
        table, dtype = weights.matrices[slot], "float32" if serving.exact else "float16"
        weights.matrices[slot] = with_trained_rows(
            table, tokens[slot][_TOKENS], listed[slot], dtype
        )
    if follows:
        weights.tie_head(weights.matrices[HEAD].bias)
    else:  # a new token needs its row at both ends
        for slot, other in (EMBEDDING, HEAD), (HEAD, EMBEDDING):
            if slot in tokens and max(listed[slot]) >= weights.matrices[other].shape[0]:
                raise lacks_row(weights.matrices[other], tokens[slot][_TOKENS], max(listed[slot]))


def _adapts_experts(tensor: Tensor) -> CheckpointError:
    return CheckpointError(
        f"{tensor.file}: {tensor.name} adapts a mixture's experts, which is not supported. "
        "Merge the adapter into its base with PEFT and load the result."
    )


def _refuse_missing(
    weights: Weights, factors: Modules, replaced: Modules, config: AdapterConfig, names: NameMap
) -> None:
    """Refuses an adapter whose file lacks a module that its config says was trained."""
    saved = {slot: next(iter(parts.values())) for slot, parts in (replaced | factors).items()}
    slot, some = min(saved.items(), key=lambda item: item[0] == HEAD)
    prefix, _ = _split_name(some, slot, names)
    ends = {EMBEDDING, HEAD}
    for slot in filter(names.specs.__contains__, (*weights.matrices, *weights.vectors)):
        if weights.tied and slot in ends and ends & saved.keys():
            continue  # a tied weight is saved once, under either name
        module = ("" if slot == HEAD else prefix) + names.spell(slot)
        holders = {slot, joint.whole} if (joint := names.joints.get(slot)) else {slot}
        if config.saves_whole(module):
            key, is_missing = "modules_to_save", holders.isdisjoint(saved)
        else:
            is_bare = slot in weights.matrices and holders.isdisjoint(factors)
            is_bare &= not names.specs[slot].routes  # in transformers 5 it is no linear layer
            key, is_missing = "target_modules", is_bare and config.lists(module, slot.layer)
        if is_missing:
            raise CheckpointError(
                f"{some.file} has no tensors for {module}, though {key} in "
                f"{config.settings.where} says that it was trained. Save the adapter again, "
                "or use the base and the config that it was trained with."
            )


def _replace_module(weights: Weights, slot: Slot, piece: Piece, spec: TensorSpec) -> None:
    parts = piece.parts
    if slot in weights.vectors:
        norm = as_declared(plan_norm(parts, weights.vectors[slot].size), spec)
        weights.vectors[slot] = replace(norm, replaced=True)
        return
    old = weights.matrices[slot]
    outputs, inputs = old.shape
    if parts.keys() == {"bias"}:
        stored = replace(old, bias=replace(plan_vector(parts["bias"], outputs), replaced=True))
        weights.matrices[slot] = replace(old, bias=as_declared(stored, spec).bias)
        return
    rows = None if slot in (EMBEDDING, HEAD) or spec.table else piece.total_rows or outputs
    new, _ = plan_module(parts, (rows, inputs), Declared(), rows=piece.rows)
    new = replace(as_declared(new, spec), replaced=True)
    keeps_bias = new.bias is None and new.shape == old.shape
    weights.matrices[slot] = replace(new, bias=old.bias) if keeps_bias else new


def _retie(weights: Weights, replaced: Modules, config: AdapterConfig, names: NameMap) -> None:
    """A saved weight overwrites both ends of a tie, unless training made it a separate copy."""
    saved = {s: replaced[s] for s in (EMBEDDING, HEAD) if "weight" in replaced.get(s, {})}
    shared = [
        slot
        for slot, parts in saved.items()
        if config.ties_weights
        or not config.saves_copy_of(_module_name(parts["weight"], slot, names))
    ]
    if len(saved) == 2:
        if not same_weight(saved[EMBEDDING], saved[HEAD]):
            return
    elif not shared:
        return
    elif shared == [HEAD]:
        weights.matrices[EMBEDDING] = replace(weights.matrices[HEAD], bias=None)
    weights.tie_head(weights.matrices[HEAD].bias)


def _plan_lora(
    base: Shape, slot: Slot, parts: dict[str, Tensor], config: AdapterConfig, names: NameMap
) -> Lora:
    if slot == EMBEDDING:  # a lookup, so its inputs are its rows
        a_name, b_name, (inputs, outputs) = "lora_embedding_A", "lora_embedding_B", base
    else:
        a_name, b_name, (outputs, inputs) = "lora_A.weight", "lora_B.weight", base
    is_dora = config.settings.flag("use_dora")
    for part, tensor in parts.items():
        if part not in (a_name, b_name, _MAGNITUDE if is_dora else "lora_B.bias"):
            raise CheckpointError(
                f"{tensor.file}: {tensor.name} belongs to a kind of LoRA that is not supported. "
                "Merge the adapter into its base with PEFT and load the result."
            )
    some = next(iter(parts.values()))
    module = _module_name(some, slot, names)
    follows_tie = config.ties_weights and slot in (EMBEDDING, HEAD)
    if not config.targets(module, slot.layer) and not follows_tie:
        raise CheckpointError(
            f"{some.file} holds {some.name}, but target_modules, exclude_modules or "
            f"layers_to_transform in {config.settings.where} leave that module out. "
            "Use the config that was saved with these weights."
        )
    rank = config.rank(module)
    shapes: dict[str, tuple[int, ...]] = {a_name: (rank, inputs), b_name: (outputs, rank)}
    if is_transposed := slot == EMBEDDING and names.layout is Layout.GGUF:
        shapes[a_name] = inputs, rank
    if config.settings.flag("lora_bias") and slot != EMBEDDING:
        shapes["lora_B.bias"] = (outputs,)
    if is_dora:
        shapes[_MAGNITUDE] = (outputs,)
        if (stored := parts.get(_MAGNITUDE)) and stored.shape == (1, outputs):  # a convolution's
            parts = parts | {_MAGNITUDE: replace(stored, shape=(outputs,))}
    for part, shape in shapes.items():
        if part not in parts or parts[part].shape != shape:
            found = f"has shape {list(parts[part].shape)}" if part in parts else "is missing"
            raise CheckpointError(
                f"{some.file}: {module}.{part} {found}, but the base model and the config "
                f"(r = {rank}{', DoRA' * is_dora}) need {list(shape)}. "
                "Use those that the adapter was trained with."
            )
    b_bias = {"bias": parts["lora_B.bias"]} if "lora_B.bias" in parts else {}
    a, _ = plan_module({"weight": parts[a_name]}, (None, shapes[a_name][1]), Declared())
    b, _ = plan_module({"weight": parts[b_name], **b_bias}, (outputs, rank), Declared())
    magnitude = plan_vector(parts[_MAGNITUDE], outputs) if is_dora else None
    return Lora(_transposed(a) if is_transposed else a, b, config.scale(module), magnitude)


def _transposed(matrix: Matrix) -> Matrix:
    def load() -> DenseWeight:
        return DenseWeight(matrix.load().dequantize().T)

    return replace(matrix, shape=matrix.shape[::-1], load=load)


def _module_name(tensor: Tensor, slot: Slot, names: NameMap) -> str:
    return "".join(_split_name(tensor, slot, names))


def _split_name(tensor: Tensor, slot: Slot, names: NameMap) -> tuple[str, str]:
    """Returns what precedes a slot's module in the name of one of its tensors, and the module."""
    name = unwrap(tensor.name)
    module = max((each for each in names.spellings(slot) if each in name), key=len)
    return name.partition(module)[0], module
