"""The snapshot store, as the rest of the cache sees it. Its index, tiers and claims are private."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from anyio.to_thread import run_sync

from swapper.cache.prompts import Prompt
from swapper.cache.records import Left, Record, Snapshot
from swapper.cache.snapshots import folders, neighbours, node_transfer
from swapper.cache.snapshots.holdings import Holdings
from swapper.cache.snapshots.misses import Misses
from swapper.cache.snapshots.mover import SnapshotMover
from swapper.cache.snapshots.room import Room
from swapper.cache.snapshots.slot_folder import SlotFolder, open_slot_folder
from swapper.cache.snapshots.takers import Identified, Takers
from swapper.cache.snapshots.tenancy import Tenancy
from swapper.cache.stats import CacheStats
from swapper.config.types import Config, Model
from swapper.config.units import format_size
from swapper.engines.base import Provenance
from swapper.engines.capabilities import FileSizes, Slots
from swapper.memory.accountant import Accountant
from swapper.system import presence, ram_disk
from swapper.system.clock import Clock
from swapper.system.storage import cache_home
from swapper.telemetry.jobs import Jobs
from swapper.telemetry.status import RamTierStatus, SnapshotsStatus

__all__ = ["Identified", "Store", "Stored"]

CLEARING_INTERVAL = 3600  # of what stopped swappers have left


@dataclass(frozen=True)
class Stored:
    """A snapshot, as the list of sessions needs it."""

    model: str | None  # None if no model of the config has made it
    record: Record
    used_at: float
    size: int
    size_in_ram: int
    unusable: str  # why, if so


class Store:
    def __init__(self, config: Config, jobs: Jobs, accountant: Accountant, clock: Clock) -> None:
        given = config.snapshot_settings.dir
        base = Path(given).expanduser().absolute() if given else cache_home()
        self._root = base / "snapshots"
        self._clock = clock
        self._events = jobs.events
        self._tenancy = Tenancy(self._root)
        self._holdings = Holdings(config, self._tenancy, jobs, accountant, clock)
        self._room = Room(self._holdings, accountant)
        self._takers = Takers(self._holdings, self._room, self._tenancy)
        self._models = config.models
        self._is_described = False  # whether the tenant's note is of the latest config
        self._clearing_at = 0.0

    @property
    def ram_folder(self) -> Path:
        return self._holdings.ram.folder.path

    # From swapper's start to its end

    async def open(self, models: Iterable[Model], config_name: str, address: str) -> None:
        """Take over what earlier runs left for these commands, and count the rest as strays."""
        holdings = self._holdings
        in_use = self._root if holdings.is_on else None
        await run_sync(folders.roots_used_by, config_name, in_use)
        await run_sync(ram_disk.sweep, holdings.ram.folder.base)
        await self._describe_tenant(config_name, address)
        try:
            if not await run_sync(presence.is_folder, self._root):
                return
            await run_sync(self._takers.move_in)
            for model in models:
                if holdings.is_on and await run_sync(presence.exists, self.folder_of(model)):
                    await holdings.claim(model)
            holdings.index.add(await run_sync(self._scan_strays))
        except OSError as error:
            self._events.warn(f"Snapshots in {self._root} can't be read: {error.strerror}.")

    async def _describe_tenant(self, config_name: str, address: str) -> None:
        self._is_described = True
        ttl = self._holdings.settings.ttl
        await run_sync(self._tenancy.describe, config_name, address, ttl, self._models)

    def _scan_strays(self) -> list[Snapshot]:
        if not self._tenancy.holds(self._root):
            return []
        own = (f for f in folders.under(self._root) if folders.tenant_of(f) == self._tenancy.id)
        return self._holdings.claims.scan_strays(own)

    def configure(self, config: Config) -> None:
        """With snapshots off, the store only knows what is on the disk, for forgetting it."""
        self._holdings.configure(config)
        self._models = config.models
        self._is_described = False

    async def look(self) -> None:
        """See whether the folders are there and can be written."""
        await self._holdings.look()

    async def maintain_disk(self) -> None:
        """Take back folders that have returned, and delete what is due."""
        holdings = self._holdings
        if not self._is_described:
            async with holdings.claims.claiming:
                await self._describe_tenant(self._tenancy.note.config, self._tenancy.note.address)
        if not holdings.is_on:
            return
        await holdings.look()
        await holdings.claims.take_back()
        await holdings.disk.retry_deletions()
        await self._room.trim()
        if self._clock.now() >= self._clearing_at:
            self._clearing_at = self._clock.now() + CLEARING_INTERVAL
            async with holdings.claims.claiming, holdings.disk.busy:
                await run_sync(neighbours.clear_expired, self._tenancy, self._clock.wall())

    async def maintain_ram(self) -> None:
        """Fit the RAM tier to the memory that is free, and move idle snapshots to the disk."""
        ram = self._holdings.ram
        in_ram = self._holdings.index.in_tier("ram")
        if in_ram and ram.folder.is_gone():
            self._events.warn(f"Snapshots are missing: {ram.folder.path} was deleted.")
            for snapshot in list(in_ram):
                self._holdings.evict(snapshot, "another program deleted its snapshot from RAM")
        if ram.reserved:
            await self._room.give_way()
        else:
            await self._room.measure_ram()
        await self._room.write_out_idle()

    async def give_way(self) -> None:
        """Shrink the RAM tier to what the models leave."""
        await self._room.give_way()

    async def flush(self) -> None:
        """Put every snapshot safely on the disk."""
        await self._room.empty_ram()
        await self._holdings.disk.flush()

    async def close(self) -> None:
        ram = self._holdings.ram
        if ram.size:
            self._events.tell(f"Writing {format_size(ram.size)} of snapshots from RAM to the disk.")
        await self.flush()
        await run_sync(ram.folder.remove)
        self._holdings.claims.release()

    # Which snapshots each model can take

    def note_models(self, config: Config, models: list[Model]) -> None:
        self._takers.note_models(config, models)

    async def survey(self, model: Model) -> str | None:
        """Look at a command's files. Returns why a start may find it without snapshots."""
        return await self._takers.survey(model)

    async def identify(self, provenance: Provenance, *, portable: bool) -> Identified:
        """Find out what a running server's snapshots go by. Raises Unseen."""
        return await self._takers.identify(provenance, portable=portable)

    async def take_over(self, model: Model, identified: Identified) -> None:
        """Give the model the snapshots that were made the same way under an earlier command."""
        await self._takers.take_over(model, identified)

    # What one server needs

    async def open_slot_folder(
        self, model: Model, cleanup: contextlib.ExitStack, *, for_others: bool
    ) -> SlotFolder:
        return await open_slot_folder(model, self._holdings, cleanup, for_others=for_others)

    def mover_for(
        self,
        model: Model,
        *,
        server: Slots,
        file_sizes: FileSizes | None,
        slot_folder: SlotFolder,
        identified: Identified,
        stats: CacheStats,
    ) -> SnapshotMover:
        return SnapshotMover(
            model,
            server=server,
            file_sizes=file_sizes,
            slot_folder=slot_folder,
            identified=identified,
            stats=stats,
            holdings=self._holdings,
            room=self._room,
        )

    def misses_for(self, model: Model, *, has_snapshots: bool) -> Misses:
        return Misses(model, self._holdings, has_snapshots=has_snapshots)

    # One model's snapshots

    def folder_of(self, model: Model) -> Path:
        """The folder for a model's snapshots, which may not exist yet."""
        return self._holdings.folder_of(model)

    def problem(self, model: Model | None = None) -> str:
        """Why the model could save nothing at the last look. With no model, anything amiss."""
        return self._holdings.problem(self.folder_of(model) if model else None)

    def has_usable(self, model: Model) -> bool:
        usability = self._holdings.usability
        firsts = (group.first for group in self._holdings.index.groups)
        return any(usability.model_of(s) == model.id and not usability.why_not(s) for s in firsts)

    def expect(self, model: Model, owner: str, prompt: Prompt) -> None:
        """Get the snapshot ready that this prompt is likely to need."""
        snapshot = self._holdings.index.likeliest(self.folder_of(model), owner, prompt)
        if snapshot:
            self._holdings.tier_of(snapshot).expect(snapshot)

    def current(self, model: Model) -> Iterator[Snapshot]:
        """The model's snapshots on offer that hold a conversation's last turn, the latest first."""
        offer = self._holdings.offer()
        found = self._holdings.index.in_folder(self.folder_of(model))
        return (s for s in found if not (s.superseded or s.record.ahead) and offer.includes(s))

    async def export(self, snapshot: Snapshot) -> AsyncIterator[bytes] | None:
        """A snapshot as a stream for another node, or None if it is damaged or gone."""
        with contextlib.suppress(OSError):  # it can't be read for now
            if await self._holdings.verify(snapshot):
                return node_transfer.send(self._holdings, snapshot)
        return None

    async def receive(
        self, model: Model, chunks: AsyncIterator[bytes], is_forgotten: Callable[[Record], bool]
    ) -> bool:
        """Take another node's `export`, and say whether it is kept. Raises OSError, ValueError."""
        began = self._clock.now()
        kept = await node_transfer.receive(self._holdings, self._room, model, chunks, is_forgotten)
        if kept:
            self._holdings.announce(model.id, "fetched", kept, self._clock.now() - began)
        return kept is not None

    # All snapshots

    def describe(self) -> SnapshotsStatus:
        holdings = self._holdings
        index = holdings.index
        unusable = [group for group in index.groups if holdings.usability.why_not(group.first)]
        return SnapshotsStatus(
            count=len(index),
            bytes=index.bytes_in("disk"),
            unusable_count=sum(len(group.by_use) for group in unusable),
            unusable_bytes=sum(group.size for group in unusable),
            max_bytes=holdings.settings.max_size,
            bytes_written=holdings.disk.written,
            problem=self.problem(),
            memory=RamTierStatus(
                count=len(index.in_tier("ram")),
                bytes=holdings.ram.size,
                max_bytes=holdings.ram.limit,
                problem=holdings.ram.problem,
            ),
        )

    def stored_for(self, owner: str, models: Iterable[Model], most: int | None) -> Iterator[Stored]:
        """One key's snapshots. With `most`, only the latest that many of each kind."""
        usability = self._holdings.usability
        offer = self._holdings.offer()
        by_folder = {self.folder_of(model): model.id for model in models}
        for group in self._holdings.index.groups:
            if group.first.record.scope.owner != owner:
                continue
            model = usability.model_of(group.first) or by_folder.get(group.first.path.parent)
            unusable = usability.why_not(group.first)
            for snapshot in itertools.islice(reversed(group.by_use), most):
                if not offer.withholds(snapshot.record):
                    yield Stored(
                        model=model,
                        record=snapshot.record,
                        used_at=snapshot.used_at,
                        size=snapshot.size,
                        size_in_ram=snapshot.size if snapshot.tier == "ram" else 0,
                        unusable=unusable,
                    )

    # Forgetting

    def withhold(self, is_withheld: Callable[[Record], bool]) -> None:
        """From now on, a snapshot is neither listed, offered nor restored while this holds."""
        self._holdings.withheld.append(is_withheld)

    def stop_withholding(self, is_withheld: Callable[[Record], bool]) -> None:
        self._holdings.withheld.remove(is_withheld)

    async def forget(self, is_meant: Callable[[Record], bool]) -> tuple[list[Snapshot], list[Left]]:
        """Delete snapshots wherever this config has kept any. Raises OSError if one may be left.

        Returns those that were deleted, and what other swappers have of their like.
        """
        holdings = self._holdings
        in_ram = [s for s in holdings.index.in_tier("ram") if is_meant(s.record)]
        for snapshot in in_ram:
            holdings.discard(snapshot)
        async with self._room.moving:  # a copy to the disk may have begun
            await holdings.ram.settle()
        on_disk, left = await holdings.disk.forget(is_meant, self._tenancy)
        return in_ram + on_disk, left
