"""Tokenizers whose library knows no added tokens, so that we cut the text at them ourselves."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from halfbyte.text.files import AddedToken, can_be_special
from halfbyte.text.tokenizers.base import GUARD, Tokenizer, any_of


class SegmentedTokenizer(Tokenizer):
    def __init__(self, pieces: Sequence[bytes], added: Mapping[int, AddedToken]) -> None:
        self._pieces = pieces
        self._entries = {token: entry for token, entry in added.items() if token >= 0}
        self.added = {entry.text: token for token, entry in self._entries.items()}
        self.special_ids = frozenset(
            t for t, entry in self._entries.items() if entry.special and can_be_special(entry.text)
        )
        self.size = max(len(pieces), max(added, default=-1) + 1)
        self._added_pattern = any_of(self.added)

    @abstractmethod
    def _encode_segment(self, text: str, *, first: bool) -> list[int]:
        """Encodes the text before the first added token, or after one."""

    def _encode(self, text: str) -> list[int]:
        parts = self._added_pattern.split(text)  # text, token, text, ..., text
        tokens = [self.added[spelling] for spelling in parts[1::2]]
        ids: list[int] = []
        for index, segment in enumerate(parts[::2]):
            following = tokens[index : index + 1]
            if index and self._entries[tokens[index - 1]].rstrip:
                segment = segment.lstrip()
            if following and self._entries[following[0]].lstrip:
                segment = segment.rstrip()
            if segment := segment.replace(GUARD, ""):
                ids += self._spell_out_tags(self._encode_segment(segment, first=index == 0))
            ids += following
        return ids

    def _piece(self, token: int) -> bytes:
        if entry := self._entries.get(token):
            return entry.text.encode()
        return self._pieces[token] if token < len(self._pieces) else b""
