"""How well a model predicts a text, and how far its predictions are from another model's."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from halfbyte import machine
from halfbyte.backends.protocol import Floats
from halfbyte.compression.samples import USUAL_WINDOW, Sample, read_corpus, tokenize
from halfbyte.errors import EngineError, SettingError
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.startup import open_frontend
from halfbyte.options import Settings
from halfbyte.progress import job_progress
from halfbyte.runtime.memory import format_bytes
from halfbyte.runtime.protocol import Model
from halfbyte.runtime.startup import load_model, open_checkpoint

_ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class Scores:
    """The results. Those after `perplexity` are None unless there is a base to compare with."""

    tokens: int
    perplexity: float
    base_perplexity: float | None = None
    mean_kl: float | None = None  # KL(base, model), in nats
    p99_kl: float | None = None
    same_top_token: float | None = None  # a share, from 0 to 1


def measure(settings: Settings, path: str, against: str | None = None) -> Scores:
    """Scores a file with the model. The base gets the same token ids, and runs as it is stored."""
    corpus = read_corpus(path)
    each = [replace(settings, draft="off", max_num_seqs=1, language_model_only=True)]
    if against is not None:
        each.append(_base_settings(each[0], against))
    plans = [open_checkpoint(replace(one, max_model_len=2)) for one in each]
    frontends = list(map(open_frontend, each, plans))
    for frontend in frontends:
        frontend.check_head()
    context = settings.max_model_len or min(plan.config.context for plan in plans)
    if context < 2:
        raise SettingError("--max-model-len must be at least 2, so that a token follows another.")
    window = settings.max_model_len or min(context, USUAL_WINDOW)
    samples = [one for one in tokenize(corpus, frontends[0], window, context) if one.scored]
    if not samples:
        raise SettingError(
            f"{corpus.name} has nothing to score; give a text of several words, or chats that "
            "hold the assistant's answers."
        )
    if against is not None:
        _check_vocabularies(frontends[0], frontends[1], samples, against)
    longest = max(len(sample.token_ids) for sample in samples)
    with ExitStack() as stack:
        models = [
            stack.enter_context(
                closing(load_model(replace(one, max_model_len=longest), plan, None))
            )
            for one, plan in zip(each, plans, strict=True)
        ]
        _check_memory(models, longest)
        columns = []
        with job_progress(sum(len(sample.token_ids) for sample in samples), "tokens") as advance:
            for sample in samples:
                columns += _score(models, sample)
                advance(len(sample.token_ids))
    return _summary(np.hstack(columns))


def _base_settings(settings: Settings, model: str) -> Settings:
    return Settings(
        model,
        ignore_config_keys=settings.ignore_config_keys,
        language_model_only=True,
        device=settings.device,
        precision="exact",
        draft="off",
        threads=settings.threads,
        tensor_parallel_size=settings.tensor_parallel_size,
        max_num_seqs=1,
    )


def _check_vocabularies(
    model: Frontend, base: Frontend, samples: Sequence[Sample], name: str
) -> None:
    """Allows them to differ only in added tokens that the text does not hold, and in padding."""
    ours, theirs = model.tokenizer, base.tokenizer
    used = {token for sample in samples for token in sample.token_ids}
    added = {*ours.added.values(), *theirs.added.values()}
    for token in sorted(used | set(range(min(ours.size, theirs.size))) - added):
        if ours.token_bytes(token) != theirs.token_bytes(token) or token >= base.vocab_size:
            there = repr(theirs.token_text(token)) if token < theirs.size else "missing"
            raise SettingError(
                f"The two models have different vocabularies: token {token} is "
                f"{ours.token_text(token)!r}, but in {name} it is {there}. Give --against the "
                "model that this one was quantized from."
            )


def _check_memory(models: Sequence[Model], tokens: int) -> None:
    needed, free = 4 * tokens * sum(model.vocab_size for model in models), machine.free_memory()
    if needed > free:
        raise SettingError(
            f"The logits of {tokens:,} tokens take {format_bytes(needed)}, and "
            f"{format_bytes(free)} is free; give a lower --max-model-len."
        )


def _score(models: Sequence[Model], sample: Sample) -> list[NDArray[np.float64]]:
    """Returns a column for each scored token: each model's loss, then any KL and agreement."""
    ids, positions = np.array(sample.token_ids), np.array(sample.scored)
    logits = [model.logits(sample.token_ids) for model in models]
    columns = []
    for start in range(0, len(positions), _ROWS_AT_ONCE):
        some = positions[start : start + _ROWS_AT_ONCE]
        logprobs = [_log_softmax(each[some - 1]) for each in logits]
        rows = [-each[np.arange(len(some)), ids[some]] for each in logprobs]
        if len(models) > 1:
            model, base = logprobs
            agree = model.argmax(axis=1) == base.argmax(axis=1)
            if base.shape[1] > model.shape[1]:  # or a token that the model lacks makes it infinite
                base = _log_softmax(base[:, : model.shape[1]])
            divergence = (np.exp(base) * (base - model[:, : base.shape[1]])).sum(axis=1)
            rows += [divergence.clip(0), agree]
        columns.append(np.array(rows, np.float64))
    return columns


def _log_softmax(logits: Floats) -> Floats:
    if not np.isfinite(logits).all():
        raise EngineError("The logits are not finite, so a checkpoint's weights are damaged.")
    shifted: Floats = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def _summary(rows: NDArray[np.float64]) -> Scores:
    tokens, means = rows.shape[1], rows.mean(axis=1).tolist()
    perplexity = float(np.exp(means[0]))
    if len(rows) == 1:
        return Scores(tokens, perplexity)
    p99_kl = float(np.percentile(rows[2], 99))
    return Scores(tokens, perplexity, float(np.exp(means[1])), means[2], p99_kl, means[3])
