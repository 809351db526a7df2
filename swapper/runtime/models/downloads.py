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
    async def extending(
        self, loading: anyio.CancelScope, patience: float, look: Look
    ) -> AsyncIterator[None]:
        """Whenever a file has grown, the load gets its full time again."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._follow, loading, patience, look)
                yield
                tasks.cancel_scope.cancel()
        finally:
            self.size = None

    async def _follow(self, loading: anyio.CancelScope, patience: float, look: Look) -> None:
        sizes: dict[Path, int] = {}
        while True:
            await anyio.sleep(INTERVAL)
            unfinished = await run_sync(look, abandon_on_cancel=True)
            if any(size > sizes.get(path, size) for path, size in unfinished.items()):
                self.advanced_at = self._clock.now()
                loading.deadline = anyio.current_time() + patience
            sizes |= unfinished
            self.size = sum(sizes.values()) if unfinished else None
