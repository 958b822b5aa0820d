"""SentencePiece: tokenizer.model, and Mistral's tokenizer.model.vN.

SentencePiece puts a space before a text. What comes after a control token is not its business,
and the tools around it differ, hence `spaces_after_tokens`.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from halfbyte.text.files import AddedToken, TokenizerConfig, read_bytes, reading
from halfbyte.text.tokenizers.base import BARRED_MARKER, SPACE_MARK
from halfbyte.text.tokenizers.segmented import SegmentedTokenizer

# A protocol buffer's later fields override earlier ones. These bytes say
# normalizer_spec {add_dummy_prefix: false, remove_extra_whitespaces: false}.
_LEAVE_SPACES_ALONE = bytes([3 << 3 | 2, 4, 3 << 3, 0, 4 << 3, 0])


class SentencePieceTokenizer(SegmentedTokenizer):
    adds_bos = True
    spaces_after_tokens = True
    """Text after an added token gets a space unless it has one, since templates write both
    "<s>[INST]" and "<s> [INST]". transformers' `legacy: false` turns that off."""

    def __init__(self, model: bytes, origin: str, added: Mapping[int, AddedToken]) -> None:
        self._opening = SentencePieceProcessor(model_proto=model)
        self._inner = SentencePieceProcessor(model_proto=model + _LEAVE_SPACES_ALONE)
        pieces, own = _read_pieces(self._opening)
        super().__init__(pieces, {**own, **added})
        self.bos_id = self._opening.bos_id() if self._opening.bos_id() >= 0 else None
        self.eos_id = self._opening.eos_id() if self._opening.eos_id() >= 0 else None
        self.adds_space = self._opening.encode("a") != self._inner.encode("a")
        self.description = f"SentencePiece, {self.size:,} tokens ({origin})"

    def _encode_segment(self, text: str, *, first: bool) -> list[int]:
        spaced = first or (self.spaces_after_tokens and not text.startswith(" "))
        return list((self._opening if spaced and self.adds_space else self._inner).encode(text))

    def _encode_plain(self, text: str) -> list[int]:
        return list(self._inner.encode(text))


def _read_pieces(model: SentencePieceProcessor) -> tuple[list[bytes], dict[int, AddedToken]]:
    ids = list(range(model.get_piece_size()))  # one call for all of them, as start-up waits for it
    names: list[str] = model.id_to_piece(ids)
    pieces = [name.replace(SPACE_MARK, " ").encode() for name in names]
    specials = [model.unk_id(), *compress(ids, model.is_control(ids))]
    added = {token: AddedToken(names[token], special=True) for token in specials}
    for token in [token for token in ids if names[token][0] == "<"]:
        if model.is_byte(token):
            pieces[token] = bytes.fromhex(names[token][3:5])
        elif BARRED_MARKER.fullmatch(names[token]):
            added.setdefault(token, AddedToken(names[token], special=False))
    return pieces, added


def from_model_file(
    path: Path, config: TokenizerConfig, *, mistral: bool = False
) -> SentencePieceTokenizer:
    """Reads a model file. `mistral` marks Mistral's own, which ignore transformers' settings."""
    with reading(path, "SentencePiece model"):
        model = read_bytes(path)
        bare = SentencePieceProcessor(model_proto=model)
        size = bare.get_piece_size()
        added = {
            token: entry
            for token, entry in config.added.items()
            if token >= size or not (mistral or entry.text in config.ordinary)
        }
        for text in config.specials:
            if bare.id_to_piece(token := bare.piece_to_id(text)) == text:
                added.setdefault(token, AddedToken(text, special=True))
        for token, entry in added.items():
            if entry.text in config.specials or (0 <= token < size and bare.is_control(token)):
                added[token] = replace(entry, special=True)
        tokenizer = SentencePieceTokenizer(model, path.name, added)
    if not mistral:
        tokenizer.spaces_after_tokens = config.settings.get("legacy") is not False
        tokenizer.adds_bos = config.settings.get("add_bos_token") is not False
        tokenizer.adds_space &= config.settings.get("add_prefix_space") is not False
        tokenizer.bos_id = tokenizer.added.get(config.named.get("bos_token", ""), tokenizer.bos_id)
        tokenizer.eos_id = tokenizer.added.get(config.named.get("eos_token", ""), tokenizer.eos_id)
        if config.settings.get("add_eos_token") is True and tokenizer.eos_id is not None:
            tokenizer.closing_ids = (tokenizer.eos_id,)
    return tokenizer
