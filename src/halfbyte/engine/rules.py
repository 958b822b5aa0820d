"""A request's fixed masks, biases and bans, indexed so that many cost a step no more than few."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from halfbyte.backends.sampling import Adjustments
from halfbyte.engine.messages import EngineRequest

Slots = NDArray[np.intp]


class Rules:
    """The tables that all the choices of a request share.

    Each id that has a bias, or may be banned, has a slot in `ids` and `bias`. The bias of an id
    that is always banned is -inf.
    """

    def __init__(self, request: EngineRequest) -> None:
        self._sources = _sources(request)  # kept, so that their addresses stay theirs
        self.allowed = None if request.allowed_ids is None else _bitmask(request.allowed_ids)
        early = request.stop_ids if request.min_tokens else ()
        always = [run[0] for run in request.banned if len(run) == 1]
        biases = dict.fromkeys([*early, *request.banned_first], 0.0)
        biases |= dict.fromkeys([run[-1] for run in request.banned], 0.0)
        biases |= dict(request.logit_bias) | dict.fromkeys(always, -np.inf)
        self.slots = {token: slot for slot, token in enumerate(biases)}
        self.ids, self.bias = array("i", biases), array("f", biases.values())
        unpenalized = np.ones(len(biases), np.float32)
        self.adjustments = Adjustments(np.array(self.ids), unpenalized, np.array(self.bias))
        self.always = self._slots_of(always)
        self._early, self._first = self._slots_of(early), self._slots_of(request.banned_first)

        endings = defaultdict[bytes, list[int]](list)
        self._lengths: dict[int, set[int]] = {}  # of the beginnings that end with this id
        for *beginning, last in request.banned:
            if beginning:
                endings[array("i", beginning).tobytes()].append(last)
                self._lengths.setdefault(beginning[-1], set()).add(len(beginning))
        self._endings = {key: self._slots_of(ids) for key, ids in endings.items()}

    def banned_now(
        self, request: EngineRequest, tokens: "array[int]", *, may_stop_early: bool = False
    ) -> list[Slots]:
        """Returns the slots of the ids that may not follow `tokens`, but may come elsewhere."""
        generated = len(tokens) - len(request.prompt)
        found: list[Slots | None] = []
        if lengths := self._lengths.get(tokens[-1]):
            visible = len(tokens) if request.bans_read_prompt else generated
            found += [self._endings.get(tokens[-n:].tobytes()) for n in lengths if n <= visible]
        if not generated:
            found.append(self._first)
        if generated < request.min_tokens and not may_stop_early:
            found.append(self._early)
        return [slots for slots in found if slots is not None and len(slots)]

    def _slots_of(self, ids: Iterable[int]) -> Slots:
        return np.array([self.slots[token] for token in ids], np.intp)


_in_use = WeakValueDictionary[tuple[int, ...], Rules]()


def rules_of(request: EngineRequest) -> Rules:
    """Returns a request's rules. Requests that hold the very same lists share them."""
    key = (bool(request.min_tokens), *map(id, _sources(request)))
    if (rules := _in_use.get(key)) is None:
        rules = _in_use[key] = Rules(request)
    return rules


def banned_ids(request: EngineRequest, tokens: "array[int]") -> list[int]:
    """Returns all the ids that may not follow `tokens`."""
    rules = rules_of(request)
    slots = np.concatenate([rules.always, *rules.banned_now(request, tokens)])
    return [*rules.adjustments.ids[slots].tolist(), *repeating_ids(request, tokens)]


def repeating_ids(request: EngineRequest, tokens: "array[int]") -> set[int]:
    """Returns the ids that have followed the last `no_repeat_ngram - 1` ids before."""
    first = 0 if request.bans_read_prompt else len(request.prompt)
    if not 0 < request.no_repeat_ngram <= len(tokens) - first:
        return set()
    seen = tokens[first:]
    ids, runs = np.frombuffer(seen, np.int32), len(seen) - request.no_repeat_ngram + 1
    tail = seen[runs:]
    if not request.repeatable_ids.isdisjoint(tail):
        return set()
    starts = np.arange(runs)
    for offset, token in enumerate(tail):
        if not len(starts := starts[ids[starts + offset] == token]):
            break
    return set(ids[starts + len(tail)].tolist()) - request.repeatable_ids


def _sources(request: EngineRequest) -> tuple[object, ...]:
    bans = request.banned, request.banned_first, request.stop_ids
    return request.allowed_ids, request.logit_bias, *bans


def _bitmask(ids: tuple[int, ...]) -> NDArray[np.uint32]:
    bits = np.zeros((max(ids) // 32 + 1) * 32, dtype=np.bool_)
    bits[list(ids)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)
