"""The capacity router's pools: amounts that the config declares, and that nothing measures."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Amounts = Mapping[str, int]  # by pool

# The search is exact while it has no more unfinished choices than this, which is always so for
# ten models. Beyond that it goes on with those that lack least, and so still finds room.
MOST_CHOICES = 1024


class Holder(NamedTuple):
    name: str
    amounts: Amounts
    evict_cost: int


class _Choice(NamedTuple):
    """Of two choices, the lesser is the better."""

    cost: int
    size: int
    names: tuple[str, ...]

    def and_also(self, holder: Holder) -> "_Choice":
        return _Choice(self.cost + holder.evict_cost, self.size + 1, (*self.names, holder.name))


def excess(taken: Iterable[Amounts], pools: Amounts) -> dict[str, int]:
    """By how much these amounts together exceed each pool that they don't fit."""
    total: Counter[str] = Counter()
    for amounts in taken:
        total.update(amounts)
    return {pool: total[pool] - size for pool, size in pools.items() if total[pool] > size}


def cheapest_to_evict(holders: Sequence[Holder], lacking: Amounts) -> tuple[str, ...] | None:
    """Those who free what is lacking at the least cost, then the fewest, then the first by name.

    None if all of them together don't free enough.
    """
    done = (0,) * len(lacking)
    choices = {tuple(lacking.values()): _Choice(0, 0, ())}  # the best, by what is still lacking
    for holder in sorted(holders, key=lambda other: other.name):
        freed = [holder.amounts.get(pool, 0) for pool in lacking]
        for before, choice in list(choices.items()):
            after = tuple(max(0, lack - amount) for lack, amount in zip(before, freed, strict=True))
            longer = choice.and_also(holder)
            choices[after] = min(longer, choices.get(after, longer))
        choices = {rest: choices[rest] for rest in heapq.nsmallest(MOST_CHOICES, choices, key=sum)}
    return choices[done].names if done in choices else None
