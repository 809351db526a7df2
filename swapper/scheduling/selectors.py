"""Which of a selector's targets gets a request."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal

_WARMEST_FIRST = ("ready", "starting", "cold")


@dataclass(frozen=True)
class Candidate:
    name: str
    warmth: Literal["ready", "starting", "cold"]
    requests: int  # waiting and running


@dataclass(frozen=True, order=True)
class Shortfall:
    """What a model lacks for a request. It fails at an image or a sound, but only drops tools."""

    media: int = 0
    tools: bool = False

    @classmethod
    def of(cls, demands: Set[str], abilities: Set[str]) -> "Shortfall":
        missing = demands - abilities
        return cls(len(missing - {"tools"}), "tools" in missing)


def select(strategy: str, spillover: int, candidates: Sequence[Candidate], last: str | None) -> str:
    """`last` is where the conversation's cache is, if that is known."""
    if strategy == "pin":
        return candidates[0].name
    if last is not None and any(candidate.name == last for candidate in candidates):
        return last
    if strategy == "warm":
        return min(candidates, key=lambda c: _WARMEST_FIRST.index(c.warmth)).name
    live = [c for c in candidates if c.warmth != "cold" or c.requests]
    least_busy = min(live, key=lambda candidate: candidate.requests, default=None)
    if least_busy and (least_busy.requests < spillover or len(live) == len(candidates)):
        return least_busy.name
    return next(candidate.name for candidate in candidates if candidate not in live)


def fittest(
    candidates: Sequence[Candidate], evict_costs: Mapping[str, Sequence[int]], last: str | None
) -> str:
    """The one that unloads least. `evict_costs` has, by candidate, those of its victims."""

    def rank(candidate: Candidate) -> tuple[int, ...]:
        costs = evict_costs[candidate.name]
        warmth = _WARMEST_FIRST.index(candidate.warmth)
        return sum(costs), len(costs), warmth, candidate.name != last

    return min(candidates, key=rank).name


def warmest(candidates: Sequence[Candidate]) -> str:
    """The first of those that cost least. One that others wait for will be loaded anyway."""

    def cost(candidate: Candidate) -> tuple[int, bool]:
        is_unwanted = candidate.warmth == "cold" and not candidate.requests
        return _WARMEST_FIRST.index(candidate.warmth), is_unwanted

    return min(candidates, key=cost).name
