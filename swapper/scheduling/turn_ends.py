"""When a model's turn stops accepting requests, and when it ends. Pure."""

import math

from swapper.scheduling import hold_turns
from swapper.scheduling.state import Schedule, Turn

FOLLOWER_WAIT = 1.0  # seconds for a request to arrive that its key's concurrency has held back


def is_open(schedule: Schedule, turn: Turn, now: float) -> bool:
    """Whether the turn still accepts requests."""
    if turn.claimed_by is None or turn.unload_reason:
        return not turn.leaving
    return now < _closes_at(schedule, turn)


def is_in_others_way(schedule: Schedule, name: str) -> bool:
    """Whether a turn that has closed must leave its backlog for its next one."""
    return len(schedule.callers) > 1 and bool(schedule.waits) and not schedule.models[name].removed


def next_change(schedule: Schedule, name: str) -> float:
    """When the turn ends or closes, if nothing happens before."""
    turn = schedule.turns[name]
    is_held = turn.claimed_by and not (turn.unload_reason or turn.has_recalled)
    if is_held and turn.phase == "ready" and turn.admitted and is_in_others_way(schedule, name):
        return _closes_at(schedule, turn)
    return idle_until(schedule, name)


def idle_until(schedule: Schedule, name: str) -> float:
    """When the model's turn ends if no further request comes for it."""
    turn = schedule.turns[name]
    model = schedule.models[name]
    if turn.phase not in ("ready", "parked") or schedule.is_busy(turn):
        return math.inf
    if not turn.leaving:
        return math.inf if name in schedule.waits else schedule.expires_at(name)
    if turn.phase == "parked" or turn.is_unasked:
        return 0.0
    wait = schedule.waits.get(turn.claimed_by or "")
    if turn.unload_reason or wait is None or name in schedule.waits:
        return 0.0
    if turn.last_ticket and turn.last_ticket.followers:
        return model.last_used + FOLLOWER_WAIT
    return schedule.limits.holding.held_until(
        _closes_at(schedule, turn),
        _load_cost(schedule, turn),
        model.last_used,
        model.gap,
        wait.began_at,
    )


def _closes_at(schedule: Schedule, turn: Turn) -> float:
    name = turn.spec.id
    model = schedule.models[name]
    cost = _load_cost(schedule, turn)
    seconds = schedule.limits.holding.turn * cost
    ours = model.crowd.demand
    callers = schedule.callers
    is_shared = len(callers) > 1
    if turn.last_ticket and not ours.priority:  # its client may be between two requests
        ours = ours._replace(light=turn.last_ticket.caller.priority)
        is_shared |= turn.last_ticket.caller not in callers
    if is_shared:
        others = (other for other in schedule.waits if other != name)
        waiting = (schedule.models[other].crowd.demand for other in others)
        seconds = max(seconds, hold_turns.long_turn(ours, waiting) * _mean_swap(schedule, turn))
    return turn.ready_at + seconds


def _load_cost(schedule: Schedule, turn: Turn) -> float:
    """The waiting model's load, or the loaded one's until that is known."""
    waiting = schedule.models[turn.claimed_by or turn.spec.id]
    return waiting.start_seconds or schedule.models[turn.spec.id].load_seconds or 0.0


def _mean_swap(schedule: Schedule, turn: Turn) -> float:
    """Of the swap to the waiting model and the one back, each with its stop."""
    ours = schedule.models[turn.spec.id]
    theirs = schedule.models[turn.claimed_by or turn.spec.id]
    there = ours.stop_seconds + _load_cost(schedule, turn)
    back = theirs.stop_seconds + (ours.start_seconds or 0.0)
    return (there + back) / 2
