"""The tokenizer in a GGUF file's `tokenizer.ggml.*` metadata.

model       "llama": SentencePiece's BPE, by `scores`; "gpt2": byte-level BPE, by `merges`;
            "gemma4": SentencePiece's pieces, by `merges`
tokens      the pieces in id order, and `token_type` their kinds, numbered as in SentencePiece
pre         for "gpt2", the name of the pattern that splits the text
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from functools import cache
from typing import Any

from halfbyte.errors import CheckpointError
from halfbyte.text.files import AddedToken, is_word, reading
from halfbyte.text.tokenizers.base import (
    BARRED_MARKER,
    BYTE_PIECE,
    GEMMA_MARKER,
    SPACE_MARK,
    Tokenizer,
)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_ADDED_TYPES = (CONTROL, UNKNOWN, USER_DEFINED)
_ORIGIN = "The GGUF file's tokenizer.ggml metadata"

# Files from before `pre` existed are known by a token at its id.
_UNNAMED_SPLITTERS = {
    (128000, "<|begin_of_text|>"): "llama-bpe",
    (151643, "<|endoftext|>"): "qwen2",
}
# GGUF does not record that Phi's markers swallow white space. Each vocabulary is known by a token
# at its id, and has the ids that strip and whether they do so on their left too.
_STRIPPING = {
    (32007, "<|end|>"): ({2, *range(32001, 32011)}, False),  # Phi-3
    (200020, "<|end|>"): (set(range(200019, 200029)), False),  # Phi-4-mini
    (100266, "<|im_sep|>"): (set(range(100256, 100352)), True),  # Phi-4
}


def from_gguf(metadata: Mapping[str, Any]) -> Tokenizer:
    fields = _fields(metadata)
    with reading(_ORIGIN, "tokenizer"):
        kind = fields["model"]
        if kind not in ("llama", "gpt2", "gemma4"):
            raise CheckpointError(
                f"The GGUF file's tokenizer.ggml.model is {kind!r}, but only 'llama', 'gpt2' and "
                "'gemma4' are supported. Name the model that it was converted from with "
                "--tokenizer."
            )
        count = _without_padding(fields["tokens"])
        types = _numbers(fields, "token_type", NORMAL)[:count]
        tokens: Sequence[str] = fields["tokens"][:count]
        named = {
            role: int(token)
            for role in ("bos", "eos", "eot", "eom", "unknown")
            if 0 <= (token := fields.get(f"{role}_token_id", -1)) < len(tokens)
        }
        padding = fields.get("padding_token_id", -1)
        if 0 <= padding < count and padding not in named.values() and is_word(tokens[padding]):
            types[padding] = NORMAL  # a fine-tune padded with a word, which so became special
        # Google's own files of Gemma 3 call its markers words, and llama.cpp shows Gemma 4's.
        for token, text in enumerate(tokens) if kind != "gpt2" else ():
            if text.startswith("<") and GEMMA_MARKER.fullmatch(text):
                types[token] = CONTROL
        added = {
            token: AddedToken(text, special=types[token] in (CONTROL, UNKNOWN))
            for token, text in enumerate(tokens)
            if (types[token] in _ADDED_TYPES and text)
            or (text.startswith("<|") and BARRED_MARKER.fullmatch(text))
        }
        # Some converters name an ordinary token, such as a comma, as the BOS of a model with none.
        added |= {t: AddedToken(tokens[t], special=True) for t in named.values() if t in added}
        for (at, text), (stripping, lstrip) in _STRIPPING.items():
            for token in stripping & added.keys() if text in tokens[at : at + 1] else ():
                added[token] = replace(added[token], lstrip=lstrip, rstrip=True)
        if kind == "llama":
            tokenizer = _sentence_piece(fields, tokens, types, added)
        elif kind == "gemma4":
            tokenizer = _merged_pieces(fields, tokens, added)
        else:
            tokenizer = _byte_pairs(fields, tokens, added)
        tokenizer.bos_id = named.get("bos", tokenizer.added.get("<s>"))
        tokenizer.eos_id = named.get("eos", tokenizer.added.get("</s>"))
        if kind != "gemma4":  # its first files wrongly say that it has no BOS
            tokenizer.adds_bos = bool(fields.get("add_bos_token", tokenizer.adds_bos))
        if fields.get("add_eos_token") and tokenizer.eos_id is not None:
            tokenizer.closing_ids = (tokenizer.eos_id,)
        return tokenizer


def require_same_tokens(metadata: Mapping[str, Any], given: Tokenizer) -> None:
    """Refuses a tokenizer from other files unless it numbers the GGUF file's tokens alike."""
    from halfbyte.text.tokenizers.pipeline import byte_level_bytes

    fields = _fields(metadata)
    if "tokens" not in fields:
        return
    with reading(_ORIGIN, "tokenizer"):
        tokens = fields["tokens"][: _without_padding(fields["tokens"])]
        types, named = _numbers(fields, "token_type", NORMAL), set(given.added.values())
        template, end = str(metadata.get("tokenizer.chat_template")), fields.get("eos_token_id")
        for token, text in enumerate(tokens):
            # Special tokens may have other names, but those that the model uses must be there.
            lacking = token >= given.size and (token == end or text in template)
            special = types[token] != NORMAL or token in named or BYTE_PIECE.fullmatch(text)
            if special and not lacking:
                continue
            piece = given.token_bytes(token)
            if piece not in (text.replace(SPACE_MARK, " ").encode(), byte_level_bytes(text)):
                raise CheckpointError(
                    f"The tokenizer that was given is another model's: token {token} is "
                    f"{given.token_text(token)!r} in it, but {text!r} in the GGUF file. Give that "
                    "of the model that the file was converted from."
                )


