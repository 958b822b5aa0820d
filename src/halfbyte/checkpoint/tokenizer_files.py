"""Finds the files of a tokenizer and its chat template. `halfbyte.text` reads them."""

import re
from dataclasses import replace
from pathlib import Path

from halfbyte.checkpoint.discovery import gguf_model_name, gguf_models
from halfbyte.checkpoint.files import Files
from halfbyte.checkpoint.plan import BASE_TOKENIZER_CONFIG, TokenizerSource
from halfbyte.checkpoint.raw_config import RawConfig
from halfbyte.errors import CheckpointError

_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|tokenizer\.model(\.v\w+)?|vocab\.json")
_RENAMED_VOCABULARY = re.compile(r"[^/.][^/]*\.model(\.v\w+)?|[^/]*tekken[^/]*\.json")
MISTRAL_TOKENIZER = re.compile(r"[^/]*(tekken[^/]*\.json|\.model\.v\w+)")
_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/\w+\.jinja")
_CONFIG = "tokenizer_config.json"
_OTHERS = (_CONFIG, "special_tokens_map.json", "added_tokens.json", "merges.txt")


def tokenizer_files(files: Files) -> dict[str, Path]:
    names = _vocabularies(files)
    names |= {name for name in files.names if name in _OTHERS or _TEMPLATE.fullmatch(name)}
    if "tokenizer.json" in names:
        names -= {"vocab.json", "merges.txt"}  # it holds both
    return {name: files.fetch(name).path for name in sorted(names)}


def mistral_files_beside_gguf(files: Files) -> dict[str, Path]:
    """Finds Mistral's tokenizer files, unless several models here could differ in chat format."""
    if len(set(map(gguf_model_name, gguf_models(files)))) > 1:
        return {}
    names = filter(MISTRAL_TOKENIZER.fullmatch, _vocabularies(files))
    return {name: files.fetch(name).path for name in sorted(names)}


def with_adapter(base: TokenizerSource, adapter: Files) -> TokenizerSource:
    """Prefers an adapter's own tokenizer and template, which it was trained with."""
    own = tokenizer_files(adapter)
    has_template = any(map(_TEMPLATE.fullmatch, own)) or (
        _CONFIG in own and "chat_template" in RawConfig.read(adapter, _CONFIG)
    )
    template = {name: path for name, path in base.files.items() if _TEMPLATE.fullmatch(name)}
    rest = {name: path for name, path in base.files.items() if name not in template}
    if _CONFIG in base.files:
        template[BASE_TOKENIZER_CONFIG] = base.files[_CONFIG]
    inherited = {} if has_template else template
    if has_vocabulary(adapter):
        return TokenizerSource(inherited | own, gguf=base.gguf)
    return replace(base, files=rest | inherited | own)


def with_tokenizer(own: TokenizerSource, given: Files) -> TokenizerSource:
    """Prefers the tokenizer that the user names. The model's template stays if it brings none."""
    if not has_vocabulary(given):
        raise CheckpointError(
            f"--tokenizer {given.name} holds none of tokenizer.json, tokenizer.model and "
            "tekken.json. Name the model that this one was made from."
        )
    chosen = replace(with_adapter(own, given), onmt_vocab=own.onmt_vocab)
    given.download()  # nothing is left to fetch, but the hub's cache learns that it is complete
    return chosen


def has_vocabulary(files: Files) -> bool:
    return bool(_vocabularies(files))


def _vocabularies(files: Files) -> set[str]:
    usual = set(filter(_VOCABULARY.fullmatch, files.names))
    return usual or set(filter(_RENAMED_VOCABULARY.fullmatch, files.names))
