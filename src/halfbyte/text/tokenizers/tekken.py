"""Tekken, Mistral's byte-level BPE, read without the seconds that importing mistral-common takes.

config.pattern                      splits the text
config.default_num_special_tokens   ids below this are special; `special_tokens` names the first
config.default_vocab_size           cuts `vocab`, which lists more tokens than the model has
vocab[rank].token_bytes             base64; the id is the rank plus the number of special ids
image.max_image_size                in pixels; `image` was once called `multimodal`
"""

import re
from binascii import a2b_base64
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import tiktoken

from halfbyte.text.files import AddedToken, read_json, reading
from halfbyte.text.tokenizers.segmented import SegmentedTokenizer

# Files up to version 7 may leave these unsaid.
_FIRST_SPECIALS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_MOST_SPECIALS = 100_000

# The pattern's matcher overflows its stack on a run of about a million like characters.
_LONGEST_RUN = 100_000
_RUNS = re.compile(rf"\s{{1,{_LONGEST_RUN}}}|\S{{1,{_LONGEST_RUN}}}")


class TekkenTokenizer(SegmentedTokenizer):
    def __init__(self, path: Path, added: Mapping[int, AddedToken], *, renames: bool) -> None:
        """`added` are a fine-tune's tokens; with `renames` they may take over special ids."""
        with reading(path, "Tekken tokenizer"):
            document = read_json(path)
            config = document["config"]
            self.version = int(config["version"].removeprefix("v"))
            self._offset = offset = int(config["default_num_special_tokens"])
            size = int(config["default_vocab_size"])
            pieces = [a2b_base64(t["token_bytes"]) for t in document["vocab"][: size - offset]]
            ranks = {piece: rank for rank, piece in enumerate(pieces)}
            if len(ranks) != size - offset or any(bytes([b]) not in ranks for b in range(256)):
                raise ValueError(f"it has {len(ranks)} of its {size - offset} tokens")
            self._model = tiktoken.Encoding(
                "tekken", pat_str=config["pattern"], mergeable_ranks=ranks, special_tokens={}
            )
            if document.get("special_tokens") is None and self.version <= 7:
                names = _FIRST_SPECIALS.split()
            else:
                names = [str(entry["token_str"]) for entry in document["special_tokens"]]
            if not len(names) <= offset <= _MOST_SPECIALS:
                raise ValueError(f"it names {len(names)} special tokens for {offset} ids")
            self.special_names = names + [f"<SPECIAL_{n}>" for n in range(len(names), offset)]
            own = {n: AddedToken(name, special=True) for n, name in enumerate(self.special_names)}
            extra = {
                token: entry
                for token, entry in added.items()
                # Files that were borrowed from an older version have no names for newer tokens.
                if token >= size or (renames and token < offset and "<SPECIAL_" not in entry.text)
            }
            super().__init__([b""] * offset + pieces, own | extra)
            self.bos_id, self.eos_id = names.index("<s>"), names.index("</s>")
        match document.get("image") or document.get("multimodal"):
            case {"max_image_size": int(longest)} if longest > 0:
                self.max_image_size = longest
        self.adds_bos, self.adds_space = True, False
        self.description = f"Tekken v{self.version}, {self.size:,} tokens ({path.name})"

    def _encode_segment(self, text: str, *, first: bool) -> list[int]:
        return self._encode_plain(text)

    def _encode_plain(self, text: str) -> list[int]:
        cuts = [0, len(text)]
        if len(text) > _LONGEST_RUN:
            cuts[1:1] = (run.end() for run in _RUNS.finditer(text) if len(run[0]) == _LONGEST_RUN)
        ranks = (self._model.encode_ordinary(text[start:stop]) for start, stop in pairwise(cuts))
        return [rank + self._offset for part in ranks for rank in part]

    def encode_content(self, text: str) -> list[int]:
        """Encodes a message's text, in which no added token is recognised."""
        return self._encode_plain(text)
