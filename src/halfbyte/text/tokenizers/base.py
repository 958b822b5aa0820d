"""What every tokenizer offers, whichever file it came from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix
from typing import NamedTuple

from halfbyte.errors import RequestError
from halfbyte.text.tokenizers.slices import in_slices

# Unicode noncharacters. Placed inside a control token's spelling, they keep it from being
# recognised; every tokenizer drops them before it encodes the text around them.
GUARD = "\ufdd0\ufdef\ufdd3\ufde7"

# Fine-tunes often add their turn markers without marking them special.
BARRED_MARKER = re.compile(r"<[|｜].+[|｜]>")
GEMMA_MARKER = re.compile(r'<\|\w+>|<\w+\|>|<\|"\|>|<(?:start|end)_of_turn>')
_TURN_MARKER = re.compile(rf"{BARRED_MARKER.pattern}|{GEMMA_MARKER.pattern}|\[/?[A-Z_]{{3,}}\]")
# The shape of any token that may give a prompt structure, such as <tool_response> or "USER:".
_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]|\w[\w ]*:")

# How SentencePiece vocabularies write a space, and a byte.
SPACE_MARK = "▁"
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Span(NamedTuple):
    """A token and the UTF-8 byte range of the text that it came from."""

    id: int
    start: int
    stop: int


class Tokenizer(ABC):
    """Text to ids and back. Instances can be pickled, and shared between threads.

    Whoever reads one sets what the files beside its vocabulary say, such as `bos_id`.
    """

    description: str
    """For people: "byte-level BPE (tokenizer.json)"."""
    size: int
    """One more than the highest id. The model may have more rows than this, or fewer."""
    added: Mapping[str, int]
    """Tokens that are recognised whole, before the text around them is encoded."""
    special_ids: frozenset[int]
    """Tokens that are left out of decoded text."""
    bos_id: int | None = None
    eos_id: int | None = None
    adds_bos: bool
    closing_ids: tuple[int, ...] = ()  # its files end every text with these; only embeddings do
    adds_space: bool
    """Whether encoding puts a space before the text, which decoding must take off again."""
    truncates_left = False
    """Whether transformers drops a text's start, rather than its end, when asked to truncate."""
    max_image_size: int | None = None
    """The longest side of an image, where the tokenizer's own file sets one."""

    @abstractmethod
    def _encode(self, text: str) -> list[int]:
        """Encodes a whole text, recognising added tokens but adding none."""

    @abstractmethod
    def _encode_plain(self, text: str) -> list[int]:
        """Encodes with the bare vocabulary: no added tokens, no leading space."""

    @abstractmethod
    def _piece(self, token: int) -> bytes:
        """Returns the bytes of an id below `size`."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes a raw prompt, in which control tokens may be spelled out.

        `add_special_tokens` adds BOS if the model wants one and the text doesn't start with it.
        """
        require_unicode(text)
        ids = in_slices(self._encode, text)
        return self._missing_bos(ids) + ids if add_special_tokens else ids

    def encode_fragment(self, text: str) -> list[int]:
        """Encodes the middle of a text: no leading space is added, no special token recognised."""
        ids: list[int] = []
        for index, part in enumerate(self._visible_added.split(text)):
            ids += (
                [self.added[part]] if index % 2 else self._spell_out_tags(self._encode_plain(part))
            )
        return ids

    def spans(self, text: str) -> list[Span]:
        """Encodes a text, with offsets. Tokens that share a character each span all of it."""
        require_unicode(text)
        spans = self._spans(text)
        bos = self._missing_bos([span.id for span in spans[:1]])
        return [Span(token, 0, 0) for token in bos] + spans

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's bytes: for a special token its spelling, for padding nothing."""
        return self._piece(token) if 0 <= token < self.size else b""

    def token_text(self, token: int) -> str:
        """Returns a token's text for display, in which part of a character shows as U+FFFD."""
        return self.token_bytes(token).decode(errors="replace")

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """Decodes a whole text. For a model's output use `Detokenizer`."""
        hidden = self.special_ids if skip_special_tokens else frozenset()
        data = bytearray()  # `join` would take 100 bytes more for each token
        for token in ids:
            if token not in hidden:
                data += self.token_bytes(token)
        return (data.removeprefix(b" ") if self.adds_space else data).decode(errors="replace")

    def check_ids(self, ids: Sequence[int], rows: int) -> None:
        """Refuses a prompt that holds an id for which the model has no embedding."""
        if ids and not 0 <= min(ids) <= max(ids) < rows:
            token = next(token for token in ids if not 0 <= token < rows)
            name = f" ({self.token_text(token)!r})" if self.token_bytes(token) else ""
            raise RequestError(
                f"The prompt holds token {token}{name}, but the model has {rows} embedding rows, "
                f"for ids 0 to {rows - 1}. Remove that token from the prompt."
            )

    @cached_property
    def controls(self) -> Mapping[str, int]:
        """The added tokens that give a prompt its structure, which messages must not forge."""
        return {
            text: token
            for text, token in self.added.items()
            if is_control(text, special=token in self.special_ids)
        }

    @cached_property
    def first_appended(self) -> int:
        """The id after the last ordinary token. Tokens that were added later have those from it."""
        added = set(self.added.values())
        ordinary = (t for t in reversed(range(self.size)) if t not in added and self._piece(t))
        return next(ordinary, -1) + 1

    @cached_property
    def tags(self) -> Mapping[str, int]:
        """The control tokens, and the other added tokens that could mark a role or a section."""
        shaped = {text: token for text, token in self.added.items() if _TAG.fullmatch(text)}
        return {**shaped, **self.controls}

    def specials_in(self, text: str) -> set[int]:
        """Returns the special tokens that a text spells."""
        return {self.added[spelling] for spelling in self._special_added.findall(text)}

    @cached_property
    def _special_added(self) -> re.Pattern[str]:
        return any_of(text for text, token in self.added.items() if token in self.special_ids)

    @cached_property
    def _visible_added(self) -> re.Pattern[str]:
        return any_of(text for text, token in self.added.items() if token not in self.special_ids)

    @cached_property
    def _tag_spellings(self) -> Mapping[int, str]:
        # The unknown token stands for text that the vocabulary can't spell, and forges nothing.
        return {token: text for text, token in self.tags.items() if text != "<unk>"}

    def _spell_out_tags(self, ids: list[int]) -> list[int]:
        """Spells out any tag that the vocabulary built from ordinary text."""
        if self._tag_spellings.keys().isdisjoint(ids):
            return ids
        plain: list[int] = []
        for token in ids:
            if spelling := self._tag_spellings.get(token):
                plain += [part for letter in spelling for part in self._encode_plain(letter)]
            else:
                plain.append(token)
        return plain

    def _missing_bos(self, ids: Sequence[int]) -> list[int]:
        if not self.adds_bos or self.bos_id is None or (ids and ids[0] == self.bos_id):
            return []
        return [self.bos_id]

    def _spans(self, text: str) -> list[Span]:
        data, spans, position = text.encode(), [], 0
        for token in self._encode(text):
            piece = self.token_bytes(token)
            if not data.startswith(piece, position):
                piece = piece.removeprefix(b" ")  # the space that encoding added
            start, stop = position, min(position + len(piece), len(data))
            position = stop
            while 0 < start < len(data) and _continues_character(data[start]):
                start -= 1
            while stop < len(data) and _continues_character(data[stop]):
                stop += 1
            spans.append(Span(token, start, stop))
        return spans


def is_control(text: str, *, special: bool) -> bool:
    return special or bool(_TURN_MARKER.fullmatch(text))


def _continues_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text holds the lone surrogate U+{ord(text[error.start]):04X}, which is not a "
            "character. Send valid Unicode."
        ) from None


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for the longest of `texts` that matches, as one group."""
    return re.compile(f"({_tree(sorted(set(filter(None, texts)))) or '(?!)'})")


def _tree(texts: list[str]) -> str:
    """Writes sorted texts as alternatives that share their beginnings; there may be thousands."""
    branches = []
    for _, group in groupby(filter(None, texts), itemgetter(0)):
        alike = list(group)
        shared = commonprefix(alike)  # noqa: RUF071  (these are not paths)
        branches.append(re.escape(shared) + _tree([text[len(shared) :] for text in alike]))
    return f"(?:{'|'.join(branches)}){'?' * ('' in texts)}" if branches else ""
