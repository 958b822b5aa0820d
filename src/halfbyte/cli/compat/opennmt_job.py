"""Turns `batch`'s options into a job, with the defaults and rules of translate.py."""

import re
from pathlib import Path
from typing import Any

from halfbyte.backends.select import usable_gpus
from halfbyte.batch.columns import PromptColumns
from halfbyte.batch.decoding import Decoding
from halfbyte.batch.job import BatchJob
from halfbyte.batch.prompts import Prompting
from halfbyte.batch.values import NEWLINE
from halfbyte.checkpoint.locate import existing
from halfbyte.cli.compat.opennmt import OPTIONS
from halfbyte.cli.flags import UsageError, Values
from halfbyte.errors import SettingError
from halfbyte.images.policy import MediaPolicy
from halfbyte.options import BATCH, ENGINE, Settings
from halfbyte.sampling import Sampling

_THEIR_LENGTH = 250
_THEIR_DEFAULTS = {
    "output": "pred.txt",
    "beam_size": 5,
    "max_length": _THEIR_LENGTH,
    "batch_size": 30,
    "gpu": -1,
}
_OUR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_THEIR_SAMPLING = ("random_sampling_topk", "random_sampling_topp")
_QUANTIZE = {"bnb_8bit": "int8", "bnb_nf4": "nf4", "bnb_fp4": "nf4"}
_LAYER_MATRICES = {
    *("w_1", "w_2", "w_3", "linear_query", "linear_keys", "linear_values", "final_linear"),
}
_TOKENIZERS = ("sentencepiece", "onmt_tokenize")
_TRAINING_ONLY = ("switchout", "tokendrop", "tokenmask", "bart", "filtertoolong")
_PLAIN_ONMTTOK = re.compile(r"""\{\s*(['"]mode['"]\s*:\s*['"]none['"])?\s*\}""")
# `batch_size` is a ceiling, and more than these only takes memory.
_MOST_SEQUENCES = 1024
_MOST_STEP_TOKENS = 4096


def make_job(values: Values) -> BatchJob:
    """Adds a note to `values` for each flag that does something other than in translate.py."""
    if "src" not in values:
        raise UsageError("Give --src: a file of prompts, or - for standard input.")
    if "config" in values:
        values.update(_THEIR_DEFAULTS | values)
    for name, option in (BATCH | OPTIONS).items():
        if option.default is not None:
            values.setdefault(name, option.default)
    decoding, folder = _decoding(values), values.get("folder")
    return BatchJob(
        settings=Settings(**_engine(values, decoding.beam_size)),
        decoding=decoding,
        prompting=_prompting(values),
        media=MediaPolicy(values.get("domains", ()), folder and folder.resolve()),
        subword_model=_subword_model(values),
        subword_model_required=values.typed("src_subword_model") or not values.typed("model"),
        configs=values.get("config", ()),
        log_file=Path(values["log_file"]).expanduser() if values.get("log_file") else None,
        columns=PromptColumns(**values.of(("column", "prompt_template"))),
        schema_file=values.given["json_schema"].words[0] if "json_schema" in values else None,
        **values.of(("src", "output", "encoding", "format", "delimiter", "restart_if_changed")),
        **values.of(("ignore_fields", "with_score", "report_time", "verbose")),
    )


def _model(values: Values) -> str:
    models = values.given["model"].words
    if len(models) > 1:
        raise SettingError(
            f"{' and '.join(map(repr, models))} are given as the model, and ensembles are not "
            "supported; give one."
        )
    return _find(values, "model", models[0].strip())


def _find(values: Values, name: str, path: str) -> str:
    """Returns the path, or that file beside the config, which may hold its author's paths."""
    if values.given[name].source == "file" and not existing(path):
        folder, file_name = values["config"][-1].parent, re.split(r"[/\\]", path)[-1]
        for nearby in (folder / path, folder / file_name):
            if file_name and nearby.is_file():
                values.notes.append(f"{path} does not exist, so {name} is {nearby}.")
                return str(nearby)
    return path


