"""Sampling in Triton: one launch, with a program for each row; see `draws` for the layout.

Nothing is sorted. A greedy row takes one pass over its logits and a plain random one three.
Each filter finds its threshold by halving, and sets what falls outside it to minus infinity in a
working copy. A barrier follows every write to that copy, since any thread may read it next.
"""

# mypy: ignore-errors
# ruff: noqa: N803

import triton
import triton.language as tl

from halfbyte.backends.cuda import draws
from halfbyte.backends.cuda.draws import Answer, Setting

_SETTINGS = tl.constexpr(len(Setting))
_SHARPNESS = tl.constexpr(Setting.SHARPNESS.value)
_TOP_P = tl.constexpr(Setting.TOP_P.value)
_TOP_P_FIRST = tl.constexpr(Setting.TOP_P_FIRST.value)
_MIN_P = tl.constexpr(Setting.MIN_P.value)
_TYPICAL_P = tl.constexpr(Setting.TYPICAL_P.value)
_TOP_K = tl.constexpr(Setting.TOP_K.value)
_UNIFORM = tl.constexpr(Setting.UNIFORM.value)
_ID_LIMIT = tl.constexpr(Setting.ID_LIMIT.value)
_GIVEN = tl.constexpr(Setting.GIVEN.value)
_LISTED = tl.constexpr(Setting.LISTED.value)
_PROCESSED = tl.constexpr(Setting.PROCESSED.value)
_MASK = tl.constexpr(Setting.MASK.value)
_ADJUSTMENTS = tl.constexpr(Setting.ADJUSTMENTS.value)
_ADJUSTED = tl.constexpr(Setting.ADJUSTED.value)

_ANSWERS = tl.constexpr(len(Answer))
_TOKEN = tl.constexpr(Answer.TOKEN.value)
_FAILURE = tl.constexpr(Answer.FAILURE.value)
_LOGPROB = tl.constexpr(Answer.LOGPROB.value)
_RANK = tl.constexpr(Answer.RANK.value)

_NOT_FINITE = tl.constexpr(draws.NOT_FINITE)
_NOTHING_ALLOWED = tl.constexpr(draws.NOTHING_ALLOWED)
_WEIGHT_UNITS = tl.constexpr(draws.WEIGHT_UNITS)
_UNIFORM_STEPS = tl.constexpr(float(draws.UNIFORM_STEPS))

_BANNED = tl.constexpr(float("-inf"))
_LARGEST = tl.constexpr(3.4028234663852886e38)
_LAST_KEY = tl.constexpr(2**31 - 1)
_BY_COUNT = tl.constexpr(0)
_BY_WEIGHT = tl.constexpr(1)
_BY_TYPICALITY = tl.constexpr(2)


@triton.jit
def _load_float(at):
    return tl.load(at).to(tl.float32, bitcast=True)


@triton.jit
def _logits(row, ids, VOCAB: tl.constexpr):
    return tl.load(row + ids, ids < VOCAB, _BANNED).to(tl.float32)


@triton.jit
def _weights(logits, peak, sharpness):
    return (tl.exp((logits - peak) * sharpness) * _WEIGHT_UNITS).to(tl.int64)


@triton.jit
def _first_best(best, where):
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, where, _LAST_KEY))


