"""Drafts the tokens that a grammar leaves no choice about, such as the keys of a schema."""

from collections.abc import Mapping
from concurrent.futures import wait

from halfbyte.engine.drafts.drafter import Drafts, Offer
from halfbyte.engine.sequence import Sequence

_WAIT_SECONDS = 0.002  # the step would wait for the mask anyway, after its forward pass


class Forced:
    """A `Drafter` that is always right."""

    def offer(self, sequence: Sequence) -> Offer | None:
        if sequence.matcher is None or not wait([sequence.matcher.next], _WAIT_SECONDS).done:
            return None
        return Offer([1.0] * len(forced)) if (forced := sequence.matcher.forced) else None

    def write(self, counts: Mapping[Sequence, int]) -> Drafts:
        return {one: one.matcher.forced for one in counts if one.matcher}

    def forget(self, sequence: Sequence) -> None:
        """Has nothing to forget."""
