"""The queue of sequences that are not running, in which groups take turns."""

from collections import Counter, OrderedDict, deque
from collections.abc import Container

from halfbyte.engine.sequence import Sequence


class WaitingQueue:
    """A queue of groups, each of which has its own queue of sequences."""

    def __init__(self) -> None:
        self._groups: OrderedDict[int, deque[Sequence]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def append(self, sequence: Sequence) -> None:
        self._groups.setdefault(sequence.group, deque()).append(sequence)
        self._length += 1

    def appendleft(self, sequence: Sequence) -> None:
        self._groups.setdefault(sequence.group, deque()).appendleft(sequence)
        self._groups.move_to_end(sequence.group, last=False)
        self._length += 1

    def remove(self, sequence: Sequence) -> None:
        own = self._groups[sequence.group]
        own.remove(sequence)
        self._length -= 1
        if not own:
            del self._groups[sequence.group]

    def end_turn(self, group: int) -> None:
        """Sends whatever a group has waiting to the back."""
        if group in self._groups:
            self._groups.move_to_end(group)

    def heads(self) -> list[Sequence]:
        """Returns each group's next sequence, in the order of the queue."""
        return [own[0] for own in self._groups.values()]

    def head(self, places: Counter[int], skipped: Container[int]) -> Sequence | None:
        """Returns the next sequence of the first group among those that hold the fewest places."""
        best = None
        for group, own in self._groups.items():
            if group not in skipped and (best is None or places[group] < places[best.group]):
                best = own[0]
                if not places[group]:
                    break
        return best
