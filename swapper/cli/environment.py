"""Setting the variables right that swapper, its libraries and its models all go by."""

import os
import pwd

from swapper.system import proxies
from swapper.system.storage import NO_HOME, engine_folder


def prepare() -> None:
    if "HOME" not in os.environ and not _has_account():
        os.environ["HOME"] = NO_HOME
    # Last, so that any other llama-server wins.
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{engine_folder()}".lstrip(":")
    proxies.respell()


def _has_account() -> bool:
    """A container may run with a user id that has none."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        return False
    return True