@triton.jit
def _start(raw, row, words, settings, copied, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    """Applies the mask and the limit: -> the best logit, its id, and whether all are finite."""
    limit, mask = tl.load(settings + _ID_LIMIT), tl.load(settings + _MASK)
    best, where = tl.full([WIDTH], _BANNED, tl.float32), tl.zeros([WIDTH], tl.int32)
    spoiled = tl.zeros([WIDTH], tl.int1)
    for start in range(0, VOCAB, WIDTH):
        ids = start + tl.arange(0, WIDTH)
        x = _logits(raw, ids, VOCAB)
        spoiled |= (ids < VOCAB) & ~(tl.abs(x) <= _LARGEST)
        allowed = (
            tl.load(words + mask + ids // 32, ids < tl.where(mask < 0, 0, limit), -1) >> ids % 32
        )
        x = tl.where((ids < limit) & (allowed & 1 == 1), x, _BANNED)
        tl.store(row + ids, x, ids < tl.where(copied, VOCAB, 0))
        best, where = tl.where(x > best, x, best), tl.where(x > best, ids, where)
    tl.debug_barrier()
    peak, token = _first_best(best, where)
    return peak, token, tl.max(spoiled.to(tl.int32)) == 0


@triton.jit
def _next_best(row, logit, token, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    """What follows (logit, token) when the greater logit comes first, then the lower id."""
    best, where = tl.full([WIDTH], _BANNED, tl.float32), tl.zeros([WIDTH], tl.int32)
    for start in range(0, VOCAB, WIDTH):
        ids = start + tl.arange(0, WIDTH)
        x = _logits(row, ids, VOCAB)
        better = (x > best) & ((x < logit) | ((x == logit) & (ids > token)))
        best, where = tl.where(better, x, best), tl.where(better, ids, where)
    return _first_best(best, where)


@triton.jit
def _adjust(row, adjustments, count, WIDTH: tl.constexpr):
    for start in range(0, count, WIDTH):
        at = start + tl.arange(0, WIDTH)
        ids = tl.load(adjustments + at, at < count, 0)
        repetition = tl.load(adjustments + count + at, at < count, 0).to(tl.float32, bitcast=True)
        bias = tl.load(adjustments + 2 * count + at, at < count, 0).to(tl.float32, bitcast=True)
        x = tl.load(row + ids, at < count, _BANNED)
        penalized = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
        adjusted = tl.minimum(tl.clamp(penalized, -_LARGEST, _LARGEST) + bias, _LARGEST)
        tl.store(row + ids, adjusted, x > _BANNED)
    tl.debug_barrier()


@triton.jit
def _total(row, peak, sharpness, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    total = tl.zeros([WIDTH], tl.int64)
    for start in range(0, VOCAB, WIDTH):
        total += _weights(_logits(row, start + tl.arange(0, WIDTH), VOCAB), peak, sharpness)
    return tl.sum(total)


@triton.jit
def _share_of(total, share):
    return tl.maximum((total.to(tl.float64) * share.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def _expected_exponent(row, peak, sharpness, total, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    terms = tl.zeros([WIDTH], tl.int64)
    for start in range(0, VOCAB, WIDTH):
        x = _logits(row, start + tl.arange(0, WIDTH), VOCAB)
        weights = _weights(x, peak, sharpness)
        exponents = tl.where(weights > 0, (x - peak) * sharpness, 0.0)
        terms += (weights.to(tl.float32) * exponents).to(tl.int64)
    return tl.sum(terms).to(tl.float32) / total.to(tl.float32)


@triton.jit
def _ranked(x, peak, sharpness, expected, BY: tl.constexpr):
    """Integer keys, the greatest first in the filter's order, and what each id counts for."""
    # Spelled out, so that every pass rounds alike.
    merit = -tl.abs(tl.fma(x - peak, sharpness, -expected)) if BY == _BY_TYPICALITY else x
    bits = tl.where(merit == 0, 0, merit.to(tl.int32, bitcast=True))
    amounts = (x > _BANNED).to(tl.int64) if BY == _BY_COUNT else _weights(x, peak, sharpness)
    return bits ^ ((bits >> 31) & _LAST_KEY), amounts


@triton.jit
def _keep(
    row,
    needed,
    peak,
    sharpness,
    expected,
    BY: tl.constexpr,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Keeps the shortest start of the order that amounts to `needed`, lower ids first in a tie."""
    low, high = tl.full([], -_LAST_KEY, tl.int32), tl.full([], _LAST_KEY, tl.int32)
    above = tl.zeros([], tl.int64)  # the amount of the keys greater than `high`
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)
        upper = tl.zeros([WIDTH], tl.int64)
        next_up, next_down = tl.zeros([WIDTH], tl.int32) + high, tl.zeros([WIDTH], tl.int32) + low
        for start in range(0, VOCAB, WIDTH):
            x = _logits(row, start + tl.arange(0, WIDTH), VOCAB)
            keys, amounts = _ranked(x, peak, sharpness, expected, BY)
            upper += tl.where(keys >= middle, amounts, 0)
            next_up = tl.where(keys >= middle, tl.minimum(next_up, keys), next_up)
            next_down = tl.where(keys < middle, tl.maximum(next_down, keys), next_down)
        # Moving on to a key that occurs skips the empty stretches, which are most of the range.
        amount = tl.sum(upper)
        if amount >= needed:
            low = tl.min(next_up)
        else:
            high, above = tl.max(next_down), amount

    for start in range(0, VOCAB, WIDTH):
        ids = start + tl.arange(0, WIDTH)
        keys, amounts = _ranked(_logits(row, ids, VOCAB), peak, sharpness, expected, BY)
        tied = tl.where(keys == low, amounts, 0)
        surplus = (keys == low) & (above + tl.cumsum(tied) - tied >= needed)
        tl.store(row + ids, _BANNED, (ids < VOCAB) & ((keys < low) | surplus))
        above += tl.sum(tied)
    tl.debug_barrier()


@triton.jit
def _filter(row, settings, peak, sharpness, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    top_k, top_p = tl.load(settings + _TOP_K), _load_float(settings + _TOP_P)
    min_p, typical_p = _load_float(settings + _MIN_P), _load_float(settings + _TYPICAL_P)
    top_p_first, measured = tl.load(settings + _TOP_P_FIRST) != 0, tl.zeros([], tl.int64)
    if top_p_first:
        measured = _total(row, peak, sharpness, VOCAB, WIDTH)
    if top_k > 0:
        _keep(row, top_k, peak, sharpness, 0.0, _BY_COUNT, VOCAB, WIDTH)
    if top_p < 1:
        if not top_p_first:
            measured = _total(row, peak, sharpness, VOCAB, WIDTH)
        _keep(row, _share_of(measured, top_p), peak, sharpness, 0.0, _BY_WEIGHT, VOCAB, WIDTH)
    if min_p > 0:
        for start in range(0, VOCAB, WIDTH):
            ids = start + tl.arange(0, WIDTH)
            unlikely = tl.exp((_logits(row, ids, VOCAB) - peak) * sharpness) < min_p
            tl.store(row + ids, _BANNED, (ids < VOCAB) & unlikely)
        tl.debug_barrier()
    if typical_p < 1:
        total = _total(row, peak, sharpness, VOCAB, WIDTH)
        expected = _expected_exponent(row, peak, sharpness, total, VOCAB, WIDTH)
        _keep(
            row,
            _share_of(total, typical_p),
            peak,
            sharpness,
            expected,
            _BY_TYPICALITY,
            VOCAB,
            WIDTH,
        )


@triton.jit
def _pick(row, uniform, peak, sharpness, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    total = _total(row, peak, sharpness, VOCAB, WIDTH)
    left = (uniform.to(tl.float64) * (1 / _UNIFORM_STEPS) * total.to(tl.float64)).to(tl.int64)
    token = tl.zeros([], tl.int32)
    for start in range(0, VOCAB, WIDTH):
        if left >= 0:
            weights = _weights(_logits(row, start + tl.arange(0, WIDTH), VOCAB), peak, sharpness)
            weight = tl.sum(weights)
            if left < weight:
                token = start + tl.sum((tl.cumsum(weights) <= left).to(tl.int32))
            left -= weight
    return token


@triton.jit
def _score(row, token, sharpness, listed, answer, room, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    peak, likely = _next_best(row, float("inf"), -1, VOCAB, WIDTH)
    own = tl.load(row + token).to(tl.float32)
    total, better = tl.zeros([WIDTH], tl.int64), tl.zeros([WIDTH], tl.int32)
    for start in range(0, VOCAB, WIDTH):
        x = _logits(row, start + tl.arange(0, WIDTH), VOCAB)
        total += _weights(x, peak, sharpness)
        better += (x > own).to(tl.int32)
    log_total = tl.log(tl.sum(total).to(tl.float32) * (1 / _WEIGHT_UNITS))
    logprob = tl.fma(own - peak, sharpness, -log_total)
    tl.store(answer + _LOGPROB, logprob.to(tl.int32, bitcast=True))
    tl.store(answer + _RANK, 1 + tl.sum(better))

    logit = peak
    for place in range(listed):
        if place > 0:
            logit, likely = _next_best(row, logit, likely, VOCAB, WIDTH)
        logprob = tl.fma(logit - peak, sharpness, -log_total)
        tl.store(answer + _ANSWERS + place, tl.where(logit > _BANNED, likely, -1))
        tl.store(answer + _ANSWERS + room + place, logprob.to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["room"])
def draw(logits, words, copies, answers, room, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    """An answer has `room` for so many of the likeliest ids."""
    index = tl.program_id(0).to(tl.int64)
    raw, row = logits + index * VOCAB, copies + index * VOCAB
    settings, answer = words + index * _SETTINGS, answers + index * (_ANSWERS + 2 * room)
    sharpness, given = _load_float(settings + _SHARPNESS), tl.load(settings + _GIVEN)
    listed, adjusted = tl.load(settings + _LISTED), tl.load(settings + _ADJUSTED)
    processed = (tl.load(settings + _PROCESSED) != 0) & (given < 0)

    copied = (given < 0) & ((sharpness > 0) | (adjusted > 0) | processed)
    peak, token, finite = _start(raw, row, words, settings, copied, VOCAB, WIDTH)
    if finite & (given < 0) & (adjusted > 0):
        _adjust(row, words + tl.load(settings + _ADJUSTMENTS), adjusted, WIDTH)
        peak, token = _next_best(row, float("inf"), -1, VOCAB, WIDTH)
    failure = tl.where((peak > _BANNED) | (given >= 0), 0, _NOTHING_ALLOWED)
    failure = tl.where(finite, failure, _NOT_FINITE)

    if failure == 0:
        if given >= 0:
            token = given
        elif sharpness > 0:
            _filter(row, settings, peak, sharpness, VOCAB, WIDTH)
            token = _pick(row, tl.load(settings + _UNIFORM), peak, sharpness, VOCAB, WIDTH)
        if (listed >= 0) & processed:
            sharpness = tl.where(sharpness > 0, sharpness, 1.0)
            _score(row, token, sharpness, listed, answer, room, VOCAB, WIDTH)
        elif listed >= 0:
            _score(raw, token, 1.0, listed, answer, room, VOCAB, WIDTH)
    tl.store(answer + _TOKEN, tl.where(failure == 0, token, 0))
    tl.store(answer + _FAILURE, failure)
