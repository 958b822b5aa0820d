"""Byte-level BPE from a bare vocabulary and merges, which don't record how text is split first.

GGUF names the splitter in `tokenizer.ggml.pre`; beside vocab.json, the tokenizer's class does.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from halfbyte.errors import CheckpointError
from halfbyte.text.files import TokenizerConfig, read_json, read_text, reading
from halfbyte.text.tokenizers.pipeline import PipelineTokenizer, configured


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    whole_words: bool = False  # a piece that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # Unicode NFC


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = (_words(r"\p{N}{1,3}"),)
_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3 smaug-bpe": Splitter(
        _LLAMA3, whole_words=True, adds_bos=True
    ),
    "dbrx": Splitter(_LLAMA3),
    "qwen2 deepseek-r1-qwen megrez": Splitter((_words(r"\p{N}"),), composes=True),
    "stablelm2": Splitter((_words(r"\p{N}"),)),
    "tekken pixtral": Splitter((_cased_words(r"\p{N}"),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": Splitter((_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitter((r"\p{N}", _GPT2)),
    "gpt-2 phi-2 mpt olmo": Splitter((_GPT2,)),
    "deepseek-coder": Splitter(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
    ),
}
SPLITTERS = {name: splitter for names, splitter in _FAMILIES.items() for name in names.split()}

_SPLITTER_OF_CLASS = {"Qwen2Tokenizer": "qwen2", "GPT2Tokenizer": "gpt-2"}


def build_pipeline(
    vocabulary: dict[str, int], merges: Iterable[str], splitter: Splitter
) -> tokenizers.Tokenizer:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    model = models.BPE(vocabulary, pairs, ignore_merges=splitter.whole_words)
    pipeline = tokenizers.Tokenizer(model)
    if splitter.composes:
        pipeline.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in splitter.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return pipeline


def from_vocab_json(vocabulary: Path, merges: Path, config: TokenizerConfig) -> PipelineTokenizer:
    declared = str(config.settings.get("tokenizer_class")).removesuffix("Fast")
    if declared not in _SPLITTER_OF_CLASS:
        raise CheckpointError(
            f"{vocabulary} does not say how text is split, and tokenizer_class {declared} is not "
            f"one of {', '.join(_SPLITTER_OF_CLASS)}. Add the model's tokenizer.json."
        )
    lines = read_text(merges).split("\n")
    with reading(f"{vocabulary} with {merges.name}", "tokenizer"):
        pipeline = build_pipeline(
            read_json(vocabulary),
            (line for line in lines if line and not line.startswith("#version")),
            SPLITTERS[_SPLITTER_OF_CLASS[declared]],
        )
        return configured(pipeline, vocabulary.name, config)
