"""The snapshot store: which snapshots exist, in RAM and on the disk, and who may take each."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from weakref import WeakSet

import anyio
from anyio.to_thread import run_sync

from swapper.cache.prompts import Prompt
from swapper.cache.records import MOST_FAILED_RESTORES, Left, Offer, Record, Snapshot
from swapper.cache.snapshots import files, folders, neighbours, shared_folders
from swapper.cache.snapshots.claims import Claims
from swapper.cache.snapshots.disk import DiskTier
from swapper.cache.snapshots.index import Index
from swapper.cache.snapshots.losses import Losses
from swapper.cache.snapshots.ram import RamTier
from swapper.cache.snapshots.room import Room
from swapper.cache.snapshots.tenancy import Tenancy
from swapper.cache.snapshots.tier import Tier
from swapper.cache.snapshots.usability import Usability
from swapper.config.types import Config, Model
from swapper.engines.launch import command_key
from swapper.engines.origin import Origin
from swapper.memory.accountant import Accountant
from swapper.system import watchdog
from swapper.system.clock import Clock
from swapper.system.storage import cache_home
from swapper.telemetry.jobs import Jobs

CLEARING_INTERVAL = 3600  # of what stopped swappers have left


class Store:
    def __init__(self, config: Config, jobs: Jobs, accountant: Accountant, clock: Clock) -> None:
        self.clock = clock
        self.configure(config)
        base = Path(self.settings.dir).expanduser().absolute() if self.settings.dir else None
        self.root = (base or cache_home()) / "snapshots"
        self.written = 0  # to the disk
        self.withheld: list[Callable[[Record], bool]] = []  # being forgotten, so never restored
        self.usability, self.losses, self.index = Usability(), Losses(), Index()
        self.events, self._start = jobs.events, jobs.start
        self._tenancy = Tenancy(self.root)
        self._claims = Claims(self._tenancy, self._replace_folder, jobs.events)
        self._unsigned: set[str] = set()  # commands whose snapshots could be anybody's
        self._clearing_at = 0.0
        self._set_aside = WeakSet[Snapshot]()
        self.disk = DiskTier(self._claims, self.index, jobs)
        self.ram = RamTier(Path(self.settings.memory_dir).expanduser().absolute(), jobs, accountant)
        self.room = Room(self, accountant)

    def configure(self, config: Config) -> None:
        """Turned off, it only knows what is on the disk, so that that can be forgotten."""
        self.is_on, self.settings = bool(config.snapshots), config.snapshot_settings
        self._models = config.models
        self._is_described = False

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[Snapshot]:
        """The most recently used first."""
        return iter(self.index)

    def __contains__(self, snapshot: Snapshot) -> bool:
        return snapshot in self.index

    async def open(self, models: Iterable[Model], config_name: str, address: str) -> None:
        """Take over what earlier runs left for these commands, and count the rest as strays."""
        in_use = self.root if self.is_on else None
        await run_sync(folders.roots_used_by, config_name, in_use)
        await run_sync(watchdog.sweep, self.ram.folder.base)
        await self._describe(config_name, address)
        try:
            if not await anyio.Path(self.root).is_dir():
                return
            await run_sync(self._move_in)
            for model in models if self.is_on else ():
                if await anyio.Path(self.folder_of(model)).exists():
                    await self.claim(model)
            self.index.add(await run_sync(self._scan_strays))
        except OSError as error:
            self.events.warn(f"Snapshots in {self.root} can't be read: {error.strerror}.")

    async def _describe(self, config_name: str, address: str) -> None:
        self._is_described = True
        await run_sync(
            self._tenancy.describe, config_name, address, self.settings.ttl, self._models
        )

    def _move_in(self) -> None:
        """Become a tenant, and fetch this config's snapshots from earlier releases' folders."""
        found = shared_folders.scan(self.root)
        with contextlib.suppress(OSError):  # `look` tells why the root can't be written
            self._tenancy.hold()
            shared_folders.move_in(shared_folders.own_among(found, self._tenancy), self._tenancy)
        unsigned = (s.path for s in found if not s.maker and s.path.exists())
        self._unsigned = {folders.key_of(path.parent) for path in unsigned}

    def _scan_strays(self) -> list[Snapshot]:
        own = (f for f in folders.under(self.root) if folders.tenant_of(f) == self._tenancy.id)
        return self._claims.scan_strays(own if self._tenancy.holds(self.root) else ())

    async def flush(self) -> None:
        """Put every snapshot safely on the disk."""
        await self.room.empty_ram()
        await self.disk.flush()

    async def close(self) -> None:
        await self.flush()
        await run_sync(self.ram.folder.remove)
        self._claims.release()

    # Folders

    async def claim(self, model: Model) -> Path:
        """Its folder. Raises OSError if that can't be made."""
        return await self._claims.take(command_key(model))

    async def claim_folder(self, folder: Path) -> Path:
        """As `claim`. It gives another if a second swapper has taken this one."""
        return await self._claims.take(folders.key_of(folder))

    def folder_of(self, model: Model) -> Path:
        """It may not exist yet."""
        return self._claims.get(command_key(model))

    def problem(self, model: Model | None = None) -> str:
        """Why it could save nothing at the last look. With no model, anything amiss."""
        return self.problem_with(self.folder_of(model) if model else None)

    def problem_with(self, folder: Path | None) -> str:
        return self._claims.problem(folder) if self.is_on else ""

    async def look(self) -> None:
        if self.is_on:
            await self._claims.look(self.index.disk_bytes)

    async def maintain(self) -> None:
        """Take back folders that have returned, and delete what is due."""
        if not self._is_described:
            async with self._claims.claiming:
                await self._describe(self._tenancy.note.config, self._tenancy.note.address)
        if self.is_on:
            await self.look()
            await self._claims.take_back()
            await self.disk.retry_deletions()
            await self.room.trim()
            if self.clock.now() >= self._clearing_at:
                self._clearing_at = self.clock.now() + CLEARING_INTERVAL
                async with self._claims.claiming, self.disk.busy:
                    await run_sync(neighbours.clear_expired, self._tenancy)

    async def maintain_ram(self) -> None:
        if self.index.in_ram and self.ram.folder.is_gone():
            self.events.warn(f"Snapshots are missing: {self.ram.folder.path} was deleted.")
            for snapshot in list(self.index.in_ram):
                self.evict(snapshot, "another program deleted its snapshot from RAM")
        await (self.room.give_way() if self.ram.reserved else self.room.measure_ram())
        await self.room.write_out_idle()

    # Finding snapshots

    def model_of(self, models: Iterable[Model]) -> Callable[[Snapshot], str | None]:
        """Tells which of these a snapshot was made for."""
        names = {self.folder_of(model): model.id for model in models}
        return lambda snapshot: names.get(snapshot.path.parent)

    def has_usable(self, model: Model) -> bool:
        own = (g.first for g in self.index.groups if self.usability.model_of(g.first) == model.id)
        return any(not self.usability.why_not(snapshot) for snapshot in own)

    def offer(self) -> Offer:
        ttl = self.settings.ttl
        used_since = self.clock.wall() - ttl if ttl > 0 else -math.inf
        return Offer(used_since, tuple(self.withheld))

    def tier_of(self, snapshot: Snapshot) -> Tier:
        return self.ram if snapshot.is_in_ram else self.disk

    def expect(self, model: Model, owner: str, prompt: Prompt) -> None:
        """Get the snapshot ready that this prompt is likely to need."""
        if snapshot := self.index.likeliest(self.folder_of(model), owner, prompt):
            (self.room.expect if snapshot.is_in_ram else self.disk.check_ahead)(snapshot)

    async def verify(self, snapshot: Snapshot) -> bool:
        """A damaged file can abort the server or change its answers, so none is ever restored."""
        if not await self.tier_of(snapshot).is_intact(snapshot):
            self.discard(snapshot)
        return snapshot in self

    def touch(self, snapshot: Snapshot) -> None:
        if snapshot in self:
            self.index.note_use(snapshot, self.clock.wall())
            if not snapshot.is_in_ram:
                self._start("dating a snapshot", run_sync, files.touch, snapshot.path)

    def note_failed_restore(self, snapshot: Snapshot) -> None:
        """Its server ended, hung or failed over it. If that happens again, it is set aside."""
        snapshot.failed_restores += 1
        if snapshot.failed_restores == MOST_FAILED_RESTORES:
            cause = "its snapshot was set aside, as its server failed twice while restoring it"
            self.losses.note(snapshot.path.parent, snapshot.record, cause)
            self._set_aside.add(snapshot)

    def note_restore(self, snapshot: Snapshot) -> None:
        """A server that can restore this one was not to blame for those that were set aside."""
        snapshot.failed_restores = 0
        self.touch(snapshot)
        for other in list(self._set_aside):
            if other.failed_restores and other.identity == snapshot.identity:
                self.discard(other)

    # Adding and removing them

    async def add(self, snapshot: Snapshot, *, can_rewind: bool) -> bool:
        """Take a file that a server has written. Returns whether it is kept."""
        if not await self._accept(snapshot):
            self.tier_of(snapshot).drop(snapshot)
            return False
        for older in self.index.superseded_by(snapshot):
            outlasts_a_crash = snapshot.is_in_ram and not older.is_in_ram
            # A cache that can't be cut back needs the previous turn's for an edit.
            if (can_rewind or older.superseded) and not outlasts_a_crash:
                self.discard(older)
            self.index.note_superseded(older)
        self.index.add([snapshot])
        self._claims.loss = ""
        if not snapshot.is_in_ram:
            self.commit(snapshot)
            await self.room.trim()
        return snapshot in self

    async def _accept(self, snapshot: Snapshot) -> bool:
        if snapshot.is_in_ram:
            return self.ram.accept(snapshot)
        is_whole = await run_sync(files.accept, snapshot.path, snapshot.size)
        if not (is_accepted := is_whole and snapshot.size <= self.settings.max_size):
            self.written += snapshot.size
        return is_accepted

    def commit(self, snapshot: Snapshot) -> None:
        """Its file has just come to the disk."""
        self.written += snapshot.size
        self.disk.commit(snapshot, self.note_unstored)
        self.announce(self.usability.model_of(snapshot) or "", "written", snapshot)

    def note_unstored(self, snapshot: Snapshot, cause: str) -> None:
        if cause and snapshot in self:
            self.events.warn(f"A snapshot could not be stored in {self.root}: {cause}.")
        self.evict(snapshot, "its snapshot could not be stored")

    def announce(self, model: str, action: str, snapshot: Snapshot, seconds: float = 0) -> None:
        record, tier = snapshot.record, "ram" if snapshot.is_in_ram else "disk"
        about = {"session": record.conversation, "tokens": record.tokens, "bytes": snapshot.size}
        self.events.publish(
            "snapshot", model=model, action=action, **about, seconds=seconds, tier=tier
        )

    def commands_without_origin(self) -> set[str]:
        """The keys of the commands that have snapshots which don't say how they were made."""
        firsts = (group.first for group in self.index.groups)
        return {folders.key_of(s.path.parent) for s in firsts if s.origin is None} | self._unsigned

    async def take_in(self, fits: Callable[[Snapshot], bool]) -> None:
        """Take those of the first release's snapshots that have turned out to fit a model."""
        if self._unsigned:
            with anyio.CancelScope(shield=True):
                async with self._claims.claiming, self.disk.busy:
                    moved = await run_sync(shared_folders.move_in_unsigned, fits, self._tenancy)
                    self.index.add(moved)

    async def adopt(
        self, snapshots: list[Snapshot], folder: Path, identity: str, origin: Origin
    ) -> None:
        """Put these in `folder`, described as made by this server."""
        if not snapshots:
            return
        with anyio.CancelScope(shield=True):
            async with self.room.moving:
                await self.disk.flush()
                async with self._claims.claiming, self.disk.busy:
                    moved = []
                    for old in filter(self.__contains__, snapshots):
                        path = folder / old.path.name
                        new = replace(old, path=path, identity=identity, origin=origin)
                        if await self._move(old, new):
                            moved.append((old, new))
                    self._swap_in(moved)

    def _swap_in(self, moved: list[tuple[Snapshot, Snapshot]]) -> None:
        """All at once, as the index is sorted after each addition."""
        kept = [new for old, new in moved if old in self]
        for old, new in moved:
            if old in self:
                self.index.remove(old)
            else:  # it was discarded meanwhile
                self.tier_of(new).drop(new)
        self.index.add(kept)

    async def _move(self, old: Snapshot, new: Snapshot) -> bool:
        if old.is_in_ram:
            has_moved = await self.ram.move(old, new.path.parent)
        else:
            can_move = new.path.parent in self._claims and old.checksum is not None
            has_moved = can_move and await run_sync(self._claims.move, old.path, new)
        return has_moved or old.path == new.path  # a read-only disk still restores

    def discard(self, snapshot: Snapshot) -> None:
        if snapshot in self:
            self.index.remove(snapshot)
            self.tier_of(snapshot).drop(snapshot)

    def evict(self, snapshot: Snapshot, cause: str) -> None:
        """Discard it, and remember why for its conversation's next miss."""
        if snapshot in self and not snapshot.superseded:
            if unusable := self.usability.why_not(snapshot):
                cause = f"its snapshot couldn't be used, as {unusable}, and has been deleted"
            self.losses.note(self.usability.folder_for(snapshot), snapshot.record, cause)
        self.discard(snapshot)

    async def forget(self, is_meant: Callable[[Record], bool]) -> tuple[list[Snapshot], list[Left]]:
        """Delete these wherever this config has kept any. Raises OSError if one may be left.

        Returns those that were deleted, and what other swappers have of their like.
        """
        in_ram = [snapshot for snapshot in self.index.in_ram if is_meant(snapshot.record)]
        for snapshot in in_ram:
            self.discard(snapshot)
        async with self.room.moving:  # a copy to the disk may have begun
            await self.ram.settle()
        on_disk, left = await self.disk.forget(is_meant, self._tenancy)
        return in_ram + on_disk, left

    def _replace_folder(self, folder: Path, found: list[Snapshot]) -> None:
        for snapshot in [s for s in self.index.in_folder(folder) if not s.is_in_ram]:
            self.index.remove(snapshot)
        self.index.add(found)
