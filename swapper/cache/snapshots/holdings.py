"""The snapshots that exist: it keeps the index and the tiers' files in step."""

import math
from collections.abc import Callable
from pathlib import Path
from weakref import WeakSet

from swapper.cache.records import MOST_FAILED_RESTORES, Offer, Record, Snapshot, TierName
from swapper.cache.snapshots.claims import Claims
from swapper.cache.snapshots.disk import DiskTier
from swapper.cache.snapshots.index import Index
from swapper.cache.snapshots.losses import Losses
from swapper.cache.snapshots.ram import RamTier
from swapper.cache.snapshots.tenancy import Tenancy
from swapper.cache.snapshots.tier import Tier
from swapper.cache.snapshots.usability import Usability
from swapper.config.types import Config, Model
from swapper.engines.launch import command_key
from swapper.memory.accountant import Accountant
from swapper.system.clock import Clock
from swapper.system.storage import ram_folder
from swapper.telemetry.jobs import Jobs


class Holdings:
    def __init__(
        self, config: Config, tenancy: Tenancy, jobs: Jobs, accountant: Accountant, clock: Clock
    ) -> None:
        self.root = tenancy.root
        self.clock = clock
        self.events = jobs.events
        self._jobs = jobs
        self.index = Index()
        self.usability = Usability()
        self.losses = Losses()
        self.withheld: list[Callable[[Record], bool]] = []  # being forgotten, so never restored
        self._set_aside = WeakSet[Snapshot]()

        self.claims = Claims(tenancy, self.index, jobs.events)
        self.disk = DiskTier(self.claims, self.index, jobs)
        ram_base = ram_folder(config.snapshot_settings.memory_dir)
        self.ram = RamTier(ram_base, self.claims, jobs, accountant, clock)
        self._tiers: dict[TierName, Tier] = {"ram": self.ram, "disk": self.disk}
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.is_on = bool(config.snapshots)
        self.settings = config.snapshot_settings
        self.disk.limit = self.settings.max_size

    def __contains__(self, snapshot: Snapshot) -> bool:
        return snapshot in self.index

    def tier_of(self, snapshot: Snapshot) -> Tier:
        return self._tiers[snapshot.tier]

    # Folders

    def folder_of(self, model: Model) -> Path:
        """The folder for a model's snapshots, which may not exist yet."""
        return self.claims.get(command_key(model))

    async def claim(self, model: Model) -> Path:
        """Make and lock a model's folder. Raises OSError."""
        return await self.claims.take(command_key(model))

    def problem(self, folder: Path | None) -> str:
        """Why nothing could be saved in the folder at the last look. With None, anything amiss."""
        return self.claims.problem(folder) if self.is_on else ""

    async def look(self) -> None:
        """See whether the folders are there and can be written."""
        if self.is_on:
            await self.claims.look()

    # Using snapshots

    def offer(self) -> Offer:
        ttl = self.settings.ttl
        used_since = self.clock.wall() - ttl if ttl > 0 else -math.inf
        return Offer(used_since, tuple(self.withheld))

    async def verify(self, snapshot: Snapshot) -> bool:
        """A damaged file can abort the server or change its answers, so none is ever restored."""
        if not await self.tier_of(snapshot).is_intact(snapshot):
            self.discard(snapshot)
        return snapshot in self

    def touch(self, snapshot: Snapshot) -> None:
        if snapshot in self:
            self.index.note_use(snapshot, self.clock.wall())
            self.tier_of(snapshot).note_use(snapshot)

    def note_failed_restore(self, snapshot: Snapshot) -> None:
        """A server ended, hung or failed over the snapshot. The second time, it is set aside."""
        snapshot.failed_restores += 1
        if snapshot.failed_restores == MOST_FAILED_RESTORES:
            cause = "its snapshot was set aside, as its server failed twice while restoring it"
            self.losses.note(snapshot.path.parent, snapshot.record, cause)
            self._set_aside.add(snapshot)

    def note_restore(self, snapshot: Snapshot) -> None:
        """A server that can restore this snapshot was not to blame for those set aside."""
        snapshot.failed_restores = 0
        self.touch(snapshot)
        for other in list(self._set_aside):
            if other.failed_restores and other.identity == snapshot.identity:
                self.discard(other)

    def announce(self, model: str, action: str, snapshot: Snapshot, seconds: float = 0) -> None:
        self.events.publish(
            "snapshot",
            model=model,
            action=action,
            session=snapshot.record.conversation,
            tokens=snapshot.record.tokens,
            bytes=snapshot.size,
            seconds=seconds,
            tier=snapshot.tier,
        )

    # Adding and removing snapshots

    async def add(self, snapshot: Snapshot, *, can_rewind: bool) -> bool:
        """List a file that has just been written, if its tier accepts it."""
        tier = self.tier_of(snapshot)
        if not await tier.accept(snapshot):
            tier.drop(snapshot)
            return False
        for older in self.index.superseded_by(snapshot):
            outlasts_a_crash = self.tier_of(older).is_durable and not tier.is_durable
            # A cache that can't be cut back needs the previous turn's for an edit.
            is_needless = (can_rewind or older.superseded) and not outlasts_a_crash
            is_in_ram = not self.tier_of(older).is_durable
            if is_needless and not (
                is_in_ram and older.record.serves_edits_beyond(snapshot.record)
            ):
                self.discard(older)
            self.index.note_superseded(older)
        self.index.add([snapshot])
        self.claims.loss = ""
        return True

    def commit(self, snapshot: Snapshot) -> None:
        """Make a snapshot last whose file has just come to the disk. That goes on by itself."""
        self.disk.begin_commit(snapshot)
        self._jobs.start("storing a snapshot", self._finish_commit, snapshot)
        self.announce(self.usability.model_of(snapshot) or "", "written", snapshot)

    async def _finish_commit(self, snapshot: Snapshot) -> None:
        try:
            await self.disk.finish_commit(snapshot)
        except OSError as error:
            self.note_unstored(snapshot, str(error.strerror))
        except BaseException:
            self.note_unstored(snapshot, "")
            raise

    def note_unstored(self, snapshot: Snapshot, cause: str) -> None:
        if cause and snapshot in self:
            self.events.warn(f"A snapshot could not be stored in {self.root}: {cause}.")
        self.evict(snapshot, "its snapshot could not be stored")

    def discard(self, snapshot: Snapshot) -> None:
        if snapshot in self:
            self.index.remove(snapshot)
            self.tier_of(snapshot).drop(snapshot)

    def evict(self, snapshot: Snapshot, cause: str) -> None:
        """Discard a snapshot, and remember why for its conversation's next miss."""
        if snapshot in self and not (snapshot.superseded or snapshot.record.ahead):
            if unusable := self.usability.why_not(snapshot):
                cause = f"its snapshot couldn't be used, as {unusable}, and has been deleted"
            self.losses.note(self.usability.folder_for(snapshot), snapshot.record, cause)
        self.discard(snapshot)
