"""The user who runs this process."""

import os
import pwd
import sys

assert sys.platform != "win32"


def has_account() -> bool:
    """A container may run with a user id that has none."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        return False
    return True


def own_name() -> str:
    """The user's number, if it has no name."""
    if has_account():
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())
