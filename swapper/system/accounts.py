"""The user who runs this process."""

import sys

if sys.platform == "win32":
    from swapper.system.windows.accounts import has_account, own_name
else:
    from swapper.system.posix.accounts import has_account, own_name

__all__ = ["has_account", "own_name"]
