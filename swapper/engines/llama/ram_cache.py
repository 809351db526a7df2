"""llama-server's own cache of prompts that have left their slot, for one process.

It grows by gigabytes, gives a prompt to whoever sends the same, and only a restart empties it.
"""

from dataclasses import dataclass, field

from swapper.config.units import MIB
from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flags

DEFAULT_SIZE = 8192  # MiB


def size_within(command: Flags, room: int | None) -> int | None:
    """MiB that stay within `room`. None where the command's own size does."""
    asked = command.number(flags.CACHE_RAM)
    asked = DEFAULT_SIZE if asked is None else asked
    if asked == 0 or command.has(flags.FULL_WINDOW):  # it keeps one window, and answers wrongly
        return 0
    return None if room is None or 0 < asked <= room // MIB else max(0, room // MIB)


@dataclass
class RamCache:
    size: int | None = None  # MiB, where swapper has set one
    is_on: bool = False  # known once the server has been tried
    owners: set[str] = field(default_factory=set)  # whose prompts the process has seen

    def needs_restart_for(self, owner: str) -> bool:
        """Whether it may hold another key's prompts, and the next process could do without it."""
        return self.is_on and self.size != 0 and bool(self.owners - {owner})
