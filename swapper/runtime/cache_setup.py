"""Giving one process of a model its snapshots: before its start, and once it answers."""

import contextlib
from functools import partial

from anyio.to_thread import run_sync

from swapper.cache.slots.pool import SlotPool
from swapper.cache.slots.scheduler import SlotScheduler
from swapper.cache.snapshots.mover import SnapshotMover
from swapper.cache.snapshots.slot_folder import SlotFolder
from swapper.engines.base import Engine, Server
from swapper.engines.launch import Launch, Setup, uses_slot_dir
from swapper.engines.origin import Origin, Unseen
from swapper.runtime import snapshot_identity
from swapper.runtime.history import History, why_no_snapshots
from swapper.runtime.services import Services
from swapper.telemetry.jobs import Jobs


class CacheSetup:
    def __init__(self, engine: Engine, history: History, services: Services) -> None:
        self._engine, self._history, self._services = engine, history, services
        self._model = engine.model
        self._folder: SlotFolder | None = None
        self._disabled_reason: str | None = None
        self._origin: Origin | None = None
        self.mover: SnapshotMover | None = None

    async def prepare(self, port: int, cleanup: contextlib.ExitStack) -> Setup:
        model, history, services = self._model, self._history, self._services
        earlier, store, folder = history.capabilities, services.store, None
        refused = earlier.fingerprint if earlier and history.cannot_save else None
        if refused and refused != await run_sync(self._engine.fingerprint):
            history.cannot_save = None  # a new script or a new build gets another try
        self._disabled_reason = why_no_snapshots(model, history, services.config)
        if not self._disabled_reason or uses_slot_dir(model):
            for_others = await run_sync(self._engine.may_be_in_container)
            folder = await SlotFolder.open(model, store, cleanup, for_others=for_others)
        self._folder = folder
        return Setup(
            port,
            slot_dir=folder.path if folder else None,
            ram_dir=folder.in_ram if folder and not history.cannot_mount_ram else None,
            snapshots=not self._disabled_reason,
            has_saved=history.stats.saves > 0 or store.has_usable(model),
            can_write=bool(folder and not folder.stands_in),
            is_shared=len(services.config.api_keys) > 1 or history.has_several_owners,
            spare_ram=services.accountant.spare_ram(model),
            earlier=earlier,
        )

    async def open_pool(self, launch: Launch, server: Server, jobs: Jobs) -> SlotPool | None:
        """None for a server without slots."""
        model, history, services = self._model, self._history, self._services
        found, slots, folder = server.capabilities, server.slots, self._folder
        disabled_reason = self._disabled_reason or await self._identify(launch, server)
        if folder:
            folder.redirect()
        history.capabilities, history.no_snapshots_reason = found, disabled_reason
        if not (found and slots):
            return None
        if folder and history.identity and self._origin and not disabled_reason:
            history.stats.estimated_bytes_per_token = services.accountant.cache_per_token(model)
            where = services.store, folder, history.identity, self._origin, history.stats
            has_rival = partial(services.has_rival, model.id)
            self.mover = SnapshotMover(model, slots, found.file_sizes, *where, has_rival)
        if not history.loads:
            self._warn(server, found.slots)
        return SlotPool(SlotScheduler(found, history.stats, self.mover), slots, self.mover, jobs)

    async def _identify(self, launch: Launch, server: Server) -> str | None:
        """Work out which snapshots it can take. Returns why it can take none, if so."""
        store, portable = self._services.store, bool(self._services.config.cluster)
        if (found := server.capabilities) is None:
            unprobed = "`checkEndpoint: none` leaves no way to tell when it is ready"
            return "it does not answer like llama-server" if launch.health_path else unprobed
        if found.no_snapshots_reason:
            await store.look()
            if not store.problem():  # else the next start may do better
                self._history.cannot_save = found.no_snapshots_reason
            return found.no_snapshots_reason
        try:
            names = await snapshot_identity.identify(store, self._engine, found, portable=portable)
        except Unseen as unseen:
            cause = f"swapper can't see {unseen}, so it could restore a cache that no longer fits"
            return f"{cause}. Run its server as swapper's user, or let swapper use `docker exec`"
        self._history.identity, self._origin, _ = names
        if file := await run_sync(self._engine.changed_since, launch):
            return f"{file} changed while it was loading. Keep it as it is from start to start"
        await snapshot_identity.take_over(store, self._model, *names)
        return None

    def _warn(self, server: Server, slots: int) -> None:
        model, warn = self._model, self._services.events.warn
        if server.warning:
            warn(f'"{model.id}" {server.warning}')
        for name, tag in model.slot_tags.items():
            if (highest := max(tag.slots or [0])) >= slots:
                warn(
                    f'The tag "{name}" of "{model.id}" names slot {highest}, '
                    f"but its slots are 0 to {slots - 1}. Change slotTags, or add slots."
                )
