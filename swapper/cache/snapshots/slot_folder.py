"""The folder in which one server saves its slots."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

from anyio.to_thread import run_sync

from swapper.cache.snapshots import folders
from swapper.cache.snapshots.holdings import Holdings
from swapper.config.types import Model
from swapper.system import links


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

    @property
    def stands_in(self) -> bool:
        return self.path != self.real

    def redirect(self) -> str:
        """Make a stand-in lead to the real folder, once the server has started.

        Returns why the server can have no snapshots, if no link can be made.
        """
        if self.stands_in:
            try:
                self.path.rmdir()
                links.to_folder(self.path, self.real)
            except OSError:
                return f"{self.real} couldn't be written at its start. Mend that, and unload it"
        return ""


async def open_slot_folder(
    model: Model, holdings: Holdings, cleanup: contextlib.ExitStack, *, for_others: bool
) -> SlotFolder:
    """The folder for a model's next start. `cleanup` removes a stand-in."""
    real = None
    with contextlib.suppress(OSError):
        real = await holdings.claim(model)
    await holdings.look()
    if real is None or holdings.problem(real):
        parent = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="swapper-"))
        stand_in = Path(parent, "slots")
        stand_in.mkdir()
        return SlotFolder(path=stand_in, real=holdings.folder_of(model))
    if not for_others:
        return SlotFolder(path=real, real=real)

    is_open = await run_sync(folders.let_others_write, real)
    in_ram = None
    if holdings.settings.memory != 0 and not holdings.ram.is_unusable:
        with contextlib.suppress(OSError):
            in_ram = await holdings.ram.part_for(real)
    return SlotFolder(path=real, real=real, is_open=is_open, in_ram=in_ram)
