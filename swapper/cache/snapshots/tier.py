"""What the store asks of each place in which a snapshot's file can lie."""

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Protocol

from swapper.cache.records import Snapshot


class Tier(Protocol):
    """A place for snapshots' files. Each `Snapshot` names its own in `tier`."""

    @property
    def is_durable(self) -> bool:
        """Whether the tier's files outlast a crash."""

    async def accept(self, snapshot: Snapshot) -> bool:
        """Take a file that has just been written. Returns whether it is whole, and fits."""

    def expect(self, snapshot: Snapshot) -> None:
        """Get the snapshot ready for a request that waits."""

    async def is_intact(self, snapshot: Snapshot) -> bool:
        """Whether the file is still as it was written."""

    def staged(self, snapshot: Snapshot, *, for_others: bool) -> AbstractAsyncContextManager[Path]:
        """A path in the snapshot's folder, by which its server can read it. Raises OSError."""

    def reading(self, snapshot: Snapshot) -> AbstractContextManager[Path]:
        """A path by which swapper itself can open the file."""

    def note_use(self, snapshot: Snapshot) -> None:
        """The snapshot's `used_at` has changed, which a durable tier must keep."""

    def note_change(self, snapshot: Snapshot) -> None:
        """The snapshot's record has changed, which a durable tier must keep."""

    async def move(self, old: Snapshot, new: Snapshot) -> bool:
        """Make the file that of `new`, which may have another folder. Returns whether it could."""

    def drop(self, snapshot: Snapshot) -> None:
        """Delete the file in the background."""