def _subword_model(values: Values) -> Path | None:
    source, target = values.get("src_subword_model"), values.get("tgt_subword_model")
    if target not in (None, source):
        values.notes.append("tgt_subword_model has no effect: answers use src_subword_model's.")
    if source is None:
        return None
    found = existing(_find(values, "src_subword_model", source))
    if not (found and found.is_file()):
        raise SettingError(
            f"{values.spelling('src_subword_model')} names {source}, which is not a file. Correct "
            "it, or remove it to use the tokenizer beside the model."
        )
    return found


def _decoding(values: Values) -> Decoding:
    get = values.get
    n_best = get("n_best", 1)
    beam_size = get("beam_size", n_best)
    if n_best > beam_size:
        raise SettingError(f"n_best is {n_best}, so beam_size must be too, not {beam_size}.")
    drawing, theirs = _drawing(values)
    samples = theirs or (bool(drawing) and drawing.get("temperature") != 0)
    search = beam_size > 1 and not samples
    penalty = get("repetition_penalty")
    if search:
        for name in ("stop", "repetition_penalty", "json_schema"):
            if name in values:
                raise _refusal(values, name, "a beam search has none", "or give --beam-size 1")
        penalty = 1.0  # whatever the checkpoint's own is
    if search or ("config" in values and not samples):
        drawing = {"temperature": 0.0}
    seed = get("seed", -1)
    most, least = get(_winner(values, "max_tokens", "max_length")), get("min_length", 0)
    if search and most is None:  # the cache must have room for every beam at its longest
        most = _THEIR_LENGTH
        values.notes.append(f"A beam search ends at {most} tokens; --max-tokens changes that.")
    sampling = Sampling(
        **drawing,
        repetition_penalty=penalty,
        max_tokens=most,
        min_tokens=min(least, most or least) or None,
        seed=None if seed == -1 else seed,
        json_schema=get("json_schema"),
        stop=[stop.replace(NEWLINE, "\n") for stop in get("stop", ())],
        skip_special_tokens=get("skip_special_tokens"),
    )
    return Decoding(
        sampling,
        search=search,
        beam_size=beam_size,
        n_best=n_best,
        **values.of(("length_penalty", "alpha", "block_ngram_repeat", "ignore_when_blocking")),
        ban_unk_token=get("ban_unk_token", False),
        top_p_first=theirs and (sampling.top_k or 0) > 1 and sampling.top_p is not None,
        score_temperature=(theirs and sampling.temperature) or 1.0,
    )


def _drawing(values: Values) -> tuple[dict[str, Any], bool]:
    """Returns fields of `Sampling`, and whether they come from translate.py's keys."""
    top_k, top_p = values.get("random_sampling_topk", 0), values.get("random_sampling_topp", 0)
    temperature = values.get("random_sampling_temp", 1.0)
    ours = values.of(_OUR_SAMPLING)
    overruled = any(map(values.typed, _THEIR_SAMPLING)) and not any(map(values.typed, ours))
    if ours and overruled:
        values.notes.append(f"The random_sampling flags overrule {' and '.join(ours)}.")
    elif ours:
        if top_k or top_p or temperature != 1:
            values.notes.append(f"The random_sampling keys give way to {' and '.join(ours)}.")
        return ours, False
    if top_k or top_p:
        return {"temperature": temperature, "top_k": top_k, "top_p": top_p or None}, True
    if temperature != 1:
        values.notes.append(
            "random_sampling_temp has no effect without random_sampling_topk or _topp."
        )
    return {}, False


def _winner(values: Values, first: str, second: str) -> str:
    """Of two names for one setting, returns the one that was typed, and otherwise the first."""
    yields = first not in values.given or (values.typed(second) and not values.typed(first))
    return second if yields else first


