"""The runtime's present state as plain data, for /api/status and all that shows it."""

import time
from collections import Counter
from typing import Any

from swapper.backends import flags
from swapper.backends.flags import Flags
from swapper.config.types import Config, Model
from swapper.memory.accountant import Need, declared_need
from swapper.runtime import explain
from swapper.runtime.core import Runtime
from swapper.runtime.history import History
from swapper.runtime.instance import known_obstacle


def describe_stopped(model: Model, config: Config, history: History, need: Need) -> dict[str, Any]:
    """What can be said of a model without a process, and so also without a server."""
    obstacle = known_obstacle(model, history, config) or history.snapshot_obstacle
    return {
        "id": model.id,
        "aliases": list(model.aliases),
        "state": "stopped",
        "reason": "",
        "resident": model.resident,
        "queued": 0,
        "in_flight": 0,
        "loads": history.loads,
        "memory": need.memory or {},
        "memory_source": need.source,
        "context": history.profile.context if history.profile else _context_in_flags(model),
        "slots": [],
        "snapshots": {"enabled": obstacle is None, "reason": obstacle or ""},
    }


def _context_in_flags(model: Model) -> int | None:
    command = Flags.of(model)
    context, slots = command.number(flags.CONTEXT), command.number(flags.PARALLEL) or 1
    return (context // (1 if command.shares_pool else slots) or None) if context else None


def describe_models(runtime: Runtime) -> list[dict[str, Any]]:
    counts = Counter((call.model, call.phase == "running") for call in runtime.calls.values())
    leaving = {name: instance.model for name, instance in runtime.instances.items()}
    described = []
    for name, model in {**runtime.config.models, **leaving, **runtime.config.models}.items():
        history, state = runtime.histories[name], runtime.scheduler.models[name]
        entry = describe_stopped(model, runtime.config, history, declared_need(model))
        pool = runtime.instances[name].pool if name in runtime.instances else None
        entry |= {
            "state": state.state,
            "reason": explain.state_reason(state, history.failure * (state.state == "failed")),
            "queued": counts[name, False],
            "in_flight": counts[name, True],
            "slots": [
                {
                    "id": slot.id,
                    "busy": slot.busy,
                    "tokens": slot.tokens,
                    "tags": sorted(slot.tags),
                    "session": slot.record and slot.record.conversation,
                }
                for slot in (pool.slots if pool else ())
            ],
        }
        described.append(entry)
    return described


def describe(runtime: Runtime) -> dict[str, Any]:
    scheduler, store, now = runtime.scheduler, runtime.store, time.monotonic()
    used = scheduler.used()
    waiting = [call for call in runtime.calls.values() if call.phase != "running"]
    return {
        "memory": {
            device: {"budget": budget, "used": used.get(device, 0)}
            for device, budget in (scheduler.limits.budget or {}).items()
        },
        "models": describe_models(runtime),
        "queue": [
            {
                "id": call.number,
                "model": call.model,
                "seconds": now - call.arrived_at,
                "waiting_for": explain.waiting_reason(call, scheduler),
            }
            for call in waiting[:200]
        ],
        "snapshots": {
            "count": len(store),
            "bytes": store.size,
            "max_bytes": store.settings.max_size,
            "bytes_written": store.written,
        },
    }
