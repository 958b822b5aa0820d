"""The flags of OpenNMT-py's translate.py, but for those that have our own names."""

from dataclasses import replace

from halfbyte.cli.config_file import YAML_NULLS
from halfbyte.cli.flags import Flag, Ignored, Refused, Row, flag_for
from halfbyte.option_types import (
    COUNT,
    INTEGER,
    LOG_LEVEL,
    SWITCH,
    Option,
    ValueType,
    choice,
    log_level,
    number,
    text,
    whole,
)

NULLS = (*YAML_NULLS, "None")  # its configs say None where the command line is to give the value

_WORD = ValueType("TEXT", "text", str)
_WORDS = replace(_WORD, nargs="+")
_OFF = ("", "none", "false", "no", "off")
_ZERO = ("0", "0.0", "-0.0")
_ATTENTION = "it needs attention weights, which are never kept"
_NO_COVERAGE = "it does nothing without a coverage penalty"


def _ignored(names: str, because: str, *idle: str, type: ValueType = _WORD) -> Ignored:
    return Ignored(names, because, type, (*_OFF, *idle))


def _refused(names: str, because: str, *idle: str, type: ValueType = _WORD) -> Refused:
    return Refused(names, f"{because}; remove it", type, (*_OFF, *idle))


# fmt: off
OPTIONS = {
    "beam_size": Option(COUNT, "Beams; when sampling, draws of which the best are kept."),
    "n_best": Option(COUNT, "How many answers to write for each prompt."),
    "length_penalty": Option(choice("avg", "wu", "none"), "Divides the score.", default="avg"),
    "alpha": Option(number("from -10 to 10", lambda x: abs(x) <= 10),
                    "The length penalty's exponent.", default=1.0),
    "max_length": Option(COUNT, "The same as --max-tokens."),
    "min_length": Option(whole(0), "No answer ends before this many tokens."),
    "block_ngram_repeat": Option(whole(0), "No run of this many tokens comes twice."),
    "ignore_when_blocking": Option(_WORDS, "A run with one of these tokens may come twice."),
    "ban_unk_token": Option(SWITCH, "Never write <unk>."),
    "with_score": Option(SWITCH, "Write each answer's score."),
    "report_time": Option(SWITCH, "Log the time taken, and tokens per second."),
    "verbose": Option(SWITCH, "Log each prompt and its answers."),
    "log_file": Option(replace(_WORD, metavar="FILE"), "Append the log to this file too."),
}
_UNLISTED = {
    "random_sampling_topk": whole(-1),
    "random_sampling_topp": number("from 0 to 1", lambda x: 0 <= x <= 1),
    "random_sampling_temp": number("from 0 up", lambda x: x >= 0),
    "batch_size": COUNT,
    "batch_type": choice("sents", "tokens"),
    "gpu": INTEGER,
    "gpu_ranks": replace(whole(0), nargs="*"),
    "world_size": whole(0),
    "parallel_mode": choice("data_parallel", "tensor_parallel"),
    "quant_type": choice("bnb_8bit", "bnb_fp4", "bnb_nf4", "awq_gemm", "awq_gemv", "aawq_gemm",
                         "aawq_gemv", "llm_awq"),
    "quant_layers": _WORDS,
    "transforms": _WORDS,
    "src_subword_model": text("FILE"),
    "tgt_subword_model": text("FILE"),
    "src_subword_type": choice("none", "sentencepiece", "bpe"),
    "src_onmttok_kwargs": _WORD,
    "src_prefix": _WORD,
    "src_suffix": _WORD,
    "log_file_level": replace(LOG_LEVEL, parse=lambda x: int(x) if x.isdigit() else log_level(x)),
}
FLAGS: tuple[Row, ...] = (
    Flag("--model", "model", replace(text("MODEL"), nargs="+")),  # several are an ensemble
    Flag("--precision", "precision", choice("fast", "exact", "fp16", "int8", "fp32")),
    *(Flag(flag_for(name), name, type) for name, type in _UNLISTED.items()),

    _ignored("--max-length-ratio", "translate.py does not apply it to language models"),
    _ignored("--self-attn-type", "there is one kind of attention"),
    _ignored("--w-bit --group-size", "they are read from the tensors"),
    _ignored("--gpu-backend --gpu-verbose-level --master-ip --master-port --timeout",
             "the ranks find each other by themselves"),
    _ignored("--src-subword-nbest --tgt-subword-nbest --src-subword-alpha --tgt-subword-alpha",
             "it is for training", *_ZERO, "1"),
    _ignored("--tgt-subword-type --tgt-onmttok-kwargs --tgt-subword-vocab --tgt-vocab-threshold",
             "answers are spelled with the checkpoint's vocabulary", "0"),
    _ignored("--src-seq-length --tgt-seq-length",
             "no line is dropped; one that is too long for the model is reported"),
    _ignored("--src-subword-vocab", "it does nothing without src_vocab_threshold"),
    _ignored("--beta", _NO_COVERAGE, *_ZERO),
    _ignored("--stepwise-penalty", _NO_COVERAGE, type=SWITCH),
    _ignored("--avg-raw-probs", "it is for ensembles", type=SWITCH),
    _ignored("--profile", "there is no PyTorch profiler here", type=SWITCH),

    _refused("--fp32 --int8", "precision has replaced it", type=SWITCH),
    _refused("--coverage-penalty --phrase-table", _ATTENTION),
    _refused("--replace-unk --attn-debug --align-debug --report-align --gold-align", _ATTENTION,
             type=SWITCH),
    _refused("--tgt --tgt-prefix --tgt-suffix", "reference answers are not read"),
    _refused("--tgt-file-prefix", "an answer's beginning belongs at the end of its prompt",
             type=SWITCH),
    _refused("--ratio", "a search stops when its best beam ends", *_ZERO),
    _refused("--dump-beam", "beams are not traced"),
    _refused("--save-config", "no config is written"),
    _refused("--n-src-feats --src-feats-defaults", "words have no features here", "0"),
    _refused("--src-vocab-threshold", "the whole vocabulary is used", "0"),
    _refused("--data-type", "the input is text", "text"),
    _refused("--model-task", "only language models are run", "lm"),
    _refused("--gpt2-pretok", "it is for BPE codes, which are not read", type=SWITCH),
)
# fmt: on

ABBREVIABLE = [
    *map(flag_for, (*OPTIONS, "config", "src", "output", "seed")),
    *(name for row in FLAGS for name in row.names.split()),
]
"""translate.py takes the beginning of a name for the whole, and its own examples say `beam`."""
