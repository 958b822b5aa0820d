"""Puts lines, which finish in any order, back in the input's order."""

from typing import Generic, TypeVar

T = TypeVar("T")


class ReorderBuffer(Generic[T]):
    """Holds each item until all those with lower numbers, from 1, have come."""

    def __init__(self) -> None:
        self.due = 1  # the lowest number that has not come
        self._early: dict[int, T] = {}

    def __contains__(self, number: int) -> bool:
        return number < self.due or number in self._early

    def put(self, number: int, item: T) -> list[T]:
        """Returns the items whose turn it now is. A number that has come before is ignored."""
        if number not in self:
            self._early[number] = item
        ready = []
        while self.due in self._early:
            ready.append(self._early.pop(self.due))
            self.due += 1
        return ready
