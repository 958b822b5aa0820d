"""Picks the tokenizer by which files there are. Each library is imported only if it is used."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from halfbyte.checkpoint.plan import TokenizerSource
from halfbyte.errors import CheckpointError
from halfbyte.text.files import AddedToken, TokenizerConfig, read_bytes, read_json, reading
from halfbyte.text.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

_VERSIONED = re.compile(r".*\.model\.v(\d+)(?:m\d+)?")
_TEKKEN_VERSION = re.compile(rb'"version"\s*:\s*"v(\d+)"')


def mistral_file(files: Mapping[str, Path]) -> Path | None:
    """Returns Mistral's own tokenizer file, if there is one that also defines a chat format."""
    if tekken := sorted(name for name in files if "tekken" in name and name.endswith(".json")):
        return files[tekken[0]]
    newest = max(files, key=sentence_piece_version, default="")
    return files[newest] if sentence_piece_version(newest) > 1 else None


def sentence_piece_version(name: str) -> int:
    """Returns which of Mistral's formats a file is for, which only its name tells."""
    return int(match[1]) if (match := _VERSIONED.fullmatch(name)) else 0


def mistral_version(path: Path) -> int:
    """Returns the format's version for any of Mistral's files, without parsing all of it."""
    if path.suffix != ".json":
        return sentence_piece_version(path.name)
    return int(match[1]) if (match := _TEKKEN_VERSION.search(read_bytes(path))) else 0


def load_tokenizer(
    source: TokenizerSource, config: TokenizerConfig, *, own_template: bool = False
) -> Tokenizer:
    """Loads the tokenizer. Under `own_template`, a fine-tune may have renamed control tokens."""
    tokenizer = _from_files(source, config, own_template=own_template)
    if source.gguf:
        from halfbyte.text.tokenizers.gguf import from_gguf, require_same_tokens

        if tokenizer is None:
            return from_gguf(source.gguf)
        require_same_tokens(source.gguf, tokenizer)
    if tokenizer is not None:
        return tokenizer
    if source.onmt_vocab is not None:
        raise CheckpointError(
            "An OpenNMT-py checkpoint does not hold its SentencePiece model, and there is no "
            "tokenizer.model beside it. Copy that file from the model that was converted."
        )
    raise CheckpointError(
        "The checkpoint has no tokenizer: none of tokenizer.json, tokenizer.model and tekken.json. "
        "Copy the tokenizer files from the model that it was made from."
    )


def _from_files(
    source: TokenizerSource, config: TokenizerConfig, *, own_template: bool
) -> Tokenizer | None:
    files = source.files
    mistral = mistral_file(files)
    plain = next((files[name] for name in sorted(files) if name.endswith((".model", ".v1"))), None)

    if source.onmt_vocab is not None and (model := plain or mistral) and model.suffix != ".json":
        from halfbyte.text.tokenizers.opennmt import OpenNmtTokenizer

        return OpenNmtTokenizer(source.onmt_vocab, model)
    if mistral and mistral.suffix == ".json":
        from halfbyte.text.tokenizers.tekken import TekkenTokenizer

        added = {**config.added, **(_added_tokens(files) if own_template else {})}
        return TekkenTokenizer(mistral, added, renames=own_template)
    if "tokenizer.json" in files and (own_template or not mistral):
        from halfbyte.text.tokenizers.pipeline import from_tokenizer_json

        return from_tokenizer_json(files["tokenizer.json"], config)
    if model := mistral or plain:
        from halfbyte.text.tokenizers.sentence_piece import from_model_file

        return from_model_file(model, config, mistral=bool(mistral) and not own_template)
    if "vocab.json" in files and "merges.txt" in files:
        from halfbyte.text.tokenizers.byte_pairs import from_vocab_json

        return from_vocab_json(files["vocab.json"], files["merges.txt"], config)
    return None


def with_files_beside_gguf(source: TokenizerSource) -> TokenizerSource:
    """Replaces a GGUF file's tokenizer with Mistral's own file, if they have one vocabulary."""
    path = mistral_file(source.beside_gguf)
    if path is None:
        return source
    config = TokenizerConfig.read({})
    inside = load_tokenizer(TokenizerSource({}, gguf=source.gguf), config)
    try:
        beside = load_tokenizer(TokenizerSource(source.beside_gguf), config)
    except CheckpointError as error:
        logger.warning("The GGUF file's own tokenizer is used. %s", error)
        return source
    # Converters name the control tokens after whichever tokenizer.json they were given.
    ordinary = set(range(beside.size)) - set(beside.controls.values())
    if beside.size != inside.size or any(
        beside.token_bytes(token) != inside.token_bytes(token) for token in ordinary
    ):
        logger.warning("%s is ignored: its tokens are not the GGUF file's.", path.name)
        return source
    return replace(source, files={**source.files, **source.beside_gguf})


def _added_tokens(files: Mapping[str, Path]) -> dict[int, AddedToken]:
    path = files.get("tokenizer.json")
    with reading(path or "", "tokenizer"):
        entries = read_json(path).get("added_tokens", [])
        return {int(entry["id"]): AddedToken.from_json(entry) for entry in entries}
