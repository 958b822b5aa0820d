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
from halfbyte.text.tokenizers.base import SPACE_MARK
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


_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_WORDS_AND_SIGNS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
# The letters that have case, as DeepSeek's first tokenizer lists them.
_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _words(number: str, letter: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}|{signs}|{_SPACES}"


def _cased_words(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = (_words(r"\p{N}{1,3}"),)
_QWEN2 = (_words(r"\p{N}"),)
_GPT_4O = (_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)
_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 smaug-bpe": Splitter(
        _LLAMA3, whole_words=True, adds_bos=True
    ),
    "dbrx chatglm-bpe": Splitter(_LLAMA3),
    "glm4 glm5": Splitter(_LLAMA3, whole_words=True),
    "minicpm5": Splitter((r"\p{N}{1,3}", _words(r"\p{N}+")), whole_words=True),
    "k2-horizon": Splitter((_words(r"\p{N}{1,3}", "\\p{L}\\p{M}\u200c\u200d"),)),
    "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge": Splitter(_QWEN2, composes=True),
    "qwen35": Splitter((_words(r"\p{N}", r"\p{L}\p{M}"),), composes=True),
    "stablelm2 hunyuan solar-open grok-2": Splitter(_QWEN2),
    "laguna": Splitter((r"[^\n]+|\n+", *_QWEN2)),
    "ufakzeka": Splitter((_QWEN2[0].removeprefix(f"{_CONTRACTION}|"),)),
    "bailingmoe bailingmoe2 llada-moe": Splitter((_QWEN2[0].replace(r"\s*[\r\n]+", r"\s*[\r\n]"),)),
    "seed-coder": Splitter((_QWEN2[0].replace(r"]+[\r\n]*", r"\r\n]+"),)),
    "tekken pixtral": Splitter((_cased_words(r"\p{N}"),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitter(_GPT_4O),
    "inkling2": Splitter(_GPT_4O, whole_words=True),
    "tiny_aya cohere2moe": Splitter((r"\d{1,3}(?=(?:\d{3})*\b)", *_GPT_4O)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitter(
        (r"\p{N}", _GPT2)
    ),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": Splitter(
        (_GPT2,)
    ),
    "falcon": Splitter((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Splitter((_BLOOM,)),
    "viking": Splitter((_BLOOM, r"\p{N}")),
    "deepseek-coder": Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": Splitter(
        (
            r"[\r\n]",
            rf"\s?[{_CASED}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _CJK,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Splitter(
        (r"\p{N}{1,3}", _HAN_AND_KANA, rf"{_WORDS_AND_SIGNS}[\r\n]*|{_SPACES}")
    ),
    "spark2_5": Splitter(
        (r"\p{N}{1,3}", _HAN_AND_KANA, rf"{_WORDS_AND_SIGNS}|[\r\n]|\s+(?!\S)|\s+", r"\p{N}")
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


def build_unsplit_pipeline(
    vocabulary: dict[str, int], merges: Iterable[str]
) -> tokenizers.Tokenizer:
    """Builds Gemma's BPE: over characters of the whole text, with bytes for those that it lacks."""
    pairs = [merge.partition(" ")[::2] for merge in merges]
    pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=True))
    pipeline.normalizer = normalizers.Replace(" ", SPACE_MARK)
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
