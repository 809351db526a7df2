"""The conversations that swapper remembers, in slots and in snapshots."""

import time
from collections.abc import Collection, Iterator
from typing import Any

import anyio

from swapper.cache.records import Forgetting, Record, Snapshot
from swapper.cache.slots.messages import ForgetAsked
from swapper.engines.launch import command_key
from swapper.errors import Refusal
from swapper.runtime.core import Runtime
from swapper.runtime.instance import Instance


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
        for slot in instance.pool.scheduler.slots if instance.pool else ():
            if slot.record and slot.record.scope.owner == owner:
                entry(name, slot.record, slot.used_at + clock_offset)["slot"] = slot.id
    return sorted(sessions.values(), key=lambda session: -session["last_used"])


def forgetting_of(owner: str, name: str | None, owners: Collection[str] | None) -> Forgetting:
    """Any key may forget what is left from before there were keys, or from a key that has gone.

    `owners` are those of today's keys. It is None in a cluster, where other nodes may have more.
    """
    return Forgetting(
        lambda other: other in (owner, "") or (owners is not None and other not in owners), name
    )


async def forget(runtime: Runtime, forgetting: Forgetting) -> int:
    """Returns how many conversations that was. Raises Refusal if a copy may be left on disk."""
    for call in runtime.calls.values():
        if call.conversation and forgetting.covers(call.owner, None, call.conversation.session):
            call.is_forgotten = True
    instances = list(runtime.instances.values())
    with anyio.CancelScope(shield=True):
        in_slots = {i: await i.pool.ask(ForgetAsked(forgetting)) for i in instances if i.pool}
        try:
            deleted = await runtime.store.forget(forgetting.covers_record)
        except OSError as error:
            raise Refusal(
                "not_forgotten",
                f"Not everything was forgotten: {error.filename} is still there "
                f"({error.strerror}). Mend that, and try again.",
            ) from None
    folders = {snapshot.path.parent for snapshot in deleted}
    for instance, found in in_slots.items():
        was_saved, limits = instance.folder in folders, instance.server.capabilities
        has_served = forgetting.name is None and any(map(forgetting.is_owner, instance.owners))
        if limits and limits.has_ram_cache and (found or was_saved or has_served):
            await _empty_ram_cache(runtime, instance)
    return len({snapshot.record.conversation for snapshot in deleted}.union(*in_slots.values()))


async def _empty_ram_cache(runtime: Runtime, instance: Instance) -> None:
    """llama-server has no route for that. A busy one stops when its replies have finished."""
    if runtime.instances.get(instance.model.id) is instance:
        runtime.restart(instance.model.id, "its RAM cache holds a forgotten conversation")
        if runtime.scheduler.turns[instance.model.id].phase == "stopping":
            await instance.gone.wait()
