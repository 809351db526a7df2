"""Setting the variables right that swapper, its libraries and its models all go by."""

import os

from swapper.system import accounts, proxies
from swapper.system.storage import NO_HOME, engine_folder


def prepare() -> None:
    if "HOME" not in os.environ and not accounts.has_account():
        os.environ["HOME"] = NO_HOME
    # Last, so that any other llama-server wins.
    folders = [os.environ.get("PATH", os.defpath), str(engine_folder())]
    os.environ["PATH"] = os.pathsep.join(folders).lstrip(os.pathsep)
    proxies.respell()
