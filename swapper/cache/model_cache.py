"""One model's way to its snapshots, and what its processes have shown of them."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass

from anyio.to_thread import run_sync

from swapper.cache.evaluator import Evaluator, Running
from swapper.cache.prompts import Prompt
from swapper.cache.records import Record, Snapshot
from swapper.cache.server_cache import ServerCache
from swapper.cache.slot_driver import SlotDriver
from swapper.cache.slots.scheduler import SlotScheduler
from swapper.cache.snapshots.slot_folder import SlotFolder
from swapper.cache.snapshots.store import Identified, Store
from swapper.cache.stats import CacheStats
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.engines.base import Engine, Server
from swapper.engines.launch import Setup, uses_slot_dir
from swapper.engines.origin import Unseen
from swapper.memory.accountant import Accountant
from swapper.system.clock import Clock
from swapper.telemetry.jobs import Jobs

RECENT_SNAPSHOTS = 256  # of each model, which other nodes can have


@dataclass(frozen=True)
class Preparation:
    """What has been made ready for one start of a model."""

    setup: Setup  # as far as the cache goes
    folder: SlotFolder | None
    why_no_snapshots: str | None


@dataclass(frozen=True)
class _Inability:
    """A server has shown that it can't save slots. Later starts of the same don't try again."""

    reason: str
    fingerprint: str


class ModelCache:
    """A model's cache, which lasts for as long as the model's command stays the same."""

    def __init__(self, store: Store, accountant: Accountant, clock: Clock) -> None:
        self._clock = clock
        self._store = store
        self._accountant = accountant
        self._stats = CacheStats()
        self.evaluator = Evaluator(self._stats, clock)
        self.identity: str | None = None  # of the snapshots that its latest process could take
        self._inability: _Inability | None = None
        self._why_none_last: str | None = None  # why its latest process had no snapshots
        self._doubt: str | None = None  # why its first process may have none
        self._has_run = False
        self._may_mount_ram = True
        self._has_several_owners = False

    @property
    def seconds_per_token(self) -> float | None:
        """What evaluating a prompt takes, once that has been seen."""
        return self._stats.evaluating.time_for(1)

    @property
    def bytes_per_token(self) -> float:
        return self._stats.bytes_per_token

    def why_no_snapshots_next(self, model: Model, config: Config) -> str | None:
        """Why the model's next start will have no snapshots, if that is known already."""
        if config.why_no_snapshots:
            return config.why_no_snapshots
        if self._stats.never_helps:
            return "restoring them never saved this model any work"
        if self._inability:
            return self._inability.reason
        return engine_for(model).why_no_snapshots()

    def why_no_snapshots(self, model: Model, config: Config) -> str | None:
        """Why the model has no snapshots, with all that is known or is likely, for the status."""
        known = self.why_no_snapshots_next(model, config) or self._why_none_last
        passing = self._store.problem(model) or self._stats.failure
        doubt = None if self._has_run else self._doubt
        return known or passing or doubt

    async def survey(self, model: Model) -> None:
        """Look at the command's files, which tell what snapshots it can still take."""
        self._doubt = await self._store.survey(model)

    def note_several_owners(self) -> None:
        """Several API keys have asked for the model, so its server must not mix their caches."""
        self._has_several_owners = True

    def stop_mounting_ram(self) -> bool:
        """A container engine has refused the RAM tier's folder. Returns whether that is news."""
        is_news = self._may_mount_ram
        self._may_mount_ram = False
        return is_news

    # One process

    async def prepare(
        self, engine: Engine, port: int, config: Config, cleanup: contextlib.ExitStack
    ) -> Preparation:
        """Make the slots' folder ready for a start. `cleanup` is closed after the process."""
        model = engine.model
        if self._inability and self._inability.fingerprint != await run_sync(engine.fingerprint):
            self._inability = None  # a new script or a new build gets another try
        cleanup.callback(self.evaluator.attach, None)
        why_none = self.why_no_snapshots_next(model, config)
        folder = None
        if not why_none or uses_slot_dir(model):
            for_others = await run_sync(engine.may_be_in_container)
            folder = await self._store.open_slot_folder(model, cleanup, for_others=for_others)
        setup = Setup(
            port,
            slot_dir=folder.path if folder else None,
            ram_dir=folder.in_ram if folder and self._may_mount_ram else None,
            snapshots=not why_none,
            has_saved=self._stats.saves > 0 or self._store.has_usable(model),
            can_write=folder is not None and not folder.stands_in,
            is_shared=len(config.api_keys) > 1 or self._has_several_owners,
            spare_ram=self._accountant.spare_ram(model),
        )
        return Preparation(setup, folder, why_none)

    async def open(
        self, model: Model, prepared: Preparation, server: Server, config: Config, jobs: Jobs
    ) -> ServerCache | None:
        """The cache of a server that has begun to answer, or None if it has no slots."""
        folder = prepared.folder
        outcome = prepared.why_no_snapshots or await self._take_over(model, server, config)
        if folder:
            outcome = folder.redirect() or outcome
        self._why_none_last = outcome if isinstance(outcome, str) else None
        self._has_run = server.capabilities is not None
        if not (server.capabilities and server.slots):
            return None

        mover = None
        if folder and isinstance(outcome, Identified):
            self._stats.estimated_bytes_per_token = self._accountant.cache_per_token(model)
            mover = self._store.mover_for(
                model,
                server=server.slots,
                file_sizes=server.capabilities.file_sizes,
                slot_folder=folder,
                identified=outcome,
                stats=self._stats,
            )
        scheduler = SlotScheduler(server.capabilities, self._stats)
        driver = SlotDriver(scheduler, server.slots, mover, jobs, self._clock)
        self.evaluator.attach(Running(driver, server.slots, mover))
        return ServerCache(
            model,
            driver=driver,
            mover=mover,
            misses=self._store.misses_for(model, has_snapshots=mover is not None),
            stats=self._stats,
            events=jobs.events,
        )

    async def _take_over(self, model: Model, server: Server, config: Config) -> Identified | str:
        """Give the server the snapshots that it can take. A text says why it can take none."""
        found = server.capabilities
        provenance = server.provenance
        if found is None or provenance is None:
            if model.check_endpoint.strip() == "none":
                return "`checkEndpoint: none` leaves no way to tell when it is ready"
            return "it does not answer like llama-server"
        if found.no_snapshots_reason:
            await self._store.look()
            if not self._store.problem():  # else the next start may do better
                self._inability = _Inability(found.no_snapshots_reason, found.fingerprint)
            return found.no_snapshots_reason

        try:
            identified = await self._store.identify(provenance, portable=bool(config.cluster))
        except Unseen as unseen:
            cause = f"swapper can't see {unseen}, so it could restore a cache that no longer fits"
            return f"{cause}. Run its server as swapper's user, or let swapper use `docker exec`"
        self.identity = identified.identity
        if file := await run_sync(provenance.changed_file):
            return f"{file} changed while it was loading. Keep it as it is from start to start"
        await self._store.take_over(model, identified)
        return identified

    # Its snapshots

    def expect(self, model: Model, owner: str, prompt: Prompt) -> None:
        """Get the snapshot ready that this prompt is likely to need."""
        self._store.expect(model, owner, prompt)

    def recent(self, model: Model) -> list[tuple[Record, str]]:
        """The latest snapshots, each with the identity of the server that made it."""
        return [(snapshot.record, snapshot.identity) for snapshot in self._recent(model)]

    def _recent(self, model: Model) -> Iterator[Snapshot]:
        return itertools.islice(self._store.current(model), RECENT_SNAPSHOTS)

    async def export(
        self,
        model: Model,
        running: ServerCache | None,
        identity: str | None,
        rank: Callable[[Record], int],
    ) -> AsyncIterator[bytes] | None:
        """The snapshot that ranks highest above 0. If that is only in a slot, it is saved first."""

        def best() -> Snapshot | None:
            usable = (s for s in self._recent(model) if identity in (None, s.identity))
            ranked = (snapshot for snapshot in usable if rank(snapshot.record))
            return max(ranked, key=lambda s: (rank(s.record), s.record.rewound), default=None)

        if running:
            saved = best()
            to_beat = rank(saved.record) if saved else 0
            await running.save(lambda record: rank(record) > to_beat)
        found = best()
        return await self._store.export(found) if found else None

    async def receive(
        self, model: Model, chunks: AsyncIterator[bytes], is_forgotten: Callable[[Record], bool]
    ) -> bool:
        """Take what another node's `export` gives. Raises OSError and ValueError."""
        return await self._store.receive(model, chunks, is_forgotten)
