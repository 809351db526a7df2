"""What keeps a server running for as long as any of several commands holds on to it.

A tether is named by a path. The server notices when the last holder has gone, even by a kill.
"""

import sys

if sys.platform == "win32":
    from swapper.system.windows.tether import (
        has_holder,
        has_server,
        hold,
        open_ready_pipe,
        start_server,
        wait_for_release,
    )
else:
    from swapper.system.posix.tether import (
        has_holder,
        has_server,
        hold,
        open_ready_pipe,
        start_server,
        wait_for_release,
    )

__all__ = [
    "has_holder",
    "has_server",
    "hold",
    "open_ready_pipe",
    "start_server",
    "wait_for_release",
]
