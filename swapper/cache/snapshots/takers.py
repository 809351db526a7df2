"""Working out which snapshots each model can take: from its command, and again at each start."""

from dataclasses import replace

from anyio.to_thread import run_sync

from swapper.cache.records import Snapshot
from swapper.cache.snapshots.store import Store
from swapper.cache.snapshots.usability import Taker, Usability
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.engines.base import Provenance
from swapper.engines.origin import Origin, Parts
from swapper.system.hashing import owner_for


def note_config(store: Store, config: Config, models: list[Model]) -> None:
    """At once, with what is known already of commands that haven't changed."""
    known, takers = store.usability.takers or {}, {}
    for model in models:
        taker, folder = known.get(model.id), store.folder_of(model)
        takers[model.id] = taker if taker and taker.folder == folder else Taker(folder)
    owners = None if config.cluster else {*map(owner_for, config.api_keys)} or {""}
    store.usability = Usability(takers, owners)


async def survey(store: Store, model: Model) -> str | None:
    """Look at the command's files. Returns why a start may find it without snapshots."""

    def look() -> tuple[Parts | None, str | None]:
        engine = engine_for(model)
        return engine.cache_parts(), engine.why_no_snapshots(with_doubts=True)

    before = (store.usability.takers or {}).get(model.id)
    command, doubt = await run_sync(look)
    is_current = before is (store.usability.takers or {}).get(model.id)
    if before and is_current and command not in (None, before.command):
        _set(store, model, Taker(before.folder, command))
    return doubt


async def identify(
    store: Store, provenance: Provenance, *, portable: bool
) -> tuple[str, Origin, set[str]]:
    """The identity of a running server's snapshots, and those of any that lack an origin."""
    keys = store.commands_without_origin()

    def look() -> tuple[str, Origin, set[str]]:
        origin = provenance.origin()
        earlier = {*provenance.earlier_identities(keys, portable=portable)} if keys else set()
        return provenance.portable_identity() if portable else origin.identity, origin, earlier

    return await run_sync(look, abandon_on_cancel=True)


async def take_over(
    store: Store, model: Model, identity: str, origin: Origin, earlier: set[str]
) -> None:
    """Give the model the snapshots that were made the same way under an earlier command."""
    folder, takers = store.folder_of(model), store.usability.takers or {}
    others = {name: taker for name, taker in takers.items() if taker.folder != folder}
    their_folders = {taker.folder for taker in others.values()}

    def fits(snapshot: Snapshot) -> bool:
        return snapshot.identity in {identity, *earlier} or origin.matches(snapshot.origin)

    def is_anothers(snapshot: Snapshot) -> bool:
        name = snapshot.origin.model if snapshot.origin else ""
        is_awaited = name in others and others[name].may_take(snapshot, name)
        return snapshot.path.parent in their_folders or (
            is_awaited and snapshot.path.parent != folder
        )

    def is_due(snapshot: Snapshot) -> bool:
        is_in_place = (snapshot.path.parent, snapshot.identity) == (folder, identity)
        is_described = is_in_place and snapshot.origin is not None
        return fits(snapshot) and not is_described and not is_anothers(snapshot)

    await store.take_in(fits)
    due = [s for group in store.index.groups if is_due(group.first) for s in group.by_use]
    await store.adopt(due, folder, identity, origin)
    _set(store, model, Taker(folder, origin.command, origin, identity))


def _set(store: Store, model: Model, taker: Taker) -> None:
    if model.id in (takers := store.usability.takers or {}):
        store.usability = replace(store.usability, takers={**takers, model.id: taker})
