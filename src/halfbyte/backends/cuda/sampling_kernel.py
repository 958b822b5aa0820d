"""Sampling in Triton; see `draws` for the layout.

A row is cut into parts, each with a program, and goes through up to four stages:

start    copies the part, masked and adjusted, and finds its best logit
weigh    adds up its weights, and those of the likeliest ids
gather   lists the likeliest ids in order, or all ids if the filters could leave others
finish   one program filters that shortlist, picks the token and scores it

With few rows each stage is a launch, and parts fill the card. With many, a row is one part and all
stages are one launch. Weights are integers, so the result is the same however a row is cut.

Nothing is sorted. Each filter finds its threshold by halving, and sets what falls outside it to
minus infinity in the copy. A barrier follows every write, since any thread may read it next.
"""

# mypy: ignore-errors
# ruff: noqa: N803

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from halfbyte.backends.cuda import draws
from halfbyte.backends.cuda.card import Card
from halfbyte.backends.cuda.draws import Answer, Setting
from halfbyte.backends.sampling import Draw

_TILE = 4096  # logits that a program holds at a time
_FEWEST_PARTS = 4  # fewer would not repay the further launches
_SCRATCH_WORDS = 1 << 25  # rows that need more go in several launches
_GROUPS = tl.constexpr(256)
"""Ids fall into so many groups. The likeliest, some 1,500, reach the worst group's best logit."""

_START, _WEIGH, _GATHER, _FINISH = (tl.constexpr(1 << stage) for stage in range(4))
_ALL_STAGES = 0b1111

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
_ALL_ADJUSTED = tl.constexpr(Setting.ALL_ADJUSTED.value)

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


# What each part tells the later stages, by word. The weights take two words each.
_WEIGHT, _LIKELY_WEIGHT = tl.constexpr(0), tl.constexpr(2)
_BEST, _BEST_ID, _SPOILED, _FLOOR, _LIKELY = (tl.constexpr(word) for word in range(4, 9))
_MAXIMA = tl.constexpr(16)
_SUMMARY = tl.constexpr(_MAXIMA.value + _GROUPS.value)


