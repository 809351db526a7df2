"""Who starts next, and who must leave for it.

Claims on victims are worked out afresh after each event, so each ends with the wait that made it.
"""

from collections.abc import Iterator
from dataclasses import replace

from swapper.scheduling import eviction
from swapper.scheduling import messages as m
from swapper.scheduling.eviction import Spec
from swapper.scheduling.state import Schedule, Turn
from swapper.system.devices import larger

LOOK_AHEAD = 16  # blocked models; those behind them are looked at only once, until they move up
Claims = dict[str, str]  # by victim: the model that needs it gone


def plan(schedule: Schedule, now: float) -> Iterator[m.Action]:
    turns = schedule.turns
    waits = schedule.waits
    claims: Claims = {}
    promised: list[Spec] = []  # models further up the line, whose room is spoken for
    line = [name for name in waits if schedule.can_start(name)]
    line.sort(key=lambda name: _place_in_line(schedule, name))
    for name in line:
        if waits[name].assessment == "due":
            waits[name].assessment = "running"
            yield m.Assess(name)
    assessing = False
    blocked = 0
    for name in line:
        wait = waits[name]
        if wait.assessment != "done":
            assessing = True
            continue
        if blocked >= LOOK_AHEAD and wait.behind and not wait.is_announced:
            wait.behind = (promised[0].id,)
            continue
        spec = schedule.spec_to_start(name)
        if _never_fits(schedule, spec):
            if name in turns:
                turns[name].unload_reason = "it can't wake within the budget"
            else:
                yield from schedule.reject(name, "never_fits", now)
            continue
        if name in claims:  # even what it holds while parked is needed
            continue
        owed = _owed_a_turn_before(schedule, name)
        if owed:
            wait.behind = owed
            continue
        victims = victims_of(schedule, spec, promised, claims)
        if victims is None:
            wait.behind = tuple(other.id for other in promised)
            blocked += bool(promised)
            continue
        claims |= {victim.id: name for victim in victims}
        # It may not take the room that an earlier model's victims have just left.
        if not assessing and not victims and fits_now(schedule, spec, promised, claims):
            yield schedule.start(name, now)
        else:
            if not promised and not wait.is_announced:
                wait.is_announced = True
                yield m.Prepare(name)
            promised.append(spec)
            leaving = (other for other, t in turns.items() if other in claims or t.must_go)
            wait.behind = tuple(v.id for v in victims) or tuple(leaving)
    for name, turn in turns.items():
        if name in claims or not assessing:
            turn.claimed_by = claims.get(name)
        if line and turn.is_unasked and turn.phase == "starting":  # it would slow their loads
            turn.unload_reason = turn.unload_reason or f'"{line[0]}" was asked for'


def _place_in_line(schedule: Schedule, name: str) -> tuple[float, ...]:
    model = schedule.models[name]
    return -model.crowd.demand.priority, -model.spec.priority, schedule.waits[name].since


def _never_fits(schedule: Schedule, spec: Spec) -> bool:
    residents = [t.spec for t in schedule.turns.values() if t.spec.resident and not t.must_go]
    return not eviction.fits_beside(spec, residents, schedule.limits)


def _owed_a_turn_before(schedule: Schedule, name: str) -> tuple[str, ...]:
    """The older waiters that this model has already gone ahead of once."""
    models = schedule.models
    since = schedule.waits[name].since
    passed = [
        models[other].spec
        for other, wait in schedule.waits.items()
        if wait.since < since and name in wait.passed_by
        if not (turn := schedule.turns.get(other)) or turn.leaving or turn.is_over
    ]
    if not passed:
        return ()
    contention = eviction.Contention([model.spec for model in models.values()], schedule.limits)
    spec = models[name].spec
    return tuple(o.id for o in passed if not contention.are_independent(spec, o))


def victims_of(
    schedule: Schedule, spec: Spec, promised: list[Spec], claims: Claims
) -> list[Spec] | None:
    spoken_for = {spec.id, *claims, *(other.id for other in promised)}
    unclaimed = [turn for name, turn in schedule.turns.items() if name not in spoken_for]
    residents = [t.spec for t in unclaimed if t.spec.resident and not t.must_go]
    candidates = schedule.best_first(t for t in unclaimed if not t.spec.resident or t.must_go)
    leaving = frozenset(t.spec.id for t in candidates if t.leaving or t.must_go)
    if spec.capacities:  # what was loaded unasked must not cost another model its place
        leaving |= {turn.spec.id for turn in candidates if turn.is_unasked}
    specs = [turn.spec for turn in candidates]
    return eviction.choose_victims(spec, promised + residents, specs, schedule.limits, leaving)


def fits_now(schedule: Schedule, spec: Spec, promised: list[Spec], claims: Claims) -> bool:
    def fits(model: Spec, beside: list[Spec]) -> bool:
        """What a parked model holds is part of its need once it wakes."""
        others = [other for other in beside if other.id != model.id]
        return eviction.fits_beside(model, others, schedule.limits)

    holding = [turn.spec for name, turn in schedule.turns.items() if name != spec.id]
    afterwards = [other for other in holding if other.id not in claims] + [spec]
    return fits(spec, holding) and all(fits(other, afterwards) for other in promised)


def may_park(schedule: Schedule, turn: Turn) -> bool:
    """Whether it fits while it parks, and is out of the way afterwards."""
    remains = turn.parked_need
    need = turn.spec.need or {}
    if remains is None or turn.unload_reason or turn.claimed_by is None:
        return False
    others = [other for other in schedule.turns.values() if other is not turn]
    meanwhile = [replace(turn.spec, need=larger(need, remains)), *(t.spec for t in others)]
    grown = {device for device, size in remains.items() if size > need.get(device, 0)}
    staying = [
        t.spec for t in others if not (t.leaving or t.must_go or t.spec.id == turn.claimed_by)
    ]
    staying.append(turn.spec.parked(remains))
    has_room = not grown & eviction.overfull(meanwhile, schedule.limits.budget)
    follower = schedule.spec_to_start(turn.claimed_by)
    return has_room and eviction.fits_beside(follower, staying, schedule.limits)
