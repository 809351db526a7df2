"""A line in which callers take turns, and each one's own requests keep their order. Pure."""

import heapq
import itertools
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from swapper.scheduling.callers import Caller, Priority

MOST_PASSED = 4  # times that a priority waits while the next higher one goes

Request = TypeVar("Request", int, tuple[int, int])  # it sorts in its caller's order

# A caller's running requests, the seconds that it has had, and when it last moved.
_Rank = tuple[int, float, int]


@dataclass
class _Share(Generic[Request]):
    """A caller's, for as long as it has a request in the line or running."""

    seconds: float
    waiting: list[Request] = field(default_factory=list)
    running: int = 0
    rank: _Rank | None = None  # while it waits


class Line(Generic[Request]):
    def __init__(self) -> None:
        self.running: dict[Request, tuple[Caller, float]] = {}  # with its beginning
        self._waiting: dict[Request, Caller] = {}
        self._shares: dict[Caller, _Share[Request]] = {}
        # Heaps, in which an entry counts only while it is its caller's rank.
        self._ranks: dict[Priority, list[tuple[_Rank, Caller]]] = {p: [] for p in Priority}
        self._passed: Counter[Priority] = Counter()
        self._level = dict.fromkeys(Priority, 0.0)  # the seconds with which a newcomer starts
        self._moves = itertools.count()

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._waiting)

    @property
    def is_unused(self) -> bool:
        return not self._shares

    def add(self, request: Request, caller: Caller) -> None:
        share = self._shares.setdefault(caller, _Share(self._level[caller.priority]))
        insort(share.waiting, request)
        self._waiting[request] = caller
        if share.rank is None:
            self._rank(caller)

    def take(self, now: float) -> Request:
        """Begin the request whose turn it is. The line must not be empty."""
        priority = self._next_priority()
        _, caller = heapq.heappop(self._ranks[priority])
        share = self._shares[caller]
        request = share.waiting.pop(0)
        del self._waiting[request]
        self.running[request] = caller, now
        share.running += 1
        self._level[priority] = max(self._level[priority], share.seconds)
        self._rank(caller)
        return request

    def remove(self, request: Request, now: float) -> None:
        """It has ended, or has left the line."""
        if request in self.running:
            caller, began = self.running.pop(request)
            share = self._shares[caller]
            share.running -= 1
            share.seconds += now - began
            self._rank(caller, keeps_place=True)
        else:
            caller = self._waiting.pop(request)
            share = self._shares[caller]
            del share.waiting[bisect_left(share.waiting, request)]
        if not share.waiting:
            share.rank = None
        if not (share.waiting or share.running):
            del self._shares[caller]

    def _rank(self, caller: Caller, *, keeps_place: bool = False) -> None:
        share = self._shares[caller]
        moved = share.rank[2] if share.rank and keeps_place else next(self._moves)
        share.rank = (share.running, share.seconds, moved) if share.waiting else None
        ranks = self._ranks[caller.priority]
        if share.rank:
            heapq.heappush(ranks, (share.rank, caller))
        if len(ranks) > 2 * len(self._shares) + 8:
            ranks[:] = sorted(set(filter(self._counts, ranks)))

    def _counts(self, entry: tuple[_Rank, Caller]) -> bool:
        rank, caller = entry
        return caller in self._shares and self._shares[caller].rank == rank

    def _next_priority(self) -> Priority:
        """The highest that waits, unless a lower one has been passed often enough."""
        for ranks in self._ranks.values():
            while ranks and not self._counts(ranks[0]):
                heapq.heappop(ranks)
        waiting = sorted((p for p, ranks in self._ranks.items() if ranks), reverse=True)
        chosen = next((p for p in waiting if self._passed[p] >= MOST_PASSED), waiting[0])
        next_lower = next((p for p in waiting if p < chosen), None)
        others = (priority for priority in waiting if priority != chosen)
        self._passed = Counter({p: self._passed[p] + (p == next_lower) for p in others})
        return chosen
