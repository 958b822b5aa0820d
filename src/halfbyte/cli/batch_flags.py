"""Every flag of `batch`: our own, and those of OpenNMT-py's translate.py. Each is a YAML key too.

One of translate.py's is honoured, harmless (accepted, with one line in the log) or refused.
"""

import codecs
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from halfbyte.cli import serve_values as read
from halfbyte.options import parse_size


@dataclass(frozen=True)
class Flag:
    name: str
    reader: Callable[[str], Any]  # raises ValueError, saying what it expects
    help: str  # for a flag that is not honoured, why
    takes: Literal["nothing", "one", "many", "one each time"] = "one"
    treatment: Literal["honoured", "harmless", "refused"] = "honoured"
    idle: tuple[str, ...] = ()  # values that ask for nothing, and so need no word


def _integer(value: str) -> int:
    try:
        return int(value)
    except ValueError:
        raise ValueError("it must be a whole number") from None


def _real(value: str) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("it must be a number, written like 0.9")
    return number


def _between(low: float, high: float, reader: Callable[[str], float]) -> Callable[[str], float]:
    def bounded(value: str) -> float:
        if not low <= (number := reader(value)) <= high:
            raise ValueError(f"it must be from {low} {'up' if high == math.inf else f'to {high}'}")
        return number

    return bounded


def _encoding(value: str) -> str:
    try:
        "".encode(value)  # unlike lookup, it refuses codecs that are not for text
        return codecs.lookup(value).name
    except (LookupError, ValueError):
        raise ValueError("it must name an encoding, like utf-8, utf-16-le or cp1252") from None


def _switch(name: str, help: str) -> Flag:
    return Flag(name, read.boolean, help, "nothing")


def _group(
    treatment: Literal["harmless", "refused"],
    names: str,
    because: str,
    *idle: str,
    takes: Literal["nothing", "one", "many"] = "one",
) -> list[Flag]:
    nothing = ("", "none", "false", "no", "off", *idle)
    return [Flag(name, str, because, takes, treatment, nothing) for name in names.split()]


