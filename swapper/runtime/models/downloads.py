"""Following a download that a server makes before it loads, of which it prints nothing."""

import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from swapper.system.clock import Clock

INTERVAL = 0.5
Look = Callable[[], dict[Path, int]]  # gives the sizes of unfinished files, and may block


class Download:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.size: int | None = None  # bytes so far, while one is under way
        self.advanced_at = 0.0

    @contextlib.asynccontextmanager
    async def following(self, look: Look, on_progress: Callable[[], None]) -> AsyncIterator[None]:
        """Within this, `on_progress` is called whenever a file has grown."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._follow, look, on_progress)
                yield
                tasks.cancel_scope.cancel()
        finally:
            self.size = None

    async def _follow(self, look: Look, on_progress: Callable[[], None]) -> None:
        sizes: dict[Path, int] = {}
        while True:
            await anyio.sleep(INTERVAL)
            unfinished = await run_sync(look, abandon_on_cancel=True)
            if any(size > sizes.get(path, size) for path, size in unfinished.items()):
                self.advanced_at = self._clock.now()
                on_progress()
            sizes |= unfinished
            self.size = sum(sizes.values()) if unfinished else None
