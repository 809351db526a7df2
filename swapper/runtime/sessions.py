"""The conversations that swapper remembers, in slots and in snapshots."""

import gc
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import anyio

from swapper.cache.prompts import opening_words
from swapper.cache.records import Left, Record, Snapshot, ToForget
from swapper.cache.slots.messages import ForgetAsked, SaveAsked
from swapper.cache.slots.state import Cached
from swapper.cache.snapshots import node_transfer
from swapper.runtime.core import Core
from swapper.runtime.instance import Instance
from swapper.runtime.leases import Requests

MOST_OF_ONE = 8  # more snapshots than a conversation ever has
RECENT_SNAPSHOTS = 256  # of each model, which other nodes can have


def list_sessions(
    core: Core, owner: str, *, with_text: bool, limit: int | None = None
) -> list[dict[str, Any]]:
    sessions: dict[tuple[str | None, str], dict[str, Any]] = {}

    def entry(model: str | None, record: Record, used_at: float) -> dict[str, Any]:
        blank = {"slot": None, "snapshots": 0, "bytes": 0, "memory_bytes": 0, "last_used": 0.0}
        found = sessions.setdefault((model, record.conversation), blank | {"unusable": ""})
        if used_at >= found["last_used"]:
            names = {"id": record.conversation, "session": record.session, "model": model}
            found.update(names, tokens=record.tokens, tokens_exact=True, last_used=used_at)
            found["opening"] = record.text
        return found

    model_of = core.store.model_of(map(core.as_run, core.config.models))
    usability = core.store.usability
    for group in (g for g in core.store.index.groups if g.first.record.scope.owner == owner):
        model = usability.model_of(group.first) or model_of(group.first)
        unusable = usability.why_not(group.first)
        for snapshot in itertools.islice(reversed(group.by_use), limit and limit * MOST_OF_ONE):
            if core.store.is_withheld(snapshot.record):
                continue
            found = entry(model, snapshot.record, snapshot.used_at)
            found["unusable"] = unusable if found["unusable"] or not found["snapshots"] else ""
            found["snapshots"] += 1
            found["bytes"] += snapshot.size
            found["memory_bytes"] += snapshot.size * snapshot.is_in_ram
    clock_offset = time.time() - time.monotonic()
    for name, instance in core.instances.items():
        for slot in instance.slots:
            if isinstance(held := slot.contents, Cached) and held.record.scope.owner == owner:
                found = entry(name, held.record, slot.used_at + clock_offset)
                found.update(slot=slot.id, unusable="")
                found["tokens_exact"] = held.is_counted or found["tokens"] != held.record.tokens
    latest = sorted(sessions.values(), key=lambda session: -session["last_used"])[:limit]
    return [s | {"opening": opening_words(s["opening"]) if with_text else None} for s in latest]


async def forget(
    core: Core, requests: Requests, to_forget: ToForget
) -> tuple[set[str], list[Left]]:
    """Returns the conversations' ids, and what other swappers have of their like.

    Raises OSError if a copy may be left on the disk.
    """
    found = await _erase(core, requests, to_forget)
    gc.collect()  # a request that ended with an error may linger in a reference cycle
    return found


def withhold(core: Core, is_withheld: Callable[[Record], bool]) -> None:
    """From now on, a snapshot is neither listed, offered nor restored while this holds for it."""
    core.store.withheld.append(is_withheld)


async def _erase(
    core: Core, requests: Requests, to_forget: ToForget
) -> tuple[set[str], list[Left]]:
    requests.forget(to_forget)
    instances = list(core.instances.values())
    core.store.withheld.append(to_forget.covers_record)
    try:
        with anyio.CancelScope(shield=True):
            in_slots = {i: await i.pool.ask(ForgetAsked(to_forget)) for i in instances if i.pool}
            deleted, left = await core.store.forget(to_forget.covers_record)
    finally:
        core.store.withheld.remove(to_forget.covers_record)
    for instance, found in in_slots.items():
        was_saved = any(map(core.store.model_of([instance.model]), deleted))
        limits = instance.server.capabilities
        started = instance.started_at + time.time() - time.monotonic()
        has_served = any(to_forget.covers(owner, None, None, started) for owner in instance.owners)
        if limits and limits.has_ram_cache and (found or was_saved or has_served):
            await _empty_ram_cache(core, instance)
    return {snapshot.record.conversation for snapshot in deleted}.union(*in_slots.values()), left


async def _empty_ram_cache(core: Core, instance: Instance) -> None:
    """llama-server has no route for that. A busy one stops when its replies have finished."""
    if core.instances.get(instance.model.id) is instance:
        core.restart(instance.model.id, "its RAM cache holds a forgotten conversation")
        if core.scheduler.turns[instance.model.id].phase == "stopping":
            await instance.gone.wait()


def recent_snapshots(core: Core, name: str) -> Iterator[Snapshot]:
    found = core.store.index.in_folder(core.store.folder_of(core.as_run(name)))
    kept = (s for s in found if not s.superseded and core.store.is_offered(s))
    return itertools.islice(kept, RECENT_SNAPSHOTS)


async def export_snapshot(
    core: Core, name: str, identity: str | None, rank: Callable[[Record], int]
) -> AsyncIterator[bytes] | None:
    """The one that ranks highest above 0. If that is only in a slot, it is saved first."""

    def best() -> Snapshot | None:
        found = recent_snapshots(core, name) if name in core.config.models else ()
        usable = (s for s in found if identity in (None, s.identity) and rank(s.record))
        return max(usable, key=lambda s: (rank(s.record), s.record.rewound), default=None)

    if (instance := core.instances.get(name)) and instance.pool:
        to_beat = rank(saved.record) if (saved := best()) else 0
        await instance.pool.ask(SaveAsked(lambda record: rank(record) > to_beat))
    found = best()
    return (
        node_transfer.send(core.store, found) if found and await core.store.verify(found) else None
    )


async def import_snapshot(
    core: Core, name: str, chunks: AsyncIterator[bytes], is_forgotten: Callable[[Record], bool]
) -> bool:
    """Raises OSError and ValueError."""
    model, began = core.as_run(name), time.monotonic()
    if kept := await node_transfer.receive(core.store, model, chunks, is_forgotten):
        core.store.announce(name, "fetched", kept, time.monotonic() - began)
    return kept is not None
