"""Checks the vision part's tensors against its description, and plans how to load them."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.names import Modules, NameMap, Slot, sort_into_slots
from halfbyte.checkpoint.plan import VisionPlan
from halfbyte.checkpoint.vision.configs import VisionDescription
from halfbyte.checkpoint.weights import Weights, layer_shapes, plan_slots
from halfbyte.quant.declared import Declared
from halfbyte.quant.planned import ExpectedShape

_PATCHES, _IN, _OUT = Slot("patches"), Slot("projector_in"), Slot("projector_out")


def vision_modules(tensors: Mapping[str, Tensor], names: NameMap) -> Modules:
    """A convolution whose stride is its size is a matrix, and so are its adapter's factors."""
    modules = sort_into_slots(tensors, names)
    for part, tensor in modules.get(_PATCHES, {}).items():
        shape = tensor.shape
        if len(shape) == 4 and shape[2] == shape[3] and tensor.strides is None:
            modules[_PATCHES][part] = replace(tensor, shape=(shape[0], prod(shape[1:])))
    return modules


def plan_vision_weights(
    modules: Modules,
    description: VisionDescription,
    names: NameMap,
    text_width: int,
    declared: Declared,
    notes: list[str],
) -> Weights:
    config, image = description.config, description.image
    width = config.hidden_size
    shapes: dict[Slot, ExpectedShape] = {
        _PATCHES: (width, 3 * image.patch_size**2),
        **layer_shapes(config.layers, width, config.intermediate_size, width, width),
        _IN: (text_width, width),
        _OUT: (text_width, text_width),
    }
    norms = [Slot(role, i) for i in range(config.layers) for role in ("attention_norm", "mlp_norm")]
    norms.append(Slot("first_norm"))
    if description.merges:
        shapes[Slot("merger")] = width, width * image.merge_size**2
    if description.norms:
        norms.append(Slot("projector_norm"))
    sizes = dict.fromkeys(norms, width)
    weights = plan_slots(modules, shapes, sizes, names, description.where, declared, notes)
    if description.biased and not all(weights.matrices[slot].bias for slot in (_IN, _OUT)):
        notes.append("The projector's biases are declared but not stored; they are taken as zero.")
    return weights


def vision_plan(weights: Weights, description: VisionDescription) -> VisionPlan:
    config, used = description.config, description.used_layers
    planned = (*weights.matrices.items(), *weights.vectors.items())
    top: dict[str, Any] = {slot.role: item for slot, item in planned if slot.layer is None}
    layers = weights.layers(config.layers)[:used]
    return VisionPlan(description.image, replace(config, layers=used), layers=layers, **top)