def _fields(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}


def _without_padding(tokens: Sequence[str]) -> int:
    """Counts the real tokens. Converters make up a name for each spare embedding row."""
    count = len(tokens)
    while count and tokens[count - 1] == f"[PAD{count - 1}]":
        count -= 1
    return count


def _numbers(fields: Mapping[str, Any], key: str, default: int) -> list[Any]:
    count = len(fields["tokens"])
    values = fields.get(key, [default] * count)
    if len(values) != count:
        raise ValueError(f"{key} has {len(values)} entries for {count} tokens")
    return list(values) if isinstance(values, list) else list(values.tolist())


def _byte_pairs(
    fields: Mapping[str, Any], tokens: Sequence[str], added: Mapping[int, AddedToken]
) -> Tokenizer:
    from halfbyte.text.tokenizers.byte_pairs import SPLITTERS, build_pipeline

    name = fields.get("pre", "default")
    if name == "default":
        known = (
            pre for (at, text), pre in _UNNAMED_SPLITTERS.items() if text in tokens[at : at + 1]
        )
        name = next(known, name)
    if name not in SPLITTERS:
        raise CheckpointError(
            f"The GGUF file's tokenizer.ggml.pre is {name!r}, which names no text splitter that "
            "halfbyte knows. Name the model that it was converted from with --tokenizer."
        )
    splitter = SPLITTERS[name]
    pipeline = build_pipeline(_vocabulary(tokens), fields["merges"], splitter)
    return _with_added(pipeline, added, name, splitter.adds_bos)


def _merged_pieces(
    fields: Mapping[str, Any], tokens: Sequence[str], added: Mapping[int, AddedToken]
) -> Tokenizer:
    from halfbyte.text.tokenizers.byte_pairs import build_unsplit_pipeline

    pipeline = build_unsplit_pipeline(_vocabulary(tokens), fields["merges"])
    return _with_added(pipeline, added, "gemma4", adds_bos=True)


def _with_added(
    pipeline: Any, added: Mapping[int, AddedToken], name: str, adds_bos: bool
) -> Tokenizer:
    from halfbyte.text.tokenizers.pipeline import PipelineTokenizer, whole_token

    pipeline.add_tokens([whole_token(*astuple(entry)) for entry in added.values()])
    return PipelineTokenizer(pipeline, f"GGUF, {name}", adds_bos=adds_bos)


def _vocabulary(tokens: Sequence[str]) -> dict[str, int]:
    vocabulary = {text: token for token, text in enumerate(tokens)}
    # A repeated piece keeps its last id; the library needs the earlier one filled.
    if len(vocabulary) < len(tokens):
        vocabulary |= {f"<unused {t}>": t for t, text in enumerate(tokens) if vocabulary[text] != t}
    return vocabulary


def _sentence_piece(
    fields: Mapping[str, Any],
    tokens: Sequence[str],
    types: Sequence[int],
    added: Mapping[int, AddedToken],
) -> Tokenizer:
    from halfbyte.text.tokenizers.sentence_piece import SentencePieceTokenizer

    scores = _numbers(fields, "scores", 0)[: len(tokens)]
    # A converter that had only tokenizer.json gives one score to all. Ids are in merge order.
    distinct = {score for score, kind in zip(scores, types, strict=True) if kind == NORMAL}
    if len(distinct) <= 1 + len(tokens) // 100:  # added tokens may have another
        scores = [-token for token in range(len(tokens))]
    model = _model_file(tokens, scores, types)
    tokenizer = SentencePieceTokenizer(model, "GGUF", added)
    tokenizer.adds_space &= bool(fields.get("add_space_prefix", True))
    return tokenizer


def _model_file(tokens: Sequence[str], scores: Sequence[float], types: Sequence[int]) -> bytes:
    """Rebuilds the tokenizer.model, a `ModelProto` protocol buffer, of these pieces.

    SentencePiece insists on distinct pieces, one unknown piece, and all 256 bytes or none.
    """
    byte_pieces = set(filter(BYTE_PIECE.fullmatch, tokens))
    has_bytes = len(byte_pieces) == 256
    pack_numbers = struct.Struct("<BfBB").pack
    unknown = types.index(UNKNOWN) if UNKNOWN in types else 0
    seen: set[str] = set()
    records = []
    for token, (text, score, kind) in enumerate(zip(tokens, scores, types, strict=True)):
        if not text or text in seen or "\0" in text:
            text, kind = f"<unused {token}>", CONTROL
        seen.add(text)
        if token == unknown:
            kind = UNKNOWN
        elif has_bytes and text in byte_pieces:
            kind = BYTE
        elif kind not in (NORMAL, USER_DEFINED):
            kind = CONTROL
        piece = text.encode()
        records.append(_opening(len(piece)) + piece + pack_numbers(2 << 3 | 5, score, 3 << 3, kind))
    trainer = bytes([3 << 3, 2]) + _varint(35 << 3) + bytes([has_bytes])  # BPE; byte_fallback
    normalizer = _field(1, b"identity") + bytes([4 << 3, 0])  # keep runs of spaces
    return b"".join(records) + _field(2, trainer) + _field(3, normalizer)


@cache
def _opening(length: int) -> bytes:
    """Returns what precedes a piece of `length` bytes, which 7 bytes of score and type follow."""
    rest = length + 7
    return _field(1, _field(1, bytes(length)) + bytes(7))[:-rest]


def _field(number: int, payload: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
