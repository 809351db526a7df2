"""llama-server's own cache of prompts that have left their slot.

It grows by gigabytes, gives a prompt to whoever sends the same, and only a restart empties it.
"""

import re
from collections.abc import Sequence

from swapper.config.units import MIB
from swapper.engines.llama import flags
from swapper.engines.llama.flags import Flags

DEFAULT_SIZE = 8192  # MiB
# As two arguments, which are joined by NUL, or within a shell's script.
_SIZE = re.compile(
    r"""((?<![^\s\0])(?:(?:-cram|--cache[-_]ram)[\s\0]+|LLAMA_ARG_CACHE_RAM=)["']?)-?\d+"""
)


def size_within(command: Flags, room: int | None) -> int | None:
    """The cache's size in MiB that stays within `room`. None where the command's own does."""
    asked = command.number(flags.CACHE_RAM)
    asked = DEFAULT_SIZE if asked is None else asked
    if asked == 0 or command.has(flags.FULL_WINDOW):  # it keeps one window, and answers wrongly
        return 0
    return None if room is None or 0 < asked <= room // MIB else max(0, room // MIB)


def with_size(argv: Sequence[str], size: int) -> list[str]:
    return _SIZE.sub(rf"\g<1>{size}", "\0".join(argv)).split("\0")
