"""The limit of open files."""

import sys

if sys.platform == "win32":
    from swapper.system.windows.limits import highest_limit, present_limit, raise_limit
else:
    from swapper.system.posix.limits import highest_limit, present_limit, raise_limit

__all__ = ["highest_limit", "present_limit", "raise_limit"]
