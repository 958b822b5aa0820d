"""How a checkpoint turns a text into one vector, as sentence-transformers' files or a GGUF say.

modules.json                        the chain: Transformer, Pooling, and maybe Normalize
1_Pooling/config.json               `pooling_mode`, or before version 5.4 a flag for each mode
sentence_bert_config.json           lower case, and whether texts go through the chat template
config_sentence_transformers.json   a default prompt, and a number of dimensions to keep

Whatever is wrong here refuses embeddings alone, so the model still generates.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, get_args

from halfbyte.checkpoint.configs.description import Description
from halfbyte.checkpoint.declaration import Layout
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.raw_config import RawConfig, read_json
from halfbyte.errors import CheckpointError

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_MODULES, _USUAL_POOLING = "modules.json", "1_Pooling/config.json"
_FLAGS: dict[Pooling, str] = {  # in the order in which several are joined
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_IN_GGUF: tuple[Pooling, ...] = ("lasttoken", "mean", "cls", "lasttoken")  # 0 says nothing


@dataclass(frozen=True)
class EmbeddingConfig:
    pooling: tuple[Pooling, ...] = ("lasttoken",)  # their vectors are laid end to end
    prompt: str = ""  # goes before every text
    dimensions: int | None = None  # the first so many are kept, unless a request says
    lower_case: bool = False
    as_chat: bool = False  # a text is a user's message, and `prompt` the system's
    opens_answer: bool = False  # that chat ends with the start of an answer
    problem: str | None = None  # why it cannot embed
    generation_problem: str | None = None  # why it can do nothing else


def describes_embeddings(files: Files) -> bool:
    return not files.names.isdisjoint((_MODULES, _USUAL_POOLING))


def read_embedding_config(
    files: Files, description: Description, ignored_keys: Collection[str]
) -> EmbeddingConfig:
    """Reads the files, or else the model's own config. It never raises."""
    try:
        code = description.raw.section("auto_map") if "auto_map" in description.raw else None
        if code and "AutoModel" in code and "auto_map" not in ignored_keys:
            raise CheckpointError(
                f"{description.where} embeds with its own code (auto_map), which may attend in "
                "both directions and is never run. If it is causal, add --ignore-config-keys "
                "auto_map."
            )
        if describes_embeddings(files):
            return _from_sentence_transformers(files)
        if description.layout is Layout.GGUF:
            description.raw.require({"pooling_type": tuple(range(len(_IN_GGUF)))})
            return EmbeddingConfig((_IN_GGUF[int(description.raw.get("pooling_type", 0))],))
    except CheckpointError as error:
        return EmbeddingConfig(problem=str(error))
    return EmbeddingConfig()


def _from_sentence_transformers(files: Files) -> EmbeddingConfig:
    pooling = RawConfig.read(files, _pooling_file(files))
    text, model = (
        RawConfig.read(files, name) if name in files.names else RawConfig({}, name)
        for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    prompt_name = model.text("default_prompt_name", "")
    if prompt := prompt_name and model.section("prompts").text(prompt_name):
        pooling.require({"include_prompt": (True,)})
    template = text.section("processing_kwargs").section("chat_template")
    for key in template.values.keys() - {"add_generation_prompt"}:
        template.refuse(key)
    return EmbeddingConfig(
        _modes(pooling),
        prompt,
        model.count("truncate_dim") if "truncate_dim" in model else None,
        text.flag("do_lower_case"),
        as_chat="message" in text.section("modality_config"),
        opens_answer=template.flag("add_generation_prompt"),
    )


def _pooling_file(files: Files) -> str:
    name, where = _USUAL_POOLING, files.describe(_MODULES)
    modules = read_json(files, _MODULES) if _MODULES in files.names else []
    for module in modules if isinstance(modules, list) else [None]:
        if not isinstance(module, dict):
            raise CheckpointError(f"{where} is not a list of modules. Download it again.")
        entry = RawConfig(module, where)
        if (kind := entry.text("type").rpartition(".")[2]) == "Pooling":
            name = f"{entry.text('path')}/config.json"
        elif kind not in ("Transformer", "Normalize"):
            raise CheckpointError(
                f"{where} has a {kind} module, which is not supported. Use a model whose "
                "vectors are its pooled hidden states."
            )
    if name not in files.names:
        raise CheckpointError(
            f"{files.describe(name)} is missing, and says how this model pools its tokens. "
            "Copy it from the model that this one was made from."
        )
    return name


def _modes(pooling: RawConfig) -> tuple[Pooling, ...]:
    flagged = [mode for mode, flag in _FLAGS.items() if pooling.flag(flag)]
    given: Any = pooling.get("pooling_mode") or flagged or "mean"
    modes = tuple(given) if isinstance(given, list) else (given,)
    if not all(mode in get_args(Pooling) for mode in modes):
        pooling.reject("pooling_mode", f"among {', '.join(_FLAGS)}")
    return modes
