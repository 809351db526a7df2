"""Crossing between a user and root, in both directions. It blocks."""

import contextlib
import os
import pwd
import shlex
import shutil
import subprocess
from collections.abc import Iterator

import psutil

from swapper.errors import CommandError, quote


def run_as_root(*argv: str | os.PathLike[str]) -> bytes:
    """Returns the command's output. sudo may ask for a password. Raises CommandError."""
    words = [os.fspath(word) for word in argv]
    if os.geteuid() != 0:
        if not shutil.which("sudo"):
            cause = "The system's service needs root, and there is no sudo"
            raise CommandError(f"{cause}. Run this as root, or add --user.")
        words.insert(0, "sudo")
    done = subprocess.run(words, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        fix = "If you may not act as root, add --user"
        raise CommandError(f"`{shlex.join(words)}` has failed. {fix}.")
    return done.stdout


def caller() -> pwd.struct_passwd | None:
    """The ordinary user who has started this process through sudo."""
    name = os.environ.get("SUDO_USER", "root")
    if os.geteuid() != 0 or name == "root":
        return None
    try:
        return pwd.getpwnam(name)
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
def acting_as(account: pwd.struct_passwd) -> Iterator[None]:
    """For root: have only a user's rights meanwhile, as will any program that is started."""
    own_groups = os.getgroups()
    own_group = os.getgid()
    os.initgroups(account.pw_name, account.pw_gid)
    os.setregid(account.pw_gid, account.pw_gid)
    os.setresuid(account.pw_uid, account.pw_uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setregid(own_group, own_group)
        os.setgroups(own_groups)
