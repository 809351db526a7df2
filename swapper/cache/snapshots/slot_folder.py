"""The folder in which one server saves its slots."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

from anyio.to_thread import run_sync

from swapper.cache.snapshots import folders
from swapper.cache.snapshots.store import Store
from swapper.config.types import Model


@dataclass(frozen=True)
class SlotFolder:
    """llama-server takes the folder only at its start, and only if it exists.

    So while the real one can't be written, the server starts with an empty stand-in, which then
    becomes a link. It can save as soon as the real one is back.
    """

    path: Path  # as the server is given it
    real: Path
    is_open: bool = False  # to other users, as its server may run as one
    in_ram: Path | None = None  # where links in it lead, which a container must see too

    @classmethod
    async def open(
        cls, model: Model, store: Store, cleanup: contextlib.ExitStack, *, for_others: bool
    ) -> "SlotFolder":
        real = None
        with contextlib.suppress(OSError):
            real = await store.claim(model)
        await store.look()
        if real and not store.problem(model):
            is_open, in_ram = for_others and await run_sync(folders.let_others_write, real), None
            if for_others and store.settings.memory != 0 and not store.ram.is_unusable:
                with contextlib.suppress(OSError):
                    in_ram = await store.ram.part_for(real)
            return cls(real, real, is_open, in_ram)
        parent = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="swapper-"))
        Path(parent, "slots").mkdir()
        return cls(Path(parent, "slots"), store.folder_of(model))

    @property
    def stands_in(self) -> bool:
        return self.path != self.real

    def redirect(self) -> None:
        """Call it once the server has started."""
        if self.stands_in:
            self.path.rmdir()
            self.path.symlink_to(self.real)
