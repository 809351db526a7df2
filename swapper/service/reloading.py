"""Changing the config while swapper runs."""

from dataclasses import replace

import anyio
from anyio.to_thread import run_sync

from swapper.config.problems import ConfigError
from swapper.errors import Refusal
from swapper.runtime import Runtime
from swapper.service.guarded_source import GuardedSource
from swapper.service.names import Names
from swapper.telemetry.events import Event

WATCH_INTERVAL = 0.5


class Reloader:
    def __init__(self, runtime: Runtime, source: GuardedSource, names: Names) -> None:
        self._runtime = runtime
        self._source = source
        self._names = names
        self._busy = anyio.Lock()
        self._scanned_at = runtime.clock.now()
        self._at_start = runtime.config.snapshot_settings
        self._ollama = runtime.config.ollama
        runtime.events.listen(self._preload_after_pause)

    def _preload_after_pause(self, event: Event) -> None:
        if event.kind == "pause" and not event.data["paused"]:
            self._runtime.jobs.start("preloading", self.preload)

    async def reload(self) -> list[str]:
        """Returns the warnings. Raises ConfigError, and then nothing has changed."""
        runtime = self._runtime
        async with self._busy:
            try:
                config, warnings = await run_sync(self._source.read)
            except ConfigError as error:
                for problem in error.errors:
                    runtime.events.warn(f"The config was not reloaded. {problem}")
                raise
            before = runtime.config
            for name, field in ("dir", "dir"), ("memoryDir", "memory_dir"):
                in_use = getattr(self._at_start, field)
                if config.snapshots and getattr(config.snapshot_settings, field) != in_use:
                    when = "takes effect when swapper restarts"
                    warnings.append(f"A change of snapshots.{name} {when}.")
            if before.api_keys and not config.api_keys:
                warnings.append("The config has no apiKeys any more, so no request needs a key.")
            if config.ollama != self._ollama:
                warnings.append("A change of ollama.listen takes effect when swapper restarts.")
            if config.cluster != before.cluster:
                warnings.append("A change of `cluster` takes effect when swapper restarts.")
                config = replace(config, cluster=before.cluster)
            warnings += runtime.reconfigure(config)
            self._names.profile = config.first_profile
            warnings += await run_sync(self._source.remember_keys)
        for warning in warnings:
            runtime.events.warn(warning)
        runtime.events.tell("The config was reloaded.")
        runtime.jobs.start("preloading", self.preload)
        return warnings

    async def preload(self) -> None:
        for name in self._runtime.config.hooks.on_startup.preload:
            try:
                if (model := self._runtime.config.find(name)) and not self._runtime.view.is_paused:
                    await self._runtime.commands.load(model)
            except Refusal as refusal:
                if refusal.code not in ("shutting_down", "paused", "cancelled"):
                    self._runtime.events.warn(f'"{name}" was not preloaded. {refusal.message}')

    async def wait_for_change(self, read_at: object) -> object:
        """Return the files' new state once it has held still, as editors save in steps."""
        seen = read_at
        while True:
            await anyio.sleep(WATCH_INTERVAL)
            before = seen
            seen = await run_sync(self._source.stamps)
            if seen == before != read_at:
                return seen

    async def look_for_models(self, max_age: float = 0) -> None:
        """Scan the folders and stores. It is done on demand, so that disks can sleep."""
        asked_at = self._runtime.clock.now()
        async with self._busy:
            if self._scanned_at < asked_at - max_age:
                self._scanned_at = self._runtime.clock.now()
                config, notes, warnings = await run_sync(self._source.rescan)
                for note in notes:
                    self._runtime.events.tell(note)
                for warning in warnings:
                    self._runtime.events.warn(warning)
                config = config and replace(config, cluster=self._runtime.config.cluster)
                if config and config != self._runtime.config:
                    self._runtime.reconfigure(config)
                    self._runtime.events.tell(f"Models: {', '.join(config.models) or 'none'}")
                    await self._runtime.estimate_memory()
