"""The checkpoint that `quantize` starts from, and the files that go with its weights."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from halfbyte.checkpoint.adapter_merge import NO_ADAPTER
from halfbyte.checkpoint.configs.overrides import Overrides
from halfbyte.checkpoint.containers.container import Tensor
from halfbyte.checkpoint.containers.detect import open_container
from halfbyte.checkpoint.containers.source import FileSource
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.embeddings import describes_embeddings
from halfbyte.checkpoint.files import Folder
from halfbyte.checkpoint.names import NameMap
from halfbyte.checkpoint.plan import BASE_TOKENIZER_CONFIG, LoadPlan, Matrix
from halfbyte.checkpoint.quantization import CONFIG_SECTIONS
from halfbyte.errors import CheckpointError
from halfbyte.options import Settings
from halfbyte.quant.stored import DTYPES, FLOATS
from halfbyte.runtime.describe import describe
from halfbyte.runtime.planner import plan_model
from halfbyte.text.files import read_json

# transformers loads quantized experts only one by one, and only for these.
_MIXTURES = ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text")
_COPIED = re.compile(
    r"(LICEN[CS]E|NOTICE|USE_POLICY)[^/]*|(generation|(video_pre|pre)?processor)_config\.json"
)
_OF_EMBEDDINGS = re.compile(
    r"modules\.json|config_sentence_transformers\.json|sentence_bert_config\.json"
    r"|\d_Pooling/config\.json"
)


@dataclass(frozen=True)
class Source:
    plan: LoadPlan
    base: LoadPlan  # without the adapter, so its tensors have the checkpoint's names
    folder: Folder  # the base's
    stored: Mapping[str, Tensor]  # the base's
    names: NameMap
    other_parts: tuple[str, ...]  # the top-level modules besides the language model

    @classmethod
    def open(cls, settings: Settings) -> Self:
        """Finds or downloads the model, unless it cannot be written as compressed-tensors."""
        settings = replace(settings, draft="off", precision="exact")
        plan = plan_model(settings, before_download=_check_convertible)
        folder = Folder(next(p for p in plan.config_files if p.name == "config.json").parent)
        chosen = sorted(
            name
            for name in folder.names
            if str(folder.path / name) in plan.files
            if not (name.startswith("adapter_model.") or name.lower().endswith(".gguf"))
        )
        if plan.embeddings.problem and _embedding_folder(plan):  # or the copy would hide it
            raise CheckpointError(plan.embeddings.problem)
        base = plan
        if plan.adapter:
            first = str(folder.path / chosen[0])
            base = plan_model(replace(settings, model=first, revision=None, adapter=NO_ADAPTER))
        stored, layout, _, config, declaration = describe(folder, chosen, Overrides(None), [])
        parts = (*config.other_parts, *(config.tower.prefixes if config.tower else ()))
        return cls(plan, base, folder, stored.tensors, NameMap(declaration, layout), parts)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its embedding, which the scales and all new tensors get."""
        stored = self.stored[self.base.embedding.name].dtype
        return DTYPES[stored if stored in FLOATS else "BF16"]

    def adapter_tensors(self) -> dict[str, Tensor]:
        files = (FileSource(Path(file)) for file in self.plan.files.keys() - self.base.files.keys())
        return {name: t for file in files for name, t in open_container(file).tensors.items()}

    def write_config(self, output: Path, quantization: Mapping[str, Any], *, tied: bool) -> None:
        config = read_json(self.folder.path / "config.json")
        text = config.get("text_config") or config
        for section in (config, text):
            for key in (*CONFIG_SECTIONS, "auto_map"):  # no code is copied
                section.pop(key, None)
            section["tie_word_embeddings"] = tied
        text["vocab_size"] = self.plan.config.vocab_size
        if isinstance(table := self.plan.outer.by_role.get("per_layer_embedding"), Matrix):
            text["vocab_size_per_layer_input"] = table.shape[0]
        config["quantization_config"] = quantization
        (output / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def copy_other_files(self, output: Path) -> None:
        """Copies the tokenizer, the template, the other configs and the licence."""
        files = dict(self._other_files())
        if inherited := files.pop(BASE_TOKENIZER_CONFIG, None):
            template, own = (
                read_json(p) for p in (inherited, files.pop("tokenizer_config.json", None))
            )
            own |= {key: template[key] for key in template.keys() & {"chat_template"}}
            (output / "tokenizer_config.json").write_text(json.dumps(own, indent=2) + "\n")
        for name, path in files.items():
            (output / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, output / name)

    def _other_files(self) -> Iterator[tuple[str, Path]]:
        """Yields each file's name and path, an adapter's after those that it replaces."""
        yield from ((n, self.folder.path / n) for n in self.folder.names if _COPIED.fullmatch(n))
        yield from ((p.name, p) for p in self.plan.config_files if _COPIED.fullmatch(p.name))
        own = _embedding_folder(self.plan) or self.folder
        yield from ((n, own.path / n) for n in own.names if _OF_EMBEDDINGS.fullmatch(n))
        yield from self.plan.tokenizer.files.items()


def _embedding_folder(plan: LoadPlan) -> Folder | None:
    """Returns the adapter's folder, or else the base's, if it says how texts are embedded."""
    paths = dict.fromkeys(path.parent for path in reversed(plan.config_files))
    return next(filter(describes_embeddings, map(Folder, paths)), None)


def _check_convertible(plan: LoadPlan) -> None:
    is_mlx = any(format.startswith("MLX") for format in plan.formats())
    if plan.layout is not Layout.HUGGING_FACE or is_mlx:
        raise CheckpointError(
            f"{plan.name} is in the layout of {'MLX' if is_mlx else plan.layout}, and quantize "
            "needs Hugging Face's; give the model that it was converted from."
        )
    if plan.config.mixture and plan.config.architecture not in _MIXTURES:
        raise CheckpointError(
            f"{plan.name} is a {plan.config.architecture} mixture, whose experts transformers "
            "cannot load as compressed-tensors; serve it with --quantize int4 instead."
        )