class Launcher:
    """Launches the kernel, and keeps its scratch memory."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._scratch: torch.Tensor | None = None

    def __call__(
        self,
        logits: torch.Tensor,
        draws: Sequence[Draw],
        words: torch.Tensor,
        answers: torch.Tensor,
    ) -> None:
        rows, vocab = logits.shape
        width = min(max(_padded(vocab), _GROUPS.value), _TILE)
        tiles = -(-vocab // width)
        parts = min(self._card.processors // rows, tiles)
        if parts < _FEWEST_PARTS:
            parts, launches = 1, [(_ALL_STAGES, 1)]
        else:
            launches = [*((stage, parts) for stage in _spread_stages(draws)), (_FINISH.value, 1)]
        # A row's scratch is its copy, its shortlist and its parts' summaries.
        stride = 2 * tiles * width + tiles * _SUMMARY.value
        at_once = min(rows, max(_SCRATCH_WORDS // stride, 1))
        if self._scratch is None or self._scratch.numel() < at_once * stride:
            self._scratch = None  # so that the two are never held together
            self._scratch = words.new_empty(at_once * stride)
        room = (answers.shape[1] - len(Answer)) // 2
        for first in range(0, rows, at_once):
            for stages, programs in launches:
                draw[min(at_once, rows - first), programs](
                    *(logits, words, self._scratch, answers, first, room, stages, parts),
                    *(vocab, width, _padded(tiles), stride),
                    num_warps=width // 256,
                    enable_fp_fusion=True,  # Triton's default differs between its versions
                )


def _spread_stages(draws: Sequence[Draw]) -> list[int]:
    """Returns the stages before the last that any of these draws needs."""
    random = [one for one in draws if one.temperature > 0]
    filtered = any(one.top_k or one.min_p or min(one.top_p, one.typical_p) < 1 for one in random)
    return [_START.value, _WEIGH.value, _GATHER.value][: 1 + bool(random) + filtered]


def _padded(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def _load_float(at):
    return tl.load(at).to(tl.float32, bitcast=True)


@triton.jit
def _logits(row, ids, VOCAB: tl.constexpr):
    return tl.load(row + ids, ids < VOCAB, _BANNED).to(tl.float32)


@triton.jit
def _entries(row, shortlist, at, length):
    """The ids at these places of the shortlist, or else of the row, and their logits."""
    ids = at if shortlist is None else tl.load(shortlist + at, at < length, 0)
    return ids, tl.load(row + ids, at < length, _BANNED)


@triton.jit
def _weights(logits, peak, sharpness):
    return (tl.exp((logits - peak) * sharpness) * _WEIGHT_UNITS).to(tl.int64)


@triton.jit
def _first_best(best, where):
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, where, _LAST_KEY))


@triton.jit
def _best_lanes(row, first, stop, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    """For each place in a tile, the best logit that these tiles have there, and its lowest id."""
    best, where = tl.full([WIDTH], _BANNED, tl.float32), tl.zeros([WIDTH], tl.int32)
    for tile in range(first, stop):
        ids = tile * WIDTH + tl.arange(0, WIDTH)
        x = _logits(row, ids, VOCAB)
        best, where = tl.where(x > best, x, best), tl.where(x > best, ids, where)
    return best, where


@triton.jit
def _adjust(row, words, settings, first_id, stop_id, WIDTH: tl.constexpr):
    adjustments = words + tl.load(settings + _ADJUSTMENTS)
    count, stride = tl.load(settings + _ADJUSTED), tl.load(settings + _ALL_ADJUSTED)
    for start in range(0, count, WIDTH):
        at = start + tl.arange(0, WIDTH)
        ids = tl.load(adjustments + at, at < count, -1)
        own = (first_id <= ids) & (ids < stop_id)
        factors = (adjustments + stride + at).to(tl.pointer_type(tl.float32))
        repetition, bias = tl.load(factors, own, 1.0), tl.load(factors + stride, own, 0.0)
        x = tl.load(row + ids, own, _BANNED)
        penalized = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
        adjusted = tl.minimum(tl.clamp(penalized, -_LARGEST, _LARGEST) + bias, _LARGEST)
        tl.store(row + ids, adjusted, x > _BANNED)
    tl.debug_barrier()


@triton.jit
def _start(
    raw,
    row,
    words,
    settings,
    summary,
    copied,
    first,
    stop,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
):
    limit, mask = tl.load(settings + _ID_LIMIT), tl.load(settings + _MASK)
    best, where = tl.full([WIDTH], _BANNED, tl.float32), tl.zeros([WIDTH], tl.int32)
    spoiled = tl.zeros([WIDTH], tl.int1)
    for tile in range(first, stop):
        ids = tile * WIDTH + tl.arange(0, WIDTH)
        x = _logits(raw, ids, VOCAB)
        spoiled |= (ids < VOCAB) & ~(tl.abs(x) <= _LARGEST)
        allowed = (
            tl.load(words + mask + ids // 32, ids < tl.where(mask < 0, 0, limit), -1) >> ids % 32
        )
        x = tl.where((ids < limit) & (allowed & 1 == 1), x, _BANNED)
        tl.store(row + ids, x, ids < tl.where(copied, VOCAB, 0))
        best, where = tl.where(x > best, x, best), tl.where(x > best, ids, where)
    tl.store(summary + _SPOILED, tl.max(spoiled.to(tl.int32)))
    tl.debug_barrier()
    if copied & (tl.load(settings + _ADJUSTED) > 0):
        _adjust(row, words, settings, first * WIDTH, stop * WIDTH, WIDTH // 2)
        best, where = _best_lanes(row, first, stop, VOCAB, WIDTH)
    peak, token = _first_best(best, where)
    tl.store(summary + _BEST, peak.to(tl.int32, bitcast=True))
    tl.store(summary + _BEST_ID, token)
    maxima = tl.max(tl.reshape(best, [WIDTH // _GROUPS, _GROUPS]), 0)
    tl.store(summary + _MAXIMA + tl.arange(0, _GROUPS), maxima.to(tl.int32, bitcast=True))
    tl.debug_barrier()


@triton.jit
def _floor(summaries, parts, PARTS: tl.constexpr):
    """The least logit of the likeliest ids. No banned id is among them."""
    each = tl.arange(0, PARTS)[:, None]
    maxima = summaries + each * _SUMMARY + _MAXIMA + tl.arange(0, _GROUPS)[None, :]
    maxima = tl.load(maxima.to(tl.pointer_type(tl.float32)), each < parts, _BANNED)
    return tl.maximum(tl.min(tl.max(maxima, 0)), -_LARGEST)


@triton.jit
def _weigh(
    row, summary, floor, peak, sharpness, first, stop, VOCAB: tl.constexpr, WIDTH: tl.constexpr
):
    total, likely = tl.zeros([WIDTH], tl.int64), tl.zeros([WIDTH], tl.int64)
    count = tl.zeros([WIDTH], tl.int32)
    for tile in range(first, stop):
        x = _logits(row, tile * WIDTH + tl.arange(0, WIDTH), VOCAB)
        weights = _weights(x, peak, sharpness)
        total += weights
        likely += tl.where(x >= floor, weights, 0)
        count += (x >= floor).to(tl.int32)
    tl.store((summary + _WEIGHT).to(tl.pointer_type(tl.int64)), tl.sum(total))
    tl.store((summary + _LIKELY_WEIGHT).to(tl.pointer_type(tl.int64)), tl.sum(likely))
    tl.store(summary + _FLOOR, floor.to(tl.int32, bitcast=True))
    tl.store(summary + _LIKELY, tl.sum(count))
    tl.debug_barrier()


@triton.jit
def _part_weights(at, present):
    return tl.load(at.to(tl.pointer_type(tl.int64)), present, 0)


@triton.jit
def _likeliest_suffice(settings, others, present, floor, peak, sharpness):
    """Whether no id below the floor could pass the filters, or count in what they measure."""
    top_k, top_p = tl.load(settings + _TOP_K), _load_float(settings + _TOP_P)
    of_whole_row = (top_k == 0) | (tl.load(settings + _TOP_P_FIRST) != 0)
    needed = _share_of(tl.sum(_part_weights(others + _WEIGHT, present)), top_p)
    likely = tl.sum(_part_weights(others + _LIKELY_WEIGHT, present))
    by_top_k = (top_k > 0) & (top_k <= _GROUPS)
    by_top_p = (top_p < 1) & of_whole_row & (likely >= needed)
    # Twice the floor's weight, which leaves room for rounding.
    by_min_p = 2 * tl.exp((floor - peak) * sharpness) < _load_float(settings + _MIN_P)
    return by_top_k | by_top_p | (by_min_p & (of_whole_row | (top_p >= 1)))


@triton.jit
def _gather(row, shortlist, floor, first, stop, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    for tile in range(first, stop):
        ids = tile * WIDTH + tl.arange(0, WIDTH)
        listed = (ids < VOCAB) & (_logits(row, ids, VOCAB) >= floor)
        tl.store(shortlist + tl.cumsum(listed.to(tl.int32)) - 1, ids, listed)
        tl.store(row + ids, _BANNED, (ids < VOCAB) & ~listed)
        shortlist += tl.sum(listed.to(tl.int32))
    tl.debug_barrier()


@triton.jit
def _total(row, shortlist, length, peak, sharpness, WIDTH: tl.constexpr):
    total = tl.zeros([WIDTH], tl.int64)
    for start in range(0, length, WIDTH):
        _, x = _entries(row, shortlist, start + tl.arange(0, WIDTH), length)
        total += _weights(x, peak, sharpness)
    return tl.sum(total)


@triton.jit
def _share_of(total, share):
    return tl.maximum((total.to(tl.float64) * share.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def _expected_exponent(row, shortlist, length, peak, sharpness, total, WIDTH: tl.constexpr):
    terms = tl.zeros([WIDTH], tl.int64)
    for start in range(0, length, WIDTH):
        _, x = _entries(row, shortlist, start + tl.arange(0, WIDTH), length)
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
    row, shortlist, length, needed, peak, sharpness, expected, BY: tl.constexpr, WIDTH: tl.constexpr
):
    """Keeps the shortest start of the order that amounts to `needed`, lower ids first in a tie."""
    low, high = tl.full([], -_LAST_KEY, tl.int32), tl.full([], _LAST_KEY, tl.int32)
    above = tl.zeros([], tl.int64)  # the amount of the keys greater than `high`
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)
        upper = tl.zeros([WIDTH], tl.int64)
        next_up, next_down = tl.zeros([WIDTH], tl.int32) + high, tl.zeros([WIDTH], tl.int32) + low
        for start in range(0, length, WIDTH):
            _, x = _entries(row, shortlist, start + tl.arange(0, WIDTH), length)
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

    for start in range(0, length, WIDTH):
        ids, x = _entries(row, shortlist, start + tl.arange(0, WIDTH), length)
        keys, amounts = _ranked(x, peak, sharpness, expected, BY)
        tied = tl.where(keys == low, amounts, 0)
        surplus = (keys == low) & (above + tl.cumsum(tied) - tied >= needed)
        tl.store(row + ids, _BANNED, (x > _BANNED) & ((keys < low) | surplus))
        above += tl.sum(tied)
    tl.debug_barrier()


@triton.jit
def _filter(row, shortlist, length, settings, total, peak, sharpness, WIDTH: tl.constexpr):
    """`total` is the weight of the whole row."""
    top_k, top_p = tl.load(settings + _TOP_K), _load_float(settings + _TOP_P)
    min_p, typical_p = _load_float(settings + _MIN_P), _load_float(settings + _TYPICAL_P)
    if top_k > 0:
        _keep(row, shortlist, length, top_k, peak, sharpness, 0.0, _BY_COUNT, WIDTH)
    if top_p < 1:
        if (top_k > 0) & (tl.load(settings + _TOP_P_FIRST) == 0):
            total = _total(row, shortlist, length, peak, sharpness, WIDTH)
        needed = _share_of(total, top_p)
        _keep(row, shortlist, length, needed, peak, sharpness, 0.0, _BY_WEIGHT, WIDTH)
    if min_p > 0:
        for start in range(0, length, WIDTH):
            ids, x = _entries(row, shortlist, start + tl.arange(0, WIDTH), length)
            tl.store(row + ids, _BANNED, (x > _BANNED) & (tl.exp((x - peak) * sharpness) < min_p))
        tl.debug_barrier()
    if typical_p < 1:
        total = _total(row, shortlist, length, peak, sharpness, WIDTH)
        expected = _expected_exponent(row, shortlist, length, peak, sharpness, total, WIDTH)
        needed = _share_of(total, typical_p)
        _keep(row, shortlist, length, needed, peak, sharpness, expected, _BY_TYPICALITY, WIDTH)


@triton.jit
def _mark(settings, total):
    """The draw's random point within this weight."""
    uniform = tl.load(settings + _UNIFORM).to(tl.float64) * (1 / _UNIFORM_STEPS)
    return (uniform * total.to(tl.float64)).to(tl.int64)


