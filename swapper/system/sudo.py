"""Crossing between a user and root, in both directions. It blocks."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from swapper.errors import CommandError, quote


class Account(NamedTuple):
    name: str
    home: str
    user_id: int
    group_id: int


def _is_root() -> bool:
    return sys.platform != "win32" and os.geteuid() == 0


def run_as_root(*argv: str | os.PathLike[str]) -> bytes:
    """Returns the command's output. sudo may ask for a password. Raises CommandError."""
    words = [os.fspath(word) for word in argv]
    if not _is_root():
        if not shutil.which("sudo"):
            cause = "The system's service needs root, and there is no sudo"
            raise CommandError(f"{cause}. Run this as root, or add --user.")
        words.insert(0, "sudo")
    done = subprocess.run(words, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        fix = "If you may not act as root, add --user"
        raise CommandError(f"`{shlex.join(words)}` has failed. {fix}.")
    return done.stdout


def caller() -> Account | None:
    """The ordinary user who has started this process through sudo."""
    name = os.environ.get("SUDO_USER", "root")
    if sys.platform == "win32" or not _is_root() or name == "root":
        return None
    import pwd

    try:
        entry = pwd.getpwnam(name)
        return Account(entry.pw_name, entry.pw_dir, entry.pw_uid, entry.pw_gid)
    except KeyError:
        raise CommandError(f"SUDO_USER is {quote(name)}, who has no account. Unset it.") from None


def callers_variables() -> dict[str, str]:
    """Those with which sudo itself was started, as it passes on hardly any."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process().parents():
            if process.name() == "sudo":
                return process.environ()
    return {}


@contextlib.contextmanager
def acting_as(account: Account) -> Iterator[None]:
    """For root: have only a user's rights meanwhile, as will any program that is started."""
    if sys.platform == "win32":
        raise NotImplementedError("Windows has no root, and so no `caller`")
    own_groups = os.getgroups()
    own_group = os.getgid()
    os.initgroups(account.name, account.group_id)
    os.setregid(account.group_id, account.group_id)
    os.setresuid(account.user_id, account.user_id, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setregid(own_group, own_group)
        os.setgroups(own_groups)
