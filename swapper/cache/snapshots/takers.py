"""Working out which snapshots each model can take, and moving those into its folder."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from swapper.cache.records import Snapshot
from swapper.cache.snapshots import folders, shared_folders
from swapper.cache.snapshots.holdings import Holdings
from swapper.cache.snapshots.room import Room
from swapper.cache.snapshots.tenancy import Tenancy
from swapper.cache.snapshots.usability import Taker, Usability
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.engines.base import Provenance
from swapper.engines.origin import Origin, Parts
from swapper.system import presence
from swapper.system.hashing import owner_for


@dataclass(frozen=True)
class Identified:
    """What a running server's snapshots go by."""

    identity: str
    origin: Origin
    earlier: frozenset[str]  # the identities that it had in releases which stored no origin

    def fits(self, snapshot: Snapshot) -> bool:
        if snapshot.identity == self.identity or snapshot.identity in self.earlier:
            return True
        return self.origin.matches(snapshot.origin)


class Takers:
    """The owner of the holdings' `usability`, which follows the config and each start."""

    def __init__(self, holdings: Holdings, room: Room, tenancy: Tenancy) -> None:
        self._holdings = holdings
        self._room = room
        self._tenancy = tenancy
        self._unsigned: set[str] = set()  # commands whose snapshots could be anybody's

    @property
    def _known(self) -> Mapping[str, Taker]:
        return self._holdings.usability.takers or {}

    def _set(self, model: Model, taker: Taker) -> None:
        if model.id in self._known:
            takers = {**self._known, model.id: taker}
            self._holdings.usability = replace(self._holdings.usability, takers=takers)

    def move_in(self) -> None:
        """Become a tenant, and fetch this config's snapshots from earlier releases. It blocks."""
        found = shared_folders.scan(self._tenancy.root)
        with contextlib.suppress(OSError):  # `look` tells why the root can't be written
            self._tenancy.hold()
            shared_folders.move_in(shared_folders.own_among(found, self._tenancy), self._tenancy)
        unsigned = (s.path for s in found if not s.maker and presence.exists(s.path))
        self._unsigned = {folders.key_of(path.parent) for path in unsigned}

    # From a model's command

    def note_models(self, config: Config, models: list[Model]) -> None:
        """Take on a config at once, with what is known of the commands that haven't changed."""
        takers = {}
        for model in models:
            folder = self._holdings.folder_of(model)
            taker = self._known.get(model.id)
            if taker is None or taker.folder != folder:
                taker = Taker(folder)
            takers[model.id] = taker
        owners = None
        if not config.cluster:
            owners = {owner_for(key) for key in config.api_keys} or {""}
        self._holdings.usability = Usability(takers, owners)

    async def survey(self, model: Model) -> str | None:
        """Look at a command's files. Returns why a start may find it without snapshots."""

        def look() -> tuple[Parts | None, str | None]:
            engine = engine_for(model)
            return engine.cache_parts(), engine.why_no_snapshots(with_doubts=True)

        before = self._known.get(model.id)
        command, doubt = await run_sync(look)
        is_current = before is self._known.get(model.id)
        if before and is_current and command not in (None, before.command):
            self._set(model, Taker(before.folder, command))
        return doubt

    # From its running server

    async def identify(self, provenance: Provenance, *, portable: bool) -> Identified:
        """Find out what a running server's snapshots go by. Raises Unseen."""
        firsts = (group.first for group in self._holdings.index.groups)
        keys = {folders.key_of(s.path.parent) for s in firsts if s.origin is None} | self._unsigned

        def look() -> Identified:
            origin = provenance.origin()
            earlier: frozenset[str] = frozenset()
            if keys:
                earlier = frozenset(provenance.earlier_identities(keys, portable=portable))
            identity = provenance.portable_identity() if portable else origin.identity
            return Identified(identity, origin, earlier)

        return await run_sync(look, abandon_on_cancel=True)

    async def take_over(self, model: Model, identified: Identified) -> None:
        """Give the model the snapshots that were made the same way under an earlier command."""
        folder = self._holdings.folder_of(model)
        others = {name: taker for name, taker in self._known.items() if taker.folder != folder}
        their_folders = {taker.folder for taker in others.values()}

        def is_anothers(snapshot: Snapshot) -> bool:
            if snapshot.path.parent in their_folders:
                return True
            name = snapshot.origin.model if snapshot.origin else ""
            is_awaited = name in others and others[name].may_take(snapshot, name)
            return is_awaited and snapshot.path.parent != folder

        def is_due(snapshot: Snapshot) -> bool:
            is_in_place = snapshot.path.parent == folder and snapshot.identity == identity
            is_described = is_in_place and snapshot.origin is not None
            return identified.fits(snapshot) and not is_described and not is_anothers(snapshot)

        identity = identified.identity
        origin = identified.origin
        if self._unsigned:
            await self._take_in_unsigned(identified.fits)
        groups = self._holdings.index.groups
        due = [snapshot for group in groups if is_due(group.first) for snapshot in group.by_use]
        if due:
            await self._adopt(due, folder, identified)
        self._set(model, Taker(folder, origin.command, origin, identity))

    async def _take_in_unsigned(self, fits: Callable[[Snapshot], bool]) -> None:
        """Take those of the first release's snapshots that have turned out to fit a model."""
        holdings = self._holdings
        with anyio.CancelScope(shield=True):
            async with holdings.claims.claiming, holdings.disk.busy:
                moved = await run_sync(shared_folders.move_in_unsigned, fits, self._tenancy)
                holdings.index.add(moved)

    async def _adopt(self, snapshots: list[Snapshot], folder: Path, maker: Identified) -> None:
        """Put snapshots in a server's folder, described as made by that server."""
        holdings = self._holdings
        with anyio.CancelScope(shield=True):
            async with self._room.moving:
                await holdings.disk.flush()
                async with holdings.claims.claiming, holdings.disk.busy:
                    moved = {}
                    for old in snapshots:
                        if old not in holdings:
                            continue
                        path = folder / old.path.name
                        new = replace(old, path=path, identity=maker.identity, origin=maker.origin)
                        has_moved = await holdings.tier_of(old).move(old, new)
                        if has_moved or old.path == new.path:  # a read-only disk still restores
                            moved[old] = new
                    self._swap_in(moved)

    def _swap_in(self, moved: dict[Snapshot, Snapshot]) -> None:
        """Replace snapshots in the index all at once, as it is sorted after each addition."""
        kept = []
        for old, new in moved.items():
            if old in self._holdings:
                self._holdings.index.remove(old)
                kept.append(new)
            else:  # it was discarded meanwhile
                self._holdings.tier_of(new).drop(new)
        self._holdings.index.add(kept)
