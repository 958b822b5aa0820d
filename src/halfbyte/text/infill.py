"""Fill in the middle: the prompt that asks a model for the text between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from halfbyte.errors import FieldError
from halfbyte.text.chat.guard import Guard
from halfbyte.text.tokenizers.base import SPACE_MARK, Tokenizer

_PREFIX, _SUFFIX = "$prefix", "$suffix"
_LAYOUTS = [
    layout.split()
    for layout in (
        "<|fim_prefix|> $prefix <|fim_suffix|> $suffix <|fim_middle|>",  # Qwen, CodeGemma
        "<fim_prefix> $prefix <fim_suffix> $suffix <fim_middle>",  # StarCoder, Granite
        "<fim-prefix> $prefix <fim-suffix> $suffix <fim-middle>",  # SantaCoder
        "<｜fim▁begin｜> $prefix <｜fim▁hole｜> $suffix <｜fim▁end｜>",  # DeepSeek
        "<|code_prefix|> $prefix <|code_suffix|> $suffix <|code_middle|>",  # GLM
        "<|prefix|> $prefix <|suffix|> $suffix <|middle|>",  # Falcon-H1
        "<[fim-suffix]> $suffix <[fim-prefix]> $prefix <[fim-middle]>",  # Seed-Coder
        "[SUFFIX] $suffix [PREFIX] $prefix",  # Codestral
        "<PRE> $prefix <SUF> $suffix <MID>",
        "▁<PRE> $prefix ▁<SUF> $suffix ▁<MID>",  # Code Llama
    )
]
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<filename>")
_OTHER_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|EOT|>", "<EOT>", "▁<EOT>")


class File(NamedTuple):
    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """A gap in a text, after any other files that the model is to see."""

    prefix: str
    suffix: str
    files: Sequence[File] = ()


class InfillFormat:
    """Encodes gaps with a vocabulary's fill-in-the-middle tokens. Their texts stay letters."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens with which a model leaves the gap, besides those that end any text."""
        return frozenset(self._ids.values())

    def encode(self, gap: Infill) -> list[int]:
        tokenizer, known = self._tokenizer, {*self._ids, _PREFIX, _SUFFIX}
        if not (layout := next(filter(known.issuperset, _LAYOUTS), None)):
            raise FieldError(
                "suffix",
                "needs fill-in-the-middle tokens, which this model lacks; leave it out, or serve a "
                "model for code, such as Qwen2.5-Coder.",
            )
        prefix = tokenizer.encode(self._guard.text(gap.prefix), add_special_tokens=False)
        texts = {_PREFIX: prefix, _SUFFIX: self._middle_of_text(gap.suffix)}
        ids = tokenizer.encode("") + self._files(gap.files)
        for name in layout:
            ids += texts[name] if name in texts else [self._ids[name]]
        return ids

    def _files(self, files: Sequence[File]) -> list[int]:
        """Returns other files as the model saw a repository in training, if it has the tokens."""
        repository, separator = (
            [self._ids[name] for name in names if name in self._ids][:1]
            for names in (_REPOSITORY, _FILE)
        )
        ids = repository + self._middle_of_text("project\n") if files and repository else []
        for name, text in files:
            ids += separator + self._middle_of_text(f"{name}\n{text}" + "\n\n" * (not separator))
        return ids + separator + self._middle_of_text("current\n") if files and separator else ids

    def _middle_of_text(self, text: str) -> list[int]:
        if self._tokenizer.adds_space:
            return self._tokenizer.encode_fragment(text)
        return self._tokenizer.encode(self._guard.text(text), add_special_tokens=False)

    @cached_property
    def _guard(self) -> Guard:
        return Guard([*self._tokenizer.controls, *(self._ids.keys() & self._tokenizer.added)])

    @cached_property
    def _ids(self) -> dict[str, int]:
        """The markers that the vocabulary has."""
        tokenizer = self._tokenizer
        names = {*_REPOSITORY, *_FILE, *_OTHER_ENDS}.union(*_LAYOUTS) - {_PREFIX, _SUFFIX}
        found = {name: tokenizer.added[name] for name in names if name in tokenizer.added}
        if tokenizer.adds_space:  # Code Llama's are ordinary pieces in some of its files
            spaced = {f" {name[1:]}".encode(): name for name in names if name[0] == SPACE_MARK}
            pieces = enumerate(map(tokenizer.token_bytes, range(tokenizer.size)))
            found |= {spaced[piece]: token for token, piece in pieces if piece in spaced}
        return found
