"""Plans a checkpoint's own weights, once for all the adapters that may be laid over them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from halfbyte.checkpoint import adapter as lora
from halfbyte.checkpoint.adapter_config import AdapterConfig
from halfbyte.checkpoint.adapter_gguf import GgufAdapterConfig
from halfbyte.checkpoint.configs.overrides import Overrides
from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.declaration import HEAD, Layout
from halfbyte.checkpoint.discovery import choose_weights
from halfbyte.checkpoint.embeddings import describes_embeddings
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.locate import Location
from halfbyte.checkpoint.names import Modules, NameMap, split_off
from halfbyte.checkpoint.unknown_keys import refuse_unknown_keys
from halfbyte.checkpoint.weights import Weights, plan_weights
from halfbyte.errors import CheckpointError
from halfbyte.options import Settings
from halfbyte.runtime.describe import Described, describe


class BareModel(NamedTuple):
    """What is known of a model before any adapter is applied."""

    files: Files
    chosen: Sequence[str]
    described: Described
    names: NameMap
    weights: Weights
    built_in: Modules  # unmerged LoRA tensors among the model's own
    tensors: Mapping[str, Tensor]
    vision_tensors: Mapping[str, Tensor]
    headless: bool  # the embedding stands in for a head that was never saved

    def adapter_names(self, adapter: AdapterConfig | None = None) -> NameMap:
        """Returns the names and the order of rows of PEFT's adapters, or of this one in GGUF."""
        _, layout, description, config, _ = self.described
        if not isinstance(adapter, GgufAdapterConfig):
            own = replace(description, layout=Layout.HUGGING_FACE, interleaved=False, stored={})
            return NameMap(config.tensors(own), Layout.HUGGING_FACE)
        if layout is Layout.GGUF and adapter.architecture == description.architecture:
            return self.names
        if layout is Layout.GGUF or adapter.architecture not in config.architectures[Layout.GGUF]:
            raise CheckpointError(
                f"{adapter.settings.where} is an adapter for {adapter.architecture}, but the base "
                f"is {description.architecture}. Use the base that it was trained on."
            )
        own = replace(description, layout=Layout.GGUF, interleaved=False, stored={})
        converted = replace(config, architecture=adapter.architecture)
        return NameMap(converted.tensors(own), Layout.GGUF)


def read_bare_model(settings: Settings, base: Location, notes: list[str]) -> BareModel:
    files = base.files
    chosen = choose_weights(files, base.choice, notes)
    overrides = Overrides(settings.hf_overrides)
    described = describe(files, chosen, overrides, notes)
    stored, layout, description, config, declaration = described
    names = NameMap(declaration, layout)
    tower_prefixes = config.tower.prefixes if config.tower else ()
    tensors, _ = split_off(stored.tensors, config.other_parts)
    tensors, vision_tensors = split_off(tensors, tower_prefixes)
    modules, built_in = lora.split_off_adapter(names.sort(tensors.values()))
    headless = HEAD not in modules and description.tied is False and _is_trunk(files, tensors)
    weights = plan_weights(
        modules, names, replace(description, tied=True) if headless else description, notes
    )
    # Only now, since the tensors' refusals say more.
    refuse_unknown_keys(description.unknown, settings.ignore_config_keys, notes)
    if description.declared.method and not weights.quantized:
        notes.append(
            f"The config declares {description.declared.method} quantization, but no tensor is "
            "quantized; the weights are used as they are."
        )

    return BareModel(
        files,
        chosen,
        described,
        names,
        weights,
        built_in,
        tensors,
        vision_tensors,
        headless,
    )


def _is_trunk(files: Files, tensors: Collection[str]) -> bool:
    """Says whether a model was saved for its hidden states, as transformers' AutoModel is."""
    return describes_embeddings(files) or any(name.startswith("layers.") for name in tensors)
