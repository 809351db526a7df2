"""Changing the config while swapper runs."""

import time

import anyio
from anyio.to_thread import run_sync

from swapper.runtime.core import Runtime
from swapper.runtime.sources import Source


class Reloader:
    def __init__(self, runtime: Runtime, source: Source) -> None:
        self._runtime, self._source = runtime, source
        self._busy = anyio.Lock()
        self._scanned_at = time.monotonic()

    async def look_for_models(self, max_age: float = 0) -> None:
        """Scan the folder, if there is one. It is done on demand, so that disks can sleep."""
        asked_at = time.monotonic()
        if self._source.folder is None:
            return
        async with self._busy:
            if self._scanned_at < asked_at - max_age:
                self._scanned_at = time.monotonic()
                config, notes = await run_sync(self._source.rescan)
                for note in notes:
                    self._runtime.events.tell(note)
                if config != self._runtime.config:
                    self._runtime.reconfigure(config)
