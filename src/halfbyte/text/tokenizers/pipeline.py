"""Tokenizers that run on the `tokenizers` library: tokenizer.json, and any byte-level BPE.

The file alone decides how text is split and joined; `tokenizer_class` is often wrong. Settings
left over from training are switched off: truncation, padding, dropout and a trailing EOS.
"""

import json
import logging
import re
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers

from halfbyte.text.files import TokenizerConfig, can_be_special, read_bytes, reading
from halfbyte.text.tokenizers.base import BYTE_PIECE, GUARD, SPACE_MARK, Span, Tokenizer, is_control

logger = logging.getLogger(__name__)

# Byte-level vocabularies write printable bytes as themselves and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_TO_LETTER = {byte: 0x100 + rank for rank, byte in enumerate(_UNPRINTABLE)}
_LETTER_TO_BYTE = {letter: byte for byte, letter in _BYTE_TO_LETTER.items()}
_BYTE_LEVEL_PIECE = re.compile("[\x21-\x7e\xa1-\xac\xae-\u0143]+")

_LONG_TEXT = 8192  # characters, from which other threads should run meanwhile
_LONGEST_GAP = 4096  # between the vocabulary's end and an added token's id


class PipelineTokenizer(Tokenizer):
    def __init__(self, pipeline: tokenizers.Tokenizer, origin: str, *, adds_bos: bool) -> None:
        self._pipeline = pipeline
        self._model = pipeline.model
        # The word cache is per thread, and where nothing splits the text a word is a whole prompt:
        # in a server it takes tens of megabytes a thread, to save a fifth of the time at best.
        if resize_cache := getattr(self._model, "_resize_cache", None):
            resize_cache(0)
        steps = _describe(pipeline.pre_tokenizer) + _describe(pipeline.decoder)
        self._byte_level = '"ByteLevel"' in steps
        self._marks_spaces = SPACE_MARK in steps + _describe(pipeline.normalizer)
        # Added tokens are matched first, so a guard has done its work by the time this drops it.
        unguard = normalizers.Replace(GUARD, "")
        own = pipeline.normalizer
        pipeline.normalizer = unguard if own is None else normalizers.Sequence([unguard, own])

        added = pipeline.get_added_tokens_decoder()
        self._added_text = {token: entry.content for token, entry in added.items()}
        self.added = {text: token for token, text in self._added_text.items()}
        self.special_ids = frozenset(
            t for t, entry in added.items() if entry.special and can_be_special(entry.content)
        )
        self.size = max(pipeline.get_vocab_size(False), max(added, default=-1) + 1)
        self.adds_bos = adds_bos
        first = b"".join(map(self.token_bytes, self._encode("a")))
        self.adds_space = not self._byte_level and first.startswith(b" ")
        kind = "byte-level BPE" if self._byte_level else type(self._model).__name__
        self.description = f"{kind}, {self.size:,} tokens ({origin})"

    def _encode(self, text: str) -> list[int]:
        encoding = self._run(text)
        if GUARD not in text:
            return list(encoding.ids)
        # A token that is matched after normalizing, or that BPE can build, gets past its guard.
        ids: list[int] = []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._tag_spellings and GUARD in (spelled := text[start:stop]):
                ids += self._spell_out_tags(self._encode_plain(spelled.replace(GUARD, "")))
            else:
                ids.append(token)
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        if not self._byte_level:
            words = [text.replace(" ", SPACE_MARK) if self._marks_spaces else text]
        else:
            words = [text.encode().decode("latin-1").translate(_BYTE_TO_LETTER)]
            if splitter := self._pipeline.pre_tokenizer:
                split = [word for word, _ in splitter.pre_tokenize_str(text)]
                words = split if "".join(split) == words[0] else words
        return [token.id for word in words for token in self._model.tokenize(word)]

    def _spans(self, text: str) -> list[Span]:
        encoding = self._run(text)
        offset = [0, *accumulate(len(character.encode()) for character in text)]
        return [
            Span(token, offset[start], offset[stop])
            for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
        ]

    def _run(self, text: str) -> Any:
        if len(text) < _LONG_TEXT:
            return self._pipeline.encode(text, add_special_tokens=False)
        return self._pipeline.encode_batch([text], add_special_tokens=False)[0]  # frees the GIL

    def _piece(self, token: int) -> bytes:
        added = self._added_text.get(token)
        if added is not None and (self._byte_level or token in self.special_ids):
            return added.encode()
        piece: str = added or self._model.id_to_token(token) or ""
        if self._byte_level:
            return byte_level_bytes(piece)
        if byte := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self._marks_spaces:
            return piece.replace(SPACE_MARK, " ").encode()
        if self._decoder is None:  # the library then joins tokens with spaces
            return f" {piece}".encode()
        return str(self._decoder.decode(["a", piece]))[1:].encode()

    @cached_property
    def _decoder(self) -> Any:
        return self._pipeline.decoder


