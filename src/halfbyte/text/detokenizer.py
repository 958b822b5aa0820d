"""A model's output as text, a token at a time."""

import codecs
from collections.abc import Collection, Sequence

from halfbyte.text.tokenizers.base import Tokenizer

_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Detokenizer:
    """Turns each token into the text that it completes, in constant time.

    A character split over tokens comes out whole with its last byte; if the output ends first,
    it never comes out. Whole answers are made by joining these pieces, so they equal streams.

    `context` is the prompt that the output continues. Without one, as for the answer in a chat,
    the output starts a text and loses the space that SentencePiece puts before the first word.
    Special tokens in `keep` are shown even under `skip_special_tokens`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int] = (),
        *,
        skip_special_tokens: bool = True,
        keep: Collection[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._hidden = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._keep = keep
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drop_space = tokenizer.adds_space and tokenizer.special_ids.issuperset(context)
        for token in context[-_LONGEST_CHARACTER:]:  # a prompt of ids may end inside a character
            self._utf8.decode(tokenizer.token_bytes(token))

    def push(self, token: int) -> str:
        if token in self._hidden and token not in self._keep:
            return ""
        piece = self._tokenizer.token_bytes(token)
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)