def _engine(values: Values, beam_size: int) -> dict[str, Any]:
    """Returns fields of `Settings`. Our own flags win over translate.py's."""
    get = values.get
    fields = values.of(ENGINE)
    fields["model"] = _model(values)
    fields["precision"] = "exact" if get("precision") in ("exact", "fp32") else "fast"
    if get("quant_type") == "bnb_fp4":
        values.notes.append("quant_type is bnb_FP4, but NF4 is made: it has the same size.")
    if get("precision") == "int8":
        values.notes.append("precision int8 leaves the weights as stored; see --quantize int8.")
    if method := _QUANTIZE.get(get("quant_type", "")):
        fields.setdefault("quantize", method)
        if (layers := get("quant_layers")) and not set(layers) >= _LAYER_MATRICES:
            raise _refusal(
                values,
                "quant_layers",
                "all of a layer's matrices are quantized, or none",
                "and they all are",
            )
    elif get("quant_type"):
        values.notes.append("quant_type has no effect: AWQ's layout is read from the tensors.")

    size = get("batch_size")
    if size and get("batch_type") == "tokens":
        tokens = max(min(size, _MOST_STEP_TOKENS), beam_size)
        fields.setdefault("max_num_batched_tokens", tokens)
    elif size:
        sequences = max(min(size * beam_size, _MOST_SEQUENCES), beam_size)
        fields.setdefault("max_num_seqs", sequences)
    for name in ("max_num_seqs", "max_num_batched_tokens"):
        if (fields.get(name) or beam_size) < beam_size:
            raise SettingError(f"{name} must be at least beam_size, which is {beam_size}.")
    devices = _devices(values)
    if "device" in devices:
        fields["device"] = devices["device"]
    return devices | fields


def _devices(values: Values) -> dict[str, Any]:
    get, fields = values.get, dict[str, Any]()
    world_size, ranks = get("world_size", 1), get("gpu_ranks")
    if world_size > 1 and get("parallel_mode") == "tensor_parallel":
        fields["tensor_parallel_size"] = world_size
    elif world_size > 1:
        values.notes.append(
            "world_size has no effect without parallel_mode: tensor_parallel; one device runs."
        )
    gpu = ranks[0] if ranks and _winner(values, "gpu_ranks", "gpu") == "gpu_ranks" else get("gpu")
    if gpu is None or _winner(values, "device", "gpu") == "device":
        return fields
    if gpu < 0:
        if "gpu" not in values.given and usable_gpus():
            values.notes.append("The config has no gpu, so the CPU runs; add --gpu 0 for a GPU.")
        return fields | {"device": "cpu"}
    if not usable_gpus():
        alone = ", in one process" if fields else ""
        values.notes.append(f"gpu is {gpu}, but there is no usable GPU: running on the CPU{alone}.")
        return {"device": "cpu"}
    return fields | {"device": "cuda" if fields else f"cuda:{gpu}"}


def _prompting(values: Values) -> Prompting:
    get, transforms = values.get, values.get("transforms", [])
    if "bpe" in transforms or ("onmt_tokenize" in transforms and get("src_subword_type") == "bpe"):
        raise _refusal(
            values,
            "transforms" if "bpe" in transforms else "src_subword_type",
            "BPE codes are not read",
            "and give the model that the checkpoint was converted from",
        )
    if "onmt_tokenize" in transforms:
        if get("src_subword_type") != "sentencepiece":
            raise _refusal(values, "transforms", "onmt_tokenize needs SentencePiece here")
        if not _PLAIN_ONMTTOK.fullmatch(get("src_onmttok_kwargs", "{}")):
            raise _refusal(values, "src_onmttok_kwargs", "pyonmttok's only mode here is none")
    affixes, tokenized = {}, False
    for name in transforms:
        if name in _TOKENIZERS:
            tokenized = True
        elif name in ("prefix", "suffix") and not tokenized:
            affixes[name] = get(f"src_{name}", "").replace(NEWLINE, "\n")
        elif name in _TRAINING_ONLY:
            values.notes.append(f"The transform {name} has no effect: it is for training.")
        else:
            late = " after the tokenizer" if name in ("prefix", "suffix") else ""
            raise SettingError(f"The transform {name} is not supported{late}; remove it.")
    for name in ("prefix", "suffix"):
        if get(f"src_{name}") and name not in affixes:
            values.notes.append(f"src_{name} has no effect without the transform {name}.")
    if "config" in values and not tokenized:
        values.notes.append("transforms has no tokenizer; prompts are read as plain text anyway.")
    return Prompting(
        chat=get("chat", False),
        system=get("system"),
        final_answer=get("final_answer"),
        opennmt="config" in values or tokenized,
        **affixes,
    )


def _refusal(values: Values, name: str, because: str, otherwise: str = "") -> SettingError:
    return SettingError(
        f"{values.spelling(name)} cannot be honoured: {because}. "
        f"Remove it{', ' if otherwise else ''}{otherwise}."
    )
