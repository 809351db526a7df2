"""The way into the snapshot store for what concerns all models. Each model has a `ModelCache`."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from swapper.cache.model_cache import ModelCache
from swapper.cache.records import Left, ToForget
from swapper.cache.snapshots.store import Store, Stored
from swapper.config.types import Config, Model
from swapper.memory.accountant import Accountant
from swapper.system.clock import Clock
from swapper.telemetry.jobs import Jobs
from swapper.telemetry.status import SnapshotsStatus

__all__ = ["Caches", "Forgetting", "Stored"]

MOST_OF_ONE = 8  # more snapshots than a conversation ever has


@dataclass(frozen=True)
class Forgetting:
    """What has become of the snapshots that were to be forgotten."""

    conversations: set[str]
    models: set[str]  # that had any of them
    left: list[Left]


class Caches:
    def __init__(self, config: Config, jobs: Jobs, accountant: Accountant, clock: Clock) -> None:
        self._store = Store(config, jobs, accountant, clock)
        self._withheld: ToForget | None = None
        self._accountant = accountant
        self._clock = clock

    def for_a_model(self) -> ModelCache:
        return ModelCache(self._store, self._accountant, self._clock)

    @property
    def ram_folder(self) -> Path:
        """The RAM tier's folder, which must not outlive swapper."""
        return self._store.ram_folder

    # From swapper's start to its end

    async def open(self, models: Iterable[Model], config_name: str, address: str) -> None:
        """Take over what earlier runs of this config have left."""
        await self._store.open(models, config_name, address)

    def configure(self, config: Config) -> None:
        self._store.configure(config)

    def note_models(self, config: Config, models: list[Model]) -> None:
        """The models as they are run, by which snapshots count as usable or not."""
        self._store.note_models(config, models)

    async def look_at_disk(self) -> None:
        """See whether the folders are there and can be written."""
        await self._store.look()

    async def maintain_disk(self) -> None:
        await self._store.maintain_disk()

    async def maintain_ram(self) -> None:
        await self._store.maintain_ram()

    async def give_way(self) -> None:
        """Shrink the RAM tier to what the models leave, before one of them takes more."""
        await self._store.give_way()

    async def flush(self) -> None:
        """Put every snapshot safely on the disk."""
        await self._store.flush()

    async def close(self) -> None:
        await self._store.close()

    # What is stored

    def describe(self) -> SnapshotsStatus:
        return self._store.describe()

    def stored_for(
        self, owner: str, models: Iterable[Model], latest: int | None
    ) -> Iterator[Stored]:
        """One key's snapshots. With `latest`, enough for that many conversations."""
        return self._store.stored_for(owner, models, latest and latest * MOST_OF_ONE)

    # Forgetting

    def withhold(self, to_forget: ToForget | None) -> None:
        """Until the next call, the snapshots that it covers are not listed, offered or restored."""
        if self._withheld:
            self._store.stop_withholding(self._withheld.covers_record)
        self._withheld = to_forget
        if to_forget:
            self._store.withhold(to_forget.covers_record)

    @contextlib.contextmanager
    def withholding(self, to_forget: ToForget) -> Iterator[None]:
        """Withhold the snapshots that are being forgotten, so that no slot gets one back."""
        self._store.withhold(to_forget.covers_record)
        try:
            yield
        finally:
            self._store.stop_withholding(to_forget.covers_record)

    async def forget(self, to_forget: ToForget, models: Iterable[Model]) -> Forgetting:
        """Delete the conversations' snapshots. Raises OSError if a copy may be left."""
        deleted, left = await self._store.forget(to_forget.covers_record)
        folders = {snapshot.path.parent for snapshot in deleted}
        return Forgetting(
            conversations={snapshot.record.conversation for snapshot in deleted},
            models={model.id for model in models if self._store.folder_of(model) in folders},
            left=left,
        )
