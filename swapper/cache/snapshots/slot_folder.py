"""The folder in which one server saves its slots."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

from swapper.cache.snapshots.store import Store
from swapper.config.types import Config, Model
from swapper.engines import engine_for
from swapper.engines.launch import command_key, uses_slot_dir
from swapper.runtime.history import History


def why_no_snapshots(model: Model, history: History, config: Config) -> str | None:
    """Why the model's next start will have no snapshots, if that is known already."""
    if not config.snapshots:
        return "snapshots are turned off in the config"
    if getattr(config.snapshots, "max_size", None) == 0:
        return "snapshots.maxSize is 0"
    if history.stats.never_helps:
        return "restoring them never saved this model any work"
    return history.cannot_save or engine_for(model).why_no_snapshots()


@dataclass(frozen=True)
class SlotFolder:
    """llama-server takes the folder only at its start, and only if it exists.

    So while the real one can't be written, the server starts with an empty stand-in, which then
    becomes a link. It can save as soon as the real one is back.
    """

    key: str
    path: Path  # as the server is given it
    real: Path

    @classmethod
    async def open(
        cls, model: Model, store: Store, cleanup: contextlib.ExitStack, *, is_wanted: bool
    ) -> "SlotFolder | None":
        if not (is_wanted or uses_slot_dir(model)):
            return None
        key = command_key(model)
        real = None
        with contextlib.suppress(OSError):
            real = await store.folder(key)
        await store.look()
        if real and not store.problem(real):
            return cls(key, real, real)
        parent = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="swapper-"))
        Path(parent, "slots").mkdir()
        return cls(key, Path(parent, "slots"), store.folder_if_open(key) or store.root / key)

    @property
    def stands_in(self) -> bool:
        return self.path != self.real

    def redirect(self) -> None:
        """Call it once the server has started."""
        if self.stands_in:
            self.path.rmdir()
            self.path.symlink_to(self.real)
