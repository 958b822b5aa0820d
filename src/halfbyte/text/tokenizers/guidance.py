"""A tokenizer as llguidance wants it."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from halfbyte.text.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class _Vocabulary:
    """The shape that `llguidance.TokenizerWrapper` wraps."""

    def __init__(self, tokenizer: Tokenizer, rows: int, ends: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.token_bytes(token) for token in range(rows)]
        # An end of turn that is not marked special would otherwise pass as text, and cut it short.
        special = tokenizer.special_ids | set(ends).intersection(tokenizer.controls.values())
        self.special_token_ids = [token for token in special if token < rows]
        self.eos_token_id = ends[0]
        self.bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_fragment(text.decode())


def grammar_tokenizer(tokenizer: Tokenizer, rows: int, stop_ids: Collection[int]) -> "LLTokenizer":
    """Returns a tokenizer for masks over `rows` logits. Any of `stop_ids` may end an output."""
    from llguidance import LLTokenizer, TokenizerWrapper

    ends = sorted(token for token in stop_ids if token < rows)
    vocabulary = TokenizerWrapper(_Vocabulary(tokenizer, rows, ends))
    return LLTokenizer(vocabulary, eos_token=ends)
