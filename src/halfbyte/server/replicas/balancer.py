"""Chooses a replica for each request, by load and by prefix. Nothing here imports Ray."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from halfbyte.server.replicas.prompts import PromptIndex

# A prefix that one replica has cached outweighs so many more requests there.
_BYTES_PER_REQUEST, _MOST_REQUESTS = 8, 16
# A prefix that running requests use is in demand, and soon worth a copy on another replica.
_SHARED_BYTES_PER_REQUEST, _MOST_SHARED_REQUESTS = 1024, 2


@dataclass
class _Replica:
    requests: int = 0
    last_turn: int = 0
    prompts: PromptIndex = field(default_factory=PromptIndex)


class Balancer:
    """Counts the requests that each replica holds, and remembers the prompts that it has seen.

    Ray's own counts come back from the replicas, and in a burst they are too late to be of use.
    """

    def __init__(self, places: int) -> None:
        self._places = places  # of each replica
        self._replicas: dict[str, _Replica] = {}
        self._running = PromptIndex()
        self._turns = itertools.count(1)

    def keep_only(self, names: Collection[str]) -> None:
        """Forgets the replicas that are gone."""
        self._replicas = {name: self._replicas.get(name) or _Replica() for name in names}

    def has_room(self, name: str) -> bool:
        return name not in self._replicas or self._replicas[name].requests < self._places

    @contextlib.contextmanager
    def place(self, names: Collection[str], tenant: str, prompt: bytes) -> Iterator[str]:
        """Yields the best of these replicas, which holds the request until the block ends."""
        name = self._choose([*filter(self.has_room, names)] or names, tenant, prompt)
        replica = self._replicas[name]
        replica.requests += 1
        replica.last_turn = next(self._turns)
        replica.prompts.discard(tenant, prompt)  # so that a repeated prompt is kept once
        replica.prompts.add(tenant, prompt)
        self._running.add(tenant, prompt)
        try:
            yield name
        finally:
            replica.requests -= 1
            self._running.discard(tenant, prompt)

    def _choose(self, names: Collection[str], tenant: str, prompt: bytes) -> str:
        replicas = {name: self._replicas.setdefault(name, _Replica()) for name in names}
        matches = {name: each.prompts.match(tenant, prompt) for name, each in replicas.items()}
        best = max(matches.values())
        in_demand = min(self._running.match(tenant, prompt), best)

        def cost(name: str) -> tuple[int, int]:
            shared = max(in_demand - matches[name], 0)
            own = best - matches[name] - shared
            missed = min(own // _BYTES_PER_REQUEST, _MOST_REQUESTS)
            missed += min(shared // _SHARED_BYTES_PER_REQUEST, _MOST_SHARED_REQUESTS)
            return replicas[name].requests + missed, replicas[name].last_turn

        return min(names, key=cost)
