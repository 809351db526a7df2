"""A started program with all that it starts in turn: a process group, or a Job Object."""

import sys

if sys.platform == "win32":
    from swapper.system.windows.groups import ENDS_WITH_SWAPPER, Group, start_outside
else:
    from swapper.system.posix.groups import ENDS_WITH_SWAPPER, Group, start_outside

__all__ = ["ENDS_WITH_SWAPPER", "Group", "start_outside"]
