"""What differs about TCP sockets: who listens on a port, and when one can be bound."""

import sys

if sys.platform == "win32":
    from swapper.system.windows.sockets import PROBE_TIMEOUT, create_server, listens, try_binding
else:
    from swapper.system.posix.sockets import PROBE_TIMEOUT, create_server, listens, try_binding

__all__ = ["PROBE_TIMEOUT", "create_server", "listens", "try_binding"]
