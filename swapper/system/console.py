"""The terminal that a command runs in. Every command imports this, so it imports little."""

import sys

if sys.platform == "win32":
    from swapper.system.windows.console import (
        END_OF_INPUT,
        is_broken_pipe,
        note_hangups,
        path_meant,
        paths_meant,
        prepare,
        write,
    )
else:
    from swapper.system.posix.console import (
        END_OF_INPUT,
        is_broken_pipe,
        note_hangups,
        path_meant,
        paths_meant,
        prepare,
        write,
    )

__all__ = [
    "END_OF_INPUT",
    "is_broken_pipe",
    "note_hangups",
    "path_meant",
    "paths_meant",
    "prepare",
    "write",
]
