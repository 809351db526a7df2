"""The scheduler's state and decisions, in words."""

from collections.abc import Mapping

from swapper.cache.slots.state import FREE_SLOT, POOL_ROOM, PREPARING
from swapper.config.types import Model
from swapper.config.units import format_size
from swapper.errors import Refusal, model_failed, shutting_down, unknown
from swapper.memory.accountant import Accountant
from swapper.memory.fit_warnings import shortfall
from swapper.runtime.calls import Call
from swapper.runtime.instance import Instance
from swapper.scheduling.eviction import usage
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
    need, budget = scheduler.models[model.id].spec.need or {}, scheduler.limits.budget or {}
    held = usage(turn.spec for turn in scheduler.turns.values() if turn.spec.resident)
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
    """Whether it waits for others, and not for its own load or restore."""
    progress, turn = call.progress, scheduler.turns.get(call.model)
    if progress.phase == "slot" and progress.slot_request:
        return progress.slot_request.waits_for != PREPARING
    return not (turn and (turn.phase == "starting" or progress.number in turn.admitted))


def waiting_reason(call: Call, scheduler: Scheduler, instances: Mapping[str, Instance]) -> str:
    """What the call waits for. It completes the words "waiting for"."""
    if call.progress.phase == "fetching":
        return "its cache to come from another node"
    if call.progress.phase == "slot" and call.progress.slot_request:
        reason, instance = call.progress.slot_request.waits_for, instances.get(call.model)
        is_behind = instance and instance.pool and instance.pool.scheduler.is_pool_full
        if reason == FREE_SLOT and instance and not any(slot.busy for slot in instance.slots):
            return PREPARING
        return POOL_ROOM if is_behind and reason == FREE_SLOT else reason
    turn, wait = scheduler.turns.get(call.model), scheduler.waits.get(call.model)
    if turn and turn.phase == "parked" and not turn.leaving:
        turn = None  # it waits as a stopped one does
    if turn and turn.phase == "parking":
        return "its model to park and wake again"
    if turn and turn.phase == "starting":
        return f"its model to {_starting(instances.get(call.model))}"
    if turn and turn.claimed_by:
        return f'its model\'s next turn, after "{turn.claimed_by}"'
    if turn:
        return "its model to stop and start again"
    if wait is None or not wait.behind:
        return "its model to start"
    running = [scheduler.turns[name] for name in wait.behind if name in scheduler.turns]
    if not running:
        return f"{_names(list(wait.behind))} to have a turn first"
    names = _names([turn.spec.id for turn in running])
    if replies := sum(len(turn.admitted) for turn in running):
        return f"{names} to finish {replies} {'reply' if replies == 1 else 'replies'}"
    if starting := [turn.spec.id for turn in running if turn.phase == "starting"]:
        return f"{names} to {_starting(instances.get(starting[0]))} and have its turn"
    if any(turn.phase == "parking" for turn in running):
        return f"{names} to finish any jobs and park"
    return f"{names} to save and stop"


def _starting(instance: Instance | None) -> str:
    if instance and instance.is_waking:
        return "wake"
    size = instance.download.size if instance else None
    return "load" if size is None else f"download ({format_size(size)} so far)"


def _names(names: list[str]) -> str:
    return " and ".join(f'"{name}"' for name in names)