# fmt: off
OURS = {
    "Files": (
        Flag("src", read.text, "The prompts: a file, or - for standard input."),
        Flag("output", read.text, "The answers: a file, or - for standard output (the default)."),
        Flag("format", read.choice("text", "jsonl", "openai"),
             "text, jsonl or openai. By default, as the input's name and first lines suggest."),
        Flag("encoding", _encoding, "The input's, if it is not UTF-8 and has no byte order mark."),
        Flag("config", read.text, "A YAML file of these flags. Brings translate.py's defaults."),
        _switch("restart_if_changed", "Discard saved answers that belong to a different run."),
    ),
    "Prompts": (
        _switch("chat", "Put each prompt through the chat template, as a user's message."),
        Flag("system", str, "A system message, for conversations that have none."),
        Flag("chat_template", str, "A Jinja template or its file, in place of the model's own."),
        Flag("allowed_local_media_path", read.text, "Messages may name images in this folder."),
        Flag("allowed_media_domains", read.text, "Images may be fetched from these hosts.", "many"),
    ),
    "Sampling": (
        Flag("temperature", _real, "0 always takes the likeliest token."),
        Flag("top_k", _integer, "Keep this many of the likeliest tokens."),
        Flag("top_p", _real, "Keep this much of the probability."),
        Flag("min_p", _real, "Drop tokens below this share of the best."),
        Flag("repetition_penalty", _real, "Above 1 discourages repeats."),
        Flag("max_tokens", read.count, "The most new tokens in an answer."),
        Flag("seed", _integer, "Makes sampling repeatable."),
        Flag("stop", str, "End before this text. May be repeated.", "one each time"),
    ),
    "Model and engine": (
        Flag("model", read.text, "A hub id, a folder, or a .gguf or .pt file; the same as MODEL.",
             "many"),
        Flag("revision", read.text, "A branch, tag or commit on the hub."),
        Flag("adapter", read.text, "A LoRA adapter's folder or hub id."),
        Flag("quantize", read.text, "int4, int8 or nf4: quantize a model as it loads."),
        Flag("device", read.text, "auto, cpu, cuda or cuda:N."),
        Flag("precision", read.choice("fast", "exact", "fp16", "int8", "fp32"),
             "fast (also fp16 and int8), or exact (also fp32)."),
        Flag("threads", read.count, "By default, all that may be used."),
        Flag("tensor_parallel_size", read.count, "How many GPUs or processes share the model."),
        Flag("max_model_len", read.count, "The most tokens in a prompt and its answer."),
        Flag("max_num_seqs", read.count, "The most sequences that run at once."),
        Flag("max_num_batched_tokens", read.count, "The most tokens in one step."),
        Flag("kv_cache_memory", parse_size, "The cache's size, like 2GiB."),
        Flag("kv_cache_dtype", read.choice("auto", "int8"), "int8 halves the cache's memory."),
    ),
}
THEIRS = {
    "Search and scores (from translate.py)": (
        Flag("beam_size", read.count, "Beams; when sampling, draws of which the best are kept."),
        Flag("n_best", read.count, "How many answers to write for each prompt."),
        Flag("length_penalty", read.choice("avg", "wu", "none"), "avg (the default), wu or none."),
        Flag("alpha", _between(-10, 10, _real), "The length penalty's exponent (1)."),
        Flag("max_length", read.count, "The same as --max-tokens."),
        Flag("min_length", read.count_or_zero, "No answer ends before this many tokens."),
        Flag("block_ngram_repeat", read.count_or_zero, "No run of this many tokens comes twice."),
        Flag("ignore_when_blocking", str, "A run with one of these tokens may.", "many"),
        _switch("ban_unk_token", "Never write <unk>."),
        _switch("with_score", "Write each answer's score."),
        _switch("report_time", "Log the time taken, and tokens per second."),
        _switch("verbose", "Log each prompt and its answers."),
        Flag("log_file", str, "Append the log to this file too."),
    ),
    "Also from translate.py": (
        Flag("random_sampling_topk", _between(-1, math.inf, _integer), ""),
        Flag("random_sampling_topp", _between(0, 1, _real), ""),
        Flag("random_sampling_temp", _between(0, math.inf, _real), ""),
        Flag("batch_size", read.count, ""),
        Flag("batch_type", read.choice("sents", "tokens"), ""),
        Flag("gpu", _integer, ""),
        Flag("gpu_ranks", read.count_or_zero, "", "many"),
        Flag("world_size", read.count_or_zero, ""),
        Flag("parallel_mode", read.choice("data_parallel", "tensor_parallel"), ""),
        Flag("quant_type", read.choice("bnb_8bit", "bnb_fp4", "bnb_nf4", "awq_gemm", "awq_gemv",
                                       "aawq_gemm", "aawq_gemv", "llm_awq"), ""),
        Flag("transforms", str, "", "many"),
        Flag("src_subword_model", read.text, ""),
        Flag("tgt_subword_model", read.text, ""),
        Flag("src_subword_type", read.choice("none", "sentencepiece", "bpe"), ""),
        Flag("src_onmttok_kwargs", str, ""),
        Flag("src_prefix", str, ""),
        Flag("src_suffix", str, ""),
        Flag("log_file_level", lambda v: int(v) if v.isdigit() else read.log_level(v), ""),
    ),
}
_ATTENTION = "it needs attention weights, which are never kept"
_NOT_HONOURED = (
    *_group("harmless", "max_length_ratio", "translate.py does not apply it to language models"),
    *_group("harmless", "self_attn_type", "there is one kind of attention"),
    *_group("harmless", "quant_layers", "every layer's matrices are quantized", takes="many"),
    *_group("harmless", "w_bit group_size", "they are read from the tensors"),
    *_group("harmless", "gpu_backend gpu_verbose_level master_ip master_port timeout",
            "the ranks find each other by themselves"),
    *_group("harmless", "src_subword_nbest tgt_subword_nbest src_subword_alpha tgt_subword_alpha",
            "it is for training", "0", "0.0", "1"),
    *_group("harmless", "tgt_subword_type tgt_onmttok_kwargs tgt_subword_vocab tgt_vocab_threshold",
            "answers are spelled with the checkpoint's vocabulary", "0"),
    *_group("harmless", "src_seq_length tgt_seq_length",
            "no line is dropped; one that is too long for the model is reported"),
    *_group("harmless", "src_subword_vocab", "it does nothing without src_vocab_threshold"),
    *_group("harmless", "beta", "it does nothing without a coverage penalty", "0", "0.0", "-0.0"),
    *_group("harmless", "stepwise_penalty", "it does nothing without a coverage penalty",
            takes="nothing"),
    *_group("harmless", "avg_raw_probs", "it is for ensembles", takes="nothing"),
    *_group("harmless", "profile", "there is no PyTorch profiler here", takes="nothing"),
    *_group("refused", "fp32 int8", "precision has replaced it", takes="nothing"),
    *_group("refused", "coverage_penalty phrase_table", _ATTENTION),
    *_group("refused", "replace_unk attn_debug align_debug report_align gold_align", _ATTENTION,
            takes="nothing"),
    *_group("refused", "tgt tgt_prefix tgt_suffix", "reference answers are not read"),
    *_group("refused", "tgt_file_prefix", "an answer's beginning belongs at the end of its prompt",
            takes="nothing"),
    *_group("refused", "ratio", "a search stops when its best beam ends", "0", "0.0", "-0.0"),
    *_group("refused", "dump_beam", "beams are not traced"),
    *_group("refused", "save_config", "no config is written"),
    *_group("refused", "n_src_feats src_feats_defaults", "words have no features here", "0"),
    *_group("refused", "src_vocab_threshold", "the whole vocabulary is used", "0"),
    *_group("refused", "data_type", "the input is text", "text"),
    *_group("refused", "model_task", "only language models are run", "lm"),
    *_group("refused", "gpt2_pretok", "it is for BPE codes, which are not read", takes="nothing"),
)
# fmt: on

_THEIRS = [*(flag for flags in THEIRS.values() for flag in flags), *_NOT_HONOURED]
FLAGS = {flag.name: flag for flags in (*OURS.values(), _THEIRS) for flag in flags}

ABBREVIABLE = [
    *(flag.name for flag in _THEIRS),
    *("config", "model", "src", "output", "precision", "seed"),
]
"""translate.py takes the beginning of a name for the whole, and its own examples say `beam`."""
