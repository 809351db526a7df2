"""The way into the snapshot store for what concerns all models. Each model has a `ModelCache`."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from swapper.cache.model_cache import ModelCache
from swapper.cache.records import Left, Record, ToForget
from swapper.cache.snapshots import takers
from swapper.cache.snapshots.store import Store
from swapper.config.types import Config, Model
from swapper.config.units import format_size
from swapper.memory.accountant import Accountant
from swapper.system.clock import Clock
from swapper.telemetry.jobs import Jobs
from swapper.telemetry.status import RamTierStatus, SnapshotsStatus

MOST_OF_ONE = 8  # more snapshots than a conversation ever has


@dataclass(frozen=True)
class Stored:
    """A snapshot, as the list of sessions needs it."""

    model: str | None  # None if no model of the config has made it
    record: Record
    used_at: float
    size: int
    size_in_ram: int
    unusable: str  # why, if so


@dataclass(frozen=True)
class Forgetting:
    """What has become of the snapshots that were to be forgotten."""

    conversations: set[str]
    models: set[str]  # that had any of them
    left: list[Left]


class Caches:
    def __init__(self, config: Config, jobs: Jobs, accountant: Accountant, clock: Clock) -> None:
        self._store = Store(config, jobs, accountant, clock)
        self._accountant = accountant

    def for_a_model(self) -> ModelCache:
        return ModelCache(self._store, self._accountant)

    @property
    def ram_folder(self) -> Path:
        """It must not outlive swapper."""
        return self._store.ram.folder.path

    # From swapper's start to its end

    async def open(self, models: Iterable[Model], config_name: str, address: str) -> None:
        """Take over what earlier runs of this config have left."""
        await self._store.open(models, config_name, address)

    def configure(self, config: Config) -> None:
        self._store.configure(config)

    def note_models(self, config: Config, models: list[Model]) -> None:
        """The models as they are run, by which snapshots count as usable or not."""
        takers.note_config(self._store, config, models)

    async def look_at_disk(self) -> None:
        """See whether the folders are there and can be written."""
        await self._store.look()

    async def maintain_disk(self) -> None:
        await self._store.maintain()

    async def maintain_ram(self) -> None:
        await self._store.maintain_ram()

    async def give_way(self) -> None:
        """Shrink the RAM tier to what the models leave, before one of them takes more."""
        await self._store.room.give_way()

    async def flush(self) -> None:
        """Put every snapshot safely on the disk."""
        await self._store.flush()

    async def close(self) -> None:
        if size := self._store.ram.size:
            self._store.events.tell(
                f"Writing {format_size(size)} of snapshots from RAM to the disk."
            )
        await self._store.close()

    # What is stored

    def describe(self) -> SnapshotsStatus:
        store = self._store
        unusable = [group for group in store.index.groups if store.usability.why_not(group.first)]
        return SnapshotsStatus(
            count=len(store),
            bytes=store.index.disk_bytes,
            unusable_count=sum(len(group.by_use) for group in unusable),
            unusable_bytes=sum(group.size for group in unusable),
            max_bytes=store.settings.max_size,
            bytes_written=store.written,
            problem=store.problem(),
            memory=RamTierStatus(
                count=len(store.index.in_ram),
                bytes=store.ram.size,
                max_bytes=store.ram.limit,
                problem=store.ram.problem,
            ),
        )

    def stored_for(
        self, owner: str, models: Iterable[Model], latest: int | None
    ) -> Iterator[Stored]:
        """One key's snapshots. With `latest`, enough for that many conversations."""
        store = self._store
        by_folder = store.model_of(models)
        offer = store.offer()
        most = latest and latest * MOST_OF_ONE
        for group in store.index.groups:
            if group.first.record.scope.owner != owner:
                continue
            model = store.usability.model_of(group.first) or by_folder(group.first)
            unusable = store.usability.why_not(group.first)
            for snapshot in itertools.islice(reversed(group.by_use), most):
                if not offer.withholds(snapshot.record):
                    yield Stored(
                        model=model,
                        record=snapshot.record,
                        used_at=snapshot.used_at,
                        size=snapshot.size,
                        size_in_ram=snapshot.size if snapshot.is_in_ram else 0,
                        unusable=unusable,
                    )

    # Forgetting

    def withhold(self, is_withheld: Callable[[Record], bool]) -> None:
        """From now on, a snapshot is neither listed, offered nor restored while this holds."""
        self._store.withheld.append(is_withheld)

    @contextlib.contextmanager
    def withholding(self, to_forget: ToForget) -> Iterator[None]:
        """So that no slot gets back what is being forgotten."""
        self.withhold(to_forget.covers_record)
        try:
            yield
        finally:
            self._store.withheld.remove(to_forget.covers_record)

    async def forget(self, to_forget: ToForget, models: Iterable[Model]) -> Forgetting:
        """Raises OSError if a copy may be left on the disk."""
        deleted, left = await self._store.forget(to_forget.covers_record)
        folders = {snapshot.path.parent for snapshot in deleted}
        return Forgetting(
            conversations={snapshot.record.conversation for snapshot in deleted},
            models={model.id for model in models if self._store.folder_of(model) in folders},
            left=left,
        )
