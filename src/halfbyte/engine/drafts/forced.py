"""Drafts the tokens that a grammar leaves no choice about, such as the keys of a schema."""

from collections.abc import Mapping

from halfbyte.engine.drafts.drafter import Drafts, Interruptible, Offer
from halfbyte.engine.sequence import Sequence


class Forced:
    """A `Drafter` that is always right."""

    def offer(self, sequence: Sequence) -> Offer | None:
        forced = sequence.matcher.forced if sequence.matcher else ()
        return Offer([1.0] * len(forced)) if forced else None

    def write(self, counts: Mapping[Sequence, int], computing: Interruptible) -> Drafts:
        return {one: [*one.matcher.forced[:count]] for one, count in counts.items() if one.matcher}

    def forget(self, sequence: Sequence) -> None:
        """Has nothing to forget."""
