"""The runtime's present state as plain data, for /api/status and all that shows it."""

import time
from collections import Counter
from typing import Any

from anyio.to_thread import run_sync

from swapper import __version__
from swapper.cache.slots.state import Slot
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.memory.budget import Setting
from swapper.memory.needs import Figures, Need, raised_to
from swapper.memory.plan import describe_plan
from swapper.runtime import explain
from swapper.runtime.abilities import context_of, kind_of
from swapper.runtime.core import Core
from swapper.runtime.history import History, why_no_snapshots
from swapper.scheduling.state import ModelState
from swapper.system.devices import HOST

LISTED_CALLS = 200


def describe_stopped(
    model: Model,
    config: Config,
    need: Need,
    figures: Figures | None = None,
    history: History | None = None,
    disk_problem: str = "",
) -> dict[str, Any]:
    """What can be said of a model without a process, and so also without a server."""
    history = history or History(doubt=engine_for(model).why_no_snapshots(with_doubts=True))
    disabled_reason = why_no_snapshots(model, history, config) or history.no_snapshots_reason
    disabled_reason = disabled_reason or disk_problem or history.stats.failure or None
    if not history.capabilities:
        disabled_reason = disabled_reason or history.doubt
    return {
        "id": model.id,
        "local": True,
        "aliases": list(model.aliases),
        "state": "stopped",
        "reason": "",
        "resident": model.resident,
        "queued": 0,
        "in_flight": 0,
        "loads": history.loads,
        "load_progress": None,
        "downloaded_bytes": None,
        "average_reply_seconds": None,
        "memory": need.memory or {},
        "memory_source": need.source,
        "degraded": history.sizing.degraded,
        "context": context_of(model, history, figures),
        "kind": kind_of(model, history),
        "slots": [],
        "open_port": history.is_port_open,
        "snapshots": {"enabled": disabled_reason is None, "reason": disabled_reason or ""},
    }


def _load_progress(model: ModelState) -> float | None:
    """From 0 to nearly 1, going by its last load."""
    if model.turn is None or model.turn.phase != "starting" or not model.start_seconds:
        return None
    return min(0.99, (time.monotonic() - model.turn.started_at) / model.start_seconds)


def _memory(core: Core, model: Model) -> Need:
    """What it is counted for, or what it has really taken where that is more."""
    need, turn = core.accountant.need(model), core.scheduler.turns.get(model.id)
    if turn and turn.phase == "parked":
        return Need(dict(turn.spec.need or {}), "measured")
    if turn and turn.spec.need is not None:
        need = Need(dict(turn.spec.need), need.source)
    return raised_to(need, core.accountant.taken_by(model))


def _describe_slot(slot: Slot, owner: str | None) -> dict[str, Any]:
    is_shown = owner is None or (not slot.busy and slot.record and slot.record.scope.owner == owner)
    return {
        "id": slot.id,
        "busy": slot.busy,
        "tokens": slot.tokens if is_shown else 0,
        "tags": sorted(slot.tags),
        "session": slot.record.conversation if slot.record and is_shown else None,
    }


def describe_models(core: Core, owner: str | None) -> list[dict[str, Any]]:
    calls = (call for call in core.calls.values() if not call.progress.node)
    counts = Counter((call.model, call.is_running) for call in calls)
    described = []
    for name in dict.fromkeys([*core.config.models, *core.instances]):
        history, state = core.histories[name], core.scheduler.models[name]
        instance = core.instances.get(name)
        model = core.as_run(name) if name in core.config.models else core.instances[name].model
        need, problem = _memory(core, model), core.store.problem(model)
        figures = core.accountant.figures.get(name)
        entry = describe_stopped(model, core.config, need, figures, history, problem)
        reasons = {"failed": history.failure, "parked": core.stop_reasons.get(name, "")}
        downloaded = instance.download.size if instance else None
        entry |= {
            "state": state.state,
            "reason": explain.state_reason(state, reasons.get(state.state, "")),
            "queued": counts[name, False],
            "in_flight": counts[name, True],
            "load_progress": None if downloaded is not None else _load_progress(state),
            "downloaded_bytes": downloaded,
            "average_reply_seconds": core.activity.average_reply_seconds(name),
            "slots": [_describe_slot(slot, owner) for slot in (instance.slots if instance else ())],
        }
        described.append(entry)
    return described


def describe_pause(core: Core) -> dict[str, Any]:
    pause = core.pauses.current
    until = pause.until if pause and not pause.is_over else None
    return {"paused": bool(pause and not pause.is_over), "paused_until": until}


def describe(core: Core, owner: str | None = None) -> dict[str, Any]:
    """With an owner, it has no request or conversation of any other."""
    scheduler, store, now = core.scheduler, core.store, time.monotonic()
    models, budget = describe_models(core, owner), core.accountant.budget or {}
    used = sum((Counter(m["memory"]) for m in models if m["id"] in scheduler.turns), Counter[str]())
    totals = {device.name: device.total for device in core.accountant.devices}
    calls = [call for call in core.calls.values() if owner in (None, call.owner)]
    waiting = [call for call in calls if not call.is_running]
    running = [call for call in calls if call.is_running]
    unusable = [group for group in store.index.groups if store.usability.why_not(group.first)]
    return {
        "version": __version__,
        "node": core.node,
        "now": time.time(),
        **describe_pause(core),
        "memory": {
            device: {
                "budget": budget.get(device, totals.get(device)),
                "used": used.get(device, 0),
                "snapshots": store.ram.size if device == HOST else 0,
                "total": totals.get(device),
                "limited": device in budget,
            }
            for device in {**totals, **budget}
        },
        "models": models,
        "unusable": core.config.unusable,
        "queue": [
            {
                "id": call.progress.number,
                "model": call.model,
                "key": call.key_name or None,
                "seconds": now - call.arrived_at,
                "waiting_for": explain.waiting_reason(call, scheduler, core.instances),
            }
            for call in waiting[:LISTED_CALLS]
        ],
        "running": [call.describe() for call in running[:LISTED_CALLS]],
        "totals": core.activity.totals_of(owner),
        "snapshots": {
            "count": len(store),
            "bytes": store.index.disk_bytes,
            "unusable_count": sum(len(group.by_use) for group in unusable),
            "unusable_bytes": sum(group.size for group in unusable),
            "max_bytes": store.settings.max_size,
            "bytes_written": store.written,
            "problem": store.problem(),
            "memory": {
                "count": len(store.index.in_ram),
                "bytes": store.ram.size,
                "max_bytes": store.ram.limit,
                "problem": store.ram.problem,
            },
        },
    }


async def plan(core: Core, only: str | None, setting: Setting) -> dict[str, Any]:
    await core.accountant.refresh()
    models = [core.as_run(name) for name in core.config.models]
    examined = [(m, await core.accountant.examine(m, precise=m.id == only)) for m in models]
    return await run_sync(describe_plan, core.accountant, examined, only, setting)
