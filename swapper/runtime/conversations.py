"""The conversations that swapper remembers, in slots and in snapshots."""

import time
from collections.abc import Iterator
from typing import Any

from swapper.backends.identity import command_key
from swapper.runtime.core import Runtime
from swapper.sessions.records import Record, Snapshot


def _snapshots(runtime: Runtime) -> Iterator[tuple[str | None, Snapshot]]:
    """Each snapshot, with its model unless it was made by a command that is no longer in use."""
    models = map(runtime.as_run, runtime.config.models)
    names = {runtime.store.folder_if_open(command_key(model)): model.id for model in models}
    return ((names.get(snapshot.path.parent), snapshot) for snapshot in runtime.store)


def list_sessions(runtime: Runtime, owner: str) -> list[dict[str, Any]]:
    sessions: dict[tuple[str | None, str], dict[str, Any]] = {}

    def entry(model: str | None, record: Record, used_at: float) -> dict[str, Any]:
        blank = {"slot": None, "snapshots": 0, "bytes": 0, "last_used": 0.0}
        found = sessions.setdefault((model, record.conversation), blank)
        if used_at >= found["last_used"]:
            found |= {
                "id": record.conversation,
                "session": record.session,
                "model": model,
                "tokens": record.tokens,
                "last_used": used_at,
            }
        return found

    for model, snapshot in _snapshots(runtime):
        if snapshot.record.scope.owner == owner:
            found = entry(model, snapshot.record, snapshot.used_at)
            found["snapshots"] += 1
            found["bytes"] += snapshot.size
    clock_offset = time.time() - time.monotonic()
    for name, instance in runtime.instances.items():
        for slot in instance.pool.slots if instance.pool else ():
            if slot.record and slot.record.scope.owner == owner:
                entry(name, slot.record, slot.used_at + clock_offset)["slot"] = slot.id
    return sorted(sessions.values(), key=lambda session: -session["last_used"])


async def forget(runtime: Runtime, owner: str, name: str | None) -> int:
    """Forget the sessions with this id or name, or all of the owner's. Returns how many."""

    def is_meant(record: Record) -> bool:
        named = name is None or name in (record.conversation, record.session)
        return named and record.scope.owner == owner

    before = list_sessions(runtime, owner)
    for instance in runtime.instances.values():
        if instance.pool:
            instance.pool.forget(is_meant)
    for snapshot in list(runtime.store):
        if is_meant(snapshot.record):
            runtime.store.discard(snapshot)
    await runtime.store.flush()
    return sum(name is None or name in (found["id"], found["session"]) for found in before)
