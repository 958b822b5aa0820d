"""Decides which sequences get a draft in each step, from whom, and how long."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from operator import itemgetter

from halfbyte.engine.drafts.costs import StepCosts
from halfbyte.engine.drafts.drafter import LONGEST_DRAFT, Drafter, Drafts, Interruptible, Offer
from halfbyte.engine.sequence import Sequence
from halfbyte.runtime.protocol import MOST_DRAFTING

logger = logging.getLogger(__name__)

_FULL_GROWTH = 0.9  # the processor is full, and a draft's token costs as much as any
_LEAST_CHANCE = 0.1
_LEAST_GAIN = 1.04  # drafts also cost the host something, and stop a GPU's steps from overlapping
_MASK_WAIT_SECONDS = 0.001  # for all of a step's masks, which say what their grammars force


class Speculator:
    """Takes the likeliest tokens on offer, while they raise the expected tokens a second."""

    def __init__(self, drafters: Iterable[Drafter], costs: StepCosts) -> None:
        self._drafters = list(drafters)
        self._head: Drafter | None = None
        self.costs = costs

    def add_head(self, head: Drafter) -> None:
        """Adds a drafter that can write only while no token is in flight."""
        self._head = head
        self._drafters.append(head)

    def waits_for(self, sequences: int) -> bool:
        """Says whether a step of so many sequences should end before the next one is planned."""
        return self._head in self._drafters and self.has_room_beside(sequences)

    def has_room_beside(self, sequences: int) -> bool:
        """Says whether drafts could pay in a step that decodes this many sequences."""
        return sequences <= MOST_DRAFTING and self.costs.growth(sequences) < _FULL_GROWTH

    def plan(
        self,
        sequences: list[Sequence],
        budget: int,
        reserve: Callable[[Sequence, int], int],
        computing: Interruptible,
    ) -> Drafts:
        """Returns at most `budget` tokens for sequences that each have one token to compute.

        `reserve` says for how many of a draft's tokens the cache has room.
        """
        width, resting = len(sequences), any(map(_in_flight, sequences)) and self._head
        ready = [drafter for drafter in self._drafters if drafter is not resting]
        sequences = [one for one in sequences if _takes_drafts(one)]
        if masks := [one.matcher.next for one in sequences if one.matcher]:
            wait(masks, _MASK_WAIT_SECONDS)
        offers = {one: best for one in sequences if (best := self._best_offer(ready, one, width))}
        if not offers:
            return {}
        _, counts = self._choose({one: offer for one, (_, offer) in offers.items()}, width, budget)
        wanted: dict[Drafter, dict[Sequence, int]] = {}
        for one, count in counts.items():
            if room := reserve(one, count):
                wanted.setdefault(offers[one][0], {})[one] = room + _in_flight(one)
        drafts: Drafts = {}
        for drafter, own in wanted.items():
            try:
                written = drafter.write(own, computing)
            except Exception:
                logger.exception("A drafter failed, and is used no more")
                self._drafters.remove(drafter)
                continue
            for one, tokens in written.items():
                if draft := _before_a_stop(one, tokens[_in_flight(one) : own[one]]):
                    drafts[one] = draft
        return drafts

    def forget(self, sequence: Sequence) -> None:
        for drafter in self._drafters:
            drafter.forget(sequence)

    def _best_offer(
        self, drafters: list[Drafter], sequence: Sequence, width: int
    ) -> tuple[Drafter, Offer] | None:
        offers = [(each, offer) for each in drafters if (offer := each.offer(sequence))]
        if len(offers) < 2:
            return offers[0] if offers else None
        # As if every sequence had this offer, since they would share the time to write it.
        return max(
            offers,
            key=lambda pair: self._choose({sequence: pair[1]}, width, LONGEST_DRAFT, width)[0],
        )

    def _choose(
        self, offers: dict[Sequence, Offer], width: int, budget: int, copies: int = 1
    ) -> tuple[float, Counter[Sequence]]:
        """Returns the greatest gain in speed that the offers promise, and its drafts' lengths."""
        candidates = []  # each with the chance that it is accepted
        for one, offer in offers.items():
            skipped, chance = _in_flight(one), 1.0
            most = min(one.longest - len(one.tokens) - 1, LONGEST_DRAFT)
            for index, next_chance in enumerate(offer.chances[: skipped + most]):
                if (chance := chance * next_chance) < _LEAST_CHANCE:
                    break
                if index >= skipped:
                    candidates.append((chance, one, (index + 1) * offer.seconds))
        candidates = sorted(candidates, key=itemgetter(0), reverse=True)[:budget]

        plain_seconds = self.costs.seconds(width)
        expected, writing, best_gain, taken = float(width), 0.0, _LEAST_GAIN, 0
        costs = self.costs.ratios(width, len(candidates) * copies)[copies - 1 :: copies]
        for index, cost in enumerate(costs):
            chance, _, seconds = candidates[index]
            expected += chance * copies
            writing = max(writing, seconds / plain_seconds if plain_seconds else 0)
            if (gain := expected / width / (cost + writing)) > best_gain:
                best_gain, taken = gain, index + 1
        return best_gain, Counter(one for _, one, _ in candidates[:taken])


def _takes_drafts(sequence: Sequence) -> bool:
    return not sequence.request.beams and (not sequence.matcher or sequence.matcher.takes_drafts)


def _in_flight(sequence: Sequence) -> int:
    """Counts the token that is still being drawn, if any. A drafter's first guess is of that."""
    return len(sequence.tokens) - sequence.known


def _before_a_stop(sequence: Sequence, tokens: list[int]) -> list[int]:
    """Cuts a draft at a stop id, or at an id that only another adapter's vocabulary has."""
    stop_ids, limit = sequence.request.stop_ids, sequence.request.draw.id_limit or math.inf
    stops = (index for index, token in enumerate(tokens) if token in stop_ids or token >= limit)
    return tokens[: next(stops, None)]
