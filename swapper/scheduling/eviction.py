"""What may run together, and who must leave so that a model can start."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations

from swapper.scheduling.hold_turns import HoldPolicy
from swapper.scheduling.pools import Amounts, Holder, cheapest_to_evict, excess
from swapper.system.devices import Memory


@dataclass(frozen=True)
class Group:
    name: str
    swap: bool = True  # its members run one at a time
    exclusive: bool = True  # a member sends other groups away
    persistent: bool = False  # exclusive groups don't send it away


@dataclass(frozen=True)
class Spec:
    """All that the scheduler knows of a model."""

    id: str
    need: Memory | None = None  # None: unknown
    resident: bool = False
    address: str | None = None
    group: Group | None = None
    evict_cost: int = 1
    priority: int = 0
    ttl: float = 0
    is_parked: bool = False  # then only its memory and its address can be in anyone's way
    capacities: Amounts = field(default_factory=dict)  # what it takes of each pool; never 0

    def parked(self, remains: Memory) -> "Spec":
        return replace(self, need=remains, resident=False, is_parked=True, capacities={})


@dataclass(frozen=True)
class Limits:
    budget: Memory | None = None
    combinations: Sequence[frozenset[str]] | None = field(default=None, repr=False)
    holding: HoldPolicy = HoldPolicy()
    pools: Amounts = field(default_factory=dict)


def usage(models: Iterable[Spec]) -> dict[str, int]:
    used: Counter[str] = Counter()
    for model in models:
        used.update(model.need or {})
    return used


def overfull(models: Iterable[Spec], budget: Memory | None) -> set[str]:
    """The devices on which these models exceed the budget. One that it doesn't name has none."""
    limits = budget or {}
    return {device for device, size in usage(models).items() if size > limits.get(device, size)}


def overdrawn(models: Iterable[Spec], limits: Limits) -> dict[str, int]:
    """The pools that these models exceed, and by how much."""
    return excess((model.capacities for model in models), limits.pools) if limits.pools else {}


def sends_away(model: Spec, other: Spec) -> bool:
    """Whether the groups make `other` leave when `model` is asked for. It isn't symmetric."""
    if model.group is None or model.resident or other.resident or other.is_parked:
        return False
    if model.group == other.group:
        return model.group.swap
    return model.group.exclusive and not (other.group and other.group.persistent)


def _clashes(model: Spec, other: Spec, limits: Limits) -> bool:
    if model.address is not None and model.address == other.address:
        return True
    unknown_size = limits.budget is not None and (model.need is None or other.need is None)
    return (unknown_size and not (other.resident or other.is_parked)) or sends_away(model, other)


def _combinations_with(model: Spec, others: Sequence[Spec], limits: Limits) -> list[set[str]]:
    """The sets of `others` that the matrix lets stay. A model in no combination runs alone."""
    names = {other.id for other in others}
    if limits.combinations is None or model.resident:
        return [names]
    residents = {other.id for other in others if other.resident or other.is_parked}
    fitting = dict.fromkeys(c & names for c in limits.combinations if model.id in c)
    return [residents | combination for combination in fitting] or [residents]


def fits_beside(model: Spec, others: Sequence[Spec], limits: Limits) -> bool:
    return choose_victims(model, others, [], limits) is not None


def choose_victims(
    model: Spec,
    staying: Sequence[Spec],
    candidates: Sequence[Spec],
    limits: Limits,
    leaving: frozenset[str] = frozenset(),
) -> list[Spec] | None:
    """Just enough candidates to make room, or None if `staying` alone is in the way.

    Candidates come in the order in which they are worth keeping. Those that are `leaving` already
    cost nothing, so a choice once made is not undone by an equal one. Pools go by their own rule,
    and those that it would evict are the last to be kept.
    """

    def has_room(others: Sequence[Spec]) -> bool:
        together = [model, *others]
        if overdrawn(together, limits).keys() & model.capacities:
            return False
        return not overfull(together, limits.budget).intersection(model.need or ())

    if any(_clashes(model, other, limits) for other in staying) or not has_room(staying):
        return None
    if model.capacities and candidates:
        chosen = _victims_for_pools(model, staying, candidates, limits, leaving)
        candidates = sorted(candidates, key=lambda other: (other.id in chosen, other.id in leaving))
    options: dict[int, list[Spec]] = {}  # the first of each cost
    for allowed in _combinations_with(model, [*staying, *candidates], limits):
        if any(other.id not in allowed for other in staying):
            continue
        kept = list(staying)
        victims: list[Spec] = []
        for other in candidates:
            may_stay = other.id in allowed and not _clashes(model, other, limits)
            (kept if may_stay and has_room([*kept, other]) else victims).append(other)
        options.setdefault(sum(v.evict_cost for v in victims if v.id not in leaving), victims)
    return options[min(options)] if options else None


def _victims_for_pools(
    model: Spec,
    staying: Sequence[Spec],
    candidates: Sequence[Spec],
    limits: Limits,
    leaving: frozenset[str],
) -> tuple[str, ...]:
    """Those that must make room in the pools, beside those that go in any case."""
    rest = [c for c in candidates if c.id not in leaving and not _clashes(model, c, limits)]
    over = overdrawn([model, *staying, *rest], limits)
    lacking = {pool: amount for pool, amount in over.items() if pool in model.capacities}
    holders = [Holder(other.id, other.capacities, other.evict_cost) for other in rest]
    return cheapest_to_evict(holders, lacking) or ()


class Contention:
    """The devices and the pools that can't hold all of these models at once."""

    def __init__(self, models: Sequence[Spec], limits: Limits) -> None:
        self._limits = limits
        self._devices = overfull(models, limits.budget)
        self._pools = set(overdrawn(models, limits))

    def are_independent(self, model: Spec, other: Spec) -> bool:
        """Whether one can never be in the other's way."""
        if self._devices.intersection(model.need or (), other.need or ()):
            return False
        if self._pools.intersection(model.capacities, other.capacities):
            return False
        return all(fits_beside(a, [b], self._limits) for a, b in permutations((model, other)))
