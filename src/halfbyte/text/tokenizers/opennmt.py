"""OpenNMT-py's tokenizer: SentencePiece cuts the text, and the checkpoint's vocabulary numbers it.

Converted models keep SentencePiece's order, with `<blank>` in place of `<0x00>`. A model trained
with OpenNMT-py has an order of its own, and may lack pieces.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from halfbyte.errors import CheckpointError
from halfbyte.text.files import AddedToken, read_bytes, reading
from halfbyte.text.tokenizers.base import BYTE_PIECE, SPACE_MARK
from halfbyte.text.tokenizers.segmented import SegmentedTokenizer
from halfbyte.text.tokenizers.sentence_piece import SentencePieceTokenizer

_SPECIALS = ("<unk>", "<s>", "</s>", "<blank>")
_NEWLINE = "｟newline｠"


class OpenNmtTokenizer(SegmentedTokenizer):
    def __init__(self, vocab: Mapping[str, Any], path: Path) -> None:
        with reading(path, "SentencePiece model"):
            model = read_bytes(path)
            self._cutter = SentencePieceTokenizer(model, path.name, {})
            processor = SentencePieceProcessor(model_proto=model)
            cut_names: list[str] = processor.id_to_piece(list(range(self._cutter.size)))
        with reading("The checkpoint's vocab", "OpenNMT-py vocabulary"):
            names: list[str] = list(vocab["src"])
            if "<0x00>" in cut_names and "<0x00>" not in names:
                names = ["<0x00>" if name == "<blank>" else name for name in names]
            ids = {name: token for token, name in reversed(list(enumerate(names)))}
            added = {ids[name]: AddedToken(name, True) for name in _SPECIALS if name in ids}
            added |= {ids[n]: AddedToken(n, True) for n in self._cutter.controls if n in ids}
            super().__init__([_bytes_of(name) for name in names], added)
            unknown = ids.get("<unk>", 0)
        shared = sum(name in ids for name in cut_names)
        if shared < min(len(names), len(cut_names)) * 0.9:
            raise CheckpointError(
                f"{path} has only {shared} of the checkpoint's {len(names)} tokens, so it belongs "
                "to another model. Use the tokenizer.model of the model that was converted."
            )
        self._renumbered = [ids.get(name, unknown) for name in cut_names]
        start = vocab.get("decoder_start_token", "<s>")
        self.bos_id, self.eos_id = ids.get(start, ids.get("<s>")), ids.get("</s>")
        self.adds_bos, self.adds_space = start in ids, self._cutter.adds_space
        self.description = f"SentencePiece, {self.size:,} tokens (OpenNMT-py, {path.name})"

    def _encode_segment(self, text: str, *, first: bool) -> list[int]:
        return [self._renumbered[t] for t in self._cutter._encode_segment(text, first=first)]

    def _encode_plain(self, text: str) -> list[int]:
        return [self._renumbered[token] for token in self._cutter._encode_plain(text)]


def _bytes_of(name: str) -> bytes:
    if byte := BYTE_PIECE.fullmatch(name):
        return bytes.fromhex(byte[1])
    return name.replace(SPACE_MARK, " ").replace(_NEWLINE, "\n").encode()
