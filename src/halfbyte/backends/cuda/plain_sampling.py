"""Sampling in plain PyTorch, by sorting. The host decides from the draws alone, so never waits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfbyte.backends.cuda.draws import (
    NOT_FINITE,
    NOTHING_ALLOWED,
    UNIFORM_STEPS,
    WEIGHT_UNITS,
    Answer,
    Setting,
)
from halfbyte.backends.sampling import Draw

_LOGITS_AT_ONCE = 2**21  # each needs some 60 bytes while it is sorted
_LARGEST = torch.finfo(torch.float32).max


def draw_rows(logits: Tensor, draws: Sequence[Draw], words: Tensor, answers: Tensor) -> None:
    settings = words[: len(draws) * len(Setting)].view(len(draws), -1)
    adjusted = _Extras(words, draws)
    step = max(_LOGITS_AT_ONCE // logits.shape[1], 1)
    for start in range(0, len(draws), step):
        some = slice(start, start + step)
        _draw(logits[some].float(), draws[some], settings[some], adjusted, answers[some])


class _Extras:
    """Hands out the masks and adjustments that follow the settings, in their order."""

    def __init__(self, words: Tensor, draws: Sequence[Draw]) -> None:
        masks = sum(len(draw.allowed) for draw in draws if draw.allowed is not None)
        adjusted = sum(len(draw.adjustments.ids) for draw in draws if draw.adjustments)
        rest = words[len(draws) * len(Setting) :][: masks + 3 * adjusted]
        self._masks, self._adjustments = rest[:masks], rest[masks:].view(3, adjusted)

    def mask(self, count: int) -> Tensor:
        taken, self._masks = self._masks[:count], self._masks[count:]
        return taken

    def adjustments(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        ids, repetition, bias = self._adjustments[:, :count]
        self._adjustments = self._adjustments[:, count:]
        return ids, repetition.view(torch.float32), bias.view(torch.float32)


def _draw(
    raw: Tensor, draws: Sequence[Draw], settings: Tensor, extras: _Extras, answers: Tensor
) -> None:
    ints = settings[:, :, None].unbind(1)
    floats = settings.view(torch.float32)[:, :, None].unbind(1)
    logits = _adjust(raw, draws, ints[Setting.ID_LIMIT], extras)
    peak, token = logits.max(1, keepdim=True)
    random, given = floats[Setting.SHARPNESS] > 0, ints[Setting.GIVEN] >= 0
    sharpness = floats[Setting.SHARPNESS].where(random, 1)

    if any(draw.temperature > 0 for draw in draws):
        exponents = (logits - peak) * sharpness
        kept = _filter(logits, exponents, draws, ints, floats) | ~random
        logits = logits.where(kept, -torch.inf)
        running = (_weights(exponents) * kept).cumsum(1)
        mark = ints[Setting.UNIFORM].double() / UNIFORM_STEPS * running[:, -1:]
        token = (running <= mark.long()).sum(1, keepdim=True).where(random, token)

    failure = ((peak.isinf() | peak.isnan()) & ~given) * NOTHING_ALLOWED
    failure = failure.where(raw.isfinite().all(1, keepdim=True), NOT_FINITE)
    token = ints[Setting.GIVEN].where(given, token).where(failure == 0, 0)
    answers[:, Answer.TOKEN], answers[:, Answer.FAILURE] = token[:, 0], failure[:, 0]
    if any(draw.logprobs is not None for draw in draws):
        processed = (ints[Setting.PROCESSED] != 0) & ~given
        _score(logits.where(processed, raw), sharpness.where(processed, 1), token, answers)


def _adjust(raw: Tensor, draws: Sequence[Draw], limits: Tensor, extras: _Extras) -> Tensor:
    ids = torch.arange(raw.shape[1], device=raw.device)
    logits = raw.where(ids < limits, -torch.inf)
    for row, draw in zip(logits, draws, strict=True):
        if draw.allowed is not None:
            mask = extras.mask(len(draw.allowed))
            covered = ids[: 32 * len(mask)]
            row[: len(covered)].masked_fill_(
                mask[covered // 32] >> covered % 32 & 1 == 0, -torch.inf
            )
        if draw.adjustments is not None:
            changed, repetition, bias = extras.adjustments(len(draw.adjustments.ids))
            old = row[changed]
            penalized = torch.where(old > 0, old / repetition, old * repetition)
            new = (penalized.clamp(-_LARGEST, _LARGEST) + bias).clamp(max=_LARGEST)
            row[changed] = new.where(old > -torch.inf, old)
    return logits


def _weights(exponents: Tensor) -> Tensor:
    return (exponents.exp().nan_to_num(0) * WEIGHT_UNITS).long()


def _filter(
    logits: Tensor,
    exponents: Tensor,
    draws: Sequence[Draw],
    ints: Sequence[Tensor],
    floats: Sequence[Tensor],
) -> Tensor:
    """Returns a mask of the ids that pass the draw's filters."""
    weights, kept = _weights(exponents), logits > -torch.inf
    if any(draw.top_k or draw.top_p < 1 for draw in draws):
        order = logits.argsort(dim=1, descending=True, stable=True)
        top_k, ranks = ints[Setting.TOP_K], torch.arange(order.shape[1], device=order.device)
        kept &= torch.empty_like(kept).scatter_(1, order, (ranks < top_k) | (top_k == 0))
        measured = weights * (kept | (ints[Setting.TOP_P_FIRST] != 0))
        kept &= _heaviest(order, measured, floats[Setting.TOP_P])
    kept &= exponents.exp() >= floats[Setting.MIN_P]
    if any(draw.typical_p < 1 for draw in draws):
        weights = weights * kept
        terms = (weights * exponents.where(weights > 0, 0)).long()
        expected = terms.sum(1, keepdim=True).float() / weights.sum(1, keepdim=True).float()
        order = (exponents - expected).abs().argsort(dim=1, stable=True)
        kept &= _heaviest(order, weights, floats[Setting.TYPICAL_P])
    return kept


def _heaviest(order: Tensor, weights: Tensor, share: Tensor) -> Tensor:
    """Which ids are in the shortest start of the order that has this share of the weight."""
    ordered = weights.gather(1, order)
    running = ordered.cumsum(1)
    mass = (share.double() * running[:, -1:]).long().clamp(min=1)
    needed = (running - ordered < mass) | (share >= 1)
    return torch.empty_like(needed).scatter_(1, order, needed)


def _score(logits: Tensor, sharpness: Tensor, token: Tensor, answers: Tensor) -> None:
    exponents = (logits - logits.amax(1, keepdim=True)) * sharpness
    logprobs = exponents - (_weights(exponents).sum(1, keepdim=True) / WEIGHT_UNITS).log()
    floats = answers.view(torch.float32)
    floats[:, Answer.LOGPROB] = logprobs.gather(1, token)[:, 0]
    answers[:, Answer.RANK] = 1 + (logits > logits.gather(1, token)).sum(1)
    if listed := (answers.shape[1] - len(Answer)) // 2:
        best, ids = (x[:, :listed] for x in logits.sort(dim=1, descending=True, stable=True))
        answers[:, len(Answer) : -listed] = ids.where(best > -torch.inf, -1)
        floats[:, -listed:] = logprobs.gather(1, ids)