@triton.jit
def _pick(row, shortlist, start, length, left, peak, sharpness, WIDTH: tl.constexpr):
    """The id at which the weight, added up from place `start`, passes `left`."""
    token = tl.zeros([], tl.int32)
    while (left >= 0) & (start < length):
        ids, x = _entries(row, shortlist, start + tl.arange(0, WIDTH), length)
        weights = _weights(x, peak, sharpness)
        weight = tl.sum(weights)
        if left < weight:
            token = tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > left), ids, _LAST_KEY))
        left -= weight
        start += WIDTH
    return token


@triton.jit
def _score(
    row,
    token,
    sharpness,
    listed,
    answer,
    room,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
):
    best, where = _best_lanes(row, 0, (VOCAB + WIDTH - 1) // WIDTH, VOCAB, WIDTH)
    peak, own = tl.max(best), tl.load(row + token).to(tl.float32)
    total, better = tl.zeros([WIDTH], tl.int64), tl.zeros([WIDTH], tl.int32)
    for start in range(0, VOCAB, WIDTH):
        x = _logits(row, start + tl.arange(0, WIDTH), VOCAB)
        total += _weights(x, peak, sharpness)
        better += (x > own).to(tl.int32)
    log_total = tl.log(tl.sum(total).to(tl.float32) * (1 / _WEIGHT_UNITS))
    logprob = tl.fma(own - peak, sharpness, -log_total)
    tl.store(answer + _LOGPROB, logprob.to(tl.int32, bitcast=True))
    tl.store(answer + _RANK, 1 + tl.sum(better))

    for place in range(listed):
        logit, likely = _first_best(best, where)
        logprob = tl.fma(logit - peak, sharpness, -log_total)
        tl.store(answer + _ANSWERS + place, tl.where(logit > _BANNED, likely, -1))
        tl.store(answer + _ANSWERS + room + place, logprob.to(tl.int32, bitcast=True))
        # Only its own lane needs a new best, which takes one logit from each tile.
        ids = likely % WIDTH + tl.arange(0, TILES) * WIDTH
        rest = _logits(row, ids, VOCAB)
        later = (rest < logit) | ((rest == logit) & (ids > likely))
        next_best, next_id = _first_best(tl.where(later, rest, _BANNED), ids)
        lane = tl.arange(0, WIDTH) == likely % WIDTH
        best, where = tl.where(lane, next_best, best), tl.where(lane, next_id, where)


@triton.jit(do_not_specialize=["first_row", "room", "stages", "parts"])
def draw(
    logits,
    words,
    scratch,
    answers,
    first_row,
    room,
    stages,
    parts,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    STRIDE: tl.constexpr,
):
    """An answer has `room` for so many of the likeliest ids. `TILES` is padded to a power of 2."""
    tiles: tl.constexpr = (VOCAB + WIDTH - 1) // WIDTH
    index, part = first_row + tl.program_id(0).to(tl.int64), tl.program_id(1)
    raw, settings = logits + index * VOCAB, words + index * _SETTINGS
    own = scratch + tl.program_id(0) * STRIDE
    row, shortlist = own.to(tl.pointer_type(tl.float32)), own + tiles * WIDTH
    summaries = shortlist + tiles * WIDTH
    summary, span = summaries + part * _SUMMARY, (tiles + parts - 1) // parts
    first, stop = part * span, tl.minimum((part + 1) * span, tiles)

    sharpness, given = _load_float(settings + _SHARPNESS), tl.load(settings + _GIVEN)
    processed = (tl.load(settings + _PROCESSED) != 0) & (given < 0)
    if stages & _START:
        copied = (given < 0) & ((sharpness > 0) | (tl.load(settings + _ADJUSTED) > 0) | processed)
        _start(raw, row, words, settings, summary, copied, first, stop, VOCAB, WIDTH)
    if stages == _START:  # other parts may not have written their summaries yet
        return

    each = tl.arange(0, TILES)
    others, present = summaries + each * _SUMMARY, each < parts
    bests = tl.load((others + _BEST).to(tl.pointer_type(tl.float32)), present, _BANNED)
    peak, token = _first_best(bests, tl.load(others + _BEST_ID, present, _LAST_KEY))
    failure = tl.where((peak > _BANNED) | (given >= 0), 0, _NOTHING_ALLOWED)
    failure = tl.where(tl.max(tl.load(others + _SPOILED, present, 0)) == 0, failure, _NOT_FINITE)
    random = (failure == 0) & (given < 0) & (sharpness > 0)
    filtered = (tl.load(settings + _TOP_K) > 0) | (_load_float(settings + _TOP_P) < 1)
    filtered |= (_load_float(settings + _MIN_P) > 0) | (_load_float(settings + _TYPICAL_P) < 1)

    if random & (stages & _WEIGH != 0):
        floor = _floor(summaries, parts, TILES)
        _weigh(row, summary, floor, peak, sharpness, first, stop, VOCAB, WIDTH)
    if stages == _WEIGH:
        return

    if random & filtered:
        floor, counts = _load_float(summary + _FLOOR), tl.load(others + _LIKELY, present, 0)
        short = _likeliest_suffice(settings, others, present, floor, peak, sharpness)
        if stages & _GATHER:
            place = tl.where(short, tl.sum(tl.where(each < part, counts, 0)), first * WIDTH)
            _gather(
                row, shortlist + place, tl.where(short, floor, _BANNED), first, stop, VOCAB, WIDTH
            )
        if stages & _FINISH:
            length = tl.where(short, tl.sum(counts), VOCAB)
            total = tl.sum(_part_weights(others + _WEIGHT, present))
            # Half a tile at a time, since each entry takes registers for its own address.
            _filter(row, shortlist, length, settings, total, peak, sharpness, WIDTH // 2)
            mark = _mark(settings, _total(row, shortlist, length, peak, sharpness, WIDTH // 2))
            token = _pick(row, shortlist, length * 0, length, mark, peak, sharpness, WIDTH // 2)
    elif random & (stages & _FINISH != 0):
        weights = _part_weights(others + _WEIGHT, present)
        mark = _mark(settings, tl.sum(weights))
        passed = tl.cumsum(weights) <= mark
        mark -= tl.sum(tl.where(passed, weights, 0))
        start = tl.sum(passed.to(tl.int32)) * span * WIDTH
        token = _pick(row, None, start, VOCAB, mark, peak, sharpness, WIDTH)
    if stages == _GATHER:
        return

    token = tl.where(given >= 0, given, token)
    answer, listed = answers + index * (_ANSWERS + 2 * room), tl.load(settings + _LISTED)
    if (failure == 0) & (listed >= 0):
        if processed:
            sharpness = tl.where(sharpness > 0, sharpness, 1.0)
            _score(row, token, sharpness, listed, answer, room, VOCAB, WIDTH, TILES)
        else:
            _score(raw, token, 1.0, listed, answer, room, VOCAB, WIDTH, TILES)
    tl.store(answer + _TOKEN, tl.where(failure == 0, token, 0))
    tl.store(answer + _FAILURE, failure)
