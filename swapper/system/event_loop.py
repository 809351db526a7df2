"""The server's event loop, and the signals that reach it."""

import sys

if sys.platform == "win32":
    from swapper.system.windows.event_loop import asks_to_reload, receiving_signals, run
else:
    from swapper.system.posix.event_loop import asks_to_reload, receiving_signals, run

__all__ = ["asks_to_reload", "receiving_signals", "run"]
