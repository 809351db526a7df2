"""What the store asks of each place in which a snapshot's file can lie."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from swapper.cache.records import Snapshot


class Tier(Protocol):
    async def is_intact(self, snapshot: Snapshot) -> bool: ...

    def staged(self, snapshot: Snapshot, *, for_others: bool) -> AbstractAsyncContextManager[Path]:
        """A path in the snapshot's folder, by which its server can read it. Raises OSError."""

    def drop(self, snapshot: Snapshot) -> None:
        """The file goes in the background."""
