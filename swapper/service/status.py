"""The runtime's present state as plain data, for /api/status and all that shows it."""

import time
from collections import Counter
from typing import Any

from swapper import __version__
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.memory.needs import Need, raised_to
from swapper.runtime import explain
from swapper.runtime.core import Runtime
from swapper.runtime.history import History, why_no_snapshots
from swapper.scheduling.state import ModelState

LISTED_CALLS = 200


def describe_stopped(
    model: Model, config: Config, history: History, need: Need, disk_problem: str = ""
) -> dict[str, Any]:
    """What can be said of a model without a process, and so also without a server."""
    disabled_reason = why_no_snapshots(model, history, config) or history.no_snapshots_reason
    disabled_reason = disabled_reason or disk_problem or history.stats.failure or None
    if not history.capabilities:
        disabled_reason = disabled_reason or engine_for(model).why_no_snapshots(with_doubts=True)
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
        "average_reply_seconds": None,
        "memory": need.memory or {},
        "memory_source": need.source,
        "degraded": history.sizing.degraded,
        "context": engine_for(model).size().context
        or (history.capabilities and history.capabilities.context),
        "slots": [],
        "snapshots": {"enabled": disabled_reason is None, "reason": disabled_reason or ""},
    }


def _load_progress(model: ModelState) -> float | None:
    """From 0 to nearly 1, going by its last load."""
    if model.turn is None or model.turn.phase != "starting" or not model.load_seconds:
        return None
    return min(0.99, (time.monotonic() - model.turn.started_at) / model.load_seconds)


def _memory(runtime: Runtime, model: Model) -> Need:
    """What it is counted for, or what it has really taken where that is more."""
    need, turn = runtime.accountant.need(model), runtime.scheduler.turns.get(model.id)
    if turn and turn.spec.need is not None:
        need = Need(dict(turn.spec.need), need.source)
    return raised_to(need, runtime.accountant.taken_by(model))


def describe_models(runtime: Runtime) -> list[dict[str, Any]]:
    counts = Counter(
        (call.model, call.phase == "running") for call in runtime.calls.values() if not call.node
    )
    leaving = {
        name: instance.model
        for name, instance in runtime.instances.items()
        if name not in runtime.config.models
    }
    described, store = [], runtime.store
    for name, model in (runtime.config.models | leaving).items():
        history, state = runtime.histories[name], runtime.scheduler.models[name]
        model = history.sizing.applied_to(model)
        pool = runtime.instances[name].pool if name in runtime.instances else None
        problem = store.problem((pool and runtime.instances[name].folder) or store.root)
        entry = describe_stopped(model, runtime.config, history, _memory(runtime, model), problem)
        entry |= {
            "state": state.state,
            "reason": explain.state_reason(state, history.failure * (state.state == "failed")),
            "context": history.capabilities.context
            if pool and history.capabilities
            else entry["context"],
            "queued": counts[name, False],
            "in_flight": counts[name, True],
            "load_progress": _load_progress(state),
            "average_reply_seconds": runtime.activity.average_reply_seconds(name),
            "slots": [
                {
                    "id": slot.id,
                    "busy": slot.busy,
                    "tokens": slot.tokens,
                    "tags": sorted(slot.tags),
                    "session": slot.record and slot.record.conversation,
                }
                for slot in (pool.scheduler.slots if pool else ())
            ],
        }
        described.append(entry)
    return described


def describe(runtime: Runtime) -> dict[str, Any]:
    scheduler, store, now = runtime.scheduler, runtime.store, time.monotonic()
    models, budget = describe_models(runtime), runtime.accountant.budget or {}
    used = sum((Counter(m["memory"]) for m in models if m["id"] in scheduler.turns), Counter[str]())
    totals = {device.name: device.total for device in runtime.accountant.devices}
    waiting = [call for call in runtime.calls.values() if call.phase != "running"]
    running = [call for call in runtime.calls.values() if call.phase == "running"]
    return {
        "version": __version__,
        "node": runtime.node,
        "now": time.time(),
        "memory": {
            device: {
                "budget": budget.get(device, totals.get(device)),
                "used": used.get(device, 0),
                "total": totals.get(device),
                "limited": device in budget,
            }
            for device in totals | budget
        },
        "models": models,
        "queue": [
            {
                "id": call.number,
                "model": call.model,
                "seconds": now - call.arrived_at,
                "waiting_for": explain.waiting_reason(call, scheduler),
            }
            for call in waiting[:LISTED_CALLS]
        ],
        "running": [call.describe() for call in running[:LISTED_CALLS]],
        "totals": dict(runtime.activity.totals),
        "snapshots": {
            "count": len(store),
            "bytes": store.size,
            "max_bytes": store.settings.max_size,
            "bytes_written": store.written,
            "problem": store.problem(),
        },
    }