def byte_level_bytes(piece: str) -> bytes:
    """Returns the bytes that a piece of a byte-level vocabulary stands for."""
    if _BYTE_LEVEL_PIECE.fullmatch(piece):
        return piece.translate(_LETTER_TO_BYTE).encode("latin-1")
    return piece.encode()


def _describe(step: Any) -> str:
    """Returns a step of the pipeline as JSON."""
    return "" if step is None else json.dumps(json.loads(step.__getstate__()), ensure_ascii=False)


def from_tokenizer_json(path: Path, config: TokenizerConfig) -> PipelineTokenizer:
    with reading(path, "tokenizer"):
        pipeline = tokenizers.Tokenizer.from_str(read_bytes(path).decode("utf-8-sig"))
        dropout = getattr(pipeline.model, "dropout", None)
        saved = {"truncation": pipeline.truncation, "padding": pipeline.padding, "dropout": dropout}
        if names := " and ".join(name for name, setting in saved.items() if setting):
            logger.warning("%s was saved with %s on; prompts get none.", path.name, names)
        pipeline.no_truncation()
        pipeline.no_padding()
        if dropout:
            pipeline.model.dropout = None
        return configured(pipeline, path.name, config)


def configured(
    pipeline: tokenizers.Tokenizer, origin: str, config: TokenizerConfig
) -> PipelineTokenizer:
    """Applies what the files beside a vocabulary say about it."""
    pipeline = _with_tokens_corrected(pipeline, config)
    _add_missing_tokens(pipeline, config)
    probe = pipeline.encode("a")
    bos_id, eos_id = (
        pipeline.token_to_id(config.named[role]) if role in config.named else None
        for role in ("bos_token", "eos_token")
    )
    starts = probe.special_tokens_mask[:1] == [1] and 0 in probe.special_tokens_mask
    closing = probe.ids[len(bytes(probe.special_tokens_mask).rstrip(b"\1")) or len(probe) :]
    if closing:
        logger.warning(
            "%s ends every text with %s; only texts to embed get it.", origin, probe.tokens[-1]
        )
    elif config.settings.get("add_eos_token") is True and eos_id is not None:
        closing = [eos_id]
    pipeline.post_processor = None  # it would add EOS, and trim spaces from offsets
    adds_bos = starts or config.settings.get("add_bos_token") is True
    tokenizer = PipelineTokenizer(pipeline, origin, adds_bos=adds_bos)
    tokenizer.bos_id, tokenizer.eos_id = probe.ids[0] if starts else bos_id, eos_id
    tokenizer.closing_ids = tuple(closing)
    return tokenizer


def _with_tokens_corrected(
    pipeline: tokenizers.Tokenizer, config: TokenizerConfig
) -> tokenizers.Tokenizer:
    """Undoes what training scripts do to added tokens. The library can only do that through JSON.

    A word of the vocabulary that served as padding is ordinary again. A control token is matched
    wherever it stands, where `normalized` or `single_word` would want a space before it.
    """
    adds_space = '"Prepend"' in _describe(pipeline.normalizer)
    ordinary, choosy = set(), set()
    for token, entry in pipeline.get_added_tokens_decoder().items():
        text = entry.content
        if text in config.ordinary and pipeline.model.token_to_id(text) == token:
            ordinary.add(token)
        elif (entry.single_word or (entry.normalized and adds_space)) and is_control(
            text, special=entry.special or text in config.specials
        ):
            choosy.add(token)
    if not ordinary | choosy:
        return pipeline
    document = json.loads(pipeline.to_str())
    document["added_tokens"] = [
        entry | {"normalized": False, "single_word": False} if entry["id"] in choosy else entry
        for entry in document["added_tokens"]
        if entry["id"] not in ordinary
    ]
    return tokenizers.Tokenizer.from_str(json.dumps(document))


def _add_missing_tokens(pipeline: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    present = pipeline.get_added_tokens_decoder()
    size = max(pipeline.get_vocab_size(False), max(present, default=-1) + 1)
    missing = []
    for token, entry in sorted(config.added.items()):
        known = pipeline.token_to_id(entry.text)
        if known is None and size <= token < size + _LONGEST_GAP:
            # The library hands out consecutive ids.
            missing += [whole_token(f"<unused {gap}>", True) for gap in range(size, token)]
            size = token + 1
        elif known != token or token in present or entry.text in config.ordinary:
            continue
        missing.append(whole_token(entry.text, entry.special, entry.lstrip, entry.rstrip))
    if missing:
        pipeline.add_tokens(missing)
        present = pipeline.get_added_tokens_decoder()

    specials = config.specials | {entry.text for entry in config.added.values() if entry.special}
    for text in sorted(specials - config.ordinary):
        if (known := pipeline.token_to_id(text)) is None:
            continue
        if (old := present.get(known)) is None:
            pipeline.add_tokens([whole_token(text, True)])
        elif not old.special:
            pipeline.add_tokens([whole_token(text, True, old.lstrip, old.rstrip)])


def whole_token(
    text: str, special: bool, lstrip: bool = False, rstrip: bool = False
) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        text, special=special, lstrip=lstrip, rstrip=rstrip, normalized=False
    )
