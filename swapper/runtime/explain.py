"""The scheduler's state and decisions, in words."""

from collections.abc import Iterable

from swapper.config.types import Model
from swapper.config.units import format_size
from swapper.errors import Refusal, model_failed, shutting_down, unknown
from swapper.memory.accountant import Accountant
from swapper.memory.fit_warnings import shortfall
from swapper.runtime.calls import Call
from swapper.runtime.models.managed import Models
from swapper.runtime.models.process import Process
from swapper.scheduling.eviction import overdrawn, usage
from swapper.scheduling.messages import Rejection
from swapper.scheduling.scheduler import Scheduler
from swapper.scheduling.state import ModelState


def rejection(why: Rejection, name: str, scheduler: Scheduler, failure: str, now: float) -> Refusal:
    if why == "shutting_down":
        return shutting_down()
    if why == "removed":
        return unknown("model", name, [n for n, m in scheduler.models.items() if not m.removed])
    model = scheduler.models[name]
    if (pause := model.retry_at - now) <= 0:
        return model_failed(name, failure)
    cause = f"{failure} It has failed {model.failures} times in a row"
    message = f"{cause}, so swapper will not start it again for {max(pause, 1):.0f} s."
    return model_failed(name, message, retry_after=pause)


def never_fits(model: Model, scheduler: Scheduler, accountant: Accountant) -> Refusal:
    spec = scheduler.models[model.id].spec
    residents = [turn.spec for turn in scheduler.turns.values() if turn.spec.resident]
    for pool in sorted(overdrawn([spec, *residents], scheduler.limits).keys() & spec.capacities):
        holders = _names([other.id for other in residents if pool in other.capacities])
        cause = f'it takes {spec.capacities[pool]} of the pool "{pool}", and {holders} must stay'
        fix = "Enlarge the pool, or remove `resident`"
        return Refusal("model_never_fits", f'Model "{model.id}" can never fit: {cause}. {fix}.')
    need = spec.need or {}
    budget = scheduler.limits.budget or {}
    held = usage(residents)
    cause = shortfall(need, budget, accountant.taken, held) or "a resident model is in its way"
    advice = accountant.advice(model, {d: size - held.get(d, 0) for d, size in budget.items()})
    fix = "remove `resident` from another model" if held else "correct the figure with `vram`"
    message = f'Model "{model.id}" can never fit: {cause}. {advice or "Make it smaller."}'
    return Refusal("model_never_fits", f"{message} Or raise `budget`, or {fix}.")


def state_reason(model: ModelState, stop_reason: str) -> str:
    turn = model.turn
    if model.state == "draining" and turn:
        return turn.unload_reason or f'"{turn.claimed_by}" needs its place'
    return stop_reason if model.state in ("stopping", "parked", "stopped", "failed") else ""


def is_in_line(call: Call, scheduler: Scheduler) -> bool:
    """Whether the call waits for others, and not for its own load or restore."""
    progress = call.progress
    if progress.phase == "slot" and progress.slot_ask:
        return progress.slot_ask.is_in_line
    if progress.phase == "held":
        return True
    turn = scheduler.turns.get(call.model)
    return not (turn and (turn.phase == "starting" or progress.number in turn.admitted))


def waiting_reason(call: Call, scheduler: Scheduler, models: Models) -> str:
    """What the call waits for. It completes the words "waiting for"."""
    progress = call.progress
    process = models[call.model].process
    if progress.phase == "held":
        return "its key's other requests, as that has used up its concurrency"
    if progress.phase == "fetching":
        return "its cache to come from another node"
    if progress.phase == "slot" and progress.slot_ask and process and process.cache:
        return process.cache.waiting_reason(progress.slot_ask)

    if scheduler.waits_for_slot(progress.number):
        return "a free slot"

    turn = scheduler.turns.get(call.model)
    if turn is None or (turn.phase == "parked" and not turn.leaving):
        wait = scheduler.waits.get(call.model)
        if wait and wait.behind:
            return _behind(list(wait.behind), scheduler, models)
        return "its model to start"
    if turn.phase == "parking":
        return "its model to park and wake again"
    if turn.phase == "starting":
        return f"its model to {_starting(process)}"
    if turn.claimed_by:
        return f'its model\'s next turn, after "{turn.claimed_by}"'
    return "its model to stop and start again"


def models_in_the_way(call: Call, scheduler: Scheduler) -> tuple[str, ...]:
    """Those whose running replies the call waits for."""
    if call.progress.phase not in ("queued", "slot"):
        return ()
    wait = scheduler.waits.get(call.model)
    return (call.model, *(wait.behind if wait else ()))


def whose_turn(call: Call, running: Iterable[Call], *, may_name: bool) -> list[str]:
    """The other callers among these, in words."""
    names = set()
    for other in running:
        if other.owner != call.owner:
            names.add((may_name and other.key_name) or "another caller")
        elif other.priority != call.priority:
            names.add(f"requests of {other.priority.name.lower()} priority")
    return sorted(names)


def _behind(others: list[str], scheduler: Scheduler, models: Models) -> str:
    """What the models are doing that are in a request's way."""
    running = [scheduler.turns[name] for name in others if name in scheduler.turns]
    if not running:
        return f"{_names(others)} to have a turn first"
    names = _names([turn.spec.id for turn in running])
    if replies := sum(len(turn.admitted) for turn in running):
        return f"{names} to finish {replies} {'reply' if replies == 1 else 'replies'}"
    if starting := [turn.spec.id for turn in running if turn.phase == "starting"]:
        return f"{names} to {_starting(models[starting[0]].process)} and have its turn"
    if any(turn.phase == "parking" for turn in running):
        return f"{names} to finish any jobs and park"
    return f"{names} to save and stop"


def _starting(process: Process | None) -> str:
    if process and process.life.stage == "waking":
        return "wake"
    size = process.downloaded_bytes if process else None
    return "load" if size is None else f"download ({format_size(size)} so far)"


def _names(names: list[str]) -> str:
    return " and ".join(f'"{name}"' for name in names)
